"""Windows on one to three axes, with every option."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nearops.local_attention import (
    WindowAttention,
    local_attention,
    reference,
    trace_kernels,
    window_scores,
    window_sum,
)
from tests.contract.cards import expected_paths, paths_in
from tests.contract.compare import assert_all_close, assert_close, assert_correct
from tests.contract.families import for_dtypes

from .cases import bias_sizes, fused, padding, two_steps

BORDERS = ["mask", "zero", "shift", "wrap", "causal"]


def taps_of(query, length, size, stride, dilation, border):
    """Gives each tap's key, or "zero", or None if it is left out; and its index in the bias."""
    lattice, place = range(query % dilation, length, dilation), query // dilation
    lead = min(place - place % stride + (stride - 1 if border == "causal" else stride // 2), len(lattice) - 1)
    first = max(lead - size + 1, 0) if border == "causal" else lead - size // 2
    if border == "shift":
        first = min(max(first, 0), len(lattice) - size)
    centre = size // 2 if border in ("mask", "zero", "wrap") and stride == 1 else size - 1
    for offset in range(first - place, first - place + size):
        key = query + offset * dilation
        if border == "wrap":
            key %= length
        if not 0 <= key < length or (border == "causal" and offset > 0):
            key = "zero" if border == "zero" else None
        yield key, offset + centre


@pytest.mark.parametrize("stride", [1, (2, 3)])
@pytest.mark.parametrize("border", [*itertools.pairwise([*BORDERS, "mask"]), ("zero", "zero")], ids="-".join)
def test_reference_against_loops(border, stride):
    """The definition, a query and a tap at a time."""
    window = {"stride": stride, "dilation": (2, 1), "border": border}
    (q, k, v), (extra_k, extra_v) = (
        torch.randn(3, 1, 7, 5, 1, 3).double(),
        torch.randn(2, 1, 2, 1, 3).double(),
    )
    bias, mask = torch.randn(1, *bias_sizes(2, (3, 4), **window)).double(), padding((1, 7, 5))
    extras = {"key_mask": mask, "extra_key": extra_k, "extra_value": extra_v}
    out, lse = reference.local_attention(
        q, k, v, (3, 4), **window, bias=bias, scale=0.7, **extras, return_lse=True
    )
    scores = reference.window_scores(q, k, (3, 4), **window, bias=bias, scale=0.7)
    sums = reference.window_sum(scores, v, (3, 4), **window)
    stride_y, stride_x = (1, 1) if stride == 1 else stride
    for y, x in itertools.product(range(7), range(5)):
        own, logits, values, kept = q[0, y, x, 0] * 0.7, [], [], []
        rows, columns = taps_of(y, 7, 3, stride_y, 2, border[0]), taps_of(x, 5, 4, stride_x, 1, border[1])
        for (row, i), (column, j) in itertools.product(rows, columns):
            counts, real = None not in (row, column), not {None, "zero"} & {row, column}
            dot = own @ k[0, row, column, 0] if real else 0
            logits.append(dot + bias[0, i, j] if counts else q.new_tensor(-torch.inf))
            values.append(v[0, row, column, 0] if real else v.new_zeros(3))
            kept.append(not real or bool(mask[0, row, column]))
        logits, values = torch.stack(logits), torch.stack(values)
        assert_close(scores[0, y, x, 0], logits)
        assert_close(sums[0, y, x, 0], logits.nan_to_num(neginf=0) @ values)
        logits = torch.cat([logits[kept], extra_k[0, :, 0] @ own])
        assert_close(out[0, y, x, 0], logits.softmax(0) @ torch.cat([values[kept], extra_v[0, :, 0]]))
        assert_close(lse[0, y, x, 0], logits.logsumexp(0))


@st.composite
def windows(draw, rank):
    """Gives the queries' axes, the keys', and the window's options."""
    axes = []
    for _ in range(rank):
        size, border = draw(st.integers(1, [20, 5, 3][rank - 1])), draw(st.sampled_from(BORDERS))
        stride, dilation, ratio = draw(st.integers(1, size)), draw(st.integers(1, 3)), 1
        if draw(st.integers(0, 4)) == 4:
            stride, dilation, ratio = 1, 1, draw(st.integers(2, 3))
        keys = max(
            draw(st.integers(2, [200, 20, 6][rank - 1])), size * dilation * (border in ("shift", "wrap"))
        )
        axes.append((keys * ratio, keys, size, stride, dilation, border))
    queries, keys, size, *options = zip(*axes, strict=True)
    return queries, keys, size, dict(zip(("stride", "dilation", "border"), options, strict=True))


@pytest.mark.kernels
@for_dtypes(torch.float32, torch.float16)
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("steps", [1, 2])
@settings(max_examples=12)
@given(data=st.data())
def test_every_combination_is_right_and_tuned(device, card, dtype, rank, steps, data):
    queries, keys, size, options = data.draw(windows(rank))
    depth, bias = data.draw(st.sampled_from([12, 32, 64, 80])), data.draw(st.booleans())
    shapes = (
        (2, *queries, 2, depth),
        size,
        (data.draw(st.integers(1, 2)), *keys, data.draw(st.integers(1, 2)), depth),
    )
    if steps == 1:
        options |= {"masked": data.draw(st.booleans()), "extra": data.draw(st.sampled_from([0, 1, 70]))}
    for case in (
        [fused("random", *shapes, bias=bias, **options)]
        if steps == 1
        else two_steps("random", *shapes, bias=bias, **options)
    ):
        with trace_kernels() as kernels:
            actual = case.run(case.make(device, dtype))
        assert_correct(case, case.make("cpu", dtype), {name: x.cpu() for name, x in actual.items()})
        ran = paths_in(kernels)
        if steps == 1 and dtype == torch.float16:  # plans.json records which tensor-core engine takes what
            ran = {"tensor_core" if path in ("streamed", "hopper") else path for path in ran}
        assert device == "cpu" or ran == expected_paths(case, dtype, card)


@for_dtypes(torch.float32, torch.float64, torch.bfloat16)
@pytest.mark.parametrize("sides", [(70,), (9, 21), (3, 5, 6)])
def test_a_masked_key_may_hold_anything(device, dtype, sides):
    case = fused("padded", (2, *sides, 2, 16), 3, border="wrap", bias=True, masked=True)
    inputs = case.make(device, dtype)
    expected = case.run(inputs)
    for name, poison in (("key", torch.nan), ("value", torch.inf)):
        inputs[name][~inputs["key_mask"]] = poison
    for name, result in case.run(inputs).items():
        assert torch.equal(result, expected[name]), name
    assert not expected["grad_value"][~inputs["key_mask"]].any()
    alone = expected["out1"] == -torch.inf
    assert alone.any() and not expected["out0"][alone].any() and not expected["grad_query"][alone].any()


@for_dtypes(torch.float32, torch.float64, torch.float16)
def test_the_weight_of_a_tap_that_is_left_out_is_ignored(device, dtype):
    q, v = torch.randn(2, 1, 4, 5, 6, 2, 16, device=device, dtype=dtype)
    window = {"kernel_size": 3, "stride": (1, 2, 1), "border": ("mask", "causal", "mask")}
    left_out = window_scores(q, q, **window) == -torch.inf
    assert torch.equal(left_out, reference.window_scores(q, q, **window) == -torch.inf)
    weights = torch.rand(left_out.shape, device=device, dtype=dtype)
    spoiled = weights.masked_fill(left_out, torch.nan).requires_grad_()
    out = window_sum(spoiled, v.requires_grad_(), **window)
    assert torch.equal(out, window_sum(weights, v, **window))
    grad_weights, grad_v = torch.autograd.grad(out.sum(), [spoiled, v])
    assert not grad_weights[left_out].any() and grad_v.isfinite().all()


@for_dtypes(torch.float32, torch.bfloat16)
def test_thousands_of_extra_tokens(device, dtype):
    case = fused("text", (1, 5, 7, 2, 32), 3, extra=2050)
    inputs = case.make(device, dtype)
    assert_correct(case, inputs, case.run(inputs))


def test_no_extra_tokens_and_a_mask_of_integers(device):
    q, mask = torch.randn(2, 9, 2, 4, device=device), padding((2, 9))
    given = local_attention(
        q, q, q, 3, key_mask=mask.long().numpy(), extra_key=q[:, :0], extra_value=q[:, :0]
    )
    assert torch.equal(given, local_attention(q, q, q, 3, key_mask=mask.to(device)))


def test_a_stride_of_the_whole_window_gives_blocks(device):
    q, k, v = torch.randn(3, 2, 8, 12, 3, 16, device=device)

    def blocks(x):
        return x.view(2, 2, 4, 3, 4, 3, 16).permute(0, 1, 3, 5, 2, 4, 6).flatten(4, 5)

    expected = (blocks(q) @ blocks(k).mT / 4).softmax(-1) @ blocks(v)
    assert_close(blocks(local_attention(q, k, v, 4, stride=4, border="shift")), expected)


@pytest.mark.cuda
@for_dtypes(torch.float32, torch.bfloat16)
def test_no_scores_are_stored(dtype):
    q, k, v, grad = torch.randn(4, 1, 8, 32, 32, 4, 32, device="cuda", dtype=dtype)
    leaves = [x.requires_grad_() for x in (q, k, v)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.autograd.grad(local_attention(*leaves, 7, border=("causal", "shift", "wrap")), leaves, grad)
    assert (
        torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
        <= 4 * q.nbytes + 21 * q[..., 0].numel()
    )


@pytest.mark.parametrize("sides", [(11,), (5, 6), (3, 4, 5)])
def test_the_layer(device, sides):
    window = {"stride": 2, "border": "shift"}
    layer = WindowAttention(12, 3, 3, axes=len(sides), **window, position_bias=True, num_registers=2).to(
        device
    )
    assert sorted(layer.state_dict()) == [
        "position_bias",
        "proj.bias",
        "proj.weight",
        "qkv.bias",
        "qkv.weight",
        "registers",
    ]
    x, tokens = torch.randn(2, *sides, 12, device=device), torch.randn(2, 1, 12, device=device)
    mask = padding((2, *sides)).to(device)

    q, k, v = layer.qkv(x * mask[..., None]).unflatten(-1, (3, 3, 4)).unbind(-3)
    extra = layer.qkv(torch.cat([layer.registers.expand(2, -1, -1), tokens], 1)).view(2, 3, 3, 3, 4)
    more = {
        "bias": layer.position_bias,
        "key_mask": mask,
        "extra_key": extra[:, :, 1],
        "extra_value": extra[:, :, 2],
    }
    expected = layer.proj(reference.local_attention(q, k, v, 3, **window, **more).flatten(-2))
    actual = layer(x.masked_fill(~mask[..., None], math.nan), mask, tokens)
    results = [(y, *torch.autograd.grad(y.sin().sum(), list(layer.parameters()))) for y in (actual, expected)]
    assert_all_close(*results)


def test_the_layer_compiles_and_trains_under_autocast(device):
    layer, x = (
        WindowAttention(8, 2, (3,), border="causal", num_registers=1).to(device),
        torch.randn(2, 9, 8, device=device),
    )
    assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
    with torch.autocast(device, torch.bfloat16):
        out = layer(x)
    torch.testing.assert_close(out.float(), layer(x), rtol=0, atol=0.02)
    out.sum().backward()
    assert out.dtype == torch.bfloat16 and layer.registers.grad.any()


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda: WindowAttention(8, 3, 3), "num_heads must divide dim, 8, got 3"),
        (lambda: WindowAttention(8, 2, (3, 3), axes=3), "kernel_size must be an integer or three"),
        (lambda: WindowAttention(8, 2, [3] * 4), "axes must be at most 3"),
        (lambda: WindowAttention(8, 2, 3)(torch.ones(2, 5, 8)), r"x must have shape \(B, H, W, dim\)"),
        (lambda: WindowAttention(8, 2, 3)(torch.ones(2, 8, 5, 5)), "x must have 8 channels, last"),
    ],
)
def test_the_layer_refuses_bad_input(call, match):
    with pytest.raises(ValueError, match=match):
        call()


@for_dtypes(torch.float32, torch.float16)
@pytest.mark.kernels
def test_the_gradient_of_a_bias_over_many_large_batches(device, dtype):
    case = next(two_steps("batches", (9, 2, 20, 24, 4, 8), (2, 3, 3), border="shift", bias=True))
    with trace_kernels() as kernels:
        actual = case.run(case.make(device, dtype), wanted=["bias"])
    assert_correct(
        case, case.make("cpu", dtype), {name: x.cpu() for name, x in actual.items()}, wanted=["bias"]
    )
    assert device == "cpu" or "batch_sums" in kernels

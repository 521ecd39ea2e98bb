import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import localAttention
from nearops.local_attention import (
    LocalAttention,
    TorchLocalAttention,
    f_similar,
    f_weighting,
    local_attention,
    merge_attention,
    reference,
)
from tests.contract.compare import assert_all_close, assert_close, assert_correct, assert_runs_correctly
from tests.contract.families import for_dtypes
from tests.contract.layouts import channels_first

from .cases import fused


@pytest.mark.parametrize("border", ["mask", "zero", "shift"])
def test_reference_against_loops(border):
    """The definition, a query and a tap at a time."""
    (kh, kw), (dh, dw), shift = (3, 2), (2, 1), border == "shift"
    q, k, v = torch.randn(2, 14, 4, 2, 3).double(), *torch.randn(2, 1, 7, 4, 1, 3).double()
    bias = torch.randn(2, *((5, 3) if shift else (3, 2))).double()

    def taps(centre, size, step, length):
        if not shift:
            return [(centre + step * (i - size // 2), i) for i in range(size)]
        lattice = range(centre % step, length, step)
        start = min(max(centre // step - size // 2, 0), len(lattice) - size)
        return [(at, (at - centre) // step + size - 1) for at in lattice[start : start + size]]

    out, lse = reference.local_attention(
        q, k, v, (kh, kw), dilation=(dh, dw), border=border, bias=bias, return_lse=True
    )
    for b, y, x, h in itertools.product(*map(range, q.shape[:4])):
        logits, values = [], []
        for (ky, i), (kx, j) in itertools.product(taps(y // 2, kh, dh, 7), taps(x, kw, dw, 4)):
            inside = 0 <= ky < 7 and 0 <= kx < 4
            if inside or border == "zero":
                logits.append(bias[h, i, j] + (q[b, y, x, h] @ k[0, ky, kx, 0] / 3**0.5 if inside else 0))
                values.append(v[0, ky, kx, 0] if inside else v.new_zeros(3))
        assert_close(out[b, y, x, h], torch.stack(logits).softmax(0) @ torch.stack(values))
        assert_close(lse[b, y, x, h], torch.stack(logits).logsumexp(0))


@pytest.mark.kernels
@for_dtypes(torch.float32, torch.float16)
@pytest.mark.parametrize("border", ["mask", "zero", "shift"])
@pytest.mark.parametrize("depth", [5, 16, 32, 64])
@settings(max_examples=5)
@given(data=st.data())
def test_random_windows(device, dtype, border, depth, data):
    def pair(low, high):
        return data.draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    size, keys = pair(2, 9), pair(4, 24)
    dilation, ratio = data.draw(st.permutations([(1, 1), (1, 1), pair(1, 3)]))[:2]
    if border == "shift":
        keys = tuple(max(n, k * d) for n, k, d in zip(keys, size, dilation, strict=True))
    causal = border != "shift" and data.draw(st.booleans())
    size = tuple(k | 1 for k in size) if causal else size
    bias = data.draw(st.booleans())
    query = (1, keys[0] * ratio[0], keys[1] * ratio[1], 2, depth)
    case = fused(
        "random",
        query,
        size,
        (1, *keys, 2, depth),
        bias=bias,
        dilation=dilation,
        border=border,
        causal=causal,
    )
    assert_runs_correctly(case, device, dtype)


@pytest.mark.cuda
@pytest.mark.parametrize("form", [torch.clone, channels_first])
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(fused("one-block", (1, 8, 8, 1, 16), (3, 1)), marks=pytest.mark.kernels),
        fused("plain", (1, 37, 26, 2, 16), 7),
        fused("zero", (1, 30, 10, 2, 24), (5, 6), border="zero", bias=True),
        fused("shift", (1, 27, 45, 1, 16), (6, 13), border="shift", bias=True),
        fused("dilated-causal", (1, 41, 22, 1, 32), (9, 3), dilation=(2, 3), causal=True),
        fused("coarse", (2, 33, 20, 2, 16), 5, key=(1, 11, 10, 1, 16)),
        fused("one-row", (1, 18, 30, 1, 8), (1, 3), dilation=(4, 1)),
    ],
    ids=str,
)
def test_blocks_that_take_several_batches(case, form, card):
    """That needs work for many waves, so the case is repeated along its batch, with values of its own."""
    inputs = case.make("cpu", torch.float16)
    copies = 4000 * card.multiprocessors // inputs["query"][..., 0].numel() | 1
    factors = 2.0 ** (torch.arange(copies) % 5)
    many = {name: x.repeat(copies, 1, 1, 1, 1) if x.dim() == 5 else x for name, x in inputs.items()}
    many["value"].view(copies, -1).mul_(factors[:, None])
    results = case.call({name: (form(x) if x.dim() == 5 else x).cuda() for name, x in many.items()})
    out, lse = (x.cpu().unflatten(0, (copies, -1)) for x in results)
    assert_correct(case, inputs, {"out0": out[0], "out1": lse[0]}, wanted=[])
    assert (lse == lse[0]).all()
    error = out.flatten(1) / factors[:, None] - out[0].flatten()
    assert error.abs().max() <= 2**-24  # one subnormal step


@for_dtypes(torch.float32, torch.float64, torch.bfloat16)
def test_query_with_no_tap(device, dtype):
    q, k, v = (torch.randn(1, 5, 6, 2, 16, device=device, dtype=dtype, requires_grad=True) for _ in range(3))
    bias = torch.full((2, 3, 3), -torch.inf, device=device)
    bias[:, 0, 1] = 0  # only the pixel above, which the first row lacks
    out, lse = local_attention(q, k, v, 3, bias=bias, return_lse=True)
    assert not out[:, 0].any() and (lse[:, 0] == -torch.inf).all()
    torch.testing.assert_close(out[:, 1:], v[:, :-1])
    merged, merged_lse = merge_attention([out, out], [lse, lse], return_lse=True)
    assert not merged[:, 0].any() and (merged_lse[:, 0] == -torch.inf).all()
    grads = torch.autograd.grad(merged.sum(), [q, k, v])
    assert all(grad.isfinite().all() for grad in grads) and not grads[0][:, 0].any()


@for_dtypes(torch.float16, torch.bfloat16)
@pytest.mark.parametrize("spread", [4, 12, 1000])
def test_logits_far_apart(device, dtype, spread):
    case = fused("peaked", (1, 14, 19, 2, 32), 9, scale=spread / 32**0.5)
    inputs = case.make(device, dtype)
    assert_correct(case, inputs, case.run(inputs, wanted=[]), wanted=[])


def test_nan_stays_near_in_half_precision(device):
    q, k, v = torch.randn(3, 1, 32, 32, 1, 32, device=device).half()
    v[0, 15, 17] = torch.nan
    spoiled = local_attention(q, k, v, 5).isnan().any(-1)[0, :, :, 0]
    assert spoiled[13:18, 15:20].all()
    spoiled[10:21, 12:23] = False  # the docs allow three pixels more
    assert not spoiled.any()


def test_merge_equals_one_softmax(device):
    q, k, v = torch.randn(3, 2, 8, 6, 6, device=device)
    coarse_k, coarse_v = torch.randn(2, 2, 8, 2, 3, device=device)
    weights = torch.cat([f_similar(q, k, 5, 3, True), f_similar(q, coarse_k, 3, 3)], -1).softmax(-1)
    expected = f_weighting(v, weights[..., :8], 5, 3, True) + f_weighting(coarse_v, weights[..., 8:], 3, 3)
    q, k, v, coarse_k, coarse_v, expected = (
        x.permute(0, 2, 3, 1)[:, :, :, None] for x in (q, k, v, coarse_k, coarse_v, expected)
    )
    parts = [
        local_attention(q, k, v, (5, 3), causal=True, scale=1, return_lse=True),
        local_attention(q, coarse_k, coarse_v, 3, scale=1, return_lse=True),
    ]
    assert_close(merge_attention(*zip(*parts, strict=True)), expected)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_layers_agree_and_keep_the_layout(device, layout):
    fast, plain = (
        LocalAttention(3, 8, 5, 3, border="zero").to(device),
        TorchLocalAttention(3, 8, 5, 3).to(device),
    )
    assert list(fast.state_dict()) == ["conv1.weight", "conv2.weight", "conv3.weight"]
    plain.load_state_dict(fast.state_dict())
    x = torch.randn(2, 3, 7, 9, device=device).contiguous(memory_format=layout)
    results = [
        (y := layer(x), *torch.autograd.grad(y.square().sum(), list(layer.parameters())))
        for layer in (fast, plain)
    ]
    assert_all_close(*results)
    assert results[0][0].is_contiguous(memory_format=layout)


@pytest.mark.parametrize("later", [False, True], ids=["earlier", "later"])
def test_raw_functions(device, later):
    q = torch.randn(2, 4, 8, 6, device=device).transpose(2, 3).requires_grad_()
    k = torch.randn((1, 4, 3, 4) if later else q.shape, device=device, requires_grad=True)
    scores = reference.f_similar(q, k, 3, 5, later, fill=-10000 if later else 0)
    w, grad = torch.randn_like(scores, requires_grad=True), torch.randn_like(q)
    sums = reference.f_weighting(k, w, 3, 5, later)
    expected = [
        scores,
        *torch.autograd.grad(scores, [q, k], w),
        sums,
        *torch.autograd.grad(sums, [k, w], grad),
    ]
    mask = (True,) if later else ()
    actual = [
        localAttention.similar_forward(q, k, 3, 5, *mask),
        localAttention.similar_backward(*((q, k) if later else (k,)), w, 3, 5, True, *mask),
        localAttention.similar_backward(*((q, k) if later else (q,)), w, 3, 5, False, *mask),
        localAttention.weighting_forward(k, w, 3, 5, *mask),
        localAttention.weighting_backward_ori(*((k, w) if later else (w,)), grad, 3, 5, *mask),
        localAttention.weighting_backward_weight(*((k, w) if later else (k,)), grad, 3, 5, *mask),
    ]
    assert_all_close(actual, expected, fill=-10000)


class Similar(torch.autograd.Function):
    """A wrapper of the kind that programs carry, which knows nothing of autocast."""

    @staticmethod
    def forward(ctx, q, k):
        ctx.save_for_backward(q, k)
        return localAttention.similar_forward(q, k, 3, 3, False)

    @staticmethod
    def backward(ctx, grad):
        return tuple(
            localAttention.similar_backward(*ctx.saved_tensors, grad, 3, 3, own, False)
            for own in (True, False)
        )


class Weighting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, weights):
        ctx.save_for_backward(v, weights)
        return localAttention.weighting_forward(v, weights, 3, 3, False)

    @staticmethod
    def backward(ctx, grad):
        functions = localAttention.weighting_backward_ori, localAttention.weighting_backward_weight
        return tuple(function(*ctx.saved_tensors, grad, 3, 3, False) for function in functions)


@pytest.mark.parametrize("wide", ["", "q", "k", "v", "qkv"])
def test_wrappers_under_autocast(device, wide):
    exact = [torch.randn(1, 4, 5, 6, device=device).bfloat16().float().requires_grad_() for _ in "qkv"]
    q, k, v = (x if name in wide else x.bfloat16() for name, x in zip("qkv", exact, strict=True))
    with torch.autocast(device, torch.bfloat16):
        out = Weighting.apply(v, Similar.apply(q, k).float().softmax(-1))
    assert out.dtype == v.dtype
    expected = reference.f_weighting(exact[2], reference.f_similar(*exact[:2], 3, 3).softmax(-1), 3, 3)
    grads = [torch.autograd.grad(y.square().sum(), exact) for y in (out, expected)]
    for actual, wanted in zip(*grads, strict=True):
        assert (actual - wanted).norm() < (1e-5 if wide == "qkv" else 2**-5) * wanted.norm()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_residual_may_be_added_in_place(device, compiled):
    layer, x = (
        LocalAttention(4, 4, 3, 3).to(device),
        torch.randn(2, 4, 5, 6, device=device, requires_grad=True),
    )
    expected = torch.autograd.grad((layer(x) + x).square().sum(), x)
    out = (torch.compile(layer, backend="aot_eager") if compiled else layer)(x)
    out += x
    assert_all_close(torch.autograd.grad(out.square().sum(), x), expected)


def test_raw_functions_refuse_bad_input(device):
    x, w = torch.ones(1, 2, 3, 4, device=device), torch.ones(1, 3, 4, 9, device=device)
    with pytest.raises(TypeError, match=r"expected \(x_ori"):
        localAttention.similar_backward(x, w, 3, 3)
    with pytest.raises(ValueError, match="x_weight must have shape"):
        localAttention.weighting_backward_ori(w, x, kH=3, kW=5)


@pytest.mark.cuda
def test_fused_memory():
    q, k, v, grad = torch.randn(4, 8, 56, 56, 4, 32, device="cuda").bfloat16()
    leaves = [x.requires_grad_() for x in (q, k, v)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.autograd.grad(local_attention(*leaves, 7), leaves, grad)
    assert (
        torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
        <= 4 * q.nbytes + 8 * q[..., 0].numel() + 1024
    )

"""The engines for large windows, forced on windows of every kind."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nearops.local_attention import force_path, local_attention, reference
from tests.contract.compare import assert_close, assert_correct
from tests.contract.families import for_dtypes

from .blocks import by_blocks
from .cases import fused
from .test_windows import windows


@pytest.fixture(scope="module", params=["hopper", "streamed"])
def engine(request, card):
    is_hopper = card.architecture == 90 and torch.cuda.get_device_capability() == (9, 0)
    if card.architecture < 80 or (request.param == "hopper" and not is_hopper):
        pytest.skip("the GPU lacks this engine")
    return request.param


@pytest.fixture(scope="module")
def in_float32(card):
    if card.architecture < 80 or card.shared_bytes <= 99 << 10:
        pytest.skip("the GPU lacks this engine")
    return "streamed"


def assert_right(engine, case, dtype, **keywords):
    with force_path(engine):
        actual = case.run(case.make("cuda", dtype), **keywords)
    assert_correct(case, case.make("cpu", dtype), {name: x.cpu() for name, x in actual.items()}, **keywords)


def assert_repeats(engine, case, dtype=torch.bfloat16):
    inputs = case.make("cuda", dtype)
    with force_path(engine):
        first, second = case.run(inputs), case.run(inputs)
    assert all(torch.equal(first[name], second[name]) for name in first)


def random_case(data, engine, rank, depth):
    queries, keys, size, options = data.draw(windows(rank))
    batch, heads = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 2))
    options["value_depth"] = data.draw(st.sampled_from([depth, 8, 72]))
    options["bias"] = data.draw(st.booleans()) and (engine == "streamed" or queries[-2:] == keys[-2:])
    return fused("random", (2, *queries, 2, depth), size, (batch, *keys, heads, depth), **options)


@pytest.mark.cuda
@pytest.mark.kernels
@for_dtypes(torch.float16, torch.bfloat16)
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("depth", [12, 20, 40, 64, 104, 128, 160])
@settings(max_examples=10)
@given(data=st.data())
def test_every_window(engine, dtype, rank, depth, data):
    assert_right(engine, random_case(data, engine, rank, depth), dtype)


@pytest.mark.cuda
@pytest.mark.kernels
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("depth", [10, 32, 48, 128, 256])
@settings(max_examples=10)
@given(data=st.data())
def test_every_window_in_float32(in_float32, rank, depth, data):
    assert_right(in_float32, random_case(data, in_float32, rank, depth), torch.float32)


LONG_JOBS = [
    fused("line", (1, 700, 2, 128), 530, border="causal"),
    fused("line-wrapped", (1, 600, 1, 64), 290, border="wrap", stride=7, dilation=2),
    fused("image", (1, 37, 41, 1, 64), (21, 27), border=("zero", "wrap")),
    fused("strided", (1, 40, 36, 1, 256), 18, stride=(8, 16), border="shift"),
    fused("far-dilated", (1, 70, 50, 1, 72), 5, dilation=(8, 7)),
    fused("more-jobs-than-blocks", (7, 30, 33, 5, 128), 3, border="shift"),
    fused("more-shallow-jobs", (3, 4, 20, 33, 6, 16), 2),
]


@pytest.mark.cuda
@pytest.mark.kernels
@pytest.mark.parametrize("case", LONG_JOBS, ids=lambda case: case.name)
def test_rings_that_go_round_many_times(engine, case):
    assert_right(engine, case, torch.float16)
    assert_repeats(engine, case)


BIASED = [
    fused("image", (1, 37, 41, 2, 64), (21, 27), border=("zero", "shift"), bias=True),
    fused("line", (1, 700, 2, 160), 300, border="wrap", bias=True),
    fused("volume", (1, 9, 10, 11, 2, 96), (6, 7, 5), border="shift", bias=True),
    fused("more-jobs-than-blocks", (19, 30, 33, 12, 8), 3, dilation=(8, 1), bias=True),
]


@pytest.mark.cuda
@pytest.mark.kernels
@pytest.mark.parametrize("case", BIASED, ids=lambda case: case.name)
def test_a_bias_over_many_steps_and_jobs(engine, case):
    assert_right(engine, case, torch.float16)
    assert_repeats(engine, case)


@pytest.mark.cuda
@pytest.mark.kernels
@pytest.mark.parametrize("case", LONG_JOBS[:5] + BIASED, ids=lambda case: case.name)
def test_long_sums_in_float32(in_float32, case):
    assert_right(in_float32, case, torch.float32)
    assert_repeats(in_float32, case, torch.float32)


@pytest.mark.cuda
@pytest.mark.parametrize("depth", [32, 256])
def test_split_products_are_as_precise_as_float32(in_float32, depth):
    case = fused("precise", (1, 48, 48, 2, depth), 41, border="shift", bias=True)
    inputs = case.make("cuda", torch.float32)
    expected = case.run({name: x.double() for name, x in inputs.items()})

    def errors(path):
        with force_path(path):
            results = case.run(inputs)
        return {name: (x - expected[name]).norm() for name, x in results.items()}

    split, plain = errors(in_float32), errors("tiled")
    assert all(split[name] <= 2 * plain[name] for name in plain), (split, plain)


@pytest.mark.cuda
@pytest.mark.kernels
@pytest.mark.parametrize("name", ["query", "key", "value", "bias"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_float32_confines_what_is_not_finite(in_float32, name, poison):
    case = fused("poisoned", (1, 12, 19, 2, 10), 5, border="shift", bias=True)
    inputs = case.make("cuda", torch.float32)
    inputs[name].view(-1)[0] = poison
    with force_path(in_float32):
        actual = case.run(inputs)
    with force_path("general"):
        expected = case.run(inputs)
    for result, wanted in zip(actual.values(), expected.values(), strict=True):
        assert torch.equal(result.isfinite(), wanted.isfinite())
        assert_close(result[wanted.isfinite()], wanted[wanted.isfinite()])


def assert_takes_a_huge_mask(engine, dtype):
    """A bias that swamps a head's logits leaves it the mean of its windows, and the gradients of that."""
    case = fused("masked", (1, 12, 19, 2, 16), 5, bias=True)
    inputs = case.make("cuda", dtype)
    inputs["bias"] = inputs["bias"].float()
    inputs["bias"][0] = torch.finfo(torch.float32).min
    with force_path(engine):
        actual = case.run(inputs)
    with force_path("general"):
        expected = case.run(inputs)
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    for name, wanted in expected.items():
        assert (actual[name] - wanted).abs().max() <= tolerance * wanted.abs().max(), name


@pytest.mark.cuda
@pytest.mark.kernels
def test_a_huge_mask(engine):
    assert_takes_a_huge_mask(engine, torch.float16)


@pytest.mark.cuda
def test_a_huge_mask_in_float32(in_float32):
    assert_takes_a_huge_mask(in_float32, torch.float32)


@pytest.mark.cuda
@pytest.mark.parametrize("depth", [64, 256])
@pytest.mark.parametrize("wanted", ["query", "key", "value"])
def test_one_gradient_alone(engine, depth, wanted):
    assert_right(engine, fused("alone", (1, 12, 19, 2, depth), 5), torch.float16, wanted=[wanted])


@pytest.mark.parametrize(
    ("sides", "size", "window"),
    [
        ((1100,), 9, {"border": "causal"}),
        ((35, 40), (5, 6), {"stride": (1, 4), "border": ("mask", "shift")}),
        ((3, 11, 18), 3, {"stride": (1, 2, 1), "border": ("shift", "shift", "wrap")}),
    ],
)
def test_the_benchmarks_definition(sides, size, window):
    q, k, v = torch.randn(3, 1, *sides, 2, 4).double()
    expected = reference.local_attention(q, k, v, size, **window)
    assert_close(by_blocks(q, k, v, size, **window), expected)
    assert_close(local_attention(q, k, v, size, **window), expected)

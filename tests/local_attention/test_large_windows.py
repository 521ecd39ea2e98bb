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


def assert_right(engine, case, dtype, **keywords):
    with force_path(engine):
        actual = case.run(case.make("cuda", dtype), **keywords)
    assert_correct(case, case.make("cpu", dtype), {name: x.cpu() for name, x in actual.items()}, **keywords)


def assert_repeats(engine, case):
    inputs = case.make("cuda", torch.bfloat16)
    with force_path(engine):
        first, second = case.run(inputs), case.run(inputs)
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.cuda
@pytest.mark.kernels
@for_dtypes(torch.float16, torch.bfloat16)
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("depth", [20, 64, 128, 160])
@settings(max_examples=10)
@given(data=st.data())
def test_every_window(engine, dtype, rank, depth, data):
    queries, keys, size, options = data.draw(windows(rank))
    batch, heads = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 2))
    options["value_depth"] = data.draw(st.sampled_from([depth, 8, 72]))
    options["bias"] = data.draw(st.booleans()) and engine == "streamed" and queries[-2:] == keys[-2:]
    assert_right(
        engine, fused("random", (2, *queries, 2, depth), size, (batch, *keys, heads, depth), **options), dtype
    )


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


@pytest.mark.cuda
@pytest.mark.kernels
@pytest.mark.parametrize("engine", ["streamed"], indirect=True)
@pytest.mark.parametrize(
    "case",
    [
        fused("image", (1, 37, 41, 2, 64), (21, 27), border=("zero", "shift"), bias=True),
        fused("more-jobs-than-blocks", (9, 30, 33, 12, 8), 3, dilation=(9, 1), bias=True),
    ],
    ids=lambda case: case.name,
)
def test_a_bias_over_many_steps_and_jobs(engine, case):
    assert_right(engine, case, torch.float16)
    assert_repeats(engine, case)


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

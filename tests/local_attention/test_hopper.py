"""The sm90 engine, forced on windows of every kind."""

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


@pytest.fixture(scope="module")
def hopper(card):
    if card.architecture != 90 or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    with force_path("hopper"):
        yield


def assert_right(case, dtype, **keywords):
    actual = case.run(case.make("cuda", dtype), **keywords)
    assert_correct(case, case.make("cpu", dtype), {name: x.cpu() for name, x in actual.items()}, **keywords)


@pytest.mark.cuda
@pytest.mark.kernels
@for_dtypes(torch.float16, torch.bfloat16)
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("depth", [20, 64, 128, 160])
@settings(max_examples=10)
@given(data=st.data())
def test_every_window(hopper, dtype, rank, depth, data):
    queries, keys, size, options = data.draw(windows(rank))
    batch, heads = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 2))
    options["value_depth"] = data.draw(st.sampled_from([depth, 8, 72]))
    assert_right(
        fused("random", (2, *queries, 2, depth), size, (batch, *keys, heads, depth), **options), dtype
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
def test_rings_that_go_round_many_times(hopper, case):
    assert_right(case, torch.float16)
    inputs = case.make("cuda", torch.bfloat16)
    first, second = case.run(inputs), case.run(inputs)
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.cuda
@pytest.mark.parametrize("depth", [64, 256])
@pytest.mark.parametrize("wanted", ["query", "key", "value"])
def test_one_gradient_alone(hopper, depth, wanted):
    assert_right(fused("alone", (1, 12, 19, 2, depth), 5), torch.float16, wanted=[wanted])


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

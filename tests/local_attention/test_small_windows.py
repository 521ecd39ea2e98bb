"""The two engines that take every option in half precision, each forced on windows of every kind."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.contract.cards import described
from tests.contract.families import for_dtypes

from .cases import fused, two_steps
from .test_large_windows import assert_repeats, assert_right
from .test_windows import windows

pytestmark = [pytest.mark.cuda, pytest.mark.kernels]


@pytest.fixture(scope="module", params=["gathered", "tensor_core"])
def engine(request, card):
    if card.architecture < 80:
        pytest.skip("the GPU lacks this engine")
    return request.param


@for_dtypes(torch.float16, torch.bfloat16)
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("depth", [12, 20, 32, 56])
@settings(max_examples=10)
@given(data=st.data())
def test_every_window(engine, dtype, rank, depth, data):
    queries, keys, size, options = data.draw(windows(rank))
    batch, heads = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 2))
    options["value_depth"] = data.draw(st.sampled_from([depth, 8]))
    options["bias"], options["masked"] = data.draw(st.booleans()), data.draw(st.booleans())
    options["extra"] = data.draw(st.sampled_from([0, 1, 40]))
    assert_right(
        engine, fused("random", (2, *queries, 2, depth), size, (batch, *keys, heads, depth), **options), dtype
    )


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("depth", [12, 64, 72])
@settings(max_examples=10)
@given(data=st.data())
def test_the_scores_of_every_window(engine, rank, depth, data):
    queries, keys, size, options = data.draw(windows(rank))
    shapes = (2, *queries, 2, depth), size, (2, *keys, data.draw(st.integers(1, 2)), depth)
    assert_right(
        engine, next(two_steps("random", *shapes, bias=data.draw(st.booleans()), **options)), torch.float16
    )


MANY_SAMPLES = [
    fused("line", (9, 150, 3, 64), 37, border="causal", masked=True, extra=3),
    fused("image", (11, 13, 18, 3, 32), 7, border=("wrap", "shift"), bias=True, masked=True, extra=17),
    fused("coarse", (7, 24, 32, 2, 16), 7, key=(7, 6, 8, 2, 16), bias=True),
    fused("volume", (5, 9, 9, 10, 4, 32), (5, 3, 5), key=(5, 9, 9, 10, 2, 32), border="shift", masked=True),
    fused("volume-bias", (6, 4, 6, 9, 2, 48), 3, border=("zero", "causal", "wrap"), bias=True),
    next(two_steps("image", (9, 13, 18, 3, 32), 7, bias=True)),
]


@pytest.mark.parametrize("case", MANY_SAMPLES, ids=lambda case: case.name)
def test_blocks_that_take_many_samples(engine, card, case):
    with described(card._replace(multiprocessors=1)):
        assert_right(engine, case, torch.float16)
        assert_repeats(engine, case)


@pytest.mark.parametrize("path", ["gathered", "streamed"])
@pytest.mark.parametrize("border", ["mask", "zero", "shift", "wrap", "causal"])
@pytest.mark.parametrize(
    "sides", [(9, 9), (9, 10), (10, 6), (6, 7), (5, 13), (15, 3), (2, 24), (12, 11)], ids=str
)
def test_small_lattices_take_tiles_that_fit_them(card, path, border, sides):
    if card.architecture < 80:
        pytest.skip("the GPU lacks this engine")
    size = [3, *(min(side, 5) for side in sides)]
    case = fused(
        "small", (2, 3, 2 * sides[0], sides[1], 2, 16), size, dilation=(1, 2, 1), border=border, bias=True
    )
    with described(card._replace(multiprocessors=1)):
        assert_right(path, case, torch.float16)
        assert_repeats(path, case)


@pytest.mark.parametrize("wanted", ["query", "key", "value", "bias", "extra_key"])
def test_one_gradient_alone(engine, wanted):
    case = fused("alone", (2, 3, 9, 10, 2, 32), 3, bias=True, extra=2)
    assert_right(engine, case, torch.float16, wanted=[wanted])

"""Images that the CPU kernels cut into several tiles each way."""

import pytest
import torch

from nearops.local_attention import f_weighting, reference
from tests.contract.compare import assert_correct
from tests.contract.families import for_dtypes
from tests.contract.layouts import channels_first

from .cases import bilinear, fused, two_steps

CASES = [
    fused("plain", (1, 50, 197, 2, 12), (5, 3), bias=True),
    fused("even-zero", (1, 49, 130, 1, 5), (4, 2), border="zero", value_depth=17),
    fused("shift", (1, 51, 195, 1, 9), (3, 4), dilation=(5, 2), border="shift", bias=True),
    fused("reach-past-a-tile", (1, 125, 250, 1, 2), 3, dilation=(20, 40)),
    fused("tall-blocks", (1, 90, 6, 1, 10), (41, 2)),
    fused("causal", (1, 34, 131, 1, 16), (5, 3), causal=True, bias=True),
    fused("coarse-shared", (2, 54, 200, 4, 3), 3, key=(1, 18, 100, 2, 3), bias=True),
    fused("very-coarse", (1, 120, 210, 1, 3), 3, key=(1, 3, 3, 1, 3)),
    fused("small-causal", (2, 34, 131, 1, 64), (5, 3), key=(1, 17, 131, 1, 64), causal=True, value_depth=128),
    fused("small-dilated", (1, 37, 9, 2, 30), 8, dilation=(3, 2), border="zero", value_depth=61, bias=True),
    fused("small-shift", (1, 35, 8, 1, 125), (3, 4), dilation=2, border="shift", value_depth=32),
    fused("wrapped", (1, 50, 200, 1, 5), (3, 4), dilation=(4, 3), border="wrap", masked=True, extra=3),
    fused("long-line", (2, 3100, 1, 16), 9, stride=4, border="wrap", bias=True, extra=9),
    fused(
        "volume", (1, 4, 33, 130, 2, 3), (3, 2, 2), stride=2, border=("wrap", "causal", "shift"), bias=True
    ),
    *two_steps(
        "wrapped", (2, 3, 34, 129, 2, 4), (2, 3, 2), key=(1, 3, 34, 129, 1, 4), border="wrap", bias=True
    ),
    *bilinear("small", (1, 64, 33, 9), 1, 17),
    *bilinear("small-causal", (1, 127, 6, 12), 5, 7, causal=True, coarse=(1, 127, 3, 4)),
    *bilinear("plain", (1, 11, 50, 197), 4, 3),
    *bilinear("causal-coarse", (2, 3, 54, 200), 3, 5, causal=True, coarse=(1, 3, 18, 100)),
    *bilinear("narrow-blocks", (1, 2, 33, 40), 11, 13),
    *bilinear("planar-one-cell", (1, 4, 2, 8), 3, 17),
    *bilinear("planar-even-shared", (4, 7, 17, 129), 8, 16, coarse=(2, 7, 17, 129)),
    *bilinear("planar-one-row", (1, 9, 3, 13), 1, 9),
    *bilinear("planar-one-column", (1, 8, 35, 9), 8, 1),
    *bilinear("mirrored", (2, 17, 35, 131), 3, 5),
    *bilinear("mirrored-inside-a-window", (2, 35, 2, 3), 5, 7),
]


@for_dtypes(torch.float32, torch.float64, torch.bfloat16)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_tiles_join_up(case, dtype):
    inputs = case.make("cpu", dtype)
    assert_correct(case, inputs, case.run(inputs))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_threads_and_layout_change_no_bit(case):
    inputs, threads = case.make("cpu"), torch.get_num_threads()
    expected = case.run(inputs)
    torch.set_num_threads(5)
    try:
        actual = case.run({name: channels_first(x) for name, x in inputs.items()})
    finally:
        torch.set_num_threads(threads)
    for name, result in actual.items():
        assert torch.equal(result, expected[name]), name


@pytest.mark.parametrize("channels", [2, 5, 35])
def test_nan_spreads_no_further_than_its_window(channels):
    torch.manual_seed(0)
    value, grad = torch.randn(2, 1, channels, 19, 21)
    value[0, :, 0, -1] = grad[0, :, 9, 0] = torch.nan
    weight = torch.randn(1, 19, 21, 15)
    ones = torch.ones(1, 1, 19, 21)
    inside = reference.f_similar(ones, ones, 3, 5) == 1
    actual = f_weighting(value.requires_grad_(), weight.where(inside, torch.nan), 3, 5)
    expected = reference.f_weighting(value, weight, 3, 5)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, value, grad) for x in (actual, expected)), equal_nan=True
    )

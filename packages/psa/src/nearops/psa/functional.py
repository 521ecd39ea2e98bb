"""The public functions."""

import torch
from torch import Tensor

from . import _checks, _ops
from ._runtime import checks
from ._runtime.checks import Int
from ._runtime.recording import leaf


@leaf
def psa_mask(
    input: Tensor, psa_type: Int | str = 0, mask_H_: Int | None = None, mask_W_: Int | None = None
) -> Tensor:
    """Turn each pixel's mask over offsets into a matrix over pairs of pixels.

    Args:
        input: `(N, mask_H_ * mask_W_, H, W)`: for each pixel, a number per offset to another pixel.
        psa_type: 0 or `"collect"` puts the other pixel on axis 1; 1 or `"distribute"` the pixel itself.
        mask_H_: The mask's height. The default is `2 * H - 1`.
        mask_W_: The mask's width. The default is `2 * W - 1`.

    Returns:
        `(N, H * W, H, W)`, with 0 for the pairs that the mask does not cover.
    """
    matrix: Tensor = _ops.to_matrix(*_checks.arguments(input, psa_type, mask_H_, mask_W_))
    return matrix


@leaf
def psa_softmax(
    input: Tensor, psa_type: Int | str = 0, mask_H_: Int | None = None, mask_W_: Int | None = None
) -> Tensor:
    """Give `psa_mask(...).softmax(1)` without storing the logits. Uncovered pairs count as logit 0."""
    weights: Tensor = _ops.softmax(*_checks.arguments(input, psa_type, mask_H_, mask_W_))
    return weights


@leaf
def psa_attention(
    features: Tensor,
    input: Tensor,
    psa_type: Int | str = 0,
    mask_H_: Int | None = None,
    mask_W_: Int | None = None,
    *,
    softmax: bool = True,
    normalization_factor: float = 1.0,
) -> Tensor:
    """Mix the pixels of a feature map by point-wise attention.

    Args:
        features: `(N, C, H, W)`.
        input: As in `psa_mask`.
        psa_type: As in `psa_mask`.
        mask_H_: As in `psa_mask`.
        mask_W_: As in `psa_mask`.
        softmax: Whether the weights are those of `psa_softmax` or of `psa_mask`.
        normalization_factor: Divides the result.

    Returns:
        `(N, C, H, W)`.
    """
    input, *options = _checks.arguments(input, psa_type, mask_H_, mask_W_)
    features = checks.floating("features", features, ("N", "C", "H", "W"))
    if checks.under_autocast(features):  # the product will round the weights, but the logits stay as they are
        checks.same_device("features", features, "input", input)
    else:
        checks.floating("features", features, like=("input", input))
    expected = (input.shape[0], features.shape[1], *input.shape[2:])
    checks.shape("features", features, expected, "input's batch, height and width")
    weights = (_ops.softmax if checks.flag("softmax", softmax) else _ops.to_matrix)(input, *options)
    return mix(features, weights.flatten(2), normalization_factor)


def mix(features: Tensor, weights: Tensor, normalization_factor: float) -> Tensor:
    """Multiply `(N, C, H, W)` by `(N, HW, HW)`, and divide before rounding."""
    factor = checks.number("normalization_factor", normalization_factor)
    if factor == 0:
        raise ValueError("normalization_factor must not be 0")
    flat = features.flatten(2)
    if factor == 1:
        return torch.bmm(flat, weights).view(features.shape)
    return torch.baddbmm(flat.new_zeros(()), flat, weights, beta=0, alpha=1 / factor).view(features.shape)

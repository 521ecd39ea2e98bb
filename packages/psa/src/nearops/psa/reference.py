"""The operators in plain PyTorch. They define the results, and check nothing."""

import torch
from torch import Tensor

from ._runtime.softmax import softmax_and_lse


def psa_mask(
    input: Tensor, psa_type: int | str = 0, mask_H_: int | None = None, mask_W_: int | None = None
) -> Tensor:
    """Define `nearops.psa.psa_mask`."""
    batch, _, height, width = input.shape
    mask_h = 2 * height - 1 if mask_H_ is None else mask_H_
    mask_w = 2 * width - 1 if mask_W_ is None else mask_W_
    pixel = torch.arange(height * width, device=input.device)
    row = pixel // width
    column = pixel - row * width  # the ONNX exporter has no `%` by a size that may change
    i = row[:, None] - row + (mask_h - 1) // 2  # by (other, pixel)
    j = column[:, None] - column + (mask_w - 1) // 2
    covered = (i >= 0) & (i < mask_h) & (j >= 0) & (j < mask_w)
    channel = ((i * mask_w + j) * covered).expand(batch, -1, -1)
    matrix = input.flatten(2).gather(1, channel).masked_fill(~covered, 0)
    matrix = matrix.transpose(1, 2) if psa_type in (1, "distribute") else matrix
    return matrix.contiguous().view(batch, height * width, height, width)


def psa_softmax(
    input: Tensor, psa_type: int | str = 0, mask_H_: int | None = None, mask_W_: int | None = None
) -> Tensor:
    """Define `nearops.psa.psa_softmax`."""
    return softmax_and_lse(psa_mask(input, psa_type, mask_H_, mask_W_).permute(0, 2, 3, 1))[0].permute(
        0, 3, 1, 2
    )


def psa_attention(
    features: Tensor,
    input: Tensor,
    psa_type: int | str = 0,
    mask_H_: int | None = None,
    mask_W_: int | None = None,
    *,
    softmax: bool = True,
    normalization_factor: float = 1.0,
) -> Tensor:
    """Define `nearops.psa.psa_attention`."""
    weights = (psa_softmax if softmax else psa_mask)(input, psa_type, mask_H_, mask_W_)
    return (features.flatten(2) @ weights.flatten(2) / normalization_factor).view(features.shape)

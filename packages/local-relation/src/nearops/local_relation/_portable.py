"""The operator for ONNX. One gather fetches every tap, so a graph's size does not depend on the window."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ._runtime.derivatives import Call
from ._runtime.softmax import softmax_and_lse
from .reference import SIMILARITIES


def relation(call: Call) -> tuple[Tensor, None]:
    """Do the operator `relation`, in the prior's precision."""
    query, prior = call.query, call.prior
    (groups, kh, kw), (height, width) = prior.shape, call.key.shape[2:]

    def places(queries: int, size: int, stride: int, dilation: int) -> Tensor:
        centres = torch.arange(queries, device=query.device) * stride
        return centres[:, None] + (torch.arange(size, device=query.device) - size // 2) * dilation

    row = places(query.shape[2], kh, call.sy, call.dy)[:, None, :, None]
    column = places(query.shape[3], kw, call.sx, call.dx)[None, :, None, :]
    inside = ((row >= 0) & (row < height) & (column >= 0) & (column < width)).flatten(2)
    index = (row * width + column + 1).flatten(2) * inside  # pixel 0 will be a zero

    def by_group(x: Tensor) -> Tensor:
        return x.to(prior.dtype).reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])

    def gathered(x: Tensor) -> Tensor:
        """Give (batch, group, channel, row, column, tap)."""
        return F.pad(by_group(x).flatten(3), (1, 0))[:, :, :, index]

    logits = call.scale * SIMILARITIES[call.method](by_group(query).unsqueeze(5), gathered(call.key)).sum(2)
    if call.saliency is not None:
        logits = logits + query.shape[1] // groups * gathered(call.saliency).squeeze(2)
    weights, _ = softmax_and_lse(
        logits.masked_fill(~inside, call.pad_logit) + prior.flatten(1)[:, None, None]
    )
    return (weights.unsqueeze(2) * gathered(call.value)).sum(5).flatten(1, 2).to(query.dtype), None

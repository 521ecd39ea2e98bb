"""The softmax of the plain PyTorch definitions."""

import torch
from torch import Tensor


def softmax_and_lse(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Take a softmax over the last axis. A row of -inf gives zeros, -inf and finite derivatives."""
    empty = (logits == -torch.inf).all(-1, keepdim=True)
    shifted = logits.masked_fill(empty, 0)
    top = shifted.detach().amax(-1, keepdim=True)
    weights = (shifted - top).exp()
    total = weights.sum(-1, keepdim=True)
    lse = (top + total.log()).masked_fill(empty, -torch.inf)
    return (weights / total).masked_fill(empty, 0), lse.squeeze(-1)

"""The operator in plain PyTorch. It defines the result."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from . import _arguments
from ._runtime import checks
from ._runtime.softmax import softmax_and_lse

SIMILARITIES: dict[int, Callable[[Tensor, Tensor], Tensor]] = {
    -1: lambda q, k: torch.zeros_like(k),
    0: lambda q, k: q * k,
    1: lambda q, k: k,
    2: lambda q, k: -(q - k).abs(),
    3: lambda q, k: -(q - k).abs() / (q.abs() + k.abs() + 1),
    4: lambda q, k: -(q - k).square() / ((q * k).abs() + 1),
    5: lambda q, k: -(q - k).square(),
}


def _taps_along(
    x: Tensor, axis: int, queries: int, size: int, stride: int, dilation: int
) -> Iterator[Tensor]:
    """Give, for each tap of an axis that counts from the end, what lies under it; zeros outside the image."""
    if (queries - 1) * stride + (size - 1) * dilation < 4 * x.shape[
        axis
    ]:  # margins are cheap, and allow views
        behind, ahead = size // 2 * dilation, (size - 1) // 2 * dilation
        padded = F.pad(x, (0, 0) * (-1 - axis) + (behind, max(queries * stride + ahead - x.shape[axis], 0)))
        spans = (slice(i * dilation, i * dilation + queries * stride, stride) for i in range(size))
        return (padded[..., span] if axis == -1 else padded[..., span, :] for span in spans)
    padded, centres = F.pad(x, (0, 0) * (-1 - axis) + (1, 1)), torch.arange(queries, device=x.device) * stride
    places = (centres + (i - size // 2) * dilation for i in range(size))
    return (padded.index_select(axis, place.clamp(-1, x.shape[axis]) + 1) for place in places)


def relation(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    prior: Tensor,
    saliency: Tensor | None,
    sy: int,
    sx: int,
    dy: int,
    dx: int,
    scale: float,
    pad_logit: float,
    method: int,
) -> tuple[Tensor, Tensor]:
    """Give the output and the logits' log-sum-exp, from a saliency channel and a prior for each group."""
    (groups, kh, kw), (height, width) = prior.shape, query.shape[2:]

    def neighbours(x: Tensor) -> Iterator[Tensor]:
        """Give, for each tap, what lies under it for every query: (B, groups, channels, H, W)."""
        for rows in _taps_along(x.unflatten(1, (groups, x.shape[1] // groups)), -2, height, kh, sy, dy):
            yield from _taps_along(rows, -1, width, kw, sx, dx)

    depth = query.shape[1] // groups
    query = query.unflatten(1, (groups, depth))
    logits = scale * torch.stack([SIMILARITIES[method](query, k).sum(2) for k in neighbours(key)], -1)
    if saliency is not None:
        logits = logits + depth * torch.stack([s[:, :, 0] for s in neighbours(saliency)], -1)
    image = key.new_ones(1, groups, *key.shape[2:], dtype=torch.bool)
    inside = torch.stack([flag[:, :, 0] for flag in neighbours(image)], -1)
    weights, lse = softmax_and_lse(logits.masked_fill(~inside, pad_logit) + prior.flatten(1)[:, None, None])
    taps = weights.to(value.dtype).unbind(-1)
    terms = (w[:, :, None] * v for w, v in zip(taps, neighbours(value), strict=True))
    return sum(terms, next(terms)).flatten(1, 2), lse


def local_relation(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pos_weight: Tensor,
    kernel_size: checks.IntOrPair,
    groups: int,
    stride: checks.IntOrPair = 1,
    dilation: checks.IntOrPair = 1,
    scale: float = 1.0,
    no_define_value: float = -100.0,
    norm_method: int = 0,
    sim_method: int | str = 0,
    batch_step: int = 32,
) -> Tensor:
    """Define `nearops.local_relation.local_relation`."""
    method = _arguments.method_number("sim_method", sim_method)
    key, saliency = _arguments.split_saliency(key, query.shape[1], groups, method)
    prior = _arguments.prior_table(pos_weight, kernel_size, groups)
    steps = (*checks.pair("stride", stride), *checks.pair("dilation", dilation))
    return relation(query, key, value, prior, saliency, *steps, scale, no_define_value, method)[0]

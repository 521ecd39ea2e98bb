"""The operators in plain PyTorch. They define the results, and check nothing."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ._runtime import checks
from ._runtime.softmax import softmax_and_lse


class _Window:
    """The taps of every query, over maps whose leading axes are (batch, y, x)."""

    def __init__(
        self,
        queries: Sequence[int],
        size: tuple[int, int],
        dilation: tuple[int, int] = (1, 1),
        causal: bool = False,
        shift: bool = False,
    ) -> None:
        self.queries, self.size, self.dilation, self.shift = queries, size, dilation, shift
        area = size[0] * size[1]
        self.taps = [divmod(tap, size[1]) for tap in range(area // 2 + 1 if causal else area)]

    def positions(self, keys: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """Give each query's key positions along an axis, (queries, size), and their bias indices."""
        length, size, step = keys.shape[1 + axis], self.size[axis], self.dilation[axis]
        count = self.queries[1 + axis]
        centre = (torch.arange(count, device=keys.device) // (count // max(length, 1)))[:, None]
        offset = (torch.arange(size, device=keys.device) - size // 2).expand(count, size)
        if self.shift:
            on_lattice = (length - centre % step + step - 1) // step
            start = torch.minimum((centre // step - size // 2).clamp(min=0), on_lattice - size)
            offset = offset + size // 2 + start - centre // step
        return centre + step * offset, offset + (size - 1 if self.shift else size // 2)

    def inside(self, keys: Tensor) -> Tensor:
        """Tell which taps are inside the image: (H, W, taps)."""
        y, x = (self.positions(keys, axis)[0] for axis in (0, 1))
        y, x = (y >= 0) & (y < keys.shape[1]), (x >= 0) & (x < keys.shape[2])
        return (y[:, None, :, None] & x[None, :, None, :]).flatten(2)[..., : len(self.taps)]

    def bias(self, table: Tensor, keys: Tensor) -> Tensor:
        """Look up each tap's bias: (H, W, heads, taps)."""
        y, x = (self.positions(keys, axis)[1] for axis in (0, 1))
        found = table[:, y[:, None, :, None], x[None, :, None, :]]
        return found.flatten(3)[..., : len(self.taps)].permute(1, 2, 0, 3)

    def neighbours(self, keys: Tensor) -> Iterator[Tensor]:
        """Give, for each tap, what lies under it for every query; zeros outside the image."""
        ratios = [self.queries[axis] // max(keys.shape[axis], 1) for axis in range(3)]
        keys = keys.repeat_interleave(ratios[0], 0)
        if self.shift:
            y, x = (self.positions(keys, axis)[0] for axis in (0, 1))
            return (keys[:, y[:, i]][:, :, x[:, j]] for i, j in self.taps)
        keys = keys.repeat_interleave(ratios[1], 1).repeat_interleave(ratios[2], 2)
        (height, width), dy, dx = keys.shape[1:3], self.dilation[0] * ratios[1], self.dilation[1] * ratios[2]
        # An offset past the image's size finds only zeros, as one of that size does.
        rows = [max(min((i - self.size[0] // 2) * dy, height), -height) for i in range(self.size[0])]
        columns = [max(min((j - self.size[1] // 2) * dx, width), -width) for j in range(self.size[1])]
        padded = F.pad(keys, (0, 0) * (keys.dim() - 3) + (-columns[0], columns[-1], -rows[0], rows[-1]))
        return (
            padded.narrow(1, rows[i] - rows[0], height).narrow(2, columns[j] - columns[0], width)
            for i, j in self.taps
        )

    def scores(self, query: Tensor, key: Tensor) -> Tensor:
        """Take the dot product with each tap, along a new last axis."""
        return torch.stack([(query * neighbour).sum(-1) for neighbour in self.neighbours(key)], -1)

    def weighted_sum(self, weights: Tensor, value: Tensor) -> Tensor:
        """Sum the taps by the weights along the last axis."""
        terms = (w[..., None] * v for w, v in zip(weights.unbind(-1), self.neighbours(value), strict=True))
        return sum(terms, next(terms))


def f_similar(
    x_ori: Tensor, x_loc: Tensor, kH: int, kW: int, casual_mask: bool = False, *, fill: float = -10000.0
) -> Tensor:
    """Define `nearops.local_attention.f_similar`."""
    query, key = x_ori.permute(0, 2, 3, 1), x_loc.permute(0, 2, 3, 1)
    window = _Window(query.shape, (kH, kW), causal=casual_mask)
    return window.scores(query, key).masked_fill(~window.inside(key), fill)


def f_weighting(x_ori: Tensor, x_weight: Tensor, kH: int, kW: int, casual_mask: bool = False) -> Tensor:
    """Define `nearops.local_attention.f_weighting`."""
    value = x_ori.permute(0, 2, 3, 1)
    window = _Window(x_weight.shape, (kH, kW), causal=casual_mask)
    return window.weighted_sum(x_weight.masked_fill(~window.inside(value), 0), value).permute(0, 3, 1, 2)


def local_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: checks.IntOrPair,
    *,
    dilation: checks.IntOrPair = 1,
    causal: bool = False,
    border: str = "mask",
    bias: Tensor | None = None,
    scale: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Define `nearops.local_attention.local_attention`."""
    size, step = checks.pair("kernel_size", kernel_size), checks.pair("dilation", dilation)
    window = _Window(query.shape, size, step, causal, border == "shift")
    key, value = (x.repeat_interleave(query.shape[3] // x.shape[3], 3) for x in (key, value))
    outside = ~window.inside(key)[:, :, None]
    logits = window.scores(query, key) * (query.shape[4] ** -0.5 if scale is None else scale)
    logits = logits.masked_fill(outside, 0)
    if bias is not None:
        logits = logits + window.bias(bias, key)
    if border == "mask":
        logits = logits.masked_fill(outside, -torch.inf)
    weights, lse = softmax_and_lse(logits)
    out = window.weighted_sum(weights.to(value.dtype), value)
    return (out, lse.to(checks.accumulator(out.dtype))) if return_lse else out


def merge_attention(
    outputs: Sequence[Tensor], lses: Sequence[Tensor], *, return_lse: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """Define `nearops.local_attention.merge_attention`."""
    weights, lse = softmax_and_lse(torch.stack(list(lses), -1))
    out = (torch.stack(list(outputs), -1) * weights[..., None, :].to(outputs[0].dtype)).sum(-1)
    return (out, lse.to(checks.accumulator(out.dtype))) if return_lse else out

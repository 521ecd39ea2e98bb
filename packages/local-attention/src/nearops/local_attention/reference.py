"""The operators in plain PyTorch. They define the results, and check nothing."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from . import _window
from ._runtime import checks
from ._runtime.softmax import softmax_and_lse
from ._window import CAUSAL, SHIFT, WRAP, ZERO, Borders, Ints


class _Axis:
    """One axis of a window. Its tensors have a row for each query, and a column for each tap."""

    def __init__(self, query: Tensor, key: Tensor, window: _window.Window, axis: int) -> None:
        self.dim, keys = 1 + axis, key.shape[1 + axis]
        self.size, stride, self.dilation, border = (option[axis] for option in window)
        self.ratio = query.shape[self.dim] // max(keys, 1)
        self.slides = stride == 1 and border <= ZERO

        centre = torch.arange(query.shape[self.dim], device=key.device)[:, None] // max(self.ratio, 1)
        place = centre // self.dilation  # among the `count` keys that lie whole dilations away
        count = (keys - centre % self.dilation + self.dilation - 1) // self.dilation
        lead = torch.minimum(
            place // stride * stride + (stride - 1 if border == CAUSAL else stride // 2), count - 1
        )
        first = (lead - self.size + 1).clamp(min=0) if border == CAUSAL else lead - self.size // 2
        if border == SHIFT:
            first = torch.minimum(first.clamp(min=0), count - self.size)
        offset = first + torch.arange(self.size, device=key.device) - place
        position = centre + self.dilation * offset
        if border == WRAP:
            position = position % torch.full_like(centre, 1).mul(keys).clamp(min=1)  # ONNX needs a tensor

        self.has_key = offset <= 0 if border == CAUSAL else (position >= 0) & (position < keys)
        self.counts = torch.ones_like(self.has_key) if border == ZERO else self.has_key
        self.position = position.where(self.has_key, keys)
        entries = window.bias_sizes()[axis]
        self.bias_index = offset.clamp(max=0) + self.size - 1 if border == CAUSAL else offset + entries // 2

    def neighbours(self, keys: Tensor) -> Iterator[Tensor]:
        """Give, for each tap, what lies under it for every query; zeros where it has no key."""
        later_axes = (0, 0) * (keys.dim() - 1 - self.dim)
        if not self.slides:
            padded = F.pad(keys, (*later_axes, 0, 1))
            return (padded.index_select(self.dim, position) for position in self.position.unbind(1))
        keys = keys if self.ratio == 1 else keys.repeat_interleave(self.ratio, self.dim)
        length, step = keys.shape[self.dim], self.dilation * self.ratio
        # An offset past the axis's length finds only zeros, as one of that length does.
        offsets = [max(min((i - self.size // 2) * step, length), -length) for i in range(self.size)]
        padded = F.pad(keys, (*later_axes, -offsets[0], offsets[-1]))
        return (padded.narrow(self.dim, offset - offsets[0], length) for offset in offsets)


class Taps:
    """The taps of every query, over maps of shape (batch, *axes, head, channel)."""

    def __init__(self, query: Tensor, key: Tensor, window: _window.Window, halved: bool = False) -> None:
        self.axes = [_Axis(query, key, window, axis) for axis in range(len(window.size))]
        self.batch, self.heads = query.shape[0], query.shape[-2]
        self.count = window.taps() // 2 + 1 if halved else window.taps()
        self.has_key, self.counts = (
            self.in_order(functools.reduce(torch.logical_and, self.crossed(name))).unsqueeze(-2)
            for name in ("has_key", "counts")
        )

    def crossed(self, name: str) -> list[Tensor]:
        """Give a table of each axis, shaped to broadcast to (*queries, *taps)."""
        rank = len(self.axes)
        tables = [getattr(axis, name) for axis in self.axes]
        return [
            x.reshape([x.shape[i // rank] if i % rank == axis else 1 for i in range(2 * rank)])
            for axis, x in enumerate(tables)
        ]

    def in_order(self, table: Tensor) -> Tensor:
        """Put the taps of such a table along one axis, in reading order."""
        return table.flatten(-len(self.axes))[..., : self.count]

    def bias(self, table: Tensor) -> Tensor:
        """Look up each tap's bias: (*axes, head, tap)."""
        per_tap = table.movedim(0, table.dim() - 1)[tuple(self.crossed("bias_index"))]
        ordered = self.in_order(per_tap.movedim(per_tap.dim() - 1, 0))
        return ordered.movedim(0, ordered.dim() - 2)

    def neighbours(self, keys: Tensor) -> Iterator[Tensor]:
        """Give, for each tap in reading order, what lies under it for every query."""
        for dim, size in ((0, self.batch), (-2, self.heads)):
            keys = keys.repeat_interleave(size // max(keys.shape[dim], 1), dim)
        found: Iterator[Tensor] = iter([keys])
        for axis in self.axes:
            found = itertools.chain.from_iterable(map(axis.neighbours, found))
        return itertools.islice(found, self.count)

    def dots(self, query: Tensor, key: Tensor) -> Tensor:
        """Give each tap's dot product, along the last axis."""
        return torch.stack([(query * neighbour).sum(-1) for neighbour in self.neighbours(key)], -1)

    def scores(self, query: Tensor, key: Tensor, bias: Tensor | None, scale: float, fill: float) -> Tensor:
        """Give each tap's logit along the last axis, or `fill` if it is left out."""
        logits = (self.dots(query, key) * scale).masked_fill(~self.has_key, 0)
        return (logits if bias is None else logits + self.bias(bias)).masked_fill(~self.counts, fill)

    def weighted_sum(self, weights: Tensor, value: Tensor) -> Tensor:
        """Sum the taps by the weights along the last axis."""
        terms = (w[..., None] * v for w, v in zip(weights.unbind(-1), self.neighbours(value), strict=True))
        return sum(terms, next(terms))


def _image_taps(query: Tensor, key: Tensor, kH: int, kW: int, halved: bool) -> Taps:
    return Taps(query, key, _window.take(2, (kH, kW), 1, 1, "mask"), halved)


def f_similar(
    x_ori: Tensor, x_loc: Tensor, kH: int, kW: int, casual_mask: bool = False, *, fill: float = -10000.0
) -> Tensor:
    """Define `nearops.local_attention.f_similar`."""
    query, key = (x.permute(0, 2, 3, 1).unsqueeze(3) for x in (x_ori, x_loc))
    return _image_taps(query, key, kH, kW, casual_mask).scores(query, key, None, 1.0, fill).squeeze(3)


def f_weighting(x_ori: Tensor, x_weight: Tensor, kH: int, kW: int, casual_mask: bool = False) -> Tensor:
    """Define `nearops.local_attention.f_weighting`."""
    weights, value = x_weight.unsqueeze(3), x_ori.permute(0, 2, 3, 1).unsqueeze(3)
    taps = _image_taps(weights, value, kH, kW, casual_mask)
    return taps.weighted_sum(weights.masked_fill(~taps.has_key, 0), value).squeeze(3).permute(0, 3, 1, 2)


def scores_with_fill(
    query: Tensor, key: Tensor, window: _window.Window, bias: Tensor | None, scale: float, fill: float
) -> Tensor:
    """Define `window_scores`, with any score for a tap that is left out."""
    return Taps(query, key, window).scores(query, key, bias, scale, fill).to(query.dtype)


def window_scores(
    query: Tensor,
    key: Tensor,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    dilation: Ints = 1,
    border: Borders = "mask",
    bias: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """Define `nearops.local_attention.window_scores`."""
    window = _window.take(query.dim() - 3, kernel_size, stride, dilation, border)
    return scores_with_fill(query, key, window, bias, scale, -torch.inf)


def window_sum(
    weights: Tensor,
    value: Tensor,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    dilation: Ints = 1,
    border: Borders = "mask",
) -> Tensor:
    """Define `nearops.local_attention.window_sum`."""
    taps = Taps(weights, value, _window.take(value.dim() - 3, kernel_size, stride, dilation, border))
    return taps.weighted_sum(weights.masked_fill(~taps.has_key, 0), value)


def local_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    dilation: Ints = 1,
    causal: bool = False,
    border: Borders = "mask",
    bias: Tensor | None = None,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    extra_key: Tensor | None = None,
    extra_value: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Define `nearops.local_attention.local_attention`."""
    rank = query.dim() - 3
    taps = Taps(query, key, _window.take(rank, kernel_size, stride, dilation, border), causal)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if key_mask is not None:
        masked = ~key_mask[..., None, None]
        key, value = key.masked_fill(masked, 0), value.masked_fill(masked, 0)
    logits = taps.scores(query, key, bias, scale, -torch.inf)
    if key_mask is not None:
        logits = logits.masked_fill(torch.cat(list(taps.neighbours(masked)), -1), -torch.inf)
    if extra_key is not None:
        logits = torch.cat(
            [logits, (query.unsqueeze(-2) * _for_each_query(extra_key, query)).sum(-1) * scale], -1
        )
    weights, lse = softmax_and_lse(logits)
    weights = weights.to(value.dtype)
    out = taps.weighted_sum(weights[..., : taps.count], value)
    if extra_value is not None:
        out = out + (weights[..., taps.count :, None] * _for_each_query(extra_value, query)).sum(-2)
    return (out, lse.to(checks.accumulator(out.dtype))) if return_lse else out


def _for_each_query(tokens: Tensor, query: Tensor) -> Tensor:
    """Shape extra tokens to broadcast to (batch, *axes, head, token, channel)."""
    for dim in (0, -2):
        tokens = tokens.repeat_interleave(query.shape[dim] // max(tokens.shape[dim], 1), dim)
    return tokens.transpose(1, 2)[(slice(None), *[None] * (query.dim() - 3))]


def merge_attention(
    outputs: Sequence[Tensor], lses: Sequence[Tensor], *, return_lse: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """Define `nearops.local_attention.merge_attention`."""
    weights, lse = softmax_and_lse(torch.stack(list(lses), -1))
    out = (torch.stack(list(outputs), -1) * weights[..., None, :].to(outputs[0].dtype)).sum(-1)
    return (out, lse.to(checks.accumulator(out.dtype))) if return_lse else out

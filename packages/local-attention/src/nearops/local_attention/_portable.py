"""The window operators for ONNX. One gather fetches every tap, so a graph does not grow with the window."""

import torch
from torch import Tensor
from torch.nn import functional as F

from . import reference
from ._runtime.checks import accumulator
from ._runtime.recording import is_tracing
from ._runtime.softmax import softmax_and_lse
from ._window import Window


class Gathered(reference.Taps):
    """The taps of the definition, all at once. Tensors within are (batch, head, query, ...)."""

    def __init__(self, query: Tensor, key: Tensor, window: Window, halved: bool = False) -> None:
        super().__init__(query, key, window, halved)
        self.sizes = query.shape[1:-2]
        place, *later = self.crossed("position")
        for position, length in zip(later, key.shape[2:-2], strict=True):
            place = place * length + position
        # Key 0 will be a row of zeros, for the taps that have no key.
        self.index = ((self.in_order(place) + 1) * self.has_key.squeeze(-2)).flatten(0, -2)

    def shared(self, keys: Tensor) -> Tensor:
        """Give (batch, head, key, channel), with the queries' batch and heads."""
        rows = keys.flatten(1, -3).transpose(1, 2)
        for dim, size in enumerate((self.batch, self.heads)):
            if rows.shape[dim] != size or is_tracing():
                rows = rows.index_select(
                    dim, torch.arange(size, device=rows.device) // (size // rows.shape[dim])
                )
        return rows

    def gathered(self, keys: Tensor) -> Tensor:
        """Give (batch, head, query, tap, channel)."""
        return F.pad(self.shared(keys), (0, 0, 1, 0))[:, :, self.index]

    def as_map(self, rows: Tensor) -> Tensor:
        """Turn (batch, head, query, channel) into (batch, *axes, head, channel)."""
        return rows.transpose(1, 2).reshape(self.batch, *self.sizes, self.heads, rows.shape[3])

    def dots(self, query: Tensor, key: Tensor) -> Tensor:
        """Give each tap's dot product."""
        return self.as_map((self.gathered(key) @ _rows(query).unsqueeze(4)).squeeze(4))

    def weighted_sum(self, weights: Tensor, value: Tensor) -> Tensor:
        """Sum the taps that have a key."""
        weights = _rows(weights.masked_fill(~self.has_key, 0))
        return self.as_map((weights.unsqueeze(3) @ self.gathered(value)).squeeze(3))


def _rows(x: Tensor) -> Tensor:
    return x.flatten(1, -3).transpose(1, 2)


def similar(fine: Tensor, coarse: Tensor, window: Window, halved: bool, fill: float) -> Tensor:
    """Do the operator `similar`."""
    query, key = (x.permute(0, 2, 3, 1).unsqueeze(3) for x in (fine, coarse))
    return Gathered(query, key, window, halved).scores(query, key, None, 1.0, fill).squeeze(3)


def weighting(taps: Tensor, coarse: Tensor, window: Window, halved: bool) -> Tensor:
    """Do the operator `weighting`."""
    weights, value = taps.unsqueeze(3), coarse.permute(0, 2, 3, 1).unsqueeze(3)
    return (
        Gathered(weights, value, window, halved).weighted_sum(weights, value).squeeze(3).permute(0, 3, 1, 2)
    )


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    window: Window,
    halved: bool,
    scale: float,
    extra_key: Tensor | None = None,
    extra_value: Tensor | None = None,
    key_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Do the fused operators, in float32 or better."""
    dtype, wide = query.dtype, accumulator(query.dtype)
    query, key, value = (x.to(wide) for x in (query, key, value))
    taps = Gathered(query, key, window, halved)
    logits = taps.scores(query, key, bias, scale, -torch.inf)
    if key_mask is not None:
        masked = ~key_mask.unsqueeze(-1).unsqueeze(-1)
        value = value.masked_fill(masked, 0)
        logits = logits.masked_fill(taps.as_map(taps.gathered(masked.to(wide)).squeeze(4)) > 0, -torch.inf)
    if extra_key is not None:
        more = _rows(query) @ taps.shared(extra_key.to(wide)).transpose(2, 3)
        logits = torch.cat([logits, taps.as_map(more * scale)], -1)
    weights, lse = softmax_and_lse(logits)
    out = taps.weighted_sum(weights[..., : taps.count], value)
    if extra_value is not None:
        out = out + taps.as_map(_rows(weights[..., taps.count :]) @ taps.shared(extra_value.to(wide)))
    return out.to(dtype), lse

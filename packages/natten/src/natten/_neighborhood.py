"""NATTEN's neighbourhoods as nearops's windows, for any number of axes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._nearops import local_attention, window_scores, window_sum
from .utils import check_all_args, integers


class Neighborhood(NamedTuple):
    """An entry for each axis."""

    kernel_size: tuple[int, ...]
    dilation: tuple[int, ...]
    is_causal: tuple[bool, ...]
    stride: tuple[int, ...]

    def window(self) -> dict[str, Any]:
        """Give the keywords of nearops's functions."""
        border = ["causal" if causal else "shift" for causal in self.is_causal]
        return {
            "kernel_size": self.kernel_size,
            "stride": self.stride,
            "dilation": self.dilation,
            "border": border,
        }

    def check_bias(self, has_bias: bool) -> None:
        """Refuse a bias where NATTEN gives it no meaning."""
        if has_bias and any(self.is_causal):
            raise ValueError(f"rpb is undefined on a causal axis, got is_causal={self.is_causal}")

    def check_maps(self, heads_first: bool, **maps: Tensor) -> None:
        """Check that tensors have one batch and the same axes, and that those hold the neighbourhood."""
        rank = len(self.kernel_size)
        layout, first_axis = ("B, heads, *S", 2) if heads_first else ("B, *S, heads", 1)
        sizes = {}
        for name, x in maps.items():
            if not isinstance(x, Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
            if x.ndim != rank + 3:
                raise ValueError(
                    f"{name} must have shape ({layout}, channels) with {rank} axes in S, got {tuple(x.shape)}"
                )
            sizes[name] = (x.shape[0], *x.shape[first_axis : first_axis + rank])
        (first_name, first), (second_name, second) = sizes.items()
        if first != second:
            raise ValueError(f"{second_name} must have {first_name}'s batch and axes, {first}, got {second}")
        for axis, (size, dilation) in enumerate(zip(self.kernel_size, self.dilation, strict=True)):
            if size * dilation > first[1 + axis]:
                raise ValueError(
                    f"kernel_size * dilation must be within {first_name}'s length, {first[1 + axis]},"
                    f" got {size} * {dilation} on axis {axis}"
                )


def take(
    rank: int, kernel_size: Any, dilation: Any, is_causal: Any = None, stride: Any = None
) -> Neighborhood:
    """Take a neighbourhood's options as people give them."""
    sizes, dilations, causal = check_all_args(rank, kernel_size, dilation, is_causal)
    strides = integers("stride", 1 if stride is None else stride, rank)
    for axis in range(rank):
        if strides[axis] > sizes[axis]:
            raise ValueError(
                f"stride must be at most kernel_size, {sizes[axis]}, got {strides[axis]} on axis {axis}"
            )
    return Neighborhood(sizes, dilations, causal, strides)


def refuse_ambiguous(positional: Sequence[Any], rank: int) -> None:
    """Check the positional arguments after `kernel_size`, whose order NATTEN changed."""
    if not positional:
        return
    first = positional[0]
    if len(positional) > 1 or (first is not None and integers("dilation", first, rank) != (1,) * rank):
        raise TypeError(
            "after kernel_size comes dilation up to NATTEN 0.17, and stride from 0.20, so the positional"
            f" arguments {tuple(positional)!r} are ambiguous: pass them by keyword,"
            " as dilation=... or stride=..."
        )


def fused(
    neighborhood: Neighborhood,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rpb: Tensor | None = None,
    scale: float | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Give the output and the log-sum-exp, for tensors with their heads last."""
    neighborhood.check_maps(False, query=query, key=key)
    neighborhood.check_bias(rpb is not None)
    if (additional_keys is None) != (additional_values is None):
        raise ValueError("additional_keys and additional_values must come together, got only one")
    out, lse = local_attention(
        query,
        key,
        value,
        **neighborhood.window(),
        bias=rpb,
        scale=scale or None,
        extra_key=additional_keys,
        extra_value=additional_values,
        return_lse=True,
    )
    return out.contiguous(), lse


def qk(
    neighborhood: Neighborhood,
    query: Tensor,
    key: Tensor,
    rpb: Tensor | None = None,
    additional_keys: Tensor | None = None,
) -> Tensor:
    """Give the scores, for tensors with their heads first."""
    neighborhood.check_maps(True, query=query, key=key)
    neighborhood.check_bias(rpb is not None)
    query = query.contiguous()  # so that the scores, which are larger, come out so
    heads = query.dim() - 2  # the ONNX exporter that traces moves no axis counted from the end
    scores = window_scores(
        query.movedim(1, heads), key.movedim(1, heads), **neighborhood.window(), bias=rpb
    ).movedim(heads, 1)
    if additional_keys is None:
        return scores.contiguous()
    _check_tokens("additional_keys", additional_keys, key)
    more = query.flatten(2, -2) @ additional_keys.transpose(-2, -1)
    return torch.cat([scores, more.reshape(*query.shape[:-1], more.shape[-1])], -1).contiguous()


def av(
    neighborhood: Neighborhood, attn: Tensor, value: Tensor, additional_values: Tensor | None = None
) -> Tensor:
    """Give the weighted sums, for tensors with their heads first."""
    neighborhood.check_maps(True, attn=attn, value=value)
    taps, tokens = math.prod(neighborhood.kernel_size), 0
    if additional_values is not None:
        _check_tokens("additional_values", additional_values, value)
        tokens = additional_values.shape[2]
    if attn.shape[-1] != taps + tokens:
        raise ValueError(
            f"attn must have {taps} weights for the neighbourhood and {tokens} for additional_values,"
            f" got {attn.shape[-1]}"
        )
    near = attn if additional_values is None else attn[..., :taps]
    heads = value.dim() - 2
    out = window_sum(near.movedim(1, heads), value.movedim(1, heads), **neighborhood.window()).movedim(
        heads, 1
    )
    if additional_values is not None:
        out = out + (attn[..., taps:].flatten(2, -2) @ additional_values).reshape(out.shape)
    return out.contiguous()


def _check_tokens(name: str, tokens: Tensor, like: Tensor) -> None:
    if not isinstance(tokens, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tokens).__name__}")
    if tokens.ndim != 4 or tokens.shape[:2] != like.shape[:2] or tokens.shape[3] != like.shape[-1]:
        raise ValueError(
            f"{name} must have shape ({like.shape[0]}, {like.shape[1]}, X, {like.shape[-1]}),"
            f" got {tuple(tokens.shape)}"
        )

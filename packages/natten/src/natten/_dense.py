"""Attention of every query to every key, on tensors of shape (B, L, heads, channels)."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ._nearops import local_attention

_CAUSAL_BLOCK = 256


def check(query: Tensor, key: Tensor, value: Tensor) -> None:
    """Check what torch's own attention would broadcast, or refuse in other words."""
    for name, x in {"query": query, "key": key, "value": value}.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if x.ndim != 4:
            raise ValueError(f"{name} must have shape (B, L, heads, channels), got {tuple(x.shape)}")
    (batch, _, heads, depth), (key_batch, _, key_heads, key_depth) = query.shape, key.shape
    if (key_batch, key_depth) != (batch, depth) or key_heads == 0 or heads % key_heads:
        raise ValueError(
            f"key must have query's batch and channels, and heads that divide its: got {tuple(key.shape)}"
            f" for {tuple(query.shape)}"
        )
    if value.shape[:3] != key.shape[:3]:
        raise ValueError(
            f"value must have key's shape but for the last size, {tuple(key.shape)}, got {tuple(value.shape)}"
        )


def output(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float | None) -> tuple[Tensor]:
    """Give the output alone, by torch's kernels."""
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    out = F.scaled_dot_product_attention(
        query, key, value, is_causal=causal, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )
    return (out.transpose(1, 2).contiguous(),)


def output_and_lse(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float | None
) -> tuple[Tensor, ...]:
    """Give the log-sum-exp too, which torch keeps to itself. The keys go in as a window's extra tokens."""

    def attend(rows: slice, seen_by_all: int, diagonal: bool) -> tuple[Tensor, Tensor]:
        queries = query[:, rows]
        shape = (*queries.shape[:2], key.shape[2])
        near = [x[:, rows] if diagonal else x.new_zeros(x.shape[3]).expand(*shape, -1) for x in (key, value)]
        return local_attention(
            queries,
            near[0],
            near[1],
            queries.shape[1] if diagonal else 1,
            border="causal",
            scale=scale,
            key_mask=None if diagonal else key.new_zeros((), dtype=torch.bool).expand(shape[:2]),
            extra_key=key[:, :seen_by_all],
            extra_value=value[:, :seen_by_all],
            return_lse=True,
        )

    triangle = min(query.shape[1], key.shape[1]) if causal else 0
    blocks = [
        attend(slice(i, min(i + _CAUSAL_BLOCK, triangle)), i, True) for i in range(0, triangle, _CAUSAL_BLOCK)
    ]
    if triangle < query.shape[1] or not blocks:
        blocks.append(attend(slice(triangle, None), key.shape[1], False))
    return joined(blocks)


def joined(parts: Sequence[Sequence[Tensor]]) -> tuple[Tensor, ...]:
    """Join the results of consecutive queries."""
    return tuple(
        same[0].contiguous() if len(same) == 1 else torch.cat(same, 1) for same in zip(*parts, strict=True)
    )


def sequences(name: str, x: Tensor, lengths: Tensor | None, ends: Tensor | None) -> list[Tensor]:
    """Cut a packed batch up. `name` is Q or KV. Rows after the last sequence form one more."""
    if ends is not None:
        bounds = torch.as_tensor(ends).tolist()
    elif lengths is not None:
        bounds = [0, *itertools.accumulate(torch.as_tensor(lengths).tolist())]
    else:
        raise ValueError(f"packed sequences need seqlens_{name} or cumulative_seqlen_{name} too")
    if x.shape[0] != 1:
        raise ValueError(f"packed sequences need a batch of 1, got {x.shape[0]}")
    sizes = [end - begin for begin, end in itertools.pairwise([*bounds, x.shape[1]])]
    if bounds[:1] != [0] or min(sizes) < 0:
        raise ValueError(
            f"the sequences of {name} must run from 0 to at most {x.shape[1]}, in order, got {bounds}"
        )
    return list(x.split(sizes, 1))

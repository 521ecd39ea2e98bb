"""Window attention as masked dense attention, for windows too large for the reference's loop over taps."""

import functools
import itertools

import torch
from torch.utils.checkpoint import checkpoint

from .cases import per_axis

# The queries of a block along each axis, by the number of axes.
BLOCKS = {1: (1024,), 2: (32, 32), 3: (16, 8, 16)}


def sees(query, key, side, size, stride, border):
    """Along one axis, with no dilation. A causal axis must have no stride."""
    lead = query if stride == 1 else (query // stride * stride + stride // 2).clamp(max=side - 1)
    first = lead - (size - 1 if border == "causal" else size // 2)
    tap = key - (first.clamp(0, side - size) if border == "shift" else first)
    return (tap + side) % side < size if border == "wrap" else (tap >= 0) & (tap < size)


def attend(q, k, v, masks):
    mask = functools.reduce(torch.kron, masks)
    logits = torch.einsum("bqhc,bkhc->bhqk", q.flatten(1, -3), k.flatten(1, -3)) / q.shape[-1] ** 0.5
    weights = logits.masked_fill(~mask, -torch.inf).softmax(-1)
    return torch.einsum("bhqk,bkhc->bqhc", weights, v.flatten(1, -3)).unflatten(1, q.shape[1:-2])


def by_blocks(q, k, v, kernel_size, stride=1, border="mask"):
    """Each block of queries attends to the box of keys that it reaches."""
    sides = q.shape[1:-2]
    options = (per_axis(option, len(sides)) for option in (kernel_size, stride, border))
    axes = []
    for block, side, *window in zip(BLOCKS[len(sides)], sides, *options, strict=True):
        places, parts = torch.arange(side), []
        for first in range(0, side, block):
            mask = sees(places[first : first + block, None], places, side, *window)
            reached = places[mask.any(0)].tolist()
            keys = slice(reached[0], reached[-1] + 1)
            parts.append((slice(first, first + block), keys, mask[:, keys].contiguous().to(q.device)))
        axes.append(parts)
    out = q.new_empty(*q.shape[:-1], v.shape[-1])
    for parts in itertools.product(*axes):
        queries, keys, masks = zip(*parts, strict=True)
        queries, keys = (slice(None), *queries), (slice(None), *keys)
        out[queries] = checkpoint(attend, q[queries], k[keys], v[keys], masks, use_reentrant=False)
    return out

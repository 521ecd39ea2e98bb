"""Other kernels for windows, as peers of the benchmark rows."""

import functools
import importlib.metadata
import math

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.benchmarks.row import compiled

from .blocks import sees
from .cases import per_axis

# The tokens of a tile, by the number of axes. FlexAttention skips whole blocks, so they should lie close.
TILES = {1: (128,), 2: (8, 8), 3: (2, 8, 8)}


def block_mask(near, tokens, block):
    """What create_block_mask() gives. That needs much memory, or else a long compilation."""
    from torch.nn.attention.flex_attention import BlockMask

    blocks = tokens.view(-1, block)
    pairs = torch.stack([near(0, 0, queries[:, None, None], blocks).sum((0, 2)) for queries in blocks])
    lists = []
    for chosen in ((pairs > 0) & (pairs < block**2), pairs == block**2):
        marks = chosen[None, None].int()
        lists += [marks.sum(3).int(), marks.argsort(dim=3, descending=True, stable=True).int()]
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=block, mask_mod=near)


def flex(inputs, size, block, border="mask", stride=1):
    """FlexAttention, with the tokens put in tiles beforehand. Its mask finds positions by division."""
    from torch.nn.attention.flex_attention import flex_attention

    sides = inputs[0].shape[1:-2]
    rank = len(sides)
    tile = [math.gcd(part, side) for part, side in zip(TILES[rank], sides, strict=True)]
    counts = [side // part for side, part in zip(sides, tile, strict=True)]
    axes = list(zip(sides, *(per_axis(option, rank) for option in (size, stride, border)), strict=True))

    def position(token):
        outer, inner = token // math.prod(tile), token % math.prod(tile)
        return [
            outer // math.prod(counts[i + 1 :]) % counts[i] * tile[i]
            + inner // math.prod(tile[i + 1 :]) % tile[i]
            for i in range(rank)
        ]

    def near(batch, head, query, key):
        pairs = zip(position(query), position(key), axes, strict=True)
        return functools.reduce(torch.logical_and, [sees(q, k, *axis) for q, k, axis in pairs])

    tokens = torch.arange(math.prod(sides), device="cuda")
    mask = block_mask(near, tokens, block)
    tiles = dict.fromkeys(["BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"], 64)
    attend = functools.partial(flex_attention, block_mask=mask, kernel_options=tiles if block == 64 else None)
    order = (slice(None), *position(tokens))
    return compiled(attend)(), [tensor[order].transpose(1, 2).contiguous() for tensor in inputs]


def flash_attention(size):
    """Torch's own FlashAttention-2, on a causal line."""

    def attend(q, k, v):
        lengths = None, None, q.shape[1], k.shape[1]
        window = {"window_size_left": size - 1, "window_size_right": 0}
        return torch.ops.aten._flash_attention_forward(q, k, v, *lengths, 0.0, True, False, **window)[0]

    return attend


def dense_attention(inputs, taps):
    """Dense attention by cuDNN, with the same arithmetic: as many queries, and `taps` keys for each."""
    heads, depth = inputs[0].shape[-2:]
    tokens = inputs[0].numel() // (heads * depth)
    length = math.gcd(tokens, 8192)
    count = tokens // length
    shapes = [(count, heads, size, depth) for size in (length, taps, taps)]

    def attend(q, k, v):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v)

    return attend, [torch.randn(shape, device="cuda", dtype=inputs[0].dtype) for shape in shapes]


def natten(size):
    if importlib.metadata.version("natten").endswith("+nearops"):
        raise ImportError("the natten that is installed is our own stand-in")
    from natten import na2d

    return functools.partial(na2d, kernel_size=size)

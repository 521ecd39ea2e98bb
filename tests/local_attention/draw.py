"""A random draw of windows, which looks for shapes that are far slower than their floor."""

import math
import random
import statistics

import torch

from nearops.local_attention import local_attention
from tests.benchmarks.row import Row, Workload, randn

from .cases import bias_sizes

DEPTHS = [12, 16, 20, 32, 48, 64, 72, 96, 128, 160, 256]
# By the number of axes.
SIZES = {1: (5, 1024), 2: (3, 49), 3: (3, 11)}
SIDES = {1: (1000, 30000), 2: (28, 200), 3: (8, 32)}


def floor_ms(shape, dtype, taps):
    """On an H100: four tensors at 3.0 TB/s, or the products, in which a head counts as at least 32."""
    operations = 4 * taps * math.prod(shape[:-1]) * max(shape[-1], 32)
    rate = 50e9 if dtype == torch.float32 else 600e9
    return max(4 * math.prod(shape) * dtype.itemsize / 3e9, operations / rate)


def workload(shape, dtype, has_bias, size, **window):
    def attend(q, k, v, bias=None):
        return local_attention(q, k, v, size, bias=bias, **window)

    def in_float64(*inputs):  # on the general kernels, as the reference would fill the card
        return attend(*(x.double() for x in inputs)).float()

    def make(device):
        inputs = randn(device, dtype, *[shape] * 3)
        inputs += [
            torch.randn(shape[-2], *bias_sizes(len(shape) - 3, size, **window), device=device)
        ] * has_bias
        return Workload(inputs, attend, in_float64, batched=(0, 1, 2), time_plain=False)

    return make


def random_windows(seed, count=60):
    draw, rows = random.Random(seed), []
    for number in range(count):
        rank, dtype = draw.randint(1, 3), draw.choice([torch.float32, torch.float16, torch.bfloat16])
        heads, depth, size = draw.randint(1, 12), draw.choice(DEPTHS), draw.randint(*SIZES[rank])
        dilation, border = draw.choice([1, 2, 4]), draw.choice(["mask", "zero", "shift", "wrap", "causal"])
        has_bias = draw.random() < 0.5
        sample = (*(max(draw.randint(*SIDES[rank]), size * dilation) for _ in range(rank)), heads, depth)
        shape = (max(round(2**24 / math.prod(sample)), 1), *sample)
        words = f"{dtype} {shape}, window {size}, dilation {dilation}, {border}" + ", bias" * has_bias
        make = workload(shape, dtype, has_bias, size, dilation=dilation, border=border)
        rows.append(Row(f"W-{number}", words, make, floor=floor_ms(shape, dtype, size**rank)))
    return rows


def slowdown(result):
    return result["ours"]["ms"][1] / (3.5 * result["floor"] + 0.02)


def summary(results):
    found = sorted(map(slowdown, results))
    return (
        f"slowdowns of {len(found)} windows: median {statistics.median(found):.1f} (bound 4), "
        f"{sum(x <= 8 for x in found)} at most 8 (bound: nine in ten), largest {found[-1]:.1f} (bound 16); "
        f"{sum(result['general'] for result in results)} on a general kernel (bound 0)"
    )

import functools

import torch
from torch.nn import functional as F

from nearops.local_relation import local_relation, reference
from tests.benchmarks.row import Row, Workload, compiled, randn


def unfold_relation(query, key, value, pos_weight, kernel_size, groups, stride, scale, sim_method):
    def windows(x, groups=groups):
        padded = F.pad(x, [kernel_size // 2] * 4).unflatten(1, (groups, -1))
        return padded.unfold(3, kernel_size, stride).unfold(4, kernel_size, stride)

    q = query.unflatten(1, (groups, -1))[..., None, None]
    logits = scale * reference.SIMILARITIES[sim_method](q, windows(key)).sum(2)
    logits = (
        logits.masked_fill(windows(torch.ones_like(key[:1, :1]), 1)[0] == 0, -100) + pos_weight[:, None, None]
    )
    weights = logits.flatten(4).softmax(4).view_as(logits)
    return (weights[:, :, None] * windows(value)).sum((5, 6)).flatten(1, 2)


def relation(dtype, side, groups, depth, value_depth, method, stride=1):
    def make(device):
        shapes = [(64, groups * depth, side // stride, side // stride), (64, groups * depth, side, side)]
        inputs = randn(device, dtype, *shapes, (64, groups * value_depth, side, side), cpu_batch=2)
        inputs.append(torch.randn(groups, 7, 7).to(inputs[0]))
        options = {
            "kernel_size": 7,
            "groups": groups,
            "stride": stride,
            "scale": depth**-0.5,
            "sim_method": method,
        }
        ours, plain, unfold = (
            functools.partial(f, **options)
            for f in (local_relation, reference.local_relation, unfold_relation)
        )
        return Workload(
            inputs, ours, plain, {"unfold": lambda: unfold, "compiled": compiled(unfold)}, (0, 1, 2)
        )

    return make


ROWS = [
    Row(
        "R1a",
        "local_relation, float16, 56x56, 12 groups of 1 and 8 channels, l2",
        relation(torch.float16, 56, 12, 1, 8, 5),
        (0.2, 0.8),
        0.04,
        {"original": (5.36, 13.8)},
    ),
    Row(
        "R1b",
        "the same, float32",
        relation(torch.float32, 56, 12, 1, 8, 5),
        (0.25, 1.0),
        0.06,
        {"original": (6.02, 15.5)},
        on_cpu=False,
    ),
    Row(
        "R2",
        "float16, 56x56, 3 groups of 32 and 32 channels, dot",
        relation(torch.float16, 56, 3, 32, 32, 0),
        (0.2, 0.85),
        0.05,
        {"original": (3.57, 13.0)},
    ),
    Row(
        "R3",
        "float16, 28x28 to 14x14, 48 groups of 1 and 8 channels, l2",
        relation(torch.float16, 28, 48, 1, 8, 5, stride=2),
        (0.08, 0.35),
        0.02,
        {"original": (1.45, 3.78)},
    ),
    Row("R4", "R1a with 4 key channels to a group", relation(torch.float16, 56, 12, 4, 8, 5), (0.4, 1.6)),
    Row("R5", "R2 with l1", relation(torch.float16, 56, 3, 32, 32, 2), (0.45, 2.0)),
    Row(
        "R6", "R1a with 3 groups of 1 and 32 channels", relation(torch.float16, 56, 3, 1, 32, 5), (0.18, 0.7)
    ),
]

SWEEP = [
    Row(
        "R",
        f"bfloat16, {side}x{side}, {groups} groups of {depth} and {values}, method {method}",
        relation(torch.bfloat16, side, groups, depth, values, method),
    )
    for side, groups, depth, values, method in [
        (7, 64, 1, 8, 5),
        (29, 4, 1, 32, 2),
        (29, 4, 8, 8, 5),
        (29, 2, 64, 64, 0),
    ]
]

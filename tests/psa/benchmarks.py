import functools

import torch

import nearops.psa as ours
from nearops.psa import reference
from tests.benchmarks.check import LIMIT_WITH_RELUS
from tests.benchmarks.row import Row, Workload, compiled, randn

from .cases import plain_block


class Copy(torch.autograd.Function):
    """Moves the bytes that the mask must: a matrix forward, and a whole input backward."""

    @staticmethod
    def forward(ctx, masks):
        ctx.shape = masks.shape
        return masks[:, : masks[0, 0].numel()].clone()

    @staticmethod
    def backward(ctx, grad):
        masks = grad.new_empty(ctx.shape)
        masks[:, : grad.shape[1]], masks[:, grad.shape[1] :] = grad, 0
        return masks


def plain_softmax(masks, psa_type):
    return reference.psa_mask(masks, psa_type).softmax(1)


def mask(name, batch, side, psa_type):
    def make(device):
        inputs = randn(device, torch.float32, (batch, (2 * side - 1) ** 2, side, side), cpu_batch=2)
        plain = functools.partial(
            plain_softmax if name == "psa_softmax" else reference.psa_mask, psa_type=psa_type
        )
        peers = {"compiled": compiled(plain)} | ({"copy": lambda: Copy.apply} if device == "cpu" else {})
        return Workload(inputs, functools.partial(getattr(ours, name), psa_type=psa_type), plain, peers, (0,))

    return make


def block(device):
    module = ours.PSA().to(device)
    inputs = randn(device, torch.float32, (16, 2048, 59, 59), cpu_batch=2)
    return Workload(
        inputs,
        module,
        functools.partial(plain_block, module),
        parameters=list(module.parameters()),
        limit=3e-3 if device == "cuda" else LIMIT_WITH_RELUS,
        has_convolutions=True,
    )


# In eager mode, where the first three backward passes are probably bound by the host.
COMPILED = {"S1a": (0.116, 0.77), "S1b": (0.179, 0.93), "S2a": (0.282, 0.92), "S2b": (0.421, 1.35)}

ROWS = [
    Row(
        f"{row}-{kind}",
        f"{name}, {kind}, float32, batch {batch}, {side}x{side}",
        mask(name, batch, side, kind),
        target,
        floor,
        {"original": original, "compiled": COMPILED[row]},
    )
    for row, name, batch, side, target, floor, originals in [
        ("S1a", "psa_mask", 16, 30, (0.06, 0.18), 0.035, [(0.437, 1.22), (0.803, 1.62)]),
        ("S1b", "psa_softmax", 16, 30, (0.08, 0.23), 0.035, [(1.54, 2.89), (1.9, 3.28)]),
        ("S2a", "psa_mask", 8, 45, (0.14, 0.44), 0.087, [(0.904, 2.61), (1.69, 3.46)]),
        ("S2b", "psa_softmax", 8, 45, (0.19, 0.56), 0.087, [(3.39, 6.37), (4.19, 7.22)]),
    ]
    for kind, original in zip(["collect", "distribute"], originals, strict=True)
]
ROWS.append(Row("M1", "PSA() on NCHW (16, 2048, 59, 59)", block, (4.5, 12)))

SWEEP = [
    Row("S", f"psa_softmax, {kind}, batch {batch}, {side}x{side}", mask("psa_softmax", batch, side, kind))
    for batch, side, kind in [
        (1, 30, "collect"),
        (16, 15, "distribute"),
        (2, 64, "collect"),
        (1, 97, "distribute"),
    ]
]

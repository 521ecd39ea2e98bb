"""The time that one call takes on the host, on tensors too small to keep the device busy."""

import time

import torch

from nearops import local_attention, local_relation, points, psa, rnn


def calls(device):
    """Gives (name, function, inputs) for an operator of each kind."""

    def randn(*shapes):
        return [
            torch.randn(shape, device=device, dtype=torch.float16 if len(shape) == 5 else None)
            for shape in shapes
        ]

    index = torch.randint(8, (8, 4), device=device)
    edges = points.Edges.from_neighbors(index, 8)
    return [
        ("f_similar", lambda q, k: local_attention.f_similar(q, k, 3, 3), randn(*[(1, 8, 4, 4)] * 2)),
        (
            "local_attention",
            lambda *qkv: local_attention.local_attention(*qkv, 3),
            randn(*[(1, 4, 4, 1, 16)] * 3),
        ),
        (
            "local_relation",
            lambda *maps: local_relation.local_relation(*maps, kernel_size=3, groups=1),
            randn(*[(1, 1, 4, 4)] * 3, (1, 3, 3)),
        ),
        ("psa_softmax", psa.psa_softmax, randn((1, 9, 2, 2))),
        (
            "edge_attention",
            lambda *qkv: points.edge_attention(*qkv, edges, check=False),
            randn(*[(8, 1, 8)] * 3),
        ),
        ("grouping", lambda rows: points.grouping(rows, index, check=False), randn((8, 8))),
        ("lstm_cell", rnn.lstm_cell, randn((2, 32), (2, 32), (2, 8))),
    ]


def microseconds(function, inputs):
    best = float("inf")
    for _ in range(10):
        start = time.perf_counter()
        for _ in range(100):
            function(*inputs)
        best = min(best, (time.perf_counter() - start) * 1e4)
        inputs[0].sum().item()  # empties the device's queue
    return best


def host_times(device):
    """Gives, by operator, the microseconds of a forward call without and with gradients."""
    return {
        name: [microseconds(function, [x.requires_grad_(grad) for x in inputs]) for grad in (False, True)]
        for name, function, inputs in calls(device)
    }

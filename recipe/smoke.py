"""Runs an operator of each named package, as it is installed: `python smoke.py psa rnn`."""

import sys
from importlib import import_module

import torch

MAP, LINE = torch.ones(1, 3, 3, 1, 1), torch.arange(9.0).view(3, 3)
IMAGE = MAP.view(1, 1, 3, 3)

# By folder: the module, a call, and the sum of its result.
CALLS = {
    "local-attention": ("nearops.local_attention", lambda m: m.local_attention(MAP, MAP, MAP, 3), 9),
    "local-relation": (
        "nearops.local_relation",
        lambda m: m.local_relation(IMAGE, IMAGE, IMAGE, torch.ones(1, 1, 1), 1, 1),
        9,
    ),
    "psa": ("nearops.psa", lambda m: m.psa_softmax(torch.ones(1, 9, 2, 2)), 4),
    "points": ("nearops.points", lambda m: m.knn(LINE, LINE, 1)[0], 3),
    "rnn": ("nearops.rnn", lambda m: m.gru_cell(0 * LINE, 0 * LINE, torch.ones(3, 1)), 1.5),
    "natten": ("natten", lambda m: m.na2d(MAP, MAP, MAP, 3), 9),
    "pointops": ("pointops", lambda m: m.knn_query(1, LINE, torch.tensor([3]))[0], 3),
}

for name in sys.argv[1:]:
    module, call, expected = CALLS[name]
    torch.testing.assert_close(float(call(import_module(module)).sum()), float(expected), rtol=1e-5, atol=0)

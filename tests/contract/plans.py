"""The launches of some full-sized calls on each card. `python -m tests.contract.plans` records them."""

import json
from pathlib import Path

import torch

from nearops import local_attention, local_relation, points, psa, rnn

from .cards import CARDS, launches
from .case import as_tuple

RECORD = Path(__file__).with_name("plans.json")


def blank(*shape, dtype=torch.float16):
    """Memory that nothing touches."""
    return torch.empty(shape, dtype=dtype, requires_grad=dtype.is_floating_point)


def attention(shape, size, dtype=torch.float16, **options):
    return lambda: local_attention.local_attention(
        *(blank(*shape, dtype=dtype) for _ in "qkv"), size, **options
    )


def similar(size, dtype):
    return lambda: local_attention.f_similar(*(blank(2, 64, 128, 128, dtype=dtype) for _ in "qk"), size, size)


def relation():
    query, key, value = blank(8, 8, 56, 56), blank(8, 8, 56, 56), blank(8, 64, 56, 56)
    return local_relation.local_relation(query, key, value, blank(8, 7, 7), 7, 8)


def edge_attention():
    index = torch.zeros(20_000, 16, dtype=torch.int32)
    edges = points.Edges.from_neighbors(index, 20_000, check=False)
    return points.edge_attention(*(blank(20_000, 4, 16, dtype=torch.float32) for _ in "qkv"), edges)


def lstm(batch, units):
    state = blank(batch, units), blank(batch, units)
    inputs = blank(16, batch, 4 * units), blank(4 * units, units).detach(), None, *state, None, None
    return torch.ops.nearops_rnn.sequence(
        *(x.detach() if i == 3 else x for i, x in enumerate(inputs)), False, False
    )


CALLS = {
    "attention 33x33, heads of 128": (local_attention, attention((1, 128, 128, 4, 128), 33, border="shift")),
    "attention 7x7, heads of 256": (local_attention, attention((2, 64, 64, 4, 256), 7)),
    "attention 7x7": (local_attention, attention((8, 56, 56, 4, 32), 7)),
    "attention 13x13, heads of 128": (local_attention, attention((2, 64, 64, 2, 128), 13, border="shift")),
    "attention 7x7, float32": (local_attention, attention((8, 56, 56, 4, 32), 7, torch.float32)),
    "attention 7x7, float32, shifted": (
        local_attention,
        attention((8, 56, 56, 4, 32), 7, torch.float32, border="shift"),
    ),
    "attention on a line": (local_attention, attention((2, 4096, 4, 64), 64, border="causal")),
    "attention on a line, window 400": (local_attention, attention((2, 4096, 4, 32), 400, border="causal")),
    "attention 5x7x7": (local_attention, attention((1, 8, 48, 96, 4, 32), (5, 7, 7), border="wrap")),
    "attention 7x7x7, heads of 96": (local_attention, attention((2, 16, 20, 24, 4, 96), 7, border="shift")),
    "attention 7x7x7, heads of 256": (local_attention, attention((1, 16, 20, 24, 2, 256), 7, border="wrap")),
    "attention 21x21, float32": (local_attention, attention((2, 64, 64, 4, 64), 21, torch.float32)),
    "attention on a line, float32": (local_attention, attention((2, 4096, 2, 256), 400, torch.float32)),
    "f_similar 9x9": (local_attention, similar(9, torch.float16)),
    "f_similar 21x21, float32": (local_attention, similar(21, torch.float32)),
    "local_relation": (local_relation, relation),
    "psa_softmax": (psa, lambda: psa.psa_softmax(blank(2, 59 * 59, 30, 30, dtype=torch.float32))),
    "edge_attention": (points, edge_attention),
    "LSTM of 128": (rnn, lambda: lstm(16, 128)),
    "LSTM of 256": (rnn, lambda: lstm(16, 256)),
    "LSTM of 1024": (rnn, lambda: lstm(16, 1024)),
    "LSTM of 1536": (rnn, lambda: lstm(16, 1536)),
    "LSTM of 256, batch 2048": (rnn, lambda: lstm(2048, 256)),
}


def plan(call, card):
    """Gives the distinct launches of a forward and a backward pass."""
    package, function = CALLS[call]

    def run():
        out = as_tuple(function())[0]
        out.backward(torch.empty_like(out))

    return list(dict.fromkeys(launches(CARDS[card], package, run)))


def in_words(launch):
    words = f"{launch.name}: {launch.blocks} x {launch.threads} threads, {launch.shared_bytes} bytes"
    return (
        words
        + f", clusters of {launch.cluster}" * bool(launch.cluster)
        + ", cooperative" * launch.cooperative
    )


if __name__ == "__main__":
    plans = {call: {card: list(map(in_words, plan(call, card))) for card in CARDS} for call in CALLS}
    RECORD.write_text(json.dumps(plans, indent=1) + "\n")

"""`FlopCounterMode` against its own count of the same products as dense matrices."""

import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from nearops import local_attention as windows
from nearops import local_relation, points, psa, rnn
from nearops.psa import reference
from tests.rnn.cases import by_steps

OWN, OTHER = torch.arange(5).repeat_interleave(3), torch.arange(15) % 5
EDGES = points.Edges(OWN, OTHER, 5, 5)


def unfolded(x):
    """(B, H, W, heads, D) as (B, H, W, heads, 15 taps, D)."""
    return F.pad(x, (0, 0, 0, 0, 2, 2, 1, 1)).unfold(1, 3, 1).unfold(2, 5, 1).flatten(-2).mT


def with_tokens(x, tokens):
    return torch.cat([unfolded(x), tokens.transpose(1, 2)[:, None, None].expand(-1, 6, 7, -1, -1, -1)], -2)


def dots(query, keys):
    return (query.unsqueeze(-2) @ keys.mT).squeeze(-2)


def sums(weights, values):
    return (weights.unsqueeze(-2) @ values).squeeze(-2)


def attend(query, keys, values):
    return sums(dots(query, keys).softmax(-1), values)


def heads_last(x, groups=1):
    return x.unflatten(1, (groups, -1)).permute(0, 3, 4, 1, 2)


def by_query(x):
    return x[OTHER].unflatten(0, (5, 3)).transpose(1, 2)


MAP, VALUES, IMAGE, ROWS = (2, 6, 7, 2, 4), (2, 6, 7, 2, 3), (2, 4, 6, 7), (5, 2, 4)
PAIRS = {
    "local_attention": (
        lambda q, k, v: windows.local_attention(q, k, v, (3, 5)),
        lambda q, k, v: attend(q, unfolded(k), unfolded(v)),
        [MAP, MAP, VALUES],
    ),
    "extra tokens": (
        lambda q, k, v, a, b: windows.local_attention(q, k, v, (3, 5), extra_key=a, extra_value=b),
        lambda q, k, v, a, b: attend(q, with_tokens(k, a), with_tokens(v, b)),
        [MAP, MAP, VALUES, (2, 3, 2, 4), (2, 3, 2, 3)],
    ),
    "two steps": (
        lambda q, k, v: windows.window_sum(windows.window_scores(q, k, (3, 5)).softmax(-1), v, (3, 5)),
        lambda q, k, v: attend(q, unfolded(k), unfolded(v)),
        [MAP, MAP, VALUES],
    ),
    "f_similar and f_weighting": (
        lambda q, k, v: windows.f_weighting(v, windows.f_similar(q, k, 3, 5), 3, 5),
        lambda q, k, v: attend(heads_last(q), unfolded(heads_last(k)), unfolded(heads_last(v))),
        [IMAGE, IMAGE, (2, 3, 6, 7)],
    ),
    "local_relation": (
        lambda q, k, v: local_relation.local_relation(q, k, v, torch.ones(2, 3, 5), (3, 5), 2),
        lambda q, k, v: attend(heads_last(q, 2), unfolded(heads_last(k, 2)), unfolded(heads_last(v, 2))),
        [IMAGE, IMAGE, (2, 6, 6, 7)],
    ),
    "psa_attention": (psa.psa_attention, reference.psa_attention, [(2, 3, 2, 3), (2, 15, 2, 3)]),
    "edge_attention": (
        lambda q, k, v: points.edge_attention(q, k, v, EDGES),
        lambda q, k, v: attend(q, by_query(k), by_query(v)),
        [ROWS] * 3,
    ),
    "edge steps": (
        lambda q, k, v: points.edge_sum(points.edge_dot(q, k, EDGES), v, EDGES),
        lambda q, k, v: attend(q, by_query(k), by_query(v)),
        [ROWS] * 3,
    ),
    "a table": (
        lambda q, table: points.dot_prod_with_idx(q, OWN, table, OTHER[:, None].expand(-1, 3)),
        lambda q, table: dots(q, by_query(table.sum(-1))),
        [ROWS, (5, 2, 4, 3)],
    ),
    "aggregation": (
        lambda x, position, weight: points.aggregation(x, position, weight, OTHER.view(5, 3)),
        lambda x, position, weight: sums(
            weight.mT, (x[OTHER.view(5, 3)] + position).unflatten(2, (4, 2)).permute(0, 3, 1, 2)
        ),
        [(5, 8), (5, 3, 8), (5, 3, 2)],
    ),
}


def count(function, inputs):
    """Of the forward pass, and of both."""
    with FlopCounterMode(display=False) as counter:
        out = function(*inputs)
        forward = counter.get_total_flops()
        out.sum().backward()
    return forward, counter.get_total_flops()


@pytest.mark.parametrize("name", PAIRS)
def test_operators(name):
    ours, dense, shapes = PAIRS[name]
    for wanted in [*([i] for i in range(len(shapes))), range(len(shapes))]:
        inputs = [torch.randn(shape, requires_grad=i in wanted) for i, shape in enumerate(shapes)]
        expected = count(dense, inputs)
        assert count(ours, inputs) == expected and 0 < expected[0] < expected[1]


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_recurrent_layers(kind):
    module = getattr(rnn, kind)(4, 6, 2, bidirectional=True)
    inputs = [
        torch.randn(shape, requires_grad=True) for shape in [(5, 3, 4), *[(4, 3, 6)] * (1 + (kind == "LSTM"))]
    ]
    ours = count(lambda x, *hx: module(x, hx if kind == "LSTM" else hx[0])[0], inputs)
    assert ours == count(lambda x, *hx: by_steps(module, x, hx, **dict(module.named_parameters()))[0], inputs)


@pytest.mark.parametrize("order", [1, -1])
def test_the_counter_may_be_imported_first_or_last(order):
    imports = [
        "from nearops import local_attention, rnn",
        "from torch.utils.flop_counter import FlopCounterMode",
    ]
    code = (
        "\n".join(imports[::order])
        + """
import torch
x = torch.ones(1, 5, 1, 2)
with FlopCounterMode(display=False) as counter:
    local_attention.local_attention(x, x, x, 3)
    rnn.GRU(2, 1)(x[0])
print(counter.get_total_flops())
"""
    )
    assert int(subprocess.check_output([sys.executable, "-c", code])) == 2 * 5 * 3 * 4 + 2 * 5 * 3 * 3

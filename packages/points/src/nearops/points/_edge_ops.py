"""The registered operators over edges, whose schemas are in csrc/ops.cpp: fakes and derivatives.

csrc/problems/edges.h defines them.

They take float32 or float64, and tables of shape (3, L, heads, d). `edge_dot` and `edge_sum` also take
half precision, and give the dtype of their first argument. Attention's features and tables may be in half
precision too, and everything else is then in float32.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _portable
from ._checks import wide
from ._runtime.checks import accumulator
from ._runtime.derivatives import Call, needs_of
from ._runtime.operators import Operator, Saved, empty_like_if

Grads = Sequence[Tensor | None]


def avoids_atomics(like: Tensor) -> bool:
    """Tell whether sums on this tensor's device must take a slower way, to be repeatable."""
    return like.is_cuda and torch.are_deterministic_algorithms_enabled()


class Graph(NamedTuple):
    """The indices of an operator, with the methods that run the three trilinear ones on them."""

    own: Tensor
    other: Tensor | None = None
    table_rows: Tensor | None = None
    length: int = 0
    """Of the tables."""
    order: Tensor | None = None
    is_sorted: bool = False
    """Whether `own`, taken in `order`, ascends."""

    def reversed(self) -> "Graph":
        """See the edges from their other end."""
        assert self.other is not None
        return Graph(self.other, self.own, self.table_rows, self.length)

    def _far(self, rows: Tensor | None, table: Tensor | None) -> tuple[Tensor | None, ...]:
        return rows, table, self.own, None if rows is None else self.other, self.table_rows

    def dot(self, own_rows: Tensor, rows: Tensor | None, table: Tensor | None = None) -> Tensor:
        """Give each edge's dot product."""
        result: Tensor = edge_dot(own_rows, *self._far(rows, table), self.length)
        return result

    def sum(self, scalars: Tensor, rows: Tensor | None, table: Tensor | None, count: int) -> Tensor:
        """Sum the edges into `count` rows. Unsorted ones take atomics, unless determinism is asked for."""
        order, is_sorted = self.order, self.is_sorted
        if not is_sorted and avoids_atomics(scalars):
            order, is_sorted = sort_edges(self.own, count)[0], True
        result: Tensor = edge_sum(scalars, *self._far(rows, table), order, self.length, count, is_sorted)
        return result

    def sum_by_table(self, scalars: Tensor, own_rows: Tensor, rows: Tensor | None = None) -> Tensor:
        """Sum the edges into a table, but for those that point outside `rows`."""
        other, count = (None, 0) if rows is None else (self.other, rows.shape[0])
        factors = wide(scalars), wide(own_rows)
        result: Tensor = table_sum(*factors, self.own, other, self.table_rows, self.length, count)
        return result

    def far_grads(self, scalars: Tensor, own_rows: Tensor, rows: Any, needs: Any) -> Grads:
        """Give the gradients of the far end's rows and table."""
        return (
            self.reversed().sum(scalars, own_rows, None, rows.shape[0]) if needs.rows else None,
            self.sum_by_table(scalars, own_rows, rows) if needs.table else None,
        )


def _dot_backward(saved: Saved, grad: Tensor) -> Grads:
    own_rows, rows, table, own, other, table_rows = saved.inputs
    graph = Graph(own, other, table_rows, saved.options.length)
    grad_own = graph.sum(grad, rows, table, own_rows.shape[0]) if saved.needs.own_rows else None
    return grad_own, *graph.far_grads(grad, own_rows, rows, saved.needs)


def _sum_backward(saved: Saved, grad: Tensor) -> Grads:
    scalars, rows, table, own, other, table_rows, _ = saved.inputs
    graph, grad = Graph(own, other, table_rows, saved.options.length), grad.contiguous()
    return graph.dot(grad, rows, table) if saved.needs.scalars else None, *graph.far_grads(
        scalars, grad, rows, saved.needs
    )


def _table_sum_backward(saved: Saved, grad: Tensor) -> Grads:
    scalars, own_rows, own, _, table_rows = saved.inputs
    graph = Graph(own, None, table_rows, saved.options.length)
    return (
        graph.dot(own_rows, None, grad) if saved.needs.scalars else None,
        graph.sum(scalars, None, grad, own_rows.shape[0]) if saved.needs.own_rows else None,
    )


def _product_flops(own: Tensor, rows: Tensor) -> int:
    """Count a product of a row for each edge."""
    return 2 * own.shape[0] * rows.shape[-2] * rows.shape[-1]


edge_dot = Operator(
    "edge_dot",
    fake=lambda call: call.own_rows.new_empty(call.own.shape[0], call.own_rows.shape[1]),
    backward=_dot_backward,
    linear=("own_rows", ("rows", "table")),
    portable=_portable.edge_dot,
    flops=lambda call: _product_flops(call.own, call.own_rows),
)
edge_sum = Operator(
    "edge_sum",
    fake=lambda call: call.scalars.new_empty(
        call.count, *(call.table if call.rows is None else call.rows).shape[-2:]
    ),
    backward=_sum_backward,
    linear=("scalars", ("rows", "table")),
    portable=_portable.edge_sum,
    flops=lambda call: _product_flops(call.own, call.table if call.rows is None else call.rows),
)
table_sum = Operator(
    "table_sum",
    fake=lambda call: call.scalars.new_empty(3, call.length, *call.own_rows.shape[1:]),
    backward=_table_sum_backward,
    linear=("scalars", "own_rows"),
    flops=lambda call: _product_flops(call.own, call.own_rows),
)
sort_edges = Operator(
    "sort_edges",
    fake=lambda call: (
        call.own.new_empty(call.own.shape, dtype=torch.int64),
        call.own.new_empty(call.queries + 1, dtype=torch.int64),
    ),
    portable=_portable.sort_edges,
)
expand = Operator(
    "expand",
    fake=lambda call: call.offsets.new_empty(call.edges, dtype=torch.int32),
    portable=_portable.expand,
)

# The softmax over each query's edges.


def _softmax_graph(edges: int, offsets: Tensor, order: Tensor | None) -> Graph:
    own = expand(offsets, edges)
    return Graph(own if order is None else own.scatter(0, order.long(), own), order=order, is_sorted=True)


def _per_query_sum(graph: Graph, scalars: Tensor, count: int) -> Tensor:
    ones = scalars.new_ones(1, scalars.shape[1], 1)
    return graph._replace(other=torch.zeros_like(graph.own)).sum(scalars, ones, None, count)[..., 0]


def _per_edge(graph: Graph, per_query: Tensor) -> Tensor:
    """Give each edge its query's numbers, or zeros if it has no query."""
    ones = per_query.new_ones(1, per_query.shape[1], 1)
    return graph._replace(other=torch.zeros_like(graph.own)).dot(per_query[..., None], ones)


def _exponentials(graph: Graph, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Give the softmax and each query's log-sum-exp, which is 0 for a query with no edge."""
    valid = (graph.own >= 0) & (graph.own < count)
    slot = (graph.own.long() * valid + count * (~valid).long())[:, None].expand_as(logits)
    top = logits.new_full((count + 1, logits.shape[1]), -torch.inf).scatter_reduce(
        0, slot, logits.detach(), "amax"
    )
    top = top[:count].masked_fill(top[:count] == -torch.inf, 0)
    weights = (logits - _per_edge(graph, top)).masked_fill(slot == count, -torch.inf).exp()
    total = _per_query_sum(graph, weights, count)
    total = total.masked_fill(total == 0, 1)
    return weights * _per_edge(graph, 1 / total), top + total.log()


def _softmax_composite(call: Call) -> Tensor:
    scores, offsets, order = call
    return _exponentials(_softmax_graph(scores.shape[0], offsets, order), scores, offsets.shape[0] - 1)[0]


def _softmax_backward_composite(call: Call) -> Any:
    grad, weights, offsets, order = call
    graph = _softmax_graph(grad.shape[0], offsets, order)
    return weights * (grad - _per_edge(graph, _per_query_sum(graph, grad * weights, offsets.shape[0] - 1)))


softmax_backward = Operator(
    "softmax_backward",
    fake=lambda call: call.grad.new_empty(call.grad.shape),
    composite=_softmax_backward_composite,
)
softmax = Operator(
    "softmax",
    fake=lambda call: call.scores.new_empty(call.scores.shape),
    backward=lambda saved, grad: [
        softmax_backward(grad, *saved.outputs, saved.inputs.offsets, saved.inputs.order)
    ],
    composite=_softmax_composite,
    unsaved=("scores",),
    saves_outputs=True,
    portable=_softmax_composite,
)

# Fused attention. Its backward operator also gives two numbers per edge and head, the weight and the
# logit's gradient, by which the tables' gradients are summed.


def _widened(call: Call) -> Call:
    names = "query", "key", "value", "query_table", "key_table", "value_table"
    return call._replace(**{name: wide(x) for name in names if (x := getattr(call, name)) is not None})


def _attention_graph(call: Call) -> Graph:
    tables = [x for x in (call.query_table, call.key_table, call.value_table) if x is not None]
    return Graph(call.own, call.other, call.table_rows, tables[0].shape[1] if tables else 0)


def _weights_and_lse(graph: Graph, call: Call) -> tuple[Tensor, Tensor]:
    query, key = call.query, call.key
    logits = call.scale * graph.dot(query, key, call.query_table)
    if call.key_table is not None:
        logits = logits + graph.reversed().dot(key, None, call.key_table)
    if call.bias is not None:
        logits = logits + call.bias
    valid = graph.dot(torch.ones_like(query[..., :1]), torch.ones_like(key[..., :1])) > 0
    return _exponentials(Graph(call.own), logits.masked_fill(~valid, -torch.inf), query.shape[0])


def _attention_composite(call: Call) -> tuple[Tensor, Tensor]:
    call, graph = _widened(call), _attention_graph(call)
    weights, lse = _weights_and_lse(graph, call)
    return graph.sum(weights, call.value, call.value_table, call.query.shape[0]), lse


def _key_gradient(graph: Graph, inputs: Call, grad_logits: Tensor, scale: float) -> Tensor:
    return graph.reversed().sum(grad_logits, scale * inputs.query, inputs.key_table, inputs.key.shape[0])


def _value_gradient(graph: Graph, inputs: Call, weights: Tensor, grad_out: Tensor) -> Tensor:
    return graph.reversed().sum(weights, grad_out, None, inputs.key.shape[0])


def _attention_backward_composite(call: Call) -> tuple[Tensor, ...]:
    call = _widened(call)
    graph, by_query, count = _attention_graph(call), Graph(call.own), call.query.shape[0]
    # From the inputs alone: the saved log-sum-exp may be coarse, and the saved result has no derivative.
    weights, _ = _weights_and_lse(graph, call)
    grad_weights = graph.dot(call.grad_out, call.value, call.value_table)
    delta = _per_query_sum(by_query, weights * grad_weights, count)
    if call.grad_lse is not None:
        delta = delta - call.grad_lse
    grad_logits = weights * (grad_weights - _per_edge(by_query, delta))
    unwanted = call.out.new_empty
    return (
        call.scale * graph.sum(grad_logits, call.key, call.query_table, count)
        if call.need_query
        else unwanted(0),
        _key_gradient(graph, call, grad_logits, call.scale) if call.need_key else unwanted(0),
        _value_gradient(graph, call, weights, call.grad_out) if call.need_value else unwanted(0),
        weights if call.need_weights else unwanted(0),
        grad_logits if call.need_logits else unwanted(0),
    )


def _attention_fake(call: Call) -> tuple[Tensor, Tensor]:
    out = call.query.new_empty(call.query.shape, dtype=accumulator(call.query.dtype))
    return out, out.new_empty(out.shape[:2])


def _attention_backward_fake(call: Call) -> tuple[Tensor, ...]:
    per_edge = call.out.new_empty(call.own.shape[0], call.query.shape[1])
    likes = wide(call.query), wide(call.key), wide(call.value), per_edge, per_edge
    return tuple(map(empty_like_if, needs_of(call).values(), likes))


def _attention_backward(saved: Saved, grad_out: Tensor | None, grad_lse: Tensor | None) -> Grads:
    inputs, scale, needs = saved.inputs, saved.options.scale, saved.needs
    graph = _attention_graph(inputs)
    out, lse = saved.outputs
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out.contiguous()
    # The kernel adds to keys and values atomically.
    apart = avoids_atomics(grad_out)
    need_weights = needs.value_table or apart
    need_logits = needs.bias or needs.query_table or needs.key_table or apart
    wanted = needs.query, needs.key and not apart, needs.value and not apart, need_weights, need_logits
    by_query, by_key, by_value, weights, grad_logits = attention_backward(
        *inputs, out, lse, grad_out, grad_lse, scale, *wanted
    )
    if apart:
        by_key = _key_gradient(graph, _widened(inputs), grad_logits, scale) if needs.key else None
        by_value = _value_gradient(graph, inputs, weights, grad_out) if needs.value else None
    return (
        by_query,
        by_key,
        by_value,
        grad_logits,
        scale * graph.sum_by_table(grad_logits, inputs.query) if needs.query_table else None,
        graph.reversed().sum_by_table(grad_logits, inputs.key) if needs.key_table else None,
        graph.sum_by_table(weights, grad_out) if needs.value_table else None,
    )


def _attention_backward_flops(call: Call) -> Any:
    by_weights = call.need_query or call.need_key or call.need_logits
    return _product_flops(call.own, call.query) * (
        by_weights + call.need_query + call.need_key + call.need_value
    )


attention = Operator(
    "attention",
    fake=_attention_fake,
    backward=_attention_backward,
    composite=_attention_composite,
    saves_outputs=True,
    editable=True,
    portable=_attention_composite,
    flops=lambda call: _product_flops(call.own, call.query) * (2 + (call.key_table is not None)),
)
attention_backward = Operator(
    "attention_backward",
    fake=_attention_backward_fake,
    composite=_attention_backward_composite,
    flops=_attention_backward_flops,
)

"""The registered operators over edges: schemas, fakes and derivatives. csrc/edges.h defines them.

They take float32 or float64, and tables of shape (3, L, heads, d).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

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
        result: Tensor = table_sum(scalars, own_rows, self.own, other, self.table_rows, self.length, count)
        return result

    def far_grads(self, scalars: Tensor, own_rows: Tensor, rows: Any, needs: Sequence[bool]) -> Grads:
        """Give the gradients of the far end's rows and table."""
        return (
            self.reversed().sum(scalars, own_rows, None, rows.shape[0]) if needs[0] else None,
            self.sum_by_table(scalars, own_rows, rows) if needs[1] else None,
        )


def _dot_backward(saved: Saved, grad: Tensor) -> Grads:
    own_rows, rows, table, own, other, table_rows = saved.inputs
    graph = Graph(own, other, table_rows, saved.options[0])
    grad_own = graph.sum(grad, rows, table, own_rows.shape[0]) if saved.needs[0] else None
    return grad_own, *graph.far_grads(grad, own_rows, rows, saved.needs[1:])


def _sum_backward(saved: Saved, grad: Tensor) -> Grads:
    scalars, rows, table, own, other, table_rows, _ = saved.inputs
    graph, grad = Graph(own, other, table_rows, saved.options[0]), grad.contiguous()
    return graph.dot(grad, rows, table) if saved.needs[0] else None, *graph.far_grads(
        scalars, grad, rows, saved.needs[1:]
    )


def _table_sum_backward(saved: Saved, grad: Tensor) -> Grads:
    scalars, own_rows, own, _, table_rows = saved.inputs
    graph = Graph(own, None, table_rows, saved.options[0])
    return (
        graph.dot(own_rows, None, grad) if saved.needs[0] else None,
        graph.sum(scalars, None, grad, own_rows.shape[0]) if saved.needs[1] else None,
    )


_FAR = "Tensor? rows, Tensor? table, Tensor own, Tensor? other, Tensor? table_rows"

edge_dot = Operator(
    f"edge_dot(Tensor own_rows, {_FAR}, SymInt length) -> Tensor",
    fake=lambda own_rows, rows, table, own, *_: own_rows.new_empty(own.shape[0], own_rows.shape[1]),
    backward=_dot_backward,
    linear=(0, (1, 2)),
)
edge_sum = Operator(
    f"edge_sum(Tensor scalars, {_FAR}, Tensor? order, SymInt length, SymInt count, bool sorted) -> Tensor",
    fake=lambda scalars, rows, table, *rest: scalars.new_empty(
        rest[-2], *(table if rows is None else rows).shape[-2:]
    ),
    backward=_sum_backward,
    linear=(0, (1, 2)),
)
table_sum = Operator(
    "table_sum(Tensor scalars, Tensor own_rows, Tensor own, Tensor? other, Tensor table_rows, SymInt length,"
    " SymInt other_count) -> Tensor",
    fake=lambda scalars, own_rows, *rest: scalars.new_empty(3, rest[-2], *own_rows.shape[1:]),
    backward=_table_sum_backward,
    linear=(0, 1),
)
sort_edges = Operator(
    "sort_edges(Tensor own, SymInt queries) -> (Tensor, Tensor)",
    fake=lambda own, queries: (
        own.new_empty(own.shape, dtype=torch.int64),
        own.new_empty(queries + 1, dtype=torch.int64),
    ),
)
expand = Operator(
    "expand(Tensor offsets, SymInt edges) -> Tensor",
    fake=lambda offsets, edges: offsets.new_empty(edges, dtype=torch.int32),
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
    slot = (
        torch.where((graph.own >= 0) & (graph.own < count), graph.own, count)
        .long()[:, None]
        .expand_as(logits)
    )
    top = logits.new_full((count + 1, logits.shape[1]), -torch.inf).scatter_reduce(
        0, slot, logits.detach(), "amax"
    )
    top = top[:count].masked_fill(top[:count] == -torch.inf, 0)
    weights = (logits - _per_edge(graph, top)).masked_fill(slot == count, -torch.inf).exp()
    total = _per_query_sum(graph, weights, count)
    total = total.masked_fill(total == 0, 1)
    return weights * _per_edge(graph, 1 / total), top + total.log()


def _softmax_composite(scores: Tensor, offsets: Tensor, order: Tensor | None) -> Tensor:
    return _exponentials(_softmax_graph(scores.shape[0], offsets, order), scores, offsets.shape[0] - 1)[0]


def _softmax_backward_composite(
    grad: Tensor, weights: Tensor, offsets: Tensor, order: Tensor | None
) -> Tensor:
    graph = _softmax_graph(grad.shape[0], offsets, order)
    return weights * (grad - _per_edge(graph, _per_query_sum(graph, grad * weights, offsets.shape[0] - 1)))


softmax_backward = Operator(
    "softmax_backward(Tensor grad, Tensor weights, Tensor offsets, Tensor? order) -> Tensor",
    fake=lambda grad, *_: grad.new_empty(grad.shape),
    composite=_softmax_backward_composite,
)
softmax = Operator(
    "softmax(Tensor scores, Tensor offsets, Tensor? order) -> Tensor",
    fake=lambda scores, *_: scores.new_empty(scores.shape),
    backward=lambda saved, grad: [softmax_backward(grad, *saved.outputs, *saved.inputs[1:])],
    composite=_softmax_composite,
    unsaved=(0,),
    saves_outputs=True,
)

# Fused attention. Its backward operator also gives two numbers per edge and head, the weight and the
# logit's gradient, by which the tables' gradients are summed.

_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias,"
    " Tensor? query_table, Tensor? key_table, Tensor? value_table,"
    " Tensor own, Tensor other, Tensor? table_rows, Tensor? order, Tensor offsets"
)


def _attention_graph(inputs: Sequence[Any], own: Tensor, other: Tensor, table_rows: Tensor | None) -> Graph:
    return Graph(
        own, other, table_rows, next((table.shape[1] for table in inputs[4:7] if table is not None), 0)
    )


def _logits(graph: Graph, inputs: Sequence[Any], scale: float) -> Tensor:
    query, key, _, bias, query_table, key_table, _ = inputs
    logits = scale * graph.dot(query, key, query_table)
    if key_table is not None:
        logits = logits + graph.reversed().dot(key, None, key_table)
    valid = graph.dot(torch.ones_like(query[..., :1]), torch.ones_like(key[..., :1])) > 0
    result: Tensor = (logits if bias is None else logits + bias).masked_fill(~valid, -torch.inf)
    return result


def _attention_composite(*args: Any) -> tuple[Tensor, Tensor]:
    inputs, (own, other, table_rows, _, _, scale) = args[:7], args[7:]
    graph, count = _attention_graph(inputs, own, other, table_rows), inputs[0].shape[0]
    weights, lse = _exponentials(Graph(own), _logits(graph, inputs, scale), count)
    return graph.sum(weights, inputs[2], inputs[6], count), lse


def _far_sums(
    graph: Graph,
    inputs: Sequence[Any],
    numbers: Sequence[Tensor],
    grad_out: Tensor,
    scale: float,
    needs: Sequence[bool],
) -> Grads:
    """Give the gradients of key and value from the weights and the logits' gradients."""
    query, key, key_table, by_key = inputs[0], inputs[1], inputs[5], graph.reversed()
    return (
        by_key.sum(numbers[1], scale * query, key_table, key.shape[0]) if needs[0] else None,
        by_key.sum(numbers[0], grad_out, None, key.shape[0]) if needs[1] else None,
    )


def _attention_backward_composite(*args: Any) -> tuple[Tensor, ...]:
    inputs, (out, _, grad_out, grad_lse, scale), needs = args[:7], args[12:17], args[17:]
    graph, by_query, count = _attention_graph(inputs, *args[7:10]), Graph(args[7]), out.shape[0]
    # From the inputs alone: the saved log-sum-exp may be coarse, and the saved result has no derivative.
    weights = _exponentials(by_query, _logits(graph, inputs, scale), count)[0]
    grad_weights = graph.dot(grad_out, inputs[2], inputs[6])
    delta = _per_query_sum(by_query, weights * grad_weights, count) - (0 if grad_lse is None else grad_lse)
    grads = weights * (grad_weights - _per_edge(by_query, delta))
    results = (
        scale * graph.sum(grads, inputs[1], inputs[4], out.shape[0]),
        *_far_sums(graph, inputs, (weights, grads), grad_out, scale, needs[1:]),
        weights,
        grads,
    )
    return tuple(
        x if need and x is not None else out.new_empty(0) for x, need in zip(results, needs, strict=True)
    )


def _attention_backward_fake(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    per_edge = query.new_empty(rest[4].shape[0], query.shape[1])
    return tuple(map(empty_like_if, rest[-5:], (query, key, value, per_edge, per_edge)))


def _attention_backward(saved: Saved, grad_out: Tensor | None, grad_lse: Tensor | None) -> Grads:
    inputs, (scale,), needs = saved.inputs, saved.options, saved.needs
    graph = _attention_graph(inputs, *inputs[7:10])
    grad_out = torch.zeros_like(saved.outputs[0]) if grad_out is None else grad_out.contiguous()
    # The kernel adds to keys and values atomically.
    apart = avoids_atomics(grad_out)
    wanted = (
        needs[0],
        needs[1] and not apart,
        needs[2] and not apart,
        needs[6] or apart,
        any(needs[3:6]) or apart,
    )
    by_query, by_key, by_value, weights, grads = attention_backward(
        *inputs, *saved.outputs, grad_out, grad_lse, scale, *wanted
    )
    if apart:
        by_key, by_value = _far_sums(graph, inputs, (weights, grads), grad_out, scale, needs[1:])
    return (
        by_query,
        by_key,
        by_value,
        grads,
        scale * graph.sum_by_table(grads, inputs[0]) if needs[4] else None,
        graph.reversed().sum_by_table(grads, inputs[1]) if needs[5] else None,
        graph.sum_by_table(weights, grad_out) if needs[6] else None,
    )


attention = Operator(
    f"attention({_INPUTS}, float scale) -> (Tensor, Tensor)",
    fake=lambda query, *_: (query.new_empty(query.shape), query.new_empty(query.shape[:2])),
    backward=_attention_backward,
    composite=_attention_composite,
    saves_outputs=True,
    editable=True,
)
attention_backward = Operator(
    f"attention_backward({_INPUTS}, Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, float scale,"
    " bool need_query, bool need_key, bool need_value, bool need_weights, bool need_logits)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    fake=_attention_backward_fake,
    composite=_attention_backward_composite,
)

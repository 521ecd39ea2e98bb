"""Attention over `Edges`, and features over lists of neighbours, in which -1 is no neighbour.

With `check`, a function waits for the device once, and raises on an index out of range; without, such an
index contributes nothing.
"""

import operator
from collections.abc import Sequence

from torch import Tensor

from . import _checks, _edge_ops, _ops
from ._checks import FEATURES, Inspection, wide
from ._edge_ops import Graph
from ._runtime import checks
from ._runtime.checks import TensorLike
from ._runtime.recording import leaf
from .edges import Edges


def _check_edges(edges: Edges, name: str, like: Tensor) -> None:
    if not isinstance(edges, Edges):
        raise TypeError(f"edges must be an Edges, got {type(edges).__name__}")
    checks.same_device("edges", edges.offsets, name, like)


def _graph(edges: Edges, name: str, like: Tensor) -> Graph:
    _check_edges(edges, name, like)
    return Graph(edges.query_index, edges.key_index, order=edges.order, is_sorted=True)


@leaf
def edge_dot(query: Tensor, key: Tensor, edges: Edges) -> Tensor:
    """Give each edge the dot product of its query and its key.

    Args:
        query: `(num_queries, heads, d)`.
        key: `(num_keys, heads, d)`.
        edges: The pairs.

    Returns:
        `(M, heads)`.
    """
    query = checks.floating("query", query, FEATURES)
    graph, like = _graph(edges, "query", query), ("query", query)
    rows = (
        _checks.features("query", query, like, edges.num_queries),
        _checks.features("key", key, like, edges.num_keys),
    )
    return graph.dot(*rows)


@leaf
def edge_softmax(scores: Tensor, edges: Edges) -> Tensor:
    """Take the softmax of `(M, heads)` scores over each query's edges."""
    scores = checks.floating("scores", scores, ("M", "heads"), autocast=False)
    graph = _graph(edges, "scores", scores)
    logits = _checks.per_edge("scores", scores, ("scores", scores), graph.own.shape[0])
    weights: Tensor = _edge_ops.softmax(logits, edges.offsets, edges.order)
    return checks.cast_to(weights, scores.dtype)


@leaf
def edge_sum(weights: Tensor, value: Tensor, edges: Edges) -> Tensor:
    """Give each query the weighted sum of its edges' values.

    Args:
        weights: `(M, heads)`.
        value: `(num_keys, heads, d)`.
        edges: The pairs.

    Returns:
        `(num_queries, heads, d)`.
    """
    value = checks.floating("value", value, FEATURES)
    graph, like = _graph(edges, "value", value), ("value", value)
    scalars = _checks.per_edge("weights", weights, like, graph.own.shape[0], widens=False)
    rows = _checks.features("value", value, like, edges.num_keys)
    return checks.cast_to(graph.sum(scalars, rows, None, edges.num_queries), value.dtype)


def _tables(
    given: Sequence[Tensor | None],
    index: TensorLike | None,
    like: tuple[str, Tensor],
    edges: int,
    check: bool,
    widens: bool,
) -> tuple[list[Tensor | None], Tensor]:
    """Take attention's three tables, of which at least one is there, and their index."""
    tables: list[Tensor | None] = []
    length = None
    for name, table in zip(("query_table", "key_table", "value_table"), given, strict=True):
        tables.append(None if table is None else _checks.table(name, table, like, length, widens))
        length = length if table is None else table.shape[0]
    if index is None or length is None:
        raise ValueError("table_index must be given with a table, got None")
    inspection = Inspection(*like, check)
    index = inspection.table_index("table_index", index, length, edges).contiguous()
    inspection.finish()
    return tables, index


@leaf
def edge_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edges: Edges,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    table_index: TensorLike | None = None,
    query_table: Tensor | None = None,
    key_table: Tensor | None = None,
    value_table: Tensor | None = None,
    check: bool = True,
) -> Tensor:
    """Attend from each query over its edges, storing nothing per edge.

    With `q = scale * query` and `T(table)` the sum over the axes `a` of `table[table_index[m, a], :, :, a]`,
    an edge's logit is `q.key + q.T(query_table) + key.T(key_table) + bias`, and its value is
    `value + T(value_table)`.

    Args:
        query: `(num_queries, heads, d)`.
        key: `(num_keys, heads, d)`.
        value: `(num_keys, heads, d)`.
        edges: The pairs.
        scale: The default is `d ** -0.5`.
        bias: `(M, heads)`.
        table_index: `(M, 3)`. Any table needs it.
        query_table: `(L, heads, d, 3)`.
        key_table: `(L, heads, d, 3)`.
        value_table: `(L, heads, d, 3)`.
        check: Whether to wait for the device and raise on a `table_index` out of range.

    Returns:
        `(num_queries, heads, d)`, with zeros for a query that has no edge.
    """
    query = checks.floating("query", query, FEATURES)
    like, dtype, device, (queries, heads, depth) = ("query", query), query.dtype, query.device, query.shape
    if not (isinstance(edges, Edges) and edges.offsets.device == device and edges.num_queries == queries):
        _check_edges(edges, "query", query)
        checks.shape("query", query, (edges.num_queries, heads, depth), "a row per query of edges")
    usual = dtype, device, (edges.num_keys, heads, depth)
    tables: Sequence[Tensor | None] = query_table, key_table, value_table
    # Half precision goes to the kernels as it is, unless that would round a table.
    stays = dtype in _checks.WIDE or all(getattr(table, "dtype", dtype) == dtype for table in tables)
    if not (stays and checks.is_like(key, *usual) and checks.is_like(value, *usual)):
        key = wide(_checks.features("key", key, like, edges.num_keys))
        value = wide(_checks.features("value", value, like, edges.num_keys))
        query = wide(query)
    own, check = edges.query_index, checks.flag("check", check)
    if bias is not None:
        bias = _checks.per_edge("bias", bias, like, own.shape[0])
    if query_table is None and key_table is None and value_table is None:
        table_index = None
    else:
        tables, table_index = _tables(
            tables, table_index, like, own.shape[0], check, query.dtype in _checks.WIDE
        )

    scale = (operator.index(depth) or 1) ** -0.5 if scale is None else checks.number("scale", scale)
    indices = own, edges.key_index, table_index, edges.order, edges.offsets
    out: Tensor = _edge_ops.attention(query, key, value, bias, *tables, *indices, scale)[0]
    return out if dtype in _checks.WIDE else out.to(dtype)


@leaf
def grouping(input: Tensor, idx: TensorLike, *, check: bool = True) -> Tensor:
    """Give `input[idx]`, or zeros for -1: `(n, c)` and `(m, nsample)` make `(m, nsample, c)`."""
    input = checks.floating("input", input, ("n", "c"), autocast=False)
    gathered: Tensor = _ops.gather(input, _checks.neighbors("input", input, idx, check))
    return gathered


@leaf
def subtraction(input1: Tensor, input2: Tensor, idx: TensorLike, *, check: bool = True) -> Tensor:
    """Give `input1[:, None] - grouping(input2, idx)`. Under autocast, the two may differ in dtype."""
    input1 = checks.floating("input1", input1, ("m", "c"), autocast=False)
    like = None if checks.under_autocast(input1) else ("input1", input1)
    input2 = checks.floating("input2", input2, ("n", "c"), like, autocast=False)
    checks.same_device("input2", input2, "input1", input1)
    checks.shape("input2", input2, (input2.shape[0], input1.shape[1]), "input1's channels")
    gathered: Tensor = _ops.gather(input2, _checks.neighbors("input2", input2, idx, check, input1.shape[0]))
    return input1[:, None] - gathered


@leaf
def weighted_sum(input: Tensor, idx: TensorLike, weight: Tensor, *, check: bool = True) -> Tensor:
    """Give `(grouping(input, idx) * weight[..., None]).sum(1)` in `input`'s dtype, storing no terms."""
    input = checks.floating("input", input, ("n", "c"), autocast=False)
    index = _checks.neighbors("input", input, idx, check)
    return _ops.weighted_rows(input, index, _slot_weights(weight, index, input))


@leaf
def gather_columns(
    input: Tensor, idx: TensorLike, weight: Tensor | None = None, *, check: bool = True
) -> Tensor:
    """Do `grouping`, or with `weight` `weighted_sum`, on a batch that has its channels first.

    Args:
        input: `(B, C, N)`.
        idx: `(B, ...)`, counted within a cloud.
        weight: Shaped as `idx`, whose last axis is then summed.
        check: Whether to check the indices.

    Returns:
        `(B, C, ...)`, dense, in `input`'s dtype.
    """
    input = checks.floating("input", input, ("B", "C", "N"), autocast=False)
    given = Inspection("input", input, check)
    index = given.index("idx", idx, None, input.shape[2], least=-1)
    if index.dim() < (2 if weight is None else 3) or index.shape[0] != input.shape[0]:
        wanted = "M, ..." if weight is None else "M, ..., k"
        raise ValueError(f"idx must have shape ({input.shape[0]}, {wanted}), got {tuple(index.shape)}")
    given.finish()
    if weight is None:
        index = index.unsqueeze(-1)
    else:
        weight = _slot_weights(weight, index, input).flatten(1, -2)
    out: Tensor = _ops.gather_columns(input, index.flatten(1, -2), weight)
    return out if index.dim() == 3 else out.view(*input.shape[:2], *index.shape[1:-1])


def _slot_weights(weight: Tensor, index: Tensor, input: Tensor) -> Tensor:
    checks.floating("weight", weight, autocast=False)
    checks.same_device("weight", weight, "input", input)
    checks.shape("weight", weight, index.shape, "that of idx")
    return checks.cast_to(weight, checks.accumulator(input.dtype))

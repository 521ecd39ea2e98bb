"""Attention over `Edges`: its three steps, and the fused form."""

import operator
from collections.abc import Sequence

from torch import Tensor

from . import _checks, _edge_ops
from ._checks import FEATURES, Inspection, wide
from ._edge_ops import Graph
from ._runtime import checks
from .edges import Edges


def _check_edges(edges: Edges, name: str, like: Tensor) -> None:
    if not isinstance(edges, Edges):
        raise TypeError(f"edges must be an Edges, got {type(edges).__name__}")
    checks.same_device("edges", edges.offsets, name, like)


def _graph(edges: Edges, name: str, like: Tensor) -> Graph:
    _check_edges(edges, name, like)
    return Graph(edges.query_index, edges.key_index, order=edges.order, is_sorted=True)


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
    return checks.cast_to(graph.dot(*rows), query.dtype)


def edge_softmax(scores: Tensor, edges: Edges) -> Tensor:
    """Take the softmax of `(M, heads)` scores over each query's edges."""
    scores = checks.floating("scores", scores, ("M", "heads"))
    graph = _graph(edges, "scores", scores)
    logits = _checks.per_edge("scores", scores, ("scores", scores), graph.own.shape[0])
    weights: Tensor = _edge_ops.softmax(logits, edges.offsets, edges.order)
    return checks.cast_to(weights, scores.dtype)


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
    scalars = _checks.per_edge("weights", weights, like, graph.own.shape[0])
    rows = _checks.features("value", value, like, edges.num_keys)
    return checks.cast_to(graph.sum(scalars, rows, None, edges.num_queries), value.dtype)


def _tables(
    given: Sequence[Tensor | None], index: Tensor | None, like: tuple[str, Tensor], edges: int, check: bool
) -> tuple[list[Tensor | None], Tensor]:
    """Take attention's three tables, of which at least one is there, and their index."""
    tables: list[Tensor | None] = []
    length = None
    for name, table in zip(("query_table", "key_table", "value_table"), given, strict=True):
        tables.append(None if table is None else _checks.table(name, table, like, length))
        length = length if table is None else table.shape[0]
    if index is None or length is None:
        raise ValueError("table_index must be given with a table, got None")
    inspection = Inspection(*like, check)
    index = inspection.table_index("table_index", index, length, edges).contiguous()
    inspection.finish()
    return tables, index


def edge_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edges: Edges,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    table_index: Tensor | None = None,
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
    if not (dtype in _checks.WIDE and checks.is_like(key, *usual) and checks.is_like(value, *usual)):
        key = _checks.features("key", key, like, edges.num_keys)
        value = _checks.features("value", value, like, edges.num_keys)
        query = wide(query)
    own = edges.query_index
    if bias is not None:
        bias = _checks.per_edge("bias", bias, like, own.shape[0])
    tables: Sequence[Tensor | None] = query_table, key_table, value_table
    if query_table is None and key_table is None and value_table is None:
        table_index = None
    else:
        tables, table_index = _tables(tables, table_index, like, own.shape[0], check)

    scale = (operator.index(depth) or 1) ** -0.5 if scale is None else checks.number("scale", scale)
    indices = own, edges.key_index, table_index, edges.order, edges.offsets
    out: Tensor = _edge_ops.attention(query, key, value, bias, *tables, *indices, scale)[0]
    return out if dtype in _checks.WIDE else out.to(dtype)

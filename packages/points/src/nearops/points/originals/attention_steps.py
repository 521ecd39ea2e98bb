"""The attention steps of pointops2, on raw indices.

Features are `(N, heads, d)`, tables `(L, heads, d, 3)` and `rel_idx` `(M, 3)`. `n_max` is ignored. With
`check`, each waits for the device once and raises on an index out of range; without, such an edge
contributes nothing.
"""

from typing import Any

from torch import Tensor

from .. import _checks, _edge_ops
from .._checks import FEATURES, Inspection, wide
from .._edge_ops import Graph
from .._runtime import checks
from .._runtime.checks import Int, TensorLike
from .._runtime.recording import leaf, read_size
from ._precision import float32_under_autocast


class _Step(Inspection):
    """Takes the arguments of one step, beginning with the features that set its dtype and sizes."""

    def __init__(self, name: str, features: Tensor, check: bool) -> None:
        super().__init__(name, checks.floating(name, features, FEATURES), check)
        self.rows, self.dtype = self.like[1], self.like[1].dtype

    def edge_index(self, name: str, index: TensorLike, rows: Tensor, edges: int | None = None) -> Tensor:
        return self.index(name, index, ("M",), rows.shape[0], edges)

    def expanded(self, name: str, offsets: TensorLike, edges: int, queries: int | None = None) -> Tensor:
        index: Tensor = _edge_ops.expand(self.offsets(name, offsets, edges, queries), edges)
        return index

    def dot(self, key: Tensor, own: Tensor, other: Tensor) -> Tensor:
        self.finish()
        return Graph(own, other).dot(self.rows, key)

    def table_dots(
        self, key: Tensor, own: Tensor, other: Tensor, table_q: Tensor, table_k: Tensor, rel_idx: TensorLike
    ) -> Tensor:
        table_q = _checks.table("table_q", table_q, self.like)
        length = table_q.shape[1]
        table_k = _checks.table("table_k", table_k, self.like, length)
        graph = Graph(own, other, self.table_index("rel_idx", rel_idx, length, other.shape[0]), length)
        self.finish()
        dots = graph.dot(wide(self.rows), None, table_q) + graph.reversed().dot(wide(key), None, table_k)
        return dots.to(self.dtype)

    def sum(
        self, attn: Tensor, graph: Graph, count: int | None, table: Tensor | None = None, rel_idx: Any = None
    ) -> Tensor:
        """Sum into `count` rows, or into as many as the graph's queries reach."""
        edges = graph.own.shape[0]
        attn = _checks.per_edge("attn", attn, self.like, edges, widens=table is not None)
        if table is not None:
            table = _checks.table("table", table, self.like)
            graph = graph._replace(
                table_rows=self.table_index("rel_idx", rel_idx, table.shape[1], edges), length=table.shape[1]
            )
        if count is None:
            reach = graph.own.max().clamp(min=-1) + 1 if edges else graph.own.new_zeros(())
            count = self.finish(reach) if self.enabled else read_size(reach)
        else:
            self.finish()
        return graph.sum(attn, self.rows, table, 0 if count is None else count).to(self.dtype)

    def sum_by_index(
        self, attn: Tensor, index0: TensorLike, index1: TensorLike, num_queries: Int | None, *table: Any
    ) -> Tensor:
        count = None if num_queries is None else _checks.count("num_queries", num_queries)
        other = self.edge_index("index1", index1, self.rows)
        return self.sum(
            attn, Graph(self.index("index0", index0, ("M",), count, other.shape[0]), other), count, *table
        )


@leaf
@float32_under_autocast
def attention_step1(
    q: Tensor, k: Tensor, index0: TensorLike, index1: TensorLike, *, check: bool = True
) -> Tensor:
    """Give `(q[index0] * k[index1]).sum(-1)`, for edges in any order."""
    step = _Step("q", q, check)
    k, own = _checks.features("k", k, step.like), step.edge_index("index0", index0, q)
    return step.dot(k, own, step.edge_index("index1", index1, k, own.shape[0]))


@leaf
@float32_under_autocast
def attention_step1_v2(
    q: Tensor,
    k: Tensor,
    index1: TensorLike,
    index0_offsets: TensorLike,
    n_max: Any = None,
    *,
    check: bool = True,
) -> Tensor:
    """Do `attention_step1` where query `n` has the edges from `index0_offsets[n]` to the next offset."""
    step = _Step("q", q, check)
    k = _checks.features("k", k, step.like)
    other = step.edge_index("index1", index1, k)
    return step.dot(k, step.expanded("index0_offsets", index0_offsets, other.shape[0], q.shape[0]), other)


@leaf
@float32_under_autocast
def attention_step2(
    attn: Tensor,
    v: Tensor,
    index0: TensorLike,
    index1: TensorLike,
    *,
    num_queries: Int | None = None,
    check: bool = True,
) -> Tensor:
    """Sum `attn * v[index1]` by `index0`, into `num_queries` rows or else `max(index0) + 1`."""
    return _Step("v", v, check).sum_by_index(attn, index0, index1, num_queries)


attention_step2_v2 = attention_step2


@leaf
@float32_under_autocast
def dot_prod_with_idx(
    q: Tensor, index: TensorLike, table: Tensor, rel_idx: TensorLike, *, check: bool = True
) -> Tensor:
    """Give the dot product of `q[index]` with the sum of each edge's three table rows."""
    step = _Step("q", q, check)
    table, own = _checks.table("table", table, step.like), step.edge_index("index", index, q)
    graph = Graph(
        own, None, step.table_index("rel_idx", rel_idx, table.shape[1], own.shape[0]), table.shape[1]
    )
    step.finish()
    return graph.dot(step.rows, None, table)


@leaf
@float32_under_autocast
def dot_prod_with_idx_v2(
    q: Tensor,
    index_q: TensorLike,
    k: Tensor,
    index_k: TensorLike,
    table_q: Tensor,
    table_k: Tensor,
    rel_idx: TensorLike,
    *,
    check: bool = True,
) -> Tensor:
    """Add `dot_prod_with_idx` of the queries and of the keys."""
    step = _Step("q", q, check)
    k, own = _checks.features("k", k, step.like), step.edge_index("index_q", index_q, q)
    return step.table_dots(
        k, own, step.edge_index("index_k", index_k, k, own.shape[0]), table_q, table_k, rel_idx
    )


@leaf
@float32_under_autocast
def dot_prod_with_idx_v3(
    q: Tensor,
    index_q_offsets: TensorLike,
    n_max: Any,
    k: Tensor,
    index_k: TensorLike,
    table_q: Tensor,
    table_k: Tensor,
    rel_idx: TensorLike,
    *,
    check: bool = True,
) -> Tensor:
    """Do `dot_prod_with_idx_v2` with offsets for the queries."""
    step = _Step("q", q, check)
    k = _checks.features("k", k, step.like)
    other = step.edge_index("index_k", index_k, k)
    own = step.expanded("index_q_offsets", index_q_offsets, other.shape[0], q.shape[0])
    return step.table_dots(k, own, other, table_q, table_k, rel_idx)


@leaf
@float32_under_autocast
def attention_step2_with_rel_pos_value(
    attn: Tensor,
    v: Tensor,
    index0: TensorLike,
    index1: TensorLike,
    table: Tensor,
    rel_idx: TensorLike,
    *,
    num_queries: Int | None = None,
    check: bool = True,
) -> Tensor:
    """Do `attention_step2` on `v[index1]` plus the sum of each edge's three table rows."""
    return _Step("v", v, check).sum_by_index(attn, index0, index1, num_queries, table, rel_idx)


@leaf
@float32_under_autocast
def attention_step2_with_rel_pos_value_v2(
    attn: Tensor,
    v: Tensor,
    index0_offsets: TensorLike,
    n_max: Any,
    index1: TensorLike,
    table: Tensor,
    rel_idx: TensorLike,
    *,
    check: bool = True,
) -> Tensor:
    """Do `attention_step2_with_rel_pos_value` by offsets, into `len(index0_offsets) - 1` rows."""
    step = _Step("v", v, check)
    other = step.edge_index("index1", index1, v)
    offsets = step.integers("index0_offsets", index0_offsets, ("N + 1",))
    graph = Graph(step.expanded("index0_offsets", offsets, other.shape[0]), other, is_sorted=True)
    return step.sum(attn, graph, offsets.shape[0] - 1, table, rel_idx)

"""A checked and sorted list of edges."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from . import _edge_ops
from ._checks import Inspection
from ._runtime import checks
from ._runtime.checks import Int

_TENSORS = ("query_index", "key_index", "offsets", "order")


class Edges:
    """The pairs of a query and a key that attend. Build it once, and use it in every layer.

    Edges may come in any order, and duplicates count. Per-edge tensors always keep the order given here.

    Args:
        query_index: Each edge's query, `(M,)`.
        key_index: Each edge's key, `(M,)`.
        num_queries: The number of queries.
        num_keys: The number of keys.
        check: Whether to wait for the device and raise on an index out of range. Unchecked, such an edge
            contributes nothing.
    """

    query_index: Tensor
    key_index: Tensor
    offsets: Tensor
    """Where each query's edges begin in `order`, and where the last one's end."""
    order: Tensor | None
    """The edges by ascending query, or None if they are known to be so already."""
    num_keys: int

    def __init__(
        self, query_index: Tensor, key_index: Tensor, num_queries: Int, num_keys: Int, *, check: bool = True
    ) -> None:
        queries, self.num_keys = (
            checks.integer("num_queries", num_queries, 0),
            checks.integer("num_keys", num_keys, 0),
        )
        checks.tensor("query_index", query_index)
        given = Inspection("query_index", query_index, check)
        self.query_index = given.index("query_index", query_index, ("M",), queries).contiguous()
        self.key_index = given.index(
            "key_index", key_index, ("M",), self.num_keys, query_index.shape[0]
        ).contiguous()
        is_sorted = given.finish(
            (query_index[1:] >= query_index[:-1]).all().long() if given.enabled else None
        )
        ascending, self.order = (self.query_index, None) if is_sorted else self.query_index.sort(stable=True)
        every_query = torch.arange(queries + 1, dtype=ascending.dtype, device=ascending.device)
        self.offsets = torch.searchsorted(ascending, every_query)

    @classmethod
    def from_offsets(
        cls, offsets: Tensor, key_index: Tensor, num_keys: Int, *, check: bool = True
    ) -> "Edges":
        """Give query `n` the keys `key_index[offsets[n]:offsets[n + 1]]`."""
        keys = checks.integer("num_keys", num_keys, 0)
        checks.tensor("key_index", key_index)
        given = Inspection("key_index", key_index, check)
        given.index("key_index", key_index, ("M",), keys)
        given.offsets("offsets", offsets, key_index.shape[0])
        given.finish()
        return _assemble(
            [_edge_ops.expand(offsets, key_index.shape[0]), key_index.contiguous(), offsets, None], keys
        )

    @classmethod
    def from_neighbors(
        cls, index: Tensor, num_keys: Int, *, num_edges: Int | None = None, check: bool = True
    ) -> "Edges":
        """Give query `n` the keys `index[n]`, as `knn` returns them. A slot of -1 is no edge.

        `num_edges`, the number of slots that are not -1, spares the wait for the device.
        """
        keys = checks.integer("num_keys", num_keys, 0)
        checks.tensor("index", index)
        given = Inspection("index", index, check)
        real = given.index("index", index, ("N", "k"), keys, least=-1) >= 0
        offsets = torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0))
        count = given.finish(offsets[-1])
        if num_edges is not None:
            if count is not None and count != num_edges:
                raise ValueError(
                    f"num_edges must be the number of slots that are not -1, {count}, got {num_edges}"
                )
            count = checks.integer("num_edges", num_edges, 0)
        slots = torch.nonzero_static(real.flatten(), size=int(offsets[-1]) if count is None else count)[:, 0]
        return cls.from_offsets(offsets, index.flatten()[slots], keys, check=False)

    @property
    def num_queries(self) -> int:
        """The number of queries."""
        return self.offsets.shape[0] - 1

    @property
    def device(self) -> torch.device:
        """Where the indices are."""
        return self.offsets.device

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Edges":
        """Give these edges on another device."""
        tensors, num_keys = _flatten(self)
        return _unflatten([x.to(torch.device(device), non_blocking=non_blocking) for x in tensors], num_keys)

    def __len__(self) -> int:
        """Give the number of edges."""
        return self.query_index.shape[0]

    def __repr__(self) -> str:
        """Give the sizes."""
        return f"Edges({len(self)} edges, {self.num_queries} queries, {self.num_keys} keys, on {self.device})"


def _assemble(tensors: Sequence[Any], num_keys: int) -> Edges:
    edges = object.__new__(Edges)
    edges.query_index, edges.key_index, edges.offsets, edges.order = tensors
    edges.num_keys = num_keys
    return edges


def _flatten(edges: Edges) -> tuple[list[Any], int]:
    tensors = [edges.query_index, edges.key_index, edges.offsets, edges.order]
    return tensors[: 3 if edges.order is None else 4], edges.num_keys


def _unflatten(tensors: Any, num_keys: int) -> Edges:
    return _assemble([*tensors, None][:4], num_keys)


def _flatten_with_keys(edges: Edges) -> tuple[list[tuple[Any, Any]], int]:
    tensors, num_keys = _flatten(edges)
    return list(zip(map(pytree.GetAttrKey, _TENSORS), tensors, strict=False)), num_keys


pytree.register_pytree_node(
    Edges,
    _flatten,
    _unflatten,
    serialized_type_name="nearops.points.Edges",
    flatten_with_keys_fn=_flatten_with_keys,
)

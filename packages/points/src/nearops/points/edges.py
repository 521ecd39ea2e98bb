"""A checked and sorted list of edges."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _checks, _edge_ops, _ops
from ._checks import Inspection
from ._runtime import checks, torch_internals
from ._runtime.checks import Int, TensorLike
from ._runtime.recording import in_onnx_export, leaf
from ._search import Search

_TENSORS = ("query_index", "key_index", "offsets", "order")


class Edges:
    """The pairs of a query and a key that attend. Build it once, and use it in every layer.

    Edges may come in any order, and duplicates count. Per-edge tensors always keep the order given here.
    It keeps copies of the indices, so the caller may reuse those.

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
        self,
        query_index: TensorLike,
        key_index: TensorLike,
        num_queries: Int,
        num_keys: Int,
        *,
        check: bool = True,
    ) -> None:
        queries, self.num_keys = (
            _checks.count("num_queries", num_queries),
            _checks.count("num_keys", num_keys),
        )
        given = Inspection(*_first_tensor(query_index=query_index, key_index=key_index), check)
        own = self.query_index = _copy(given.index("query_index", query_index, ("M",), queries))
        self.key_index = _copy(given.index("key_index", key_index, ("M",), self.num_keys, own.shape[0]))
        if given.finish((own[1:] >= own[:-1]).all().long() if given.enabled else None):
            every_query = torch.arange(queries + 1, dtype=own.dtype, device=own.device)
            self.order, self.offsets = None, torch.searchsorted(own, every_query)
        else:
            self.order, self.offsets = _edge_ops.sort_edges(own, queries)

    @classmethod
    def from_offsets(
        cls, offsets: TensorLike, key_index: TensorLike, num_keys: Int, *, check: bool = True
    ) -> "Edges":
        """Give query `n` the keys `key_index[offsets[n]:offsets[n + 1]]`."""
        return _checked_from_offsets(offsets, key_index, num_keys, check)

    @classmethod
    def from_neighbors(
        cls, index: TensorLike, num_keys: Int, *, num_edges: Int | None = None, check: bool = True
    ) -> "Edges":
        """Give query `n` the keys `index[n]`, as `knn` returns them. A slot of -1 is no edge.

        `num_edges`, the number of slots that are not -1, spares the wait for the device.
        """
        return _from_neighbors(index, num_keys, num_edges, check)

    @classmethod
    def from_radius(
        cls,
        xyz: Tensor,
        query_xyz: Tensor,
        radius: float,
        offset: TensorLike | None = None,
        query_offset: TensorLike | None = None,
        *,
        num_edges: Int | None = None,
        check: bool = True,
    ) -> "Edges":
        """Give each query every point that `ball_query` finds, with no cap, by ascending index.

        The points of a batch count as if it were flattened. `num_edges` spares the wait for the device.
        """
        return _from_radius(xyz, query_xyz, radius, offset, query_offset, num_edges, check)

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
        (tensors, num_keys), non_blocking = _flatten(self), checks.flag("non_blocking", non_blocking)
        return _unflatten([x.to(torch.device(device), non_blocking=non_blocking) for x in tensors], num_keys)

    def __len__(self) -> int:
        """Give the number of edges."""
        return self.query_index.shape[0]

    def __repr__(self) -> str:
        """Give the sizes."""
        return f"Edges({len(self)} edges, {self.num_queries} queries, {self.num_keys} keys, on {self.device})"


def _first_tensor(**given: TensorLike) -> tuple[str, Tensor]:
    """Give the argument that sets the device: the first tensor, or else the first as one."""
    names = [name for name, value in given.items() if isinstance(value, Tensor)] or list(given)
    return names[0], checks.as_tensor(names[0], given[names[0]])


def _copy(index: Tensor) -> Tensor:
    return index.clone(memory_format=torch.contiguous_format)


@leaf
def _checked_from_offsets(offsets: TensorLike, key_index: TensorLike, num_keys: Int, check: bool) -> Edges:
    keys = _checks.count("num_keys", num_keys)
    given = Inspection(*_first_tensor(key_index=key_index, offsets=offsets), check)
    key_index = given.index("key_index", key_index, ("M",), keys)
    offsets = given.offsets("offsets", offsets, key_index.shape[0])
    given.finish()
    return _from_offsets(_copy(offsets), _copy(key_index), keys)


@leaf
def _from_neighbors(index: TensorLike, num_keys: Int, num_edges: Int | None, check: bool) -> Edges:
    keys, index = _checks.count("num_keys", num_keys), checks.as_tensor("index", index)
    given = Inspection("index", index, check)
    real = given.index("index", index, ("N", "k"), keys, least=-1) >= 0
    offsets = torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0))
    count = given.finish(offsets[-1])
    if num_edges is not None:
        if count is not None and count != num_edges:
            raise ValueError(
                f"num_edges must be the number of slots that are not -1, {count}, got {num_edges}"
            )
        count = checks.size("num_edges", num_edges, 0)
    if count is None or in_onnx_export():
        slots = real.flatten().nonzero()
    else:
        slots = torch.nonzero_static(real.flatten(), size=count)
    return _from_offsets(offsets, index.flatten()[slots[:, 0]], keys)


@leaf
def _from_radius(
    xyz: Tensor,
    query_xyz: Tensor,
    radius: float,
    offset: TensorLike | None,
    query_offset: TensorLike | None,
    num_edges: Int | None,
    check: bool,
) -> Edges:
    radius = _checks.length("radius", radius)
    search = Search.take(xyz, query_xyz, offset, query_offset, check)
    operands, keys = search.operands(), search.points.xyz.shape[0]
    offsets = torch.nn.functional.pad(_ops.ball_counts(*operands, radius).cumsum(0), (1, 0))
    count = search.given.finish_with_size(offsets[-1], "num_edges", num_edges)
    edges = _from_offsets(offsets, _ops.ball_members(*operands, offsets, radius, count), keys)
    if xyz.is_cuda:  # where a query's members come in any order
        query = edges.query_index.long()
        places = torch.where(query < 0, offsets.shape[0], query) * keys + edges.key_index
        edges.key_index = edges.key_index[places.argsort()]
    return edges


def _from_offsets(offsets: Tensor, key_index: Tensor, num_keys: int) -> Edges:
    return _assemble([_edge_ops.expand(offsets, key_index.shape[0]), key_index, offsets, None], num_keys)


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
    return list(zip(map(torch_internals.GetAttrKey, _TENSORS), tensors, strict=False)), num_keys


torch.serialization.add_safe_globals([Edges])  # so that torch.load takes it by default
torch_internals.register_pytree_node(
    Edges,
    _flatten,
    _unflatten,
    serialized_type_name="nearops.points.Edges",
    flatten_with_keys_fn=_flatten_with_keys,
)

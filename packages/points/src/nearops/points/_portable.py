"""The operators for ONNX. As in the kernels, an index out of range contributes nothing."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._checks import wide
from ._runtime import onnx_nodes
from ._runtime.derivatives import Call
from ._runtime.recording import is_tracing

_QUERIES_AT_ONCE = 64


def _within(index: Tensor, count: int) -> Tensor:
    return (index >= 0) & (index < count)


def row_numbers(index: Tensor, count: int) -> Tensor:
    """Count rows from 1, and give 0 for an index out of range."""
    return (index.long() + 1) * _within(index, count)


def gather(rows: Tensor, index: Tensor) -> Tensor:
    """Do the operator `gather`, on rows of any shape."""
    return torch.cat([rows.new_zeros(1, *rows.shape[1:]), rows])[row_numbers(index, rows.shape[0])]


def over_batch(index: Tensor, count: int) -> Tensor:
    """Count `(B, M, k)` indices over a whole batch of clouds of `count` points, with -1 for none."""
    firsts = torch.arange(index.shape[0], device=index.device)[:, None, None] * count
    return (index + firsts).masked_fill(~_within(index, count), -1)


def gather_columns(call: Call) -> Tensor:
    """Do the operator `gather_columns`."""
    slots = gather(call.columns.transpose(1, 2).flatten(0, 1), over_batch(call.index, call.columns.shape[2]))
    terms = slots if call.weight is None else slots * call.weight.unsqueeze(3)
    return terms.sum(2).transpose(1, 2).to(slots.dtype)


def count_below(ascending: Tensor, values: Tensor) -> Tensor:
    """Do `searchsorted`, by sorting both lists together. Among equals, `values` come first."""
    order = torch.cat([2 * values, 2 * ascending + 1]).argsort()
    passed = (order >= values.shape[0]).long().cumsum(0)
    return passed.scatter(0, order, passed)[: values.shape[0]]


def sum_by(index: Tensor, terms: Tensor, count: int) -> Tensor:
    """Add each of `terms` to the one of `count` rows that `index` names."""
    slots = row_numbers(index, count).reshape(-1, *[1] * (terms.dim() - 1)).expand_as(terms)
    return terms.new_zeros(count + 1, *terms.shape[1:]).scatter_add(0, slots, terms)[1:]


def _far_ends(call: Call) -> tuple[Tensor, Tensor]:
    """Give what lies at each edge's far end, and whether its indices there are in range."""
    parts = [] if call.rows is None else [(wide(call.rows), call.other)]
    if call.table is not None:
        table = wide(call.table)
        parts += [(table[axis], call.table_rows[:, axis]) for axis in range(3)]
    total, valid = gather(*parts[0]), _within(parts[0][1], parts[0][0].shape[0])
    for rows, index in parts[1:]:
        total, valid = total + gather(rows, index), valid & _within(index, rows.shape[0])
    return total, valid


def edge_dot(call: Call) -> Tensor:
    """Do the operator `edge_dot`."""
    far, valid = _far_ends(call)
    dots = (gather(wide(call.own_rows), call.own) * far).sum(2)
    return dots.masked_fill(~valid[:, None], 0).to(call.own_rows.dtype)


def edge_sum(call: Call) -> Tensor:
    """Do the operator `edge_sum`."""
    far, valid = _far_ends(call)
    sums = sum_by(call.own.masked_fill(~valid, -1), wide(call.scalars).unsqueeze(2) * far, call.count)
    return sums.to(call.scalars.dtype)


def sort_edges(call: Call) -> tuple[Tensor, Tensor]:
    """Do the operator `sort_edges`."""
    own, valid = call.own.long(), _within(call.own, call.queries)
    place = torch.arange(own.shape[0], device=own.device)
    order = ((own * valid + call.queries * (~valid).long()) * own.shape[0] + place).argsort()
    return order, torch.cat([own.new_zeros(1), sum_by(own, torch.ones_like(own), call.queries).cumsum(0)])


def _passed(bounds: Tensor, count: int) -> Tensor:
    """Give for each of `count` items the number of `bounds` that are at or before it."""
    return sum_by(bounds, torch.ones_like(bounds, dtype=torch.int64), count).cumsum(0)


def expand(call: Call) -> Tensor:
    """Do the operator `expand`."""
    passed = _passed(call.offsets, call.edges)
    inside: Tensor = passed < call.offsets.shape[0]
    return (passed * inside - 1).int()


def cloud_numbers(xyz: Tensor, ends: Tensor | None) -> Tensor:
    """Give each point's cloud."""
    return xyz.new_zeros(xyz.shape[0], dtype=torch.int64) if ends is None else _passed(ends, xyz.shape[0])


def _squared_distances(queries: Tensor, columns: Tensor) -> Tensor:
    """From (query, axis) and (axis, point), with the kernels' rounding where there are up to three axes."""
    gaps = queries.unsqueeze(2) - columns
    return (gaps * gaps).sum(1)


def _in_blocks(
    name: str,
    function: Callable[..., Sequence[Tensor]],
    queries: Sequence[Tensor],
    constants: Sequence[Tensor],
) -> list[Tensor]:
    """Give `function(*queries, *constants)`, a few queries at a time, so that no matrix has all the pairs."""
    if is_tracing():  # that exporter makes no loops
        return list(function(*queries, *constants))
    count, device = queries[0].shape[0], queries[0].device
    blocks = torch.arange(count // _QUERIES_AT_ONCE + 2, device=device)  # a count of 1 would be frozen
    index = blocks[:, None] * _QUERIES_AT_ONCE + torch.arange(_QUERIES_AT_ONCE, device=device)

    def step(unused: Tensor, *tensors: Tensor) -> list[Tensor]:
        return [unused.clone(), *function(*tensors)]

    _, *results = onnx_nodes.scan(name, step, [blocks[:1]], [gather(x, index) for x in queries], constants)
    return [x.flatten(0, 1)[torch.arange(count, device=device)] for x in results]


def _in_own_cloud(queries: Tensor, query_clouds: Tensor, columns: Tensor, clouds: Tensor) -> Tensor:
    """Give the squared distances, with inf for the points of other clouds."""
    return _squared_distances(queries, columns).masked_fill(query_clouds[:, None] != clouds, torch.inf)


def _search(name: str, call: Call, choose: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Give each query the `k` points of its cloud that have the least `choose(squared distances)`."""
    k = call.k

    def block(queries: Tensor, query_clouds: Tensor, columns: Tensor, clouds: Tensor) -> list[Tensor]:
        squared = _in_own_cloud(queries, query_clouds, columns, clouds)
        rank, index = choose(squared).topk(k, largest=False)  # ONNX breaks ties by the lowest index
        missing = rank == torch.inf
        return [
            index.masked_fill(missing, -1).int(),
            squared.gather(1, index).masked_fill(missing, torch.inf),
        ]

    columns = torch.nn.functional.pad(call.xyz.T, (0, k))  # points of no cloud, so that there are enough
    clouds = torch.nn.functional.pad(cloud_numbers(call.xyz, call.ends), (0, k), value=-1)
    index, squared = _in_blocks(
        name, block, [call.query_xyz, cloud_numbers(call.query_xyz, call.query_ends)], [columns, clouds]
    )
    return index, squared


def knn(call: Call) -> tuple[Tensor, Tensor]:
    """Do the operator `knn`."""
    return _search("knn", call, lambda squared: squared)


def _squared_radius(call: Call) -> float:
    """Round as the kernels do."""
    single = call.xyz.dtype == torch.float32
    radius: float = ctypes.c_float(call.radius).value if single else call.radius
    return radius * radius


def ball(call: Call) -> tuple[Tensor, Tensor]:
    """Do the operator `ball`."""
    limit, by_index = _squared_radius(call), call.by_index

    def rank(squared: Tensor) -> Tensor:
        return (torch.zeros_like(squared) if by_index else squared).masked_fill(squared >= limit, torch.inf)

    return _search("ball_query", call, rank)


def _in_ball(call: Call) -> Tensor:
    queries = call.query_xyz, cloud_numbers(call.query_xyz, call.query_ends)
    return _in_own_cloud(*queries, call.xyz.T, cloud_numbers(call.xyz, call.ends)) < _squared_radius(call)


def ball_counts(call: Call) -> Tensor:
    """Do the operator `ball_counts`. Like `ball_members`, it takes a matrix of all the pairs."""
    return _in_ball(call).long().sum(1)


def ball_members(call: Call) -> Tensor:
    """Do the operator `ball_members`."""
    columns = _in_ball(call).nonzero()[:, 1]
    return columns[torch.arange(call.members, device=columns.device)].int()


def sample(call: Call) -> Any:
    """Do the operator `sample`, as a loop over the samples."""

    def step(nearest: Tensor, cloud: Tensor, columns: Tensor, clouds: Tensor) -> list[Tensor]:
        elsewhere = clouds != cloud
        pick = nearest.masked_fill(elsewhere, -1).argmax(0, keepdim=True)
        squared = _squared_distances(columns.index_select(1, pick).T, columns)[0]
        return [torch.minimum(nearest, squared.masked_fill(elsewhere, torch.inf)), pick.int()]

    xyz = call.xyz
    wanted = _passed(
        call.sample_ends, call.samples + 2
    )  # a loop needs a step, and a count of 1 would be frozen
    nearest = xyz.new_full((xyz.shape[0],), torch.inf)
    _, picks = onnx_nodes.scan(
        "farthest_point_sample", step, [nearest], [wanted], [xyz.T, cloud_numbers(xyz, call.ends)]
    )
    return picks[torch.arange(call.samples, device=xyz.device), 0]

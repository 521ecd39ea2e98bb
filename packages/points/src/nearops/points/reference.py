"""The operators in plain PyTorch. They define the results, and check nothing."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ._checks import wide
from .edges import Edges


def table_rows(table: Tensor, index: Tensor) -> Tensor:
    """Give each edge the sum of its three rows of a table: `(M, heads, d)`."""
    return table[index[:, 0], :, :, 0] + table[index[:, 1], :, :, 1] + table[index[:, 2], :, :, 2]


def sum_by(index: Tensor, terms: Tensor, count: int) -> Tensor:
    """Add each of `terms` to the one of `count` rows that `index` names."""
    return terms.new_zeros(count, *terms.shape[1:]).index_add(0, index, terms)


def edge_dot(query: Tensor, key: Tensor, edges: Edges) -> Tensor:
    """Define `nearops.points.edge_dot`."""
    return (query[edges.query_index] * key[edges.key_index]).sum(-1)


def edge_softmax(scores: Tensor, edges: Edges) -> Tensor:
    """Define `nearops.points.edge_softmax`."""
    own, top = edges.query_index, scores.new_full((edges.num_queries, scores.shape[1]), -torch.inf)
    top = top.scatter_reduce(0, own.long()[:, None].expand_as(scores), scores.detach(), "amax")
    weights = (scores - top.masked_fill(top == -torch.inf, 0)[own]).exp()
    total = sum_by(own, weights, edges.num_queries)
    return weights / total.masked_fill(total == 0, 1)[own]


def edge_sum(weights: Tensor, value: Tensor, edges: Edges) -> Tensor:
    """Define `nearops.points.edge_sum`."""
    return sum_by(edges.query_index, weights[..., None] * value[edges.key_index], edges.num_queries)


def edge_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edges: Edges,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    table_index: Any = None,
    query_table: Tensor | None = None,
    key_table: Tensor | None = None,
    value_table: Tensor | None = None,
) -> Tensor:
    """Define `nearops.points.edge_attention`."""
    q = (query * (query.shape[2] ** -0.5 if scale is None else scale))[edges.query_index]
    k, v = key[edges.key_index], value[edges.key_index]
    logits = (q * k).sum(-1) + (0 if bias is None else bias)
    for rows, table in ((q, query_table), (k, key_table)):
        if table is not None:
            logits = logits + (rows * table_rows(table, table_index)).sum(-1)
    if value_table is not None:
        v = v + table_rows(value_table, table_index)
    return sum_by(edges.query_index, edge_softmax(logits, edges)[..., None] * v, edges.num_queries)


def aggregation(input: Tensor, position: Tensor, weight: Tensor, idx: Tensor) -> Tensor:
    """Define `nearops.points.aggregation`."""
    channel = torch.arange(input.shape[1], device=input.device) % weight.shape[2]
    return ((input[idx] + position) * weight[..., channel]).masked_fill((idx < 0)[..., None], 0).sum(1)


def gather_columns(input: Tensor, idx: Tensor, weight: Tensor | None = None) -> Tensor:
    """Define `nearops.points.gather_columns`."""
    slots = idx.long().flatten(1)[:, None].expand(-1, input.shape[1], -1)
    picked: Tensor = F.pad(input, (1, 0)).gather(2, slots + 1).unflatten(2, idx.shape[1:])
    return picked if weight is None else (picked * weight.masked_fill(idx < 0, 0)[:, None]).sum(-1)


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Give the squared distances between points, rounded step by step as the kernels round them."""
    return functools.reduce(torch.add, [gap * gap for gap in (wide(a) - wide(b)).unbind(-1)])


def _spans(ends: Tensor | None, total: int) -> list[tuple[int, int]]:
    bounds = [0, total] if ends is None else [0, *map(int, ends)]
    return list(itertools.pairwise(bounds))


def farthest_point_sample(
    xyz: Tensor, offset: Tensor, new_offset: Tensor, *, start: Tensor | None = None
) -> Tensor:
    """Define `nearops.points.farthest_point_sample` on concatenated clouds."""
    picks = [torch.empty(0, dtype=torch.int64, device=xyz.device)]
    spans = zip(_spans(offset, 0), _spans(new_offset, 0), strict=True)
    for number, ((begin, end), (first, last)) in enumerate(spans):
        cloud = xyz[begin:end].detach()
        nearest = torch.full_like(wide(cloud[:, 0]), torch.inf)
        for sample in range(first, last):
            pick = nearest.argmax(0, keepdim=True)  # the first of equals
            if sample == first and start is not None:
                pick = start[number : number + 1] - begin
            nearest = torch.minimum(nearest, squared_distances(cloud, cloud[pick]))
            picks.append(begin + pick)
    return torch.cat(picks).int()


def ball_query(
    xyz: Tensor,
    query_xyz: Tensor,
    radius: float,
    k: int,
    offset: Tensor | None = None,
    query_offset: Tensor | None = None,
    *,
    order: str = "distance",
) -> tuple[Tensor, Tensor]:
    """Define `nearops.points.ball_query` on concatenated clouds."""
    indices, squares = [xyz.new_empty(0, k, dtype=torch.int64)], [wide(xyz).new_empty(0, k)]
    limit = wide(xyz).new_full((), radius).square()
    for (begin, end), (first, last) in zip(
        _spans(offset, len(xyz)), _spans(query_offset, len(query_xyz)), strict=True
    ):
        margin = (0, max(k - (end - begin), 0))
        for queries in query_xyz[first:last].split(256):
            squared = squared_distances(queries[:, None], xyz[begin:end]).detach()
            outside = (squared >= limit) & (radius < torch.inf)
            squared = squared.masked_fill(outside, torch.inf)
            chosen = (squared if order == "distance" else outside.int()).argsort(stable=True)[:, :k]
            index = (begin + chosen).masked_fill(outside.gather(1, chosen), -1)
            indices.append(F.pad(index, margin, value=-1))
            squares.append(F.pad(squared.gather(1, chosen), margin, value=torch.inf))
    return torch.cat(indices).int(), torch.cat(squares).sqrt()


def knn(
    xyz: Tensor, query_xyz: Tensor, k: int, offset: Tensor | None = None, query_offset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Define `nearops.points.knn` on concatenated clouds."""
    return ball_query(xyz, query_xyz, torch.inf, k, offset, query_offset)


def chamfer_distance(
    a: Tensor, b: Tensor, a_offset: Tensor | None = None, b_offset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Define `nearops.points.chamfer_distance` on concatenated clouds."""
    results: tuple[list[Tensor], list[Tensor]] = [], []
    for (begin, end), (first, last) in zip(_spans(a_offset, len(a)), _spans(b_offset, len(b)), strict=True):
        pairs = F.pad(squared_distances(a[begin:end, None], b[first:last]), (0, 1, 0, 1), value=torch.inf)
        results[0].append(pairs[:-1].min(1).values)
        results[1].append(pairs[:, :-1].min(0).values)
    return torch.cat(results[0]).to(a.dtype), torch.cat(results[1]).to(a.dtype)


def voxelize(xyz: Tensor, size: float, offset: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Define `nearops.points.voxelize` on concatenated clouds, from their minima."""
    cells, ends = [xyz.new_empty(0, dtype=torch.int64)], [0]
    for begin, end in _spans(offset, len(xyz)):
        ends.append(ends[-1])
        if begin < end:
            cloud = wide(xyz[begin:end]).detach()
            grid = ((cloud - cloud.amin(0)) / cloud.new_full((), size)).floor()
            occupied, cell = grid.flip(1).unique(dim=0, return_inverse=True)
            cells.append(ends[-1] + cell)
            ends[-1] += len(occupied)
    return torch.cat(cells), torch.tensor(ends[1:], dtype=torch.int64, device=xyz.device)


def pool(features: Tensor, cell: Tensor, num_cells: int, reduce: str = "max") -> Tensor:
    """Define `nearops.points.pool` on concatenated clouds."""
    function = getattr(torch, "amax" if reduce == "max" else reduce)
    members = [features[cell == number] for number in range(num_cells)]
    return torch.stack([function(rows, 0) if len(rows) else rows.sum(0) for rows in members])

"""The operators in plain PyTorch. They define the results, and check nothing."""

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


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Give the squared distances between points, rounded step by step as the kernels round them."""
    x, y, z = (wide(a) - wide(b)).unbind(-1)
    return (x * x + y * y) + z * z


def _spans(ends: Tensor | None, total: int) -> list[tuple[int, int]]:
    bounds = [0, total] if ends is None else [0, *map(int, ends)]
    return list(itertools.pairwise(bounds))


def farthest_point_sample(xyz: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    """Define `nearops.points.farthest_point_sample`."""
    picks = [torch.empty(0, dtype=torch.int64, device=xyz.device)]
    for (begin, end), (first, last) in zip(_spans(offset, 0), _spans(new_offset, 0), strict=True):
        cloud = xyz[begin:end].detach()
        nearest = torch.full_like(wide(cloud[:, 0]), torch.inf)
        for _ in range(first, last):
            pick = nearest.argmax(0, keepdim=True)  # the first of equals
            nearest = torch.minimum(nearest, squared_distances(cloud, cloud[pick]))
            picks.append(begin + pick)
    return torch.cat(picks).int()


def knn(
    xyz: Tensor, query_xyz: Tensor, k: int, offset: Tensor | None = None, query_offset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Define `nearops.points.knn`."""
    indices, squares = [xyz.new_empty(0, k, dtype=torch.int64)], [wide(xyz).new_empty(0, k)]
    for (begin, end), (first, last) in zip(
        _spans(offset, len(xyz)), _spans(query_offset, len(query_xyz)), strict=True
    ):
        margin = (0, max(k - (end - begin), 0))
        for queries in query_xyz[first:last].split(256):
            found, order = squared_distances(queries[:, None], xyz[begin:end]).detach().sort(stable=True)
            indices.append(F.pad(begin + order[:, :k], margin, value=-1))
            squares.append(F.pad(found[:, :k], margin, value=torch.inf).clone())
    return torch.cat(indices).int(), torch.cat(squares).sqrt()

"""Sampling and search. Each search gives indices and distances, padded with -1 and 1e5."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from _nearops_pointops import points, require_shape, widened

_FAR = 1e5
_SAME_POINT = 1e-5
"""The squared distance up to which a point is a hit, whatever the radii."""


def farthest_point_sampling(xyz: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    """Do `nearops.points.farthest_point_sample`."""
    return points.farthest_point_sample(xyz, offset, new_offset)


def offset2batch(offset: Tensor) -> Tensor:
    """Give each point its cloud's number, in int64."""
    ends = torch.as_tensor(offset).long()
    return torch.repeat_interleave(ends - F.pad(ends, (1, 0))[:-1])


def batch2offset(batch: Tensor) -> Tensor:
    """Give each cloud's end, in int32."""
    return points.offsets(batch).int()


def _queries(
    xyz: Tensor, offset: Tensor, new_xyz: Tensor | None, new_offset: Tensor | None
) -> tuple[Tensor, Tensor]:
    require_shape("xyz", xyz, "n", "3")
    return (xyz, offset) if new_xyz is None or new_offset is None else (new_xyz, new_offset)


def knn_query(
    nsample: int, xyz: Tensor, offset: Tensor, new_xyz: Tensor | None = None, new_offset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Find the nearest points, nearest first. Without `new_xyz` or `new_offset`, `xyz` queries itself."""
    new_xyz, new_offset = _queries(xyz, offset, new_xyz, new_offset)
    index, distance = points.knn(xyz, new_xyz, nsample, offset, new_offset)
    return index, distance.masked_fill(index < 0, _FAR)


def _stable_order(keys: Tensor) -> Tensor:
    """ONNX's one sort is stable, and its exporters refuse the keyword."""
    return keys.argsort() if torch.onnx.is_in_onnx_export() else keys.argsort(stable=True)


def _shell_query(
    nsample: int,
    radii: tuple[float, float],
    clouds: tuple[Tensor, Tensor, Tensor, Tensor],
    priority: Callable[[Tensor, Tensor], Tensor],
    spread: bool,
) -> tuple[Tensor, Tensor]:
    """List each query's hits by `priority(index, squared distance)`, and keep the first, or a `spread`."""
    (inner, outer), (xyz, offset, new_xyz, new_offset) = radii, clouds
    if nsample < 1:
        raise ValueError(f"nsample must be at least 1, got {nsample}")
    if not inner < outer:
        raise ValueError(f"min_radius must be less than max_radius, got {inner} and {outer}")
    edges = points.Edges.from_radius(xyz, new_xyz, max(outer, 2 * _SAME_POINT**0.5), offset, new_offset)
    query, index = edges.query_index.long(), edges.key_index.long()
    x, y, z = (widened(xyz.detach())[index] - widened(new_xyz.detach())[query]).unbind(1)
    squared = x * x + y * y + z * z
    least, most = (squared.new_full((), radius).square() for radius in radii)
    is_hit = (squared <= _SAME_POINT) | ((squared >= least) & (squared < most))

    order = _stable_order(priority(index, squared))
    order = order[_stable_order((2 * query + (~is_hit).long())[order])]  # each query's hits, then the rest
    hits_before = F.pad(is_hit.long().cumsum(0), (1, 0))[edges.offsets]
    hits = (hits_before[1:] - hits_before[:-1])[:, None]
    rank = torch.arange(nsample, device=xyz.device)
    if spread:
        step = hits.float() / torch.full((), nsample, dtype=torch.float32, device=xyz.device)
        rank = (step.clamp(min=1) * rank).long()
    slots = (edges.offsets[:-1, None] + rank + 1) * (rank < hits)  # slot 0 is the padding
    found = F.pad(index[order], (1, 0), value=-1)[slots]
    return found.int(), F.pad(squared[order], (1, 0))[slots].sqrt().masked_fill(found < 0, _FAR)


def ball_query(
    nsample: int,
    max_radius: float,
    min_radius: float,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Find the points between the radii, nearest first. Of too many, it keeps evenly spaced ones."""
    clouds = xyz, offset, *_queries(xyz, offset, new_xyz, new_offset)
    return _shell_query(nsample, (min_radius, max_radius), clouds, lambda _, squared: squared, spread=True)


def random_ball_query(
    nsample: int,
    max_radius: float,
    min_radius: float,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Find the first points between the radii in a random order, which a cloud's queries share."""

    def place_in_order(index: Tensor, _: Tensor) -> Tensor:
        sizes = F.pad(torch.as_tensor(offset), (1, 0)).diff().tolist()
        places = [torch.randperm(size, dtype=torch.int32, device=xyz.device).argsort() for size in sizes]
        return torch.cat([index[:0], *places])[index]

    clouds = xyz, offset, *_queries(xyz, offset, new_xyz, new_offset)
    return _shell_query(nsample, (min_radius, max_radius), clouds, place_in_order, spread=False)

"""PointNet++'s operators. Points are `(B, N, 3)` and features `(B, C, N)`; indices count within a cloud."""

import torch
from torch import Tensor, nn

from _nearops_pointops import as_original, points, require_shape, widened

_NEAR_ORIGIN = 1e-3
"""The squared length up to which a point counts as padding."""


def furthest_point_sample(xyz: Tensor, npoint: int) -> Tensor:
    """Give `(B, npoint)` samples, starting at point 0 and then passing over the points at the origin."""
    require_shape("xyz", xyz, "B", "N", 3)
    x, y, z = widened(xyz.detach()).unbind(2)
    is_padding = x * x + y * y + z * z <= _NEAR_ORIGIN
    # As copies of the first sample, those are never the farthest.
    index = points.farthest_point_sample(
        torch.where(is_padding[..., None], xyz[:, :1], xyz), num_samples=npoint
    )
    # Once the other points run out, the first of them is repeated.
    first_real = is_padding.int().argmin(1, keepdim=True).int()
    return torch.cat([index[:, :1], torch.where(index == 0, first_real, index)[:, 1:]], 1)


def gather_operation(features: Tensor, idx: Tensor) -> Tensor:
    """Give the `(B, C, M)` features of the `(B, M)` indices."""
    return points.gather_columns(as_original(features), idx)


def grouping_operation(features: Tensor, idx: Tensor) -> Tensor:
    """Give the `(B, C, M, k)` features of the `(B, M, k)` indices."""
    return points.gather_columns(as_original(features), idx)


def ball_query(radius: float, nsample: int, xyz: Tensor, new_xyz: Tensor) -> Tensor:
    """Give the `(B, M, nsample)` lowest indices in each ball, padded with the first, or 0 if it is empty."""
    require_shape("xyz", xyz, "B", "N", 3)
    require_shape("new_xyz", new_xyz, xyz.shape[0], "M", 3)
    index = points.ball_query(xyz, new_xyz, radius, nsample, order="index")[0]
    return torch.maximum(index, index[..., :1].clamp(min=0))


def three_nn(unknown: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Give the `(B, n, 3)` distances and indices of the nearest `known` points, padded with inf and 0."""
    require_shape("known", known, "B", "m", 3)
    require_shape("unknown", unknown, known.shape[0], "n", 3)
    index, distance = points.knn(known, unknown, 3)
    return distance, index.clamp(min=0)


def three_interpolate(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    """Give the `(B, C, n)` sums of the features at the `(B, n, 3)` indices, by `weight`."""
    return points.gather_columns(as_original(features), idx, weight)


def _gather_found(features: Tensor, idx: Tensor) -> Tensor:
    """Gather by indices that a search has made, which need no check."""
    return points.gather_columns(as_original(features), idx, check=False)


def _require_features(features: Tensor, xyz: Tensor) -> Tensor:
    require_shape("features", features, xyz.shape[0], "C", xyz.shape[1])
    return features


def _query_and_group(
    radius: float, nsample: int, use_xyz: bool, xyz: Tensor, new_xyz: Tensor, features: Tensor | None
) -> Tensor:
    if features is None and not use_xyz:
        raise ValueError("features must be given where use_xyz is False")
    idx = ball_query(radius, nsample, xyz, new_xyz)
    if features is not None:
        features = _gather_found(_require_features(features, xyz), idx)
        if not use_xyz:
            return features
    relative = _gather_found(xyz.transpose(1, 2), idx) - new_xyz.transpose(1, 2).unsqueeze(3)
    return relative if features is None else torch.cat([relative, features], 1)


def _group_all(use_xyz: bool, xyz: Tensor, features: Tensor | None) -> Tensor:
    require_shape("xyz", xyz, "B", "N", 3)
    if features is None:
        return xyz.transpose(1, 2).unsqueeze(2)
    features = _require_features(features, xyz)
    return (torch.cat([xyz.transpose(1, 2), features], 1) if use_xyz else features).unsqueeze(2)


for _name in (
    *("furthest_point_sample", "gather_operation", "grouping_operation", "ball_query", "three_nn"),
    *("three_interpolate", "_query_and_group", "_group_all"),
):
    torch.fx.wrap(_name)


class QueryAndGroup(nn.Module):
    """Gives `(B, 3 + C, M, nsample)`: a ball's points less its centre, if `use_xyz`, then the features."""

    def __init__(self, radius: float, nsample: int, use_xyz: bool = True) -> None:
        super().__init__()
        self.radius, self.nsample, self.use_xyz = radius, nsample, use_xyz

    def forward(self, xyz: Tensor, new_xyz: Tensor, features: Tensor | None = None) -> Tensor:
        """Group around the centres `new_xyz`."""
        return _query_and_group(self.radius, self.nsample, self.use_xyz, xyz, new_xyz, features)


class GroupAll(nn.Module):
    """Gives `(B, 3 + C, 1, N)`: all the points, if `use_xyz` or there are no features, then the features."""

    def __init__(self, use_xyz: bool = True) -> None:
        super().__init__()
        self.use_xyz = use_xyz

    def forward(self, xyz: Tensor, new_xyz: Tensor | None, features: Tensor | None = None) -> Tensor:
        """Make one group of each cloud. `new_xyz` is not read."""
        return _group_all(self.use_xyz, xyz, features)


# The original's autograd Functions, of which programs use `apply` alone.


class FurthestPointSampling:
    """`apply` is `furthest_point_sample`."""

    apply = staticmethod(furthest_point_sample)


class GatherOperation:
    """`apply` is `gather_operation`."""

    apply = staticmethod(gather_operation)


class GroupingOperation:
    """`apply` is `grouping_operation`."""

    apply = staticmethod(grouping_operation)


class BallQuery:
    """`apply` is `ball_query`."""

    apply = staticmethod(ball_query)


class ThreeNN:
    """`apply` is `three_nn`."""

    apply = staticmethod(three_nn)


class ThreeInterpolate:
    """`apply` is `three_interpolate`."""

    apply = staticmethod(three_interpolate)

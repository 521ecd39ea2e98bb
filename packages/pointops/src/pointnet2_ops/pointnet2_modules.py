"""PointNet++'s layers: set abstraction on the way down, and feature propagation on the way up."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from _nearops_pointops import as_original, inverse_distance_weights, points, require_shape

from . import pointnet2_utils


def build_shared_mlp(mlp_spec: Sequence[int], bn: bool = True) -> nn.Sequential:
    """Give a 1x1 convolution, a batch norm if `bn`, and a ReLU for each step between the widths."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(mlp_spec):
        layers.append(nn.Conv2d(inputs, outputs, 1, bias=not bn))
        layers += [nn.BatchNorm2d(outputs), nn.ReLU(True)] if bn else [nn.ReLU(True)]
    return nn.Sequential(*layers)


def _centres(xyz: Tensor, count: int) -> Tensor:
    index = pointnet2_utils.furthest_point_sample(xyz, count)
    return points.gather_columns(xyz.transpose(1, 2), index, check=False).transpose(1, 2).contiguous()


def _propagated(unknown: Tensor, known: Tensor | None, own: Tensor | None, known_feats: Tensor) -> Tensor:
    if known is None:
        require_shape("known_feats", known_feats, unknown.shape[0], "C", 1)
        features = known_feats.expand(-1, -1, unknown.shape[1])
    else:
        distance, index = pointnet2_utils.three_nn(unknown, known)
        require_shape("known_feats", known_feats, known.shape[0], "C", known.shape[1])
        weight = inverse_distance_weights(distance)
        features = points.gather_columns(as_original(known_feats), index, weight, check=False)
    return features if own is None else torch.cat([features, own], 1)


torch.fx.wrap("_centres")
torch.fx.wrap("_propagated")


class PointnetSAModuleMSG(nn.Module):
    """Samples centres, and gives each the maximum of an MLP over its ball, at each of several scales.

    Args:
        npoint: The number of centres. None makes one group of all the points.
        radii: Each scale's radius.
        nsamples: Each scale's number of neighbours.
        mlps: Each scale's widths, the features' first.
        bn: Whether the MLPs have batch norms.
        use_xyz: Whether the MLPs also take the relative positions.
    """

    def __init__(
        self,
        npoint: int | None,
        radii: Sequence[Any],
        nsamples: Sequence[Any],
        mlps: Sequence[Sequence[int]],
        bn: bool = True,
        use_xyz: bool = True,
    ) -> None:
        super().__init__()
        if not len(radii) == len(nsamples) == len(mlps):
            raise ValueError(
                "radii, nsamples and mlps must have an entry for each scale,"
                f" got {len(radii)}, {len(nsamples)} and {len(mlps)}"
            )
        self.npoint = npoint
        self.groupers = nn.ModuleList(
            pointnet2_utils.GroupAll(use_xyz)
            if npoint is None
            else pointnet2_utils.QueryAndGroup(radius, nsample, use_xyz)
            for radius, nsample in zip(radii, nsamples, strict=True)
        )
        self.mlps = nn.ModuleList(build_shared_mlp([first + 3 * use_xyz, *rest], bn) for first, *rest in mlps)

    def forward(self, xyz: Tensor, features: Tensor | None) -> tuple[Tensor | None, Tensor]:
        """Give the `(B, npoint, 3)` centres, or None, and their `(B, C, npoint)` features."""
        new_xyz = None if self.npoint is None else _centres(xyz, self.npoint)
        scales = zip(self.groupers, self.mlps, strict=True)
        return new_xyz, torch.cat([mlp(group(xyz, new_xyz, features)).max(3)[0] for group, mlp in scales], 1)


class PointnetSAModule(PointnetSAModuleMSG):
    """`PointnetSAModuleMSG` with one scale."""

    def __init__(
        self,
        mlp: Sequence[int],
        npoint: int | None = None,
        radius: float | None = None,
        nsample: int | None = None,
        bn: bool = True,
        use_xyz: bool = True,
    ) -> None:
        super().__init__(npoint, [radius], [nsample], [mlp], bn, use_xyz)


class PointnetFPModule(nn.Module):
    """Interpolates features from the three nearest known points, and passes them through an MLP."""

    def __init__(self, mlp: Sequence[int], bn: bool = True) -> None:
        super().__init__()
        self.mlp = build_shared_mlp(mlp, bn)

    def forward(
        self, unknown: Tensor, known: Tensor | None, unknow_feats: Tensor | None, known_feats: Tensor
    ) -> Tensor:
        """Give `(B, C, n)`. `unknow_feats` join the MLP's input. Without `known`, all take one feature."""
        out: Tensor = self.mlp(_propagated(unknown, known, unknow_feats, known_feats).unsqueeze(3))
        return out.squeeze(3)

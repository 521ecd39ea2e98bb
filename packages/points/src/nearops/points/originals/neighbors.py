"""The functions of pointops2 over lists of neighbours, and its interpolation between clouds.

An index of -1 is no neighbour. With `check`, each function waits for the device once and raises on any other
index out of range; without, such a neighbour contributes nothing.
"""

import torch
from torch import Tensor

from .. import _checks, _ops
from .._checks import Inspection, wide
from .._runtime import checks
from .._runtime.checks import Int, TensorLike
from .._runtime.recording import leaf
from .._search import padded_knn
from ._precision import float32_under_autocast

_PER_EPSILON = 1e8
"""The ONNX exporter would drop an added 1e-8 as nothing, so the other term is scaled up instead."""


def _gather(rows: Tensor, index: Tensor) -> Tensor:
    gathered: Tensor = _ops.gather(rows, index)
    return gathered


def _per_point(feat: Tensor, xyz: Tensor) -> Tensor:
    feat = checks.floating("feat", feat, ("n", "c"), autocast=False)
    checks.tensor("xyz", xyz, ("n", "3"))
    checks.same_device("feat", feat, "xyz", xyz)
    checks.shape("feat", feat, (xyz.shape[0], feat.shape[1]), "a row per point of xyz")
    return feat


@leaf
@float32_under_autocast
def aggregation(
    input: Tensor, position: Tensor, weight: Tensor, idx: TensorLike, *, check: bool = True
) -> Tensor:
    """Give `((input[idx] + position) * weight).sum(1)`. Channel `c` takes weight `c % weight.shape[-1]`."""
    input = checks.floating("input", input, ("n", "c"))
    position = checks.floating("position", position, ("m", "nsample", "c"), ("input", input))
    weight = checks.floating("weight", weight, ("m", "nsample", "w_c"), ("input", input))
    idx = _checks.neighbors("input", input, idx, check)
    checks.shape("position", position, (*idx.shape, input.shape[1]), "input's channels for each entry of idx")
    checks.shape("weight", weight, (*idx.shape, max(weight.shape[2], 1)), "weights for each entry of idx")
    out: Tensor = _ops.aggregate(input, position, weight, idx)
    return out


@leaf
def queryandgroup(
    nsample: Int,
    xyz: Tensor,
    new_xyz: Tensor | None,
    feat: Tensor,
    idx: TensorLike | None,
    offset: TensorLike,
    new_offset: TensorLike,
    use_xyz: bool = True,
    return_indx: bool = False,
    *,
    check: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """Give `feat[idx]`, after `xyz[idx] - new_xyz[:, None]` if `use_xyz`. `idx=None` runs `knnquery`."""
    feat, query = _per_point(feat, xyz), xyz if new_xyz is None else new_xyz
    if idx is None:
        idx = padded_knn(nsample, xyz, query, offset, new_offset, check)[0]
    else:
        given = Inspection("xyz", xyz, enabled=False)
        given.coordinates("xyz", xyz)
        idx = _checks.neighbors("feat", feat, idx, check, given.coordinates("new_xyz", query).shape[0])
    grouped = _gather(feat, idx)
    if checks.flag("use_xyz", use_xyz):
        relative = (_gather(xyz, idx) - query[:, None]).masked_fill((idx < 0)[..., None], 0)
        dtype = checks.accumulator(feat.dtype) if checks.under_autocast(feat) else feat.dtype
        grouped = torch.cat([relative.to(dtype), grouped.to(dtype)], -1)
    return (grouped, idx) if checks.flag("return_indx", return_indx) else grouped


def _by_inverse_distance(feat: Tensor, index: Tensor, distance: Tensor) -> Tensor:
    weight = 1 / (distance * _PER_EPSILON + 1)
    return _ops.weighted_rows(feat, index, weight / weight.sum(1, keepdim=True))


@leaf
@float32_under_autocast
def interpolation(
    xyz: Tensor,
    new_xyz: Tensor,
    feat: Tensor,
    offset: TensorLike,
    new_offset: TensorLike,
    k: Int = 3,
    *,
    check: bool = True,
) -> Tensor:
    """Give each of `new_xyz` the mean `feat` of its `k` nearest `xyz`, weighted by `1 / (distance + 1e-8)`.

    Only `feat` gets a gradient.
    """
    feat = _per_point(feat, xyz)
    index, squared = padded_knn(checks.integer("k", k), xyz, new_xyz, offset, new_offset, check)
    return _by_inverse_distance(feat, index, squared.sqrt())


interpolation2 = interpolation


@leaf
@float32_under_autocast
def interpolation_v2(
    xyz: Tensor,
    new_xyz: Tensor,
    feat: Tensor,
    offset: TensorLike,
    new_offset: TensorLike,
    k: Int = 3,
    *,
    check: bool = True,
) -> Tensor:
    """Do `interpolation` with the distance `sqrt(d ** 2 + 1e-8)`, differentiably in the coordinates too."""
    feat = _per_point(feat, xyz)
    index = padded_knn(checks.integer("k", k), xyz, new_xyz, offset, new_offset, check)[0]
    squared = (_gather(wide(xyz), index) - wide(new_xyz)[:, None]).square().sum(-1)
    return _by_inverse_distance(feat, index, ((squared * _PER_EPSILON + 1) / _PER_EPSILON).sqrt())

"""Features over lists of neighbours, and interpolation between clouds.

With `check`, each function waits for the device once and raises on an index out of range; without, such a
neighbour contributes nothing.
"""

import torch
from torch import Tensor

from . import _ops
from ._checks import Inspection, wide
from ._edge_ops import Graph
from ._runtime import checks
from ._runtime.checks import Int
from .search import padded_knn


def _neighbors(name: str, rows: Tensor, idx: Tensor, check: bool, count: int | None = None) -> Tensor:
    given = Inspection(name, rows, check)
    given.index("idx", idx, ("m", "nsample"), rows.shape[0], count)
    given.finish()
    return idx


def _gather(rows: Tensor, index: Tensor) -> Tensor:
    gathered: Tensor = _ops.gather(rows, index)
    return gathered


def _per_point(feat: Tensor, xyz: Tensor) -> Tensor:
    feat = checks.floating("feat", feat, ("n", "c"))
    checks.tensor("xyz", xyz, ("n", "3"))
    checks.same_device("feat", feat, "xyz", xyz)
    checks.shape("feat", feat, (xyz.shape[0], feat.shape[1]), "a row per point of xyz")
    return feat


def grouping(input: Tensor, idx: Tensor, *, check: bool = True) -> Tensor:
    """Give `input[idx]`: `(n, c)` and `(m, nsample)` make `(m, nsample, c)`."""
    input = checks.floating("input", input, ("n", "c"))
    return _gather(input, _neighbors("input", input, idx, check))


def subtraction(input1: Tensor, input2: Tensor, idx: Tensor, *, check: bool = True) -> Tensor:
    """Give `input1[:, None] - input2[idx]`."""
    input1 = checks.floating("input1", input1, ("m", "c"))
    input2 = checks.floating("input2", input2, ("n", "c"), ("input1", input1))
    checks.shape("input2", input2, (input2.shape[0], input1.shape[1]), "input1's channels")
    return input1[:, None] - _gather(input2, _neighbors("input2", input2, idx, check, input1.shape[0]))


def aggregation(
    input: Tensor, position: Tensor, weight: Tensor, idx: Tensor, *, check: bool = True
) -> Tensor:
    """Give `((input[idx] + position) * weight).sum(1)`. Channel `c` takes weight `c % weight.shape[-1]`."""
    input = checks.floating("input", input, ("n", "c"))
    position = checks.floating("position", position, ("m", "nsample", "c"), ("input", input))
    weight = checks.floating("weight", weight, ("m", "nsample", "w_c"), ("input", input))
    _neighbors("input", input, idx, check)
    checks.shape("position", position, (*idx.shape, input.shape[1]), "input's channels for each entry of idx")
    checks.shape("weight", weight, (*idx.shape, max(weight.shape[2], 1)), "weights for each entry of idx")
    out: Tensor = _ops.aggregate(input, position, weight, idx)
    return out


def queryandgroup(
    nsample: Int,
    xyz: Tensor,
    new_xyz: Tensor | None,
    feat: Tensor,
    idx: Tensor | None,
    offset: Tensor,
    new_offset: Tensor,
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
        _neighbors("feat", feat, idx, check, given.coordinates("new_xyz", query).shape[0])
    grouped = _gather(feat, idx)
    if use_xyz:
        grouped = torch.cat([(_gather(xyz, idx) - query[:, None]).to(feat.dtype), grouped], -1)
    return (grouped, idx) if return_indx else grouped


def weighted_rows(rows: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """Give `(rows[index] * weight[..., None]).sum(1)` without storing the terms."""
    own = torch.arange(index.shape[0], dtype=torch.int32, device=index.device)[:, None].expand_as(index)
    graph, sources = Graph(own.flatten(), index.flatten(), is_sorted=True), wide(rows)[:, None]
    return graph.sum(weight.reshape(-1, 1).to(sources.dtype), sources, None, index.shape[0])[:, 0].to(
        rows.dtype
    )


def _by_inverse_distance(feat: Tensor, index: Tensor, distance: Tensor) -> Tensor:
    weight = 1 / (distance + 1e-8)
    return weighted_rows(feat, index, weight / weight.sum(1, keepdim=True))


def interpolation(
    xyz: Tensor,
    new_xyz: Tensor,
    feat: Tensor,
    offset: Tensor,
    new_offset: Tensor,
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


def interpolation_v2(
    xyz: Tensor,
    new_xyz: Tensor,
    feat: Tensor,
    offset: Tensor,
    new_offset: Tensor,
    k: Int = 3,
    *,
    check: bool = True,
) -> Tensor:
    """Do `interpolation` with the distance `sqrt(d ** 2 + 1e-8)`, differentiably in the coordinates too."""
    feat = _per_point(feat, xyz)
    index = padded_knn(checks.integer("k", k), xyz, new_xyz, offset, new_offset, check)[0]
    squared = (_gather(wide(xyz), index) - wide(new_xyz)[:, None]).square().sum(-1)
    return _by_inverse_distance(feat, index, (squared + 1e-8).sqrt())

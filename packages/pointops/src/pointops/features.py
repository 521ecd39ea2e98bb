"""Features over lists of neighbours, in which -1 reads zeros, and over pairs."""

from typing import Any

import torch
from torch import Tensor

from _nearops_pointops import as_original, inverse_distance_weights, points, require_shape, widened

from .query import _queries, ball_query, knn_query


def _group(
    idx: Tensor, feat: Tensor, xyz: Tensor, new_xyz: Tensor | None, with_xyz: bool, check: bool
) -> Tensor:
    require_shape("xyz", xyz, "n", "3")
    require_shape("feat", feat, xyz.shape[0], "c")
    grouped = points.grouping(widened(feat), idx, check=check)
    if not with_xyz:
        return grouped
    centres = xyz if new_xyz is None else new_xyz
    require_shape("new_xyz", centres, grouped.shape[0], xyz.shape[1])
    relative = points.grouping(widened(xyz), idx, check=False) - centres[:, None]
    is_missing = (idx if isinstance(idx, Tensor) else torch.tensor(idx, device=xyz.device)) < 0
    return torch.cat([relative.masked_fill(is_missing[..., None], 0), grouped], 2)


def grouping(
    idx: Tensor, feat: Tensor, xyz: Tensor, new_xyz: Tensor | None = None, with_xyz: bool = False
) -> Tensor:
    """Give `feat[idx]` in float32 or better, after `xyz[idx] - new_xyz[:, None]` if `with_xyz`."""
    return _group(idx, feat, xyz, new_xyz, with_xyz, check=True)


def grouping2(input: Tensor, idx: Tensor) -> Tensor:
    """Give `input[idx]`."""
    return points.grouping(as_original(input), idx)


def subtraction(input1: Tensor, input2: Tensor, idx: Tensor) -> Tensor:
    """Give `input1[:, None] - input2[idx]`."""
    return points.subtraction(as_original(input1), as_original(input2), idx)


def aggregation(input: Tensor, position: Tensor, weight: Tensor, idx: Tensor) -> Tensor:
    """Do `nearops.points.aggregation`."""
    return points.aggregation(input, position, weight, idx)


def interpolation(
    xyz: Tensor, new_xyz: Tensor, feat: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3
) -> Tensor:
    """Give `new_xyz` the mean `feat` of the `k` nearest `xyz`, weighted by `1 / (distance + 1e-8)`."""
    require_shape("xyz", xyz, "n", "3")
    require_shape("feat", feat, xyz.shape[0], "c")
    index, distance = points.knn(xyz, new_xyz, k, offset, new_offset)
    return points.weighted_sum(widened(feat), index, inverse_distance_weights(distance), check=False)


def interpolation2(
    xyz: Tensor, new_xyz: Tensor, input: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3
) -> Tensor:
    """Do `interpolation`."""
    return interpolation(xyz, new_xyz, input, offset, new_offset, k)


def attention_relation_step(
    query: Tensor, key: Tensor, weight: Tensor, index_target: Tensor, index_refer: Tensor
) -> Tensor:
    """Give each pair and group the sum over the channels of `query[target] * key[refer] * weight`."""
    require_shape("query", query, "n", "g", "c")
    require_shape("weight", weight, query.shape[2])
    return points.attention_step1(as_original(query) * weight, key, index_target, index_refer)


def attention_fusion_step(weight: Tensor, value: Tensor, index_target: Tensor, index_refer: Tensor) -> Tensor:
    """Give each target the sum over its pairs of `weight * value[refer]`, shaped as `value`."""
    require_shape("value", value, "n", "g", "c")
    return points.attention_step2(weight, value, index_target, index_refer, num_queries=value.shape[0])


def knn_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Any = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    nsample: Any = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    """Give `grouping` and its indices, which come from `knn_query` unless they are given."""
    found = knn_query(nsample, xyz, offset, new_xyz, new_offset)[0] if idx is None else idx
    return _group(found, feat, xyz, new_xyz, with_xyz, check=idx is not None), found


def ball_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Any = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    max_radio: Any = None,
    min_radio: float = 0,
    nsample: Any = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    """Give `grouping` and its indices, which come from `ball_query` unless they are given."""
    if idx is not None:
        return grouping(idx, feat, xyz, new_xyz, with_xyz), idx
    if nsample is None or max_radio is None:
        raise ValueError("nsample and max_radio must be given where idx is not")
    found = ball_query(nsample, max_radio, min_radio, xyz, offset, new_xyz, new_offset)[0]
    return _group(found, feat, xyz, new_xyz, with_xyz, check=False), found


def _dilated_knn(
    nsample: int, dilation: int, xyz: Tensor, offset: Tensor, new_xyz: Tensor, new_offset: Tensor
) -> Tensor:
    if dilation < 0:
        raise ValueError(f"dilation must be at least 0, got {dilation}")
    reach = 1 + (nsample - 1) * (dilation + 1)
    index = points.knn(xyz, new_xyz, reach, offset, new_offset)[0]
    if nsample == 1:
        return index
    # A cloud with fewer points than that is all there in the row, and the ranks spread over what it has.
    found = (index >= 0).sum(1, keepdim=True).double()
    gap = (found - 1).clamp(min=0) / found.new_full((), nsample - 1) - 1
    return index.gather(1, ((gap + 1) * torch.arange(nsample, device=xyz.device)).long())


def query_and_group(
    nsample: int,
    xyz: Tensor,
    new_xyz: Tensor | None,
    feat: Tensor,
    idx: Tensor | None,
    offset: Tensor,
    new_offset: Tensor,
    dilation: int = 0,
    with_feat: bool = True,
    with_xyz: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """Give `grouping` and its indices, or those alone. A search skips `dilation` points after each."""
    found = idx
    if found is None:
        found = _dilated_knn(nsample, dilation, xyz, offset, *_queries(xyz, offset, new_xyz, new_offset))
    return (_group(found, feat, xyz, new_xyz, with_xyz, check=idx is not None), found) if with_feat else found

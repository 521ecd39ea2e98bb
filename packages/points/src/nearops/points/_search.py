"""The neighbour search behind `knn` and the names of pointops2."""

import torch
from torch import Tensor

from . import _checks, _ops
from ._checks import Inspection
from ._runtime import checks
from ._runtime.checks import Int, TensorLike


def squared_knn(
    names: tuple[str, str, str],
    xyz: Tensor,
    query: Tensor,
    k: Int,
    offset: TensorLike | None,
    query_offset: TensorLike | None,
    check: bool,
) -> tuple[Tensor, Tensor]:
    """Do `knn`, with squared distances. `names` are the caller's for `query`, `k` and `query_offset`."""
    count = _checks.count(names[1], k, least=1)
    checks.tensor("xyz", xyz)
    given = Inspection("xyz", xyz, check)
    query_offset = offset if query_offset is None and query is xyz else query_offset
    xyz, query = given.coordinates("xyz", xyz).detach(), given.coordinates(names[0], query).detach()
    if offset is not None and query_offset is not None:
        offset = given.ends("offset", offset, xyz.shape[0])
        query_offset = given.ends(names[2], query_offset, query.shape[0], offset.shape[0])
    elif offset is not None or query_offset is not None:
        raise ValueError(f"offset and {names[2]} must both be given or both be None")
    given.finish()
    dtype = torch.promote_types(xyz.dtype, query.dtype)
    found: tuple[Tensor, Tensor] = _ops.knn(xyz.to(dtype), query.to(dtype), offset, query_offset, count)
    return found


def padded_knn(
    nsample: Int, xyz: Tensor, new_xyz: Tensor | None, offset: TensorLike, new_offset: TensorLike, check: bool
) -> tuple[Tensor, Tensor]:
    """Do `knnquery`, with squared distances."""
    query = xyz if new_xyz is None else new_xyz
    index, squared = squared_knn(
        ("new_xyz", "nsample", "new_offset"), xyz, query, nsample, offset, new_offset, check
    )
    # A short cloud is all there in the row, so its first index is the row's least. An empty one keeps -1.
    missing = index < 0
    first = torch.where(missing, index[:, :1], index).amin(1, keepdim=True)
    return torch.where(missing, first, index), squared.masked_fill(missing, 1e10)

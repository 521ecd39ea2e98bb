"""Sampling and neighbour search. Clouds are concatenated, and an `offset` holds each one's end.

With `check`, each function waits for the device once, and raises on wrong offsets or coordinates that are
not finite.
"""

import torch
from torch import Tensor

from . import _ops
from ._checks import Inspection
from ._runtime import checks
from ._runtime.checks import Int


def farthest_point_sample(
    xyz: Tensor, offset: Tensor, new_offset: Tensor, *, num_samples: Int | None = None, check: bool = True
) -> Tensor:
    """Pick points one by one, each the farthest from those before, starting at each cloud's first point.

    It is exact, and ties go to the lowest index. Once the distinct points run out, it repeats the first.

    Args:
        xyz: `(N, 3)`.
        offset: Each cloud's end in `xyz`.
        new_offset: Each cloud's end among the samples.
        num_samples: `new_offset[-1]`, which spares the wait for the device.
        check: Whether to check the values.

    Returns:
        The samples' indices into `xyz`, in int32.
    """
    checks.tensor("xyz", xyz)
    given = Inspection("xyz", xyz, check)
    xyz = given.coordinates("xyz", xyz).detach()
    count = None if num_samples is None else checks.integer("num_samples", num_samples, 0)
    given.ends("offset", offset, xyz.shape[0])
    given.ends("new_offset", new_offset, count, offset.shape[0])
    if given.enabled:
        points, samples = (ends.diff(prepend=ends.new_zeros(1)) for ends in (offset, new_offset))
        given.fail_if(
            (points == 0) & (samples > 0), lambda: ValueError("new_offset asks for samples of an empty cloud")
        )
    if count is None:
        total = new_offset[-1:].sum().clamp(min=0)
        count = given.finish(total) if given.enabled else int(total)
    else:
        given.finish()
    index: Tensor = _ops.sample(xyz, offset, new_offset, count)
    return index


furthestsampling = farthest_point_sample


def squared_knn(
    names: tuple[str, str, str],
    xyz: Tensor,
    query: Tensor,
    k: Int,
    offset: Tensor | None,
    query_offset: Tensor | None,
    check: bool,
) -> tuple[Tensor, Tensor]:
    """Do `knn`, with squared distances. `names` are the caller's for `query`, `k` and `query_offset`."""
    count = checks.integer(names[1], k)
    checks.tensor("xyz", xyz)
    given = Inspection("xyz", xyz, check)
    query_offset = offset if query_offset is None and query is xyz else query_offset
    xyz, query = given.coordinates("xyz", xyz).detach(), given.coordinates(names[0], query).detach()
    if offset is not None and query_offset is not None:
        given.ends("offset", offset, xyz.shape[0])
        given.ends(names[2], query_offset, query.shape[0], offset.shape[0])
    elif offset is not None or query_offset is not None:
        raise ValueError(f"offset and {names[2]} must both be given or both be None")
    given.finish()
    dtype = torch.promote_types(xyz.dtype, query.dtype)
    found: tuple[Tensor, Tensor] = _ops.knn(xyz.to(dtype), query.to(dtype), offset, query_offset, count)
    return found


def knn(
    xyz: Tensor,
    query_xyz: Tensor,
    k: Int,
    offset: Tensor | None = None,
    query_offset: Tensor | None = None,
    *,
    check: bool = True,
) -> tuple[Tensor, Tensor]:
    """Find each query's nearest points in its own cloud. It is exact, and ties go to the lowest index.

    Args:
        xyz: `(N, 3)`.
        query_xyz: `(Q, 3)`.
        k: The number of neighbours.
        offset: Each cloud's end in `xyz`. None means one cloud.
        query_offset: Each cloud's end in `query_xyz`.
        check: Whether to check the values.

    Returns:
        The int32 indices and the Euclidean distances, both `(Q, k)`, nearest first, padded with -1 and inf.
        The distances have no gradient.
    """
    index, squared = squared_knn(
        ("query_xyz", "k", "query_offset"), xyz, query_xyz, k, offset, query_offset, check
    )
    return index, squared.sqrt()


def padded_knn(
    nsample: Int, xyz: Tensor, new_xyz: Tensor | None, offset: Tensor, new_offset: Tensor, check: bool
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


def knnquery(
    nsample: Int,
    xyz: Tensor,
    new_xyz: Tensor | None,
    offset: Tensor,
    new_offset: Tensor,
    *,
    check: bool = True,
) -> tuple[Tensor, Tensor]:
    """Do `knn`, padding a short cloud with its first index and 1e5. `new_xyz=None` means `xyz`."""
    index, squared = padded_knn(nsample, xyz, new_xyz, offset, new_offset, check)
    return index, squared.sqrt()


def Divide2Patch(
    nsample: Int,
    xyz: Tensor,
    offset: Tensor,
    return_offset: bool = False,
    anchor_scale: Int | None = None,
    *,
    num_samples: Int | None = None,
    check: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """Sample `n // (anchor_scale or nsample)` anchors from each cloud, and give their `knnquery` indices.

    With `return_offset`, it also gives each cloud's end among the anchors. `num_samples` is their total.
    """
    scale = (
        checks.integer("anchor_scale", anchor_scale) if anchor_scale else checks.integer("nsample", nsample)
    )
    checks.tensor("xyz", xyz)
    Inspection("xyz", xyz, enabled=False).ends("offset", offset, None)
    new_offset = (offset.diff(prepend=offset.new_zeros(1)) // scale).cumsum(0).int()
    anchors = farthest_point_sample(xyz, offset, new_offset, num_samples=num_samples, check=check)
    index = padded_knn(nsample, xyz, xyz[anchors], offset, new_offset, check=False)[0]
    return (index, new_offset) if return_offset else index

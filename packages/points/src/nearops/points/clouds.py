"""Sampling and search among points.

Points have any number of coordinates. They come as `(N, D)`, concatenated, with an `offset` that holds each
cloud's end; or as a `(B, N, D)` batch, whose results have the batch first and count within a cloud. Results
are exact, and ties go to the lowest index. With `check`, a function waits for the device once, and raises on
wrong offsets or on coordinates that are not finite.
"""

from typing import Literal, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from . import _checks, _ops
from ._checks import Inspection
from ._runtime import checks
from ._runtime.checks import Int, TensorLike
from ._runtime.operators import may_be_differentiated
from ._runtime.recording import leaf
from ._search import Clouds, Search, equal_ends


@leaf
def offsets(batch: TensorLike, num_clouds: Int | None = None, *, check: bool = True) -> Tensor:
    """Give each cloud's end, in int64, from each point's cloud number.

    Args:
        batch: `(N,)`, ascending.
        num_clouds: It spares the wait for the device, and lets the last clouds be empty.
        check: Whether to check the values.
    """
    batch = checks.as_tensor("batch", batch)
    given = Inspection("batch", batch, check)
    count = None if num_clouds is None else _checks.count("num_clouds", num_clouds)
    batch = given.index("batch", batch, ("N",), count)
    if given.enabled:
        given.require(
            batch, _checks.RISING, lambda: ValueError("batch must ascend: sort the points by cloud")
        )
    if count is None:
        count = given.finish_with_size((batch[-1:] + 1).sum().clamp(min=0), "num_clouds", None)
    else:
        given.finish()
    return _ops.count_below(batch.long(), torch.arange(1, count + 1, device=batch.device))


@leaf
def farthest_point_sample(
    xyz: Tensor,
    offset: TensorLike | None = None,
    new_offset: TensorLike | None = None,
    *,
    num_samples: Int | None = None,
    start: TensorLike | Int | None = None,
    check: bool = True,
) -> Tensor:
    """Pick points one by one, each the farthest from those before.

    Once the distinct points of a cloud run out, it repeats that cloud's first point.

    Args:
        xyz: `(N, D)` or `(B, N, D)`.
        offset: Each cloud's end in `xyz`. None means one cloud, or a batch.
        new_offset: Each cloud's end among the samples. It goes with `offset`.
        num_samples: How many to pick of each cloud. With `offset`, it is `new_offset[-1]`, and only spares
            the wait for the device.
        start: Each cloud's first sample, counted as the result is; one number serves a whole batch. The
            default is each cloud's first point.
        check: Whether to check the values.

    Returns:
        The samples' indices, in int32: `(samples,)` or `(B, num_samples)`.
    """
    checks.tensor("xyz", xyz)
    given = Inspection("xyz", xyz, check)
    clouds = Clouds.take(given, "xyz", xyz, "offset", offset)
    count = None if num_samples is None else _checks.count("num_samples", num_samples)
    if (offset is None) != (new_offset is None):
        raise ValueError("offset and new_offset must both be given or both be None")
    ends = clouds.ends
    ends = clouds.bounds()[1:] if ends is None else ends
    if new_offset is not None:
        sample_ends, total = _take_sample_ends(given, ends, new_offset, count), count
    elif count is None:
        raise ValueError("num_samples must be given where new_offset is not")
    elif clouds.shape[-1] == 0 and count > 0:
        raise ValueError(f"num_samples asks for {count} samples of an empty cloud")
    else:
        sample_ends, total = equal_ends(ends.shape[0], count, xyz.device), ends.shape[0] * count
    firsts = None if start is None else _take_start(given, clouds, start)
    if total is None:
        total = given.finish_with_size(sample_ends[-1:].sum().clamp(min=0), "num_samples", None)
    else:
        given.finish()

    points = clouds.for_kernels(clouds.xyz.dtype)
    if firsts is None:
        index: Tensor = _ops.sample(points, ends, sample_ends, total)
    else:
        index = _sample_from(firsts, points, clouds.bounds(), F.pad(sample_ends.long(), (1, 0)), total)
    if not clouds.is_batch:
        return index
    return clouds.within_clouds(index.view(clouds.shape[0], cast(int, count), 1))[..., 0]


def _take_sample_ends(given: Inspection, ends: Tensor, new_offset: TensorLike, count: int | None) -> Tensor:
    sample_ends = given.ends("new_offset", new_offset, count, ends.shape[0])
    if given.enabled:
        points, samples = (x.diff(prepend=x.new_zeros(1)) for x in (ends, sample_ends))
        given.fail_if(
            (points == 0) & (samples > 0), lambda: ValueError("new_offset asks for samples of an empty cloud")
        )
    return sample_ends


def _take_start(given: Inspection, clouds: Clouds, start: TensorLike | Int) -> Tensor:
    """Give each cloud's first sample, counted over all the points. That of an empty cloud may be anything."""
    bounds = clouds.bounds()
    begins, ends = bounds[:-1], bounds[1:]
    if isinstance(start, (list, tuple, range)) or getattr(start, "ndim", 0) > 0:
        chosen = given.integers("start", cast(TensorLike, start), ("clouds",))
        given.same_clouds("start", chosen, begins.shape[0])
    else:
        chosen = torch.full_like(begins, checks.integer("start", cast(Int, start), 0))
    firsts = chosen + begins if clouds.is_batch else chosen.long()
    if given.enabled:
        wrong = ((firsts < begins) | (firsts >= ends)) & (begins < ends)
        given.fail_if(
            wrong, lambda: IndexError(f"start must name a point of each cloud, got {int(chosen[wrong][0])}")
        )
    return firsts


def _sample_from(firsts: Tensor, xyz: Tensor, bounds: Tensor, sample_bounds: Tensor, total: int) -> Tensor:
    """Put a copy of its first sample in front of each cloud. The other points keep their order, for ties."""
    longer = bounds + torch.arange(bounds.shape[0], device=xyz.device)
    place = torch.arange(xyz.shape[0] + firsts.shape[0], device=xyz.device)
    cloud = _ops.count_below(longer[:-1], place + 1) - 1
    source = torch.where(place == longer[cloud], firsts[cloud], place - cloud - 1)
    picks = _ops.sample(_ops.gather(xyz, source[:, None])[:, 0], longer[1:], sample_bounds[1:], total)

    place = torch.arange(total, device=xyz.device)
    cloud = _ops.count_below(sample_bounds[:-1], place + 1) - 1
    is_first = place == sample_bounds[cloud]
    return torch.where(is_first, firsts[cloud], torch.maximum(picks - cloud - 1, bounds[cloud])).int()


@leaf
def knn(
    xyz: Tensor,
    query_xyz: Tensor,
    k: Int,
    offset: TensorLike | None = None,
    query_offset: TensorLike | None = None,
    *,
    check: bool = True,
) -> tuple[Tensor, Tensor]:
    """Find each query's nearest points in its own cloud.

    Args:
        xyz: `(N, D)` or `(B, N, D)`.
        query_xyz: `(Q, D)` or `(B, Q, D)`.
        k: The number of neighbours.
        offset: Each cloud's end in `xyz`. None means one cloud, or a batch.
        query_offset: Each cloud's end in `query_xyz`.
        check: Whether to check the values.

    Returns:
        The int32 indices and the Euclidean distances, both `(Q, k)` or `(B, Q, k)`, nearest first, padded
        with -1 and inf. The distances have no gradient.
    """
    count = _checks.count("k", k, least=1)
    search = Search.take(xyz, query_xyz, offset, query_offset, check)
    search.given.finish()
    index, squared = search.as_given(*_ops.knn(*search.operands(), count))
    return index, squared.sqrt()


@leaf
def ball_query(
    xyz: Tensor,
    query_xyz: Tensor,
    radius: float,
    k: Int,
    offset: TensorLike | None = None,
    query_offset: TensorLike | None = None,
    *,
    order: Literal["distance", "index"] = "distance",
    check: bool = True,
) -> tuple[Tensor, Tensor]:
    """Find up to `k` points of each query's cloud whose squared distance is less than `radius * radius`.

    `order="distance"` keeps the nearest, nearest first, and `"index"` those of lowest index, ascending. The
    other arguments and the results are as for `knn`.
    """
    count, radius = _checks.count("k", k, least=1), _checks.length("radius", radius)
    if order not in ("distance", "index"):
        raise ValueError(f"order must be 'distance' or 'index', got {order!r}")
    search = Search.take(xyz, query_xyz, offset, query_offset, check)
    search.given.finish()
    index, squared = search.as_given(*_ops.ball(*search.operands(), count, radius, order == "index"))
    return index, squared.sqrt()


@leaf
def chamfer_distance(
    a: Tensor,
    b: Tensor,
    a_offset: TensorLike | None = None,
    b_offset: TensorLike | None = None,
    *,
    check: bool = True,
) -> tuple[Tensor, Tensor]:
    """Give each point's squared distance from the nearest point of the other cloud.

    Returns:
        Those of `a` and those of `b`, shaped as the points without their coordinates. They are
        differentiable in both clouds, and float32 under autocast. Opposite an empty cloud they are inf.
    """
    from_b = Search.take(a, b, a_offset, b_offset, check, ("a", "b", "a_offset", "b_offset"))
    from_b.given.finish()
    from_a = Search(from_b.given, from_b.queries, from_b.points)
    dtype = torch.promote_types(a.dtype, b.dtype)
    dtype = checks.accumulator(dtype) if checks.under_autocast(a) else dtype
    return _to_nearest(from_a).to(dtype), _to_nearest(from_b).to(dtype)


def _to_nearest(search: Search) -> Tensor:
    index, squared = _ops.knn(*search.operands(), 1)
    if not may_be_differentiated(search.points.coordinates, search.queries.coordinates):
        return cast(Tensor, squared.view(search.queries.shape))
    gaps: Tensor = search.queries.xyz - _ops.gather(search.points.xyz, index)[:, 0]
    return (gaps * gaps).sum(1).masked_fill(index[:, 0] < 0, torch.inf).view(search.queries.shape)

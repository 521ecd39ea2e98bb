"""Points in the cells of a grid: pooling, and Stratified Transformer's windows."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from . import _checks, _edge_ops, _ops, _portable
from ._checks import Inspection
from ._runtime import checks
from ._runtime.checks import Int, TensorLike
from ._runtime.recording import in_onnx_export, is_recording, leaf, read_size
from ._search import Clouds
from .edges import Edges, _from_offsets

_MOST_CELLS = 2.0**61
"""Of a grid around all the clouds, whose numbers must fit int64 twice over."""
_FARTHEST_CELL = 2.0**50
"""From the origin. Past it, float64 would soon skip cells."""
_FARTHEST_IN_FLOAT32 = 2.0**20

_SMALL_PER_LARGE = 4
"""Along an axis, a window of twice the size meets fewer windows than this, shifted or not."""
_MARGIN = 1e-4
_ROUNDING = 1e5


def _divided(x: Tensor, divisor: float) -> Tensor:
    """Divide alike on both devices. Given a Python number, CUDA would multiply by its reciprocal."""
    return x / x.new_full((), divisor)


def _grid_coordinates(xyz: Tensor, origin: Tensor, size: float, shift: float = 0.0) -> Tensor:
    """Give `floor((xyz - origin + shift) / size)` in float64, rounded as `xyz` is where that serves."""
    coarse = _divided(xyz - origin.to(xyz.dtype) + shift, size)
    fine = _divided(xyz.double() - origin.double() + shift, size)
    is_near = (coarse.abs() < _FARTHEST_IN_FLOAT32) & (origin.to(xyz.dtype) == origin)
    return torch.where(is_near, coarse.double(), fine).floor()


def _cell_keys(
    given: Inspection, name: str, coordinates: Tensor, cloud: Tensor, clouds: int, spare: int = 1
) -> Tensor:
    """Number a grid's cells by cloud, then from the last axis to the first, leaving `spare`-fold room."""
    padded = F.pad(coordinates, (0, 0, 0, 1))  # so that no points have extremes too
    low, high = padded.amin(0), padded.amax(0)
    extents = high - low + 1
    if given.enabled:
        given.fail_if(
            (extents.prod() * clouds * spare > _MOST_CELLS) | (extents.amax() > _FARTHEST_CELL),
            lambda: ValueError(
                f"{name} is too small for so wide a cloud: the grid would have"
                f" {' x '.join(f'{extent:.3g}' for extent in extents.tolist())} cells"
            ),
        )
    keys, places, sizes = cloud.long(), (coordinates - low).long(), extents.long()
    for axis in reversed(range(coordinates.shape[1])):
        keys = keys * sizes[axis] + places[:, axis]
    return keys


def _minima(xyz: Tensor, cloud: Tensor, clouds: int) -> Tensor:
    slots = cloud.long().clamp(min=0)[:, None].expand_as(xyz)
    return xyz.new_full((clouds, xyz.shape[1]), torch.inf).scatter_reduce(0, slots, xyz, "amin")


def _take_origin(given: Inspection, origin: TensorLike | float, xyz: Tensor, clouds: int) -> Tensor:
    if not isinstance(origin, Tensor):
        origin = torch.tensor(origin, dtype=torch.float64, device=xyz.device)
    checks.same_device("origin", origin, "xyz", xyz)
    shape = clouds, xyz.shape[1]
    if origin.shape not in ((), shape[1:], shape):
        raise ValueError(f"origin must have shape (), {shape[1:]} or {shape}, got {tuple(origin.shape)}")
    if given.enabled:
        given.fail_if(~origin.isfinite(), lambda: ValueError("origin must be finite"))
    return origin.detach().expand(shape)


@leaf
def voxelize(
    xyz: Tensor,
    size: float,
    offset: TensorLike | None = None,
    *,
    origin: TensorLike | float | None = None,
    check: bool = True,
) -> tuple[Tensor, Tensor]:
    """Put each point in the cell `floor((xyz - origin) / size)` of its cloud, and number the occupied cells.

    They are numbered by cloud, then from the last coordinate to the first, and over a whole batch.

    Args:
        xyz: `(N, D)` or `(B, N, D)`.
        size: The side of a cell.
        offset: Each cloud's end in `xyz`. None means one cloud, or a batch.
        origin: A number, a point, or a point for each cloud. The default is each cloud's minimum.
        check: Whether to wait for the device, and check the values and that the grid is not too large.

    Returns:
        Each point's cell, and each cloud's end among the cells, in int64.
    """
    size = _checks.length("size", size)
    checks.tensor("xyz", xyz)
    given = Inspection("xyz", xyz, check)
    clouds = Clouds.take(given, "xyz", xyz, "offset", offset)
    points, bounds = clouds.xyz.detach(), clouds.bounds()
    count, cloud = bounds.shape[0] - 1, _edge_ops.expand(bounds, points.shape[0])
    if bounds.shape[0] == 1 and points.shape[0] > 0:
        raise ValueError(f"offset must hold each cloud's end, up to {points.shape[0]}; got none")
    origins = _minima(points, cloud, count) if origin is None else _take_origin(given, origin, points, count)
    keys = _cell_keys(given, "size", _grid_coordinates(points, origins[cloud.long()], size), cloud, count)
    given.finish()

    ascending, order = keys.sort()
    cells_so_far = (ascending != F.pad(ascending, (1, 0), value=-1)[:-1]).long().cumsum(0)
    cell = order.scatter(0, order, cells_so_far - 1)
    return cell.view(clouds.shape), F.pad(cells_so_far, (1, 0))[bounds[1:].clamp(0, points.shape[0])]


@leaf
def pool(
    features: Tensor,
    cell: TensorLike,
    num_cells: Int,
    reduce: Literal["max", "mean", "sum"] = "max",
    *,
    check: bool = True,
) -> Tensor:
    """Reduce the features of each cell's points. An empty cell gives 0, and a point of cell -1 is left out.

    Args:
        features: `(N, C)` or `(B, N, C)`.
        cell: `(N,)` or `(B, N)`, as `voxelize` gives it.
        num_cells: The last of the ends that `voxelize` gives.
        reduce: Points that tie for a maximum share its gradient.
        check: Whether to wait for the device, and raise on a cell out of range.

    Returns:
        `(num_cells, C)`.
    """
    if reduce not in ("max", "mean", "sum"):
        raise ValueError(f"reduce must be 'max', 'mean' or 'sum', got {reduce!r}")
    features = checks.floating("features", features, autocast=False)
    if features.dim() < 2:
        raise ValueError(f"features must have shape (N, C) or (B, N, C), got {tuple(features.shape)}")
    if isinstance(num_cells, Tensor) and is_recording():
        num_cells = read_size(num_cells)
    count, given = _checks.count("num_cells", num_cells), Inspection("features", features, check)
    cell = given.index("cell", cell, None, count, least=-1)
    checks.shape("cell", cell, features.shape[:-1], "a cell for each point")
    given.finish()

    rows, index = features.flatten(0, -2), cell.reshape(-1, 1)
    if reduce == "sum":
        return _ops.scatter(rows[:, None], index, count)
    wide = checks.accumulator(rows.dtype)
    members = _ops.scatter(torch.ones_like(index, dtype=wide)[:, None], index, count)
    if reduce == "mean":
        return (_ops.scatter(rows.to(wide)[:, None], index, count) / members.clamp(min=1)).to(rows.dtype)
    slots = _portable.row_numbers(index, count).expand_as(rows)
    maxima = rows.new_full((count + 1, rows.shape[1]), -torch.inf).scatter_reduce(0, slots, rows, "amax")
    return maxima[1:].masked_fill(members == 0, 0)


def table_length(window: float, quantum: float) -> int:
    """Give the rows of Stratified Transformer's position tables."""
    length = 2 * int((2 * window + _MARGIN) // quantum)
    if length == 0:
        raise ValueError(f"the quantum must be at most twice the window, {window}, got {quantum}")
    return length


@leaf
def table_index_of(xyz: Tensor, edges: Edges, window: float, quantum: float) -> Tensor:
    """Give each edge its rows of those tables."""
    xyz = _checks.in_space("xyz", xyz).detach()
    query, key = (_ops.gather(xyz, index[:, None])[:, 0] for index in (edges.query_index, edges.key_index))
    gaps = _divided(((query - key) * _ROUNDING).round(), _ROUNDING)
    return _divided(gaps + 2 * window - _MARGIN, quantum).clamp(0, table_length(window, quantum) - 1).int()


@leaf
def stratified_edges(
    xyz: Tensor,
    offset: TensorLike | None,
    sparse_index: TensorLike,
    window: float,
    quantum: float,
    *,
    shifted: bool = False,
    num_edges: Int | None = None,
    check: bool = True,
) -> tuple[Edges, Tensor]:
    """Give the pairs of a block of Stratified Transformer, and their rows of its position tables.

    Within its cloud, a query sees every point of its window, and the sparse points elsewhere in its window of
    twice the size. Windows are counted from the minimum of all the clouds.

    Args:
        xyz: `(N, 3)`.
        offset: Each cloud's end in `xyz`. None means one cloud.
        sparse_index: The sparse points, usually from `farthest_point_sample`.
        window: The side of a window.
        quantum: The step of the tables, which have `2 * int((2 * window + 1e-4) // quantum)` rows.
        shifted: Whether both grids move by half a cell, as in every second block.
        num_edges: It spares the wait for the device.
        check: Whether to check the values.

    Returns:
        The edges, and their `(M, 3)` `table_index` for `edge_attention`.
    """
    window, quantum = _checks.length("window", window), _checks.length("quantum", quantum)
    shift = 0.5 if checks.flag("shifted", shifted) else 0.0
    _checks.in_space("xyz", xyz)
    given = Inspection("xyz", xyz, check)
    clouds = Clouds.take(given, "xyz", xyz, "offset", offset)
    points, bounds = clouds.xyz.detach(), clouds.bounds()
    count, cloud = bounds.shape[0] - 1, _edge_ops.expand(bounds, points.shape[0])
    sparse = given.index("sparse_index", sparse_index, ("S",), points.shape[0]).long()

    origin = F.pad(points, (0, 0, 0, 1), value=torch.inf).amin(0)
    small, large = (_grid_coordinates(points, origin, size, shift * size) for size in (window, 2 * window))
    parts = _SMALL_PER_LARGE**3
    small_keys = _cell_keys(given, "window", small, cloud, count)
    large_keys = _cell_keys(given, "window", large, cloud, count, parts) * parts
    x, y, z = (small.long() % _SMALL_PER_LARGE).unbind(1)
    both_keys = large_keys + (z * _SMALL_PER_LARGE + y) * _SMALL_PER_LARGE + x

    # Sorted by window, a query's near keys are one run. Sorted by large window and then by small, its sparse
    # keys are two: those before its own small window, and those after.
    near_keys, near = _sorted(small_keys)
    far_keys, far = _sorted(
        F.pad(both_keys, (1, 0), value=-1)[_portable.row_numbers(sparse, points.shape[0])]
    )
    marks = [_ops.count_below(near_keys, keys) for keys in (small_keys, small_keys + 1)]
    for keys in (large_keys, both_keys, both_keys + 1, large_keys + parts):
        marks.append(points.shape[0] + _ops.count_below(far_keys, keys))
    edges = _from_runs(given, torch.cat([near, sparse[far]]).int(), marks[0::2], marks[1::2], num_edges)
    return edges, table_index_of(points, edges, window, quantum)


def _sorted(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Sort stably, so that both devices agree. ONNX's one sort is stable."""
    ascending, order = keys.sort() if in_onnx_export() else keys.sort(stable=True)
    return ascending, order


def _from_runs(
    given: Inspection, members: Tensor, begins: Sequence[Tensor], ends: Sequence[Tensor], count: Int | None
) -> Edges:
    """Give point `n` the keys `members[begin[n]:end[n]]` for each pair of a begin and an end."""
    firsts = torch.stack(list(begins), 1).flatten()
    offsets = F.pad((torch.stack(list(ends), 1).flatten() - firsts).cumsum(0), (1, 0))
    total = given.finish_with_size(offsets[-1], "num_edges", count)
    run = _edge_ops.expand(offsets, total).long()
    places = torch.arange(total, device=members.device) + (firsts - offsets[:-1])[run]
    keys = F.pad(members, (1, 0), value=-1)[((places + 1) * (run >= 0)).clamp(0, members.shape[0])]
    return _from_offsets(offsets[:: len(begins)].contiguous(), keys, begins[0].shape[0])

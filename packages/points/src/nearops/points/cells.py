"""Points in the cells of a grid, and pooling over them."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from . import _checks, _edge_ops, _ops, _portable
from ._checks import Inspection
from ._grid import check_sides, grid_coordinates
from ._runtime import checks
from ._runtime.checks import Int, TensorLike
from ._runtime.recording import is_recording, leaf, read_size
from ._search import Clouds


def _cell_keys(given: Inspection, coordinates: Tensor, cloud: Tensor, clouds: int) -> Tensor:
    """Number a grid's cells by cloud, then from the last axis to the first."""
    padded = F.pad(coordinates, (0, 0, 0, 1))  # so that no points have extremes too
    low, high = padded.amin(0), padded.amax(0)
    extents = high - low + 1
    check_sides(given, "size", extents, clouds)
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
    keys = _cell_keys(given, grid_coordinates(points, origins[cloud.long()], size), cloud, count)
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

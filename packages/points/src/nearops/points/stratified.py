"""The pairs of Stratified Transformer's windows, and their rows of its position tables."""

import torch
from torch import Tensor
from torch.nn import functional as F

from . import _checks, _ops, _window_ops
from ._checks import Inspection
from ._grid import check_sides
from ._runtime import checks
from ._runtime.checks import Int, TensorLike
from ._runtime.recording import in_onnx_export, leaf
from ._search import Clouds
from .edges import Edges, _assemble


def table_length(window: float, quantum: float) -> int:
    """Give the rows of Stratified Transformer's position tables."""
    length = 2 * int((2 * window + _window_ops.MARGIN) // quantum)
    if length == 0:
        raise ValueError(f"the quantum must be at most twice the window, {window}, got {quantum}")
    return length


@leaf
def table_index_of(xyz: Tensor, edges: Edges, window: float, quantum: float) -> Tensor:
    """Give each edge its rows of those tables."""
    xyz = _checks.in_space("xyz", xyz).detach()
    steps = window, quantum, table_length(window, quantum)
    rows: Tensor = _window_ops.table_rows(xyz, edges.query_index, edges.key_index, *steps)
    return rows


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
    shifted = checks.flag("shifted", shifted)
    _checks.in_space("xyz", xyz)
    given = Inspection("xyz", xyz, check)
    clouds = Clouds.take(given, "xyz", xyz, "offset", offset)
    points = clouds.xyz.detach()
    sparse = given.index("sparse_index", sparse_index, ("S",), points.shape[0])

    origin = F.pad(points, (0, 0, 0, 1), value=torch.inf).amin(0)
    widths = F.pad(points - origin, (0, 0, 0, 1)).amax(0)
    sides = widths.double() * (1.001 / window) + 2  # with room for rounding, and for the shift
    check_sides(
        given, "window", sides, _window_ops.PARTS * (1 if clouds.ends is None else clouds.ends.shape[0])
    )
    keys, probes = _window_ops.window_keys(points, clouds.ends, origin, sides.long(), sparse, window, shifted)
    # Stable, so that both devices agree. ONNX's one sort is stable.
    ascending, order = keys.sort() if in_onnx_export() else keys.sort(stable=True)
    marks = _ops.count_below(ascending, probes.flatten()).reshape(-1, _window_ops.RUNS_PER_QUERY, 2)
    offsets = F.pad((marks[..., 1] - marks[..., 0]).flatten().cumsum(0), (1, 0))
    count = given.finish_with_size(offsets[-1], "num_edges", num_edges)
    pairs = _window_ops.run_members(order, sparse, marks, offsets, count)
    edges = _assemble([*pairs, offsets[:: _window_ops.RUNS_PER_QUERY].contiguous(), None], points.shape[0])
    return edges, table_index_of(points, edges, window, quantum)

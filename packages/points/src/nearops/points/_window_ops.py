"""The registered operators that find Stratified Transformer's pairs. csrc/problems/windows.h defines them."""

import torch
from torch import Tensor

from . import _portable
from ._grid import divided, grid_coordinates
from ._runtime.derivatives import Call
from ._runtime.operators import Operator

RUNS_PER_QUERY = 3
_SMALL_PER_LARGE = 4
PARTS = _SMALL_PER_LARGE**3
"""The keys that a large window takes."""
_SPARSE_KEYS = 2**61
MARGIN = 1e-4
_ROUNDING = 1e5


def _portable_keys(call: Call) -> tuple[Tensor, Tensor]:
    small_cells, large_cells = (
        grid_coordinates(call.xyz, call.origin, size, size / 2 * call.shifted).long()
        for size in (call.window, 2 * call.window)
    )
    small = large = _portable.cloud_numbers(call.xyz, call.ends)
    part = torch.zeros_like(small)
    for axis in (2, 1, 0):
        small = small * call.sides[axis] + small_cells[:, axis]
        large = large * call.sides[axis] + large_cells[:, axis]
        part = part * _SMALL_PER_LARGE + small_cells[:, axis] % _SMALL_PER_LARGE
    large = large * PARTS + _SPARSE_KEYS
    probes = torch.stack([small, small + 1, large, large + part, large + part + 1, large + PARTS], 1)
    sparse_keys = _portable.gather(large + part + 1, call.sparse) - 1
    return torch.cat([small, sparse_keys]), probes.reshape(-1, RUNS_PER_QUERY, 2)


def _portable_members(call: Call) -> tuple[Tensor, Tensor]:
    run = _portable.expand(call).long()
    places = (
        torch.arange(call.edges, device=run.device) + (call.marks.flatten()[::2] - call.offsets[:-1])[run]
    )
    members = torch.cat([torch.arange(call.marks.shape[0], device=run.device), call.sparse.long()])[
        call.order
    ]
    key = _portable.gather(members + 1, places.masked_fill(run < 0, -1)) - 1
    return ((run + RUNS_PER_QUERY) // RUNS_PER_QUERY - 1).int(), key.int()


def _portable_rows(call: Call) -> Tensor:
    query, key = (_portable.gather(call.xyz, index) for index in (call.query, call.key))
    gaps = divided(((query - key) * _ROUNDING).round(), _ROUNDING)
    return divided(gaps + 2 * call.window - MARGIN, call.quantum).clamp(0, call.length - 1).int()


window_keys = Operator(
    "window_keys",
    fake=lambda call: (
        call.sides.new_empty(call.xyz.shape[0] + call.sparse.shape[0]),
        call.sides.new_empty(call.xyz.shape[0], RUNS_PER_QUERY, 2),
    ),
    portable=_portable_keys,
)
run_members = Operator(
    "run_members",
    fake=lambda call: tuple(call.order.new_empty(call.edges, dtype=torch.int32) for _ in range(2)),
    portable=_portable_members,
)
table_rows = Operator(
    "table_rows",
    fake=lambda call: call.xyz.new_empty(call.query.shape[0], 3, dtype=torch.int32),
    portable=_portable_rows,
)

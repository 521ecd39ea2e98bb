"""Coordinates on a grid, and how large a grid may be."""

import torch
from torch import Tensor

from ._checks import Inspection

_MOST_CELLS = 2.0**60
"""Of a grid around all the clouds, whose numbers must fit int64 several times over."""
_FARTHEST_CELL = 2.0**50
"""From the origin. Past it, float64 would soon skip cells."""
_FARTHEST_IN_FLOAT32 = 2.0**20


def divided(x: Tensor, divisor: float) -> Tensor:
    """Divide alike on both devices. Given a Python number, CUDA would multiply by its reciprocal."""
    return x / x.new_full((), divisor)


def grid_coordinates(xyz: Tensor, origin: Tensor, size: float, shift: float = 0.0) -> Tensor:
    """Give `floor((xyz - origin + shift) / size)` in float64, rounded as `xyz` is where that serves."""
    coarse = divided(xyz - origin.to(xyz.dtype) + shift, size)
    fine = divided(xyz.double() - origin.double() + shift, size)
    is_near = (coarse.abs() < _FARTHEST_IN_FLOAT32) & (origin.to(xyz.dtype) == origin)
    return torch.where(is_near, coarse.double(), fine).floor()


def check_sides(given: Inspection, name: str, sides: Tensor, keys_per_cell: int) -> None:
    """Refuse a grid of these float64 sides if its keys would not fit. `name` is that of a cell's size."""
    if given.enabled:
        given.fail_if(
            (sides.prod() * keys_per_cell > _MOST_CELLS) | (sides.amax() > _FARTHEST_CELL),
            lambda: ValueError(
                f"{name} is too small for so wide a cloud: the grid would have"
                f" {' x '.join(f'{side:.3g}' for side in sides.tolist())} cells"
            ),
        )

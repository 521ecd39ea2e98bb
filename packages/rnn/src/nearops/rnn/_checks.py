"""The checks that the cell and sequence modules share."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ._runtime import checks


def features(input: Tensor, ranks: tuple[int, ...], size: int, weight: Tensor) -> Tensor:
    """Take a module's input."""
    input = checks.floating("input", input, like=("the module", checks.floating("weight", weight)))
    if input.dim() not in ranks or input.shape[-1] != size:
        raise ValueError(
            f"input must have {' or '.join(map(str, ranks))} dimensions,"
            f" the last of input_size = {size}, got {tuple(input.shape)}"
        )
    return input


def states(hx: Any, shapes: Sequence[tuple[int, ...]], input: Tensor) -> list[Tensor]:
    """Take the GRU's state or the LSTM's pair of them, or make zeros."""
    if hx is None:
        return [input.new_zeros(shape) for shape in shapes]
    if len(shapes) == 2 and not (isinstance(hx, (tuple, list)) and len(hx) == 2):
        raise TypeError(f"hx must be a pair (h, c), got {type(hx).__name__}")
    named = [("hx", hx)] if len(shapes) == 1 else [("hx[0]", hx[0]), ("hx[1]", hx[1])]
    taken = []
    for (name, state), shape in zip(named, shapes, strict=True):
        taken.append(checks.floating(name, state, like=("input", input)))
        checks.shape(name, state, shape, "by the module's sizes and input's batch")
    return taken

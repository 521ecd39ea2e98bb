"""The checks that the functions and the modules share."""

from torch import Tensor

from ._runtime import checks
from ._runtime.checks import Int

TYPES = ("collect", "distribute")
LARGEST_SIDE = 2**15 - 1


def psa_type(value: Int | str, names: tuple[str, ...] = TYPES) -> int:
    """Take a type by its name or its number."""
    if isinstance(value, str):
        number = names.index(value) if value in names else len(names)
    else:
        number = checks.integer("psa_type", value, least=0)
    if number >= len(names):
        raise ValueError(f"psa_type must be a name from {names} or its index, got {value!r}")
    return number


def mask_size(mask_H_: Int | None, mask_W_: Int | None) -> tuple[int, int] | None:
    """Take both of the mask's sides, or neither."""
    if mask_H_ is None and mask_W_ is None:
        return None
    if mask_H_ is None or mask_W_ is None:
        raise ValueError(
            f"mask_H_ and mask_W_ must both be given or both be None, got {mask_H_} and {mask_W_}"
        )
    return checks.size("mask_H_", mask_H_, 1, LARGEST_SIDE), checks.size("mask_W_", mask_W_, 1, LARGEST_SIDE)


def arguments(
    input: Tensor, kind: Int | str, mask_H_: Int | None, mask_W_: Int | None
) -> tuple[Tensor, bool, int, int]:
    """Give the arguments of the registered operators."""
    input = checks.floating("input", input, ("N", "mask_H_ * mask_W_", "H", "W"), autocast=False)
    _, channels, height, width = input.shape
    mask_h, mask_w = mask_size(mask_H_, mask_W_) or (2 * height - 1, 2 * width - 1)
    if mask_h < 0 or mask_w < 0:
        raise ValueError(
            f"input's map is empty, {height}x{width}, so it has no default mask: give mask_H_ and mask_W_"
        )
    if channels != mask_h * mask_w:
        raise ValueError(
            f"input must have a channel per entry of the {mask_h}x{mask_w} mask, {mask_h * mask_w},"
            f" got {channels}"
        )
    return input, psa_type(kind) == 1, mask_h, mask_w

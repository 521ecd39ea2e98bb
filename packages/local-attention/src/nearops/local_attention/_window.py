"""The options of a window on one to three axes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

from ._runtime import checks

Ints: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Borders: TypeAlias = str | Sequence[str]

BORDERS = ("mask", "zero", "shift", "wrap", "causal")
"""The registered operators take a border as its place in this."""
MASK, ZERO, SHIFT, WRAP, CAUSAL = range(len(BORDERS))
_PER_AXIS = ("", "an integer, as there is one axis", "an integer or a pair", "an integer or three")
_USE_THE_BORDER = "For a window that ends at its query along some axes, use border='causal'."


class Window(NamedTuple):
    """An entry for each axis."""

    size: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    border: Sequence[int]

    def taps(self) -> int:
        """Give the number of taps."""
        return math.prod(self.size)

    def bias_sizes(self) -> list[int]:
        """Give the number of offsets that a key can have from its query, along each axis."""
        return [
            size if border == CAUSAL or (border != SHIFT and stride == 1) else 2 * size - 1
            for size, stride, border in zip(self.size, self.stride, self.border, strict=True)
        ]


def integers(name: str, value: Any, rank: int) -> tuple[int, ...]:
    """Take one positive integer, or one for each axis."""
    if type(value) is int and value > 0:
        return (value,) * rank
    if isinstance(value, int) or (not isinstance(value, (tuple, list)) and getattr(value, "ndim", 0) == 0):
        return (checks.integer(name, value),) * rank
    if len(value) != rank:
        raise ValueError(f"{name} must be {_PER_AXIS[rank]}, got {value!r}")
    return tuple([checks.integer(name, item) for item in value])


def borders(value: Borders, rank: int) -> tuple[int, ...]:
    """Take the name of one border, or one for each axis."""
    if isinstance(value, str) and value in BORDERS:
        return (BORDERS.index(value),) * rank
    if not isinstance(value, (tuple, list)) or any(not isinstance(x, str) or x not in BORDERS for x in value):
        raise ValueError(f"border must be one of {BORDERS}, or one of those for each axis, got {value!r}")
    if len(value) != rank:
        raise ValueError(f"border must be one name, or one for each of the {rank} axes, got {value!r}")
    return tuple([BORDERS.index(name) for name in value])


def take(rank: int, kernel_size: Ints, stride: Ints, dilation: Ints, border: Borders) -> Window:
    """Take a window's options as people give them."""
    size, strides = integers("kernel_size", kernel_size, rank), integers("stride", stride, rank)
    if max(strides) > 1:
        for axis in range(rank):
            if strides[axis] > size[axis]:
                raise ValueError(
                    f"stride must be at most kernel_size, {size[axis]}, got {strides[axis]} on axis {axis}"
                )
    return Window(size, strides, integers("dilation", dilation, rank), borders(border, rank))


def check_fit(window: Window, queries: Sequence[int], keys: Sequence[int]) -> None:
    """Check a window against the shapes of the queries and the keys, which begin with the batch."""
    for axis, (size, stride, dilation, border) in enumerate(zip(*window, strict=True)):
        length = keys[1 + axis]
        if stride > 1 and length != queries[1 + axis]:
            raise ValueError(
                f"an axis has a stride or coarser keys, not both, got stride {stride}"
                f" with {queries[1 + axis]} queries and {length} keys on axis {axis}"
            )
        if border == SHIFT and size * dilation > length:
            raise ValueError(
                f"border='shift' needs kernel_size * dilation within the key's {_in_words(keys)},"
                f" got {size} * {dilation} on axis {axis}"
            )
        if border == WRAP and (size - 1) * dilation >= length:
            raise ValueError(
                f"border='wrap' needs (kernel_size - 1) * dilation below the key's {_in_words(keys)},"
                f" got ({size} - 1) * {dilation} on axis {axis}"
            )


def _in_words(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape[1:-2]))


def halves(window: Window, causal: Any) -> bool:
    """Take `causal`, which keeps half of a window on two axes."""
    try:
        if not checks.flag("causal", causal):
            return False
    except TypeError as error:
        raise TypeError(f"{error}. {_USE_THE_BORDER}") from None
    if len(window.size) != 2:
        raise ValueError(f"causal=True needs two axes, got {len(window.size)}. {_USE_THE_BORDER}")
    if max(window.stride) > 1:
        raise ValueError(f"causal=True cannot have a stride, got {tuple(window.stride)}. {_USE_THE_BORDER}")
    if max(window.border) > ZERO:
        raise ValueError(f"border={BORDERS[max(window.border)]!r} cannot be causal. {_USE_THE_BORDER}")
    if not (window.size[0] % 2 and window.size[1] % 2):
        raise ValueError(f"causal needs a window of odd sizes, got {window.size[0]}x{window.size[1]}")
    return True

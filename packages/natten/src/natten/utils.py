"""The arguments that describe a neighbourhood."""

import operator
from typing import Any


def per_axis(name: str, value: Any, na_dim: int) -> tuple[Any, ...]:
    """Take one value, or one for each axis."""
    if not isinstance(value, (tuple, list)) and getattr(value, "ndim", 0) == 0:
        return (value,) * na_dim
    if len(value) != na_dim:
        raise ValueError(f"{name} must be one value, or one for each of the {na_dim} axes, got {value!r}")
    return tuple(value)


def integers(name: str, value: Any, na_dim: int, least: int = 1) -> tuple[int, ...]:
    """Take one integer, or one for each axis."""
    items = per_axis(name, value, na_dim)
    if any(
        isinstance(item, bool) or not (isinstance(item, int) or hasattr(item, "__index__")) for item in items
    ):
        raise TypeError(f"{name} must be an integer, or one for each axis, got {value!r}")
    result = tuple([item if isinstance(item, int) else operator.index(item) for item in items])
    for axis, item in enumerate(result):
        if item < least:
            raise ValueError(f"{name} must be at least {least}, got {item} on axis {axis}")
    return result


def flag(name: str, value: Any) -> bool:
    """Take a truth value. None is False."""
    is_number = isinstance(value, (bool, int)) or getattr(value, "ndim", None) == 0
    if value is not None and not (is_number and value in (0, 1)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_all_args(
    na_dim: int, kernel_size: Any, dilation: Any = None, is_causal: Any = None
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[bool, ...]]:
    """Give the kernel size, the dilation and the causal flag of each axis."""
    return (
        integers("kernel_size", kernel_size, na_dim, least=2),
        integers("dilation", 1 if dilation is None else dilation, na_dim),
        tuple([flag("is_causal", item) for item in per_axis("is_causal", is_causal, na_dim)]),
    )

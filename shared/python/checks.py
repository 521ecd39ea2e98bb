"""Argument checks. Each error names the argument, what was expected and what came.

They run on every call, where each Python call or tensor attribute costs 1% of the time on the host.
"""

import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias, cast

import torch
from torch import Tensor

from .recording import is_recording, is_symbolic, leaf
from .torch_internals import any_autocast_enabled, in_vmap

Int: TypeAlias = SupportsIndex
IntOrPair: TypeAlias = SupportsIndex | Sequence[SupportsIndex]

TensorLike: TypeAlias = Tensor | Sequence[Any]  # or a NumPy array

LARGEST_WINDOW = 2**14 - 1
HALVES = (torch.float16, torch.bfloat16)
FLOATING = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def integer(name: str, value: Int, least: int = 1, most: int | None = None) -> int:
    """Take a Python, numpy or 0-d tensor integer."""
    if type(value) is not int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    if most is not None and value > most:
        raise ValueError(f"{name} must be at most {most}, got {value}")
    return value


def size(name: str, value: Int, least: int = 0, most: int | None = None) -> int:
    """Take an integer that may be a size of a graph's input, and must then stay free to change with it."""
    return (
        cast(int, value)
        if type(value) is not int and is_symbolic(value)
        else integer(name, value, least, most)
    )


def flag(name: str, value: Any) -> bool:
    """Take a truth value: a bool, or 0 or 1 as a Python, numpy or 0-d tensor number. None is False."""
    if value is True or value is False:
        return value
    if value is not None and not (
        (isinstance(value, (int, float)) or getattr(value, "ndim", None) == 0) and value in (0, 1)
    ):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def pair(name: str, value: IntOrPair, most: int | None = None) -> tuple[int, int]:
    """Take one positive integer, or two."""
    if type(value) is int and value > 0 and (most is None or value <= most):
        return value, value
    if isinstance(value, int) or (not isinstance(value, (tuple, list)) and getattr(value, "ndim", 0) == 0):
        size = integer(name, cast(Int, value), most=most)
        return size, size
    items = cast(Sequence[Int], value)
    if len(items) != 2:
        raise ValueError(f"{name} must be an integer or a pair, got {value!r}")
    return integer(name, items[0], most=most), integer(name, items[1], most=most)


def number(name: str, value: Any) -> float:
    """Take a constant: a Python or numpy number, or a 0-d tensor that needs no gradient."""
    if type(value) is float:
        return value
    if isinstance(value, (float, int)):
        return float(value)
    if not hasattr(value, "__float__") or getattr(value, "ndim", 0) != 0:
        raise TypeError(f"{name} must be a number, got {value!r}")
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{name} must be a constant, got a tensor that requires grad")
    return float(value)


def tensor(name: str, value: Tensor, axes: tuple[str, ...] | None = None) -> None:
    """Check that a value is a tensor with a dimension for each of `axes`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if axes is not None and value.dim() != len(axes):
        raise ValueError(f"{name} must have shape ({', '.join(axes)}), got {tuple(value.shape)}")


@leaf
def image(name: str, value: Tensor, channels: int | None = None) -> Tensor:
    """Take a layer's `(B, C, H, W)` input."""
    tensor(name, value, ("B", "C", "H", "W"))
    if channels is not None and value.shape[1] != channels:
        raise ValueError(f"{name} must have {channels} channels, got {value.shape[1]}")
    return value


def as_tensor(name: str, value: Any, device: torch.device | None = None) -> Tensor:
    """Take a tensor as it is, or make one on `device` from a NumPy array or a list, with int64 integers."""
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, (list, tuple, range)) and not hasattr(value, "__array__"):
        raise TypeError(f"{name} must be a tensor, an array or a list, got {type(value).__name__}")
    try:
        # Torch refuses an array that is reversed, and warns of one that is read-only.
        result = torch.as_tensor(value.copy() if hasattr(value, "strides") else value, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must hold numbers, in rows of one length: {error}") from None
    whole = not (result.is_floating_point() or result.is_complex() or result.dtype == torch.bool)
    return result.long() if whole or result.numel() == 0 else result


def under_autocast(value: Tensor) -> bool:
    """Tell whether autocast is on for a tensor's device."""
    return any_autocast_enabled() and not value.is_meta and torch.is_autocast_enabled(value.device.type)


def same_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    """Check that two tensors are on one device."""
    if value.device != other.device:
        raise ValueError(f"{name} must be on {other_name}'s device, {other.device}, got {value.device}")


def floating(
    name: str,
    value: Tensor,
    axes: tuple[str, ...] | None = None,
    like: tuple[str, Tensor] | None = None,
    *,
    autocast: bool = True,
) -> Tensor:
    """Take a floating-point tensor, cast as autocast asks, with the dtype and device of `like`.

    `like` must have come through this function itself.
    What is not a factor of a product needs `autocast=False`.
    """
    if not isinstance(value, Tensor) or (axes is not None and value.ndim != len(axes)):
        tensor(name, value, axes)
    dtype = value.dtype
    if like is not None and dtype == like[1].dtype and value.device == like[1].device:
        return value
    if dtype not in FLOATING:
        raise TypeError(f"{name} must be float32, float64, float16 or bfloat16, got {dtype}")
    if autocast and dtype != torch.float64 and under_autocast(value):
        value = value.to(torch.get_autocast_dtype(value.device.type))
    if like is not None:
        other_name, other = like
        if value.dtype != other.dtype:
            raise TypeError(f"{name} must have {other_name}'s dtype, {other.dtype}, got {value.dtype}")
        same_device(name, value, other_name, other)
    return value


def is_like(value: Tensor, dtype: torch.dtype, device: torch.device, sizes: Sequence[int]) -> bool:
    """Tell quickly whether a tensor is just as expected, so that the checks that explain a fault can wait."""
    return (
        isinstance(value, Tensor) and value.dtype == dtype and value.shape == sizes and value.device == device
    )


def shape(name: str, value: Tensor, expected: Sequence[int], why: str) -> None:
    """Check a tensor's shape; `why` says where the expected one comes from."""
    if value.shape != tuple(expected):
        raise ValueError(f"{name} must have shape {tuple(expected)} ({why}), got {tuple(value.shape)}")


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """Give the dtype that sums of `dtype` are kept in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def cast_to(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Do as `Tensor.to`, which takes a microsecond even when it has nothing to do."""
    return value if value.dtype == dtype else value.to(dtype)


def can_read_values(x: Tensor) -> bool:
    """Tell whether waiting for a tensor's values is possible at this point."""
    if is_recording() or x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    return not in_vmap()

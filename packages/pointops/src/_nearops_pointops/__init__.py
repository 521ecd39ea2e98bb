"""What the four stand-ins share."""

import torch
from torch import Tensor

try:
    from nearops import points
    from nearops.points import ball_query  # noqa: F401  (version 0.1 lacks it)
except ImportError as error:
    raise ImportError(
        "This is one of nearops's stand-ins, and needs nearops-points 0.2 or later. In the nearops"
        " repository, run: pip install ./packages/points"
    ) from error

__all__ = ["as_original", "points", "require_shape", "widened"]


def widened(x: Tensor) -> Tensor:
    """Take half precision as float32. Anything else is left for nearops to check."""
    return x.float() if isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16) else x


def as_original(x: Tensor) -> Tensor:
    """Under autocast, give the float32 that the originals' kernels worked in."""
    is_cast = isinstance(x, Tensor) and not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return widened(x) if is_cast else x


def require_shape(name: str, value: Tensor, *axes: str | int) -> None:
    """Check for a tensor with these axes, of which the numbers are sizes."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dim() != len(axes) or any(
        not isinstance(axis, str) and size != axis for size, axis in zip(value.shape, axes, strict=True)
    ):
        raise ValueError(f"{name} must have shape ({', '.join(map(str, axes))}), got {tuple(value.shape)}")

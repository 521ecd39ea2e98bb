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

__all__ = ["as_original", "inverse_distance_weights", "points", "require_shape", "widened"]


def widened(x: Tensor) -> Tensor:
    """Take half precision as float32. Anything else is left for nearops to check."""
    return x.float() if isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16) else x


def as_original(x: Tensor) -> Tensor:
    """Under autocast, give the float32 that the originals' kernels worked in."""
    is_cast = isinstance(x, Tensor) and not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return widened(x) if is_cast else x


def inverse_distance_weights(distance: Tensor) -> Tensor:
    """Normalise `1 / (distance + 1e-8)` over the last axis. Where all are infinite, the weights are 0."""
    nearness = 1 / (distance * 1e8 + 1)  # the ONNX exporter would drop an added 1e-8 as nothing
    total = nearness.sum(-1, keepdim=True)
    weights: Tensor = nearness / total.masked_fill(total == 0, 1)
    return weights


def require_shape(name: str, value: Tensor, *axes: str | int) -> None:
    """Check for a tensor with these axes, of which the numbers are sizes."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dim() != len(axes) or any(
        not isinstance(axis, str) and size != axis for size, axis in zip(value.shape, axes, strict=True)
    ):
        raise ValueError(f"{name} must have shape ({', '.join(map(str, axes))}), got {tuple(value.shape)}")

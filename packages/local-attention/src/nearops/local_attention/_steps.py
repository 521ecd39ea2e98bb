"""The two steps and their shared derivative, on tensors of one dtype, whose sizes they check."""

from torch import Tensor

from . import _checks, _ops
from ._runtime import checks

Window = tuple[int, int, bool]


def similar(x_ori: Tensor, x_loc: Tensor, window: Window, fill: float) -> Tensor:
    """Do `f_similar`."""
    (batch, channels, *size), (key_batch, key_channels, *key_size) = x_ori.shape, x_loc.shape
    if key_channels != channels:
        raise ValueError(f"x_loc must have x_ori's {channels} channels, got {key_channels}")
    _checks.coarser("x_loc", [key_batch, *key_size], "x_ori", [batch, *size])
    scores: Tensor = _ops.similar(x_ori, x_loc, *window, checks.number("fill", fill))
    return scores


def weighting(x_ori: Tensor, x_weight: Tensor, window: Window) -> Tensor:
    """Do `f_weighting`."""
    (key_batch, _, *key_size), (*queries, taps) = x_ori.shape, x_weight.shape
    if taps != _ops.count_taps(*window):
        raise ValueError(f"x_weight must have the window's {_ops.count_taps(*window)} taps, got {taps}")
    _checks.coarser("x_ori", [key_batch, *key_size], "x_weight", queries)
    sums: Tensor = _ops.weighting(x_weight, x_ori, *window)
    return sums


def spread(names: tuple[str, str, str], taps: Tensor, fine: Tensor, like: Tensor, window: Window) -> Tensor:
    """Give the gradient of the keys or values, which are shaped as `like`. `names` are the caller's."""
    taps_name, fine_name, like_name = names
    queries = (fine.shape[0], *fine.shape[2:])
    checks.shape(
        taps_name, taps, (*queries, _ops.count_taps(*window)), f"the window's taps at {fine_name}'s pixels"
    )
    checks.shape(like_name, like, (like.shape[0], fine.shape[1], *like.shape[2:]), f"{fine_name}'s channels")
    _checks.coarser(like_name, (like.shape[0], *like.shape[2:]), fine_name, queries)
    grad: Tensor = _ops.spread(taps, fine, like, *window)
    return grad

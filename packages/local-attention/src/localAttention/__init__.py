"""The five raw functions of the `localAttention` extension, for wrappers that were written against it.

Its later generation takes `casual_mask` last, and scores taps outside the image -10000. The earlier one has
no such argument, scores them 0, and passes one tensor less to each backward function.
"""

from typing import Any

from torch import Tensor

from nearops.local_attention import _checks, _ops, f_similar, f_weighting
from nearops.local_attention._runtime import checks

__all__ = [
    "similar_backward",
    "similar_forward",
    "weighting_backward_ori",
    "weighting_backward_weight",
    "weighting_forward",
]


def _bind(args: tuple[Any, ...], kwargs: dict[str, Any], later: str, earlier: str) -> dict[str, Any]:
    """Name the arguments by the generation that takes as many."""
    for signature in (later, earlier):
        names = signature.split(", ")
        if len(args) + len(kwargs) == len(names) and set(kwargs) == set(names[len(args) :]):
            return {"casual_mask": False, **dict(zip(names, args, strict=False)), **kwargs}
    raise TypeError(
        f"expected ({later}) or ({earlier}), got {len(args)} arguments and keywords {list(kwargs)}"
    )


def _window(given: dict[str, Any]) -> tuple[int, int, bool]:
    return _checks.window(given["kH"], given["kW"], given["casual_mask"])


def _spread(given: dict[str, Any], taps_name: str, fine_name: str, like_name: str) -> Tensor:
    """Give the gradient of the keys or values."""
    window = _window(given)
    fine = checks.floating(fine_name, given[fine_name], _checks.NCHW)
    taps = checks.floating(taps_name, given[taps_name], _checks.TAPS, (fine_name, fine))
    like = checks.floating(like_name, given.get(like_name, fine), _checks.NCHW, (fine_name, fine))
    queries = (fine.shape[0], *fine.shape[2:])
    checks.shape(
        taps_name, taps, (*queries, _ops.count_taps(*window)), f"the window's taps at {fine_name}'s pixels"
    )
    checks.shape(like_name, like, (like.shape[0], fine.shape[1], *like.shape[2:]), f"{fine_name}'s channels")
    _checks.coarser(like_name, (like.shape[0], *like.shape[2:]), fine_name, queries)
    grad: Tensor = _ops.spread(taps, fine, like, *window)
    return grad


def similar_forward(
    x_ori: Tensor, x_loc: Tensor, kH: int, kW: int, casual_mask: bool | None = None
) -> Tensor:
    """Give the scores. Leaving `casual_mask` out selects the earlier generation."""
    return f_similar(x_ori, x_loc, kH, kW, bool(casual_mask), fill=0.0 if casual_mask is None else -10000.0)


def similar_backward(*args: Any, **kwargs: Any) -> Tensor:
    """Give the gradient of `x_ori` if `is_ori`, and else that of `x_loc`."""
    given = _bind(
        args,
        kwargs,
        "x_ori, x_loc, grad_out, kH, kW, is_ori, casual_mask",
        "other_input, grad_out, kH, kW, is_ori",
    )
    if given["is_ori"]:
        return f_weighting(
            given["x_loc" if "x_loc" in given else "other_input"], given["grad_out"], *_window(given)
        )
    return _spread(given, "grad_out", "x_ori" if "x_ori" in given else "other_input", "x_loc")


def weighting_forward(x_ori: Tensor, x_weight: Tensor, kH: int, kW: int, casual_mask: bool = False) -> Tensor:
    """Give the weighted sums."""
    return f_weighting(x_ori, x_weight, kH, kW, casual_mask)


def weighting_backward_ori(*args: Any, **kwargs: Any) -> Tensor:
    """Give the gradient of `x_ori`."""
    given = _bind(
        args, kwargs, "x_ori, x_weight, grad_out, kH, kW, casual_mask", "x_weight, grad_out, kH, kW"
    )
    return _spread(given, "x_weight", "grad_out", "x_ori")


def weighting_backward_weight(*args: Any, **kwargs: Any) -> Tensor:
    """Give the gradient of `x_weight`."""
    given = _bind(args, kwargs, "x_ori, x_weight, grad_out, kH, kW, casual_mask", "x_ori, grad_out, kH, kW")
    return f_similar(given["grad_out"], given["x_ori"], *_window(given), fill=0.0)

"""The five raw functions of the `localAttention` extension, for wrappers that were written against it.

Its later generation takes `casual_mask` last, and scores taps outside the image -10000. The earlier one has
no such argument, scores them 0, and passes one tensor less to each backward function.

As in the original, autocast changes no result's dtype. But a wrapper then meets several dtypes at once,
and its backward pass runs without autocast. So a forward function works in the dtype of `x_ori`, and a
backward one in that of `grad_out`.
"""

from typing import Any

from torch import Tensor

from nearops.local_attention import _checks, _steps
from nearops.local_attention._checks import NCHW, TAPS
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


def _take(given: dict[str, Any], lead: str, **axes: tuple[str, ...]) -> list[Tensor]:
    """Take the named tensors, in the dtype of `lead`."""
    tensors = {name: checks.floating(name, given[name], axes[name], autocast=False) for name in axes}
    for name, tensor in tensors.items():
        checks.same_device(name, tensor, lead, tensors[lead])
    return [checks.cast_to(tensor, tensors[lead].dtype) for tensor in tensors.values()]


def _spread(given: dict[str, Any], taps: str, fine: str, like: str) -> Tensor:
    """Give the gradient of the keys or values. The earlier generation has no `like`."""
    given = {like: given[fine], **given}
    taps_tensor, fine_tensor, like_tensor = _take(given, "grad_out", **{taps: TAPS, fine: NCHW, like: NCHW})
    return _steps.spread((taps, fine, like), taps_tensor, fine_tensor, like_tensor, _window(given))


def similar_forward(
    x_ori: Tensor, x_loc: Tensor, kH: int, kW: int, casual_mask: bool | None = None
) -> Tensor:
    """Give the scores. Leaving `casual_mask` out selects the earlier generation."""
    x_ori, x_loc = _take({"x_ori": x_ori, "x_loc": x_loc}, "x_ori", x_ori=NCHW, x_loc=NCHW)
    fill = 0.0 if casual_mask is None else -10000.0
    return _steps.similar(x_ori, x_loc, _checks.window(kH, kW, casual_mask), fill)


def similar_backward(*args: Any, **kwargs: Any) -> Tensor:
    """Give the gradient of `x_ori` if `is_ori`, and else that of `x_loc`."""
    given = _bind(
        args,
        kwargs,
        "x_ori, x_loc, grad_out, kH, kW, is_ori, casual_mask",
        "other_input, grad_out, kH, kW, is_ori",
    )
    queries, keys = ("x_ori", "x_loc") if "x_ori" in given else ("other_input", "other_input")
    if not checks.flag("is_ori", given["is_ori"]):
        return _spread(given, "grad_out", queries, "x_loc")
    x_loc, grad_out = _take(given, "grad_out", **{keys: NCHW, "grad_out": TAPS})
    return _steps.weighting(x_loc, grad_out, _window(given))


def weighting_forward(x_ori: Tensor, x_weight: Tensor, kH: int, kW: int, casual_mask: bool = False) -> Tensor:
    """Give the weighted sums."""
    x_ori, x_weight = _take({"x_ori": x_ori, "x_weight": x_weight}, "x_ori", x_ori=NCHW, x_weight=TAPS)
    return _steps.weighting(x_ori, x_weight, _checks.window(kH, kW, casual_mask))


def weighting_backward_ori(*args: Any, **kwargs: Any) -> Tensor:
    """Give the gradient of `x_ori`."""
    given = _bind(
        args, kwargs, "x_ori, x_weight, grad_out, kH, kW, casual_mask", "x_weight, grad_out, kH, kW"
    )
    return _spread(given, "x_weight", "grad_out", "x_ori")


def weighting_backward_weight(*args: Any, **kwargs: Any) -> Tensor:
    """Give the gradient of `x_weight`."""
    given = _bind(args, kwargs, "x_ori, x_weight, grad_out, kH, kW, casual_mask", "x_ori, grad_out, kH, kW")
    grad_out, x_ori = _take(given, "grad_out", grad_out=NCHW, x_ori=NCHW)
    return _steps.similar(grad_out, x_ori, _window(given), fill=0.0)

"""The public functions."""

import operator
from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor

from . import _checks, _ops, _steps
from ._runtime import checks
from ._runtime.checks import Int, IntOrPair


def f_similar(
    x_ori: Tensor, x_loc: Tensor, kH: Int, kW: Int, casual_mask: bool = False, *, fill: float = -10000.0
) -> Tensor:
    """Take the dot product of each pixel with the pixels in its window.

    Args:
        x_ori: The queries, `(B, C, H, W)`.
        x_loc: The keys, `(Bk, C, Hk, Wk)`. `Bk`, `Hk` and `Wk` must divide `B`, `H` and `W`.
        kH: The window's height.
        kW: The window's width.
        casual_mask: Keep only the taps up to the centre, in reading order. The sizes must be odd.
        fill: The score of a tap outside the image.

    Returns:
        The scores, `(B, H, W, taps)`.
    """
    window = _checks.window(kH, kW, casual_mask)
    x_ori = checks.floating("x_ori", x_ori, _checks.NCHW)
    return _steps.similar(
        x_ori, checks.floating("x_loc", x_loc, _checks.NCHW, ("x_ori", x_ori)), window, fill
    )


def f_weighting(x_ori: Tensor, x_weight: Tensor, kH: Int, kW: Int, casual_mask: bool = False) -> Tensor:
    """Sum the pixels in each window by the given weights, leaving out taps outside the image.

    Args:
        x_ori: The values, `(Bk, C, Hk, Wk)`. `Bk`, `Hk` and `Wk` must divide `B`, `H` and `W`.
        x_weight: The weights, `(B, H, W, taps)`.
        kH: The window's height.
        kW: The window's width.
        casual_mask: Keep only the taps up to the centre, in reading order. The sizes must be odd.

    Returns:
        The sums, `(B, C, H, W)`.
    """
    window = _checks.window(kH, kW, casual_mask)
    x_ori = checks.floating("x_ori", x_ori, _checks.NCHW)
    return _steps.weighting(
        x_ori, checks.floating("x_weight", x_weight, _checks.TAPS, ("x_ori", x_ori)), window
    )


@overload
def local_attention(
    query: Tensor, key: Tensor, value: Tensor, kernel_size: IntOrPair, *, dilation: IntOrPair = ...,
    causal: bool = ..., border: str = ..., bias: Tensor | None = ..., scale: float | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...  # fmt: skip
@overload
def local_attention(
    query: Tensor, key: Tensor, value: Tensor, kernel_size: IntOrPair, *, dilation: IntOrPair = ...,
    causal: bool = ..., border: str = ..., bias: Tensor | None = ..., scale: float | None = ...,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def local_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: IntOrPair,
    *,
    dilation: IntOrPair = 1,
    causal: bool = False,
    border: str = "mask",
    bias: Tensor | None = None,
    scale: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend from each pixel to its window, storing no scores.

    Args:
        query: `(B, H, W, heads, D)`, with any strides.
        key: `(Bk, Hk, Wk, kv_heads, D)`. Each of the first four sizes must divide the query's.
        value: `(Bk, Hk, Wk, kv_heads, Dv)`.
        kernel_size: The window's size, or its height and width.
        dilation: The distance between taps, in keys.
        causal: Keep only the taps up to the centre, in reading order. The sizes must be odd.
        border: What becomes of taps outside the image. `"mask"` leaves them out, `"zero"` gives them a
            key and a value of 0, and `"shift"` slides the window inward.
        bias: Added to the logits: `(heads, kH, kW)`, or `(heads, 2 * kH - 1, 2 * kW - 1)` for `"shift"`.
        scale: Multiplies the dot products. The default is `D ** -0.5`.
        return_lse: Also return the log-sum-exp of the logits, for `merge_attention`.

    Returns:
        The output, `(B, H, W, heads, Dv)`, and if asked the log-sum-exp, `(B, H, W, heads)`, in float32 or
        float64. When the query is a view of an NCHW tensor, so is the output.
    """
    (kh, kw), (dh, dw) = checks.pair("kernel_size", kernel_size), checks.pair("dilation", dilation)
    return_lse = checks.flag("return_lse", return_lse)
    if causal is not False:
        causal = _checks.window(kh, kw, causal, "causal")[2]
    query = checks.floating("query", query, ("B", "H", "W", "heads", "D"))
    usual = _, _, (_, _, _, heads, depth) = query.dtype, query.device, query.shape
    if not (checks.is_like(key, *usual) and checks.is_like(value, *usual) and heads > 0 and depth > 0):
        key, value = _checks.keys_and_values(query, key, value)

    if _checks.border(border) == "shift" and causal:
        raise ValueError("border='shift' cannot be causal")
    if border == "shift" and (kh * dh > key.shape[1] or kw * dw > key.shape[2]):
        raise ValueError(
            f"border='shift' needs kernel_size * dilation within the key's {key.shape[1]}x{key.shape[2]},"
            f" got {kh * dh}x{kw * dw}"
        )
    if bias is not None:
        bias = checks.cast_to(checks.floating("bias", bias, autocast=False), checks.accumulator(query.dtype))
        checks.same_device("bias", bias, "query", query)
        table = (2 * kh - 1, 2 * kw - 1) if border == "shift" else (kh, kw)
        checks.shape("bias", bias, (heads, *table), "an entry per head and offset")

    scale = operator.index(depth) ** -0.5 if scale is None else checks.number("scale", scale)
    strides = query.stride()
    planar = bool(strides[2] < strides[4])
    options = (kh, kw, dh, dw, causal, _ops.BORDERS.index(border), scale, planar)
    result: tuple[Tensor, Tensor] = _ops.attention(query, key, value, bias, *options)
    return result if return_lse else result[0]


@overload
def merge_attention(
    outputs: Sequence[Tensor], lses: Sequence[Tensor], *, return_lse: Literal[False] = ...
) -> Tensor: ...
@overload
def merge_attention(
    outputs: Sequence[Tensor], lses: Sequence[Tensor], *, return_lse: Literal[True]
) -> tuple[Tensor, Tensor]: ...
def merge_attention(
    outputs: Sequence[Tensor], lses: Sequence[Tensor], *, return_lse: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """Join attentions of the same queries, as if all their keys had been under one softmax.

    Args:
        outputs: The attentions' outputs, each `(..., Dv)`.
        lses: Their log-sum-exps, each `(...)`.
        return_lse: Also return the joint log-sum-exp.

    Returns:
        The joint output, and if asked the joint log-sum-exp.
    """
    return_lse = checks.flag("return_lse", return_lse)
    if len(outputs) != len(lses) or len(outputs) == 0:
        raise ValueError(
            f"outputs and lses must be equally many and not empty, got {len(outputs)} and {len(lses)}"
        )
    first = checks.floating("outputs[0]", outputs[0])
    if first.dim() == 0:
        raise ValueError("outputs[0] must have shape (..., Dv), got ()")
    wide = checks.accumulator(first.dtype)
    parts = []
    for i in range(len(outputs)):
        part = checks.floating(f"outputs[{i}]", outputs[i], like=("outputs[0]", first))
        part_lse = checks.floating(f"lses[{i}]", lses[i], autocast=False)
        checks.shape(f"outputs[{i}]", part, first.shape, "that of outputs[0]")
        checks.shape(f"lses[{i}]", part_lse, first.shape[:-1], "an entry per row of outputs[0]")
        checks.same_device(f"lses[{i}]", part_lse, "outputs[0]", first)
        parts.append((part.to(wide) if len(outputs) > 2 else part, part_lse.to(wide)))  # round only once
    out, lse = _merge_many(parts) if len(parts) > 2 else _merge_in_turn(parts)
    return (out.to(first.dtype), lse) if return_lse else out.to(first.dtype)


def _merge_in_turn(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    out, lse = parts[0]
    for part, part_lse in parts[1:]:
        out, lse = _ops.merge(out, part, lse, part_lse)
    return out, lse


def _merge_many(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Merge relative to the largest lse. Near -1e9, a running one would lose count of its parts."""
    largest = torch.stack([lse.detach() for _, lse in parts]).amax(0).nan_to_num(0, 0, 0)
    out, lse = _merge_in_turn([(part, lse - largest) for part, lse in parts])
    return out, lse + largest

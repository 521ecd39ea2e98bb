"""The public functions."""

import operator
from collections.abc import Sequence
from typing import Literal, overload

from torch import Tensor

from . import _checks, _ops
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
    x_loc = checks.floating("x_loc", x_loc, _checks.NCHW, ("x_ori", x_ori))
    (batch, channels, *size), (key_batch, key_channels, *key_size) = x_ori.shape, x_loc.shape
    if key_channels != channels:
        raise ValueError(f"x_loc must have x_ori's {channels} channels, got {key_channels}")
    _checks.coarser("x_loc", [key_batch, *key_size], "x_ori", [batch, *size])
    scores: Tensor = _ops.similar(x_ori, x_loc, *window, checks.number("fill", fill))
    return scores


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
    x_weight = checks.floating("x_weight", x_weight, _checks.TAPS, ("x_ori", x_ori))
    (key_batch, _, *key_size), (*queries, taps) = x_ori.shape, x_weight.shape
    if taps != _ops.count_taps(*window):
        raise ValueError(f"x_weight must have the window's {_ops.count_taps(*window)} taps, got {taps}")
    _checks.coarser("x_ori", [key_batch, *key_size], "x_weight", queries)
    sums: Tensor = _ops.weighting(x_weight, x_ori, *window)
    return sums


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
    if causal:
        _checks.window(kh, kw, causal, "causal")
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
    options = (kh, kw, dh, dw, bool(causal), _ops.BORDERS.index(border), scale, planar)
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
    out, lse = parts[0]
    for part, part_lse in parts[1:]:
        out, lse = _ops.merge(out, part, lse, part_lse)
    return (out.to(first.dtype), lse) if return_lse else out.to(first.dtype)

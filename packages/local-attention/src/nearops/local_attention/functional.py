"""The public functions."""

import operator
from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor

from . import _checks, _ops, _steps, _window
from ._runtime import checks
from ._runtime.checks import Int, TensorLike
from ._runtime.recording import leaf
from ._window import Borders, Ints


@leaf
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


@leaf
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
    query: Tensor, key: Tensor, value: Tensor, kernel_size: Ints, *, stride: Ints = ..., dilation: Ints = ...,
    causal: bool = ..., border: Borders = ..., bias: Tensor | None = ..., scale: float | None = ...,
    key_mask: TensorLike | None = ..., extra_key: Tensor | None = ..., extra_value: Tensor | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...  # fmt: skip
@overload
def local_attention(
    query: Tensor, key: Tensor, value: Tensor, kernel_size: Ints, *, stride: Ints = ..., dilation: Ints = ...,
    causal: bool = ..., border: Borders = ..., bias: Tensor | None = ..., scale: float | None = ...,
    key_mask: TensorLike | None = ..., extra_key: Tensor | None = ..., extra_value: Tensor | None = ...,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@leaf
def local_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    dilation: Ints = 1,
    causal: bool = False,
    border: Borders = "mask",
    bias: Tensor | None = None,
    scale: float | None = None,
    key_mask: TensorLike | None = None,
    extra_key: Tensor | None = None,
    extra_value: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend from each position of a line, an image or a volume to its window, storing no scores.

    `kernel_size`, `stride`, `dilation` and `border` are each one value, or one for each axis.

    Args:
        query: `(B, *S, heads, D)`, with one to three axes in `S`, and any strides.
        key: `(Bk, *Sk, kv_heads, D)`. Each size but the last must divide the query's.
        value: `(Bk, *Sk, kv_heads, Dv)`.
        kernel_size: The window's size.
        stride: So many neighbouring queries share a window. It does not shrink the output.
        dilation: The distance between taps, in keys.
        causal: Keep only the taps up to the centre of a window on two axes, in reading order. The sizes
            must be odd. For causality along an axis, see `border`.
        border: What becomes of taps past the end of an axis. `"mask"` leaves them out, `"zero"` gives them a
            key and a value of 0, and `"wrap"` takes them from the other end. `"shift"` slides the window
            inward, and with `"causal"` it ends at its query.
        bias: Added to the logits, by head and by the key's offset from the query: `(heads, *sizes)`. On an
            axis, that size is `2 * kernel_size - 1` with `"shift"`, or with a stride unless the border is
            `"causal"`. Otherwise it is `kernel_size`.
        scale: Multiplies the dot products. The default is `D ** -0.5`.
        key_mask: `(Bk, *Sk)`. A key that is False is left out, whatever it and its value hold.
        extra_key: `(Bk, X, kv_heads, D)`: tokens that every query sees too, with no bias.
        extra_value: Their values, `(Bk, X, kv_heads, Dv)`.
        return_lse: Also return the log-sum-exp of the logits, for `merge_attention`.

    Returns:
        The output, `(B, *S, heads, Dv)`, and if asked the log-sum-exp, `(B, *S, heads)`, in float32 or
        float64. When the query is a view of an NCL or NCHW tensor, so is the output.
    """
    query = _checks.first_map("query", query)
    usual = _, _, shape = query.dtype, query.device, query.shape
    rank = len(shape) - 3
    window = size, strides, step, borders = _window.take(rank, kernel_size, stride, dilation, border)
    return_lse = checks.flag("return_lse", return_lse)
    if causal is not False:
        causal = _window.halves(window, causal)
    if not (
        checks.is_like(key, *usual) and checks.is_like(value, *usual) and shape[-2] > 0 and shape[-1] > 0
    ):
        key, value = _checks.keys_and_values(query, key, value)
    is_brief = rank == 2 and strides == (1, 1) and borders[0] == borders[1] <= _window.SHIFT
    if not is_brief or borders[0] == _window.SHIFT:
        _window.check_fit(window, shape, key.shape)
    if bias is not None:
        bias = _checks.bias(bias, query, window)
    scale = operator.index(shape[-1]) ** -0.5 if scale is None else checks.number("scale", scale)
    steps = query.stride()
    planar = rank < 3 and bool(steps[rank] < steps[-1])

    if is_brief and key_mask is None and extra_key is None and extra_value is None:
        out, lse = _ops.attention(query, key, value, bias, *size, *step, causal, borders[0], scale, planar)
    else:
        if key_mask is not None:
            key_mask = _checks.key_mask(key_mask, key)
        if extra_key is not None or extra_value is not None:
            extra_key, extra_value = _checks.extra_tokens(extra_key, extra_value, key, value)
        tensors = query, key, value, bias, extra_key, extra_value, key_mask
        out, lse = _ops.window_attention(
            *tensors, *window, causal, scale, _ops.PLANAR if planar else _ops.HEADS_LAST
        )
    result: Tensor | tuple[Tensor, Tensor] = (out, lse) if return_lse else out
    return result


@leaf
def window_scores(
    query: Tensor,
    key: Tensor,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    dilation: Ints = 1,
    border: Borders = "mask",
    bias: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """Give the logits of `local_attention`, which describes the arguments. Here `scale` defaults to 1.

    Returns:
        The scores, `(B, *S, heads, taps)`, with the taps in reading order, and `-inf` for one that is left
        out. On one or two axes, the heads come before the axes in memory if the query's do.
    """
    query = _checks.first_map("query", query)
    window = _window.take(query.ndim - 3, kernel_size, stride, dilation, border)
    key = _checks.keys(query, key)
    _window.check_fit(window, query.shape, key.shape)
    if bias is not None:
        bias = _checks.bias(bias, query, window)
    scores: Tensor = _ops.window_scores(
        query, key, bias, *window, checks.number("scale", scale), _layout_of(query), -torch.inf
    )
    return scores


@leaf
def window_sum(
    weights: Tensor,
    value: Tensor,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    dilation: Ints = 1,
    border: Borders = "mask",
) -> Tensor:
    """Sum the values in each window by the given weights. `local_attention` describes the window.

    Args:
        weights: `(B, *S, heads, taps)`. The weight of a tap that has no key is ignored, and gets no gradient.
        value: `(Bk, *Sk, kv_heads, Dv)`. Each size but the last must divide that of the weights.
        kernel_size: The window's size.
        stride: So many neighbouring queries share a window.
        dilation: The distance between taps.
        border: What becomes of taps past the end of an axis.

    Returns:
        The sums, `(B, *S, heads, Dv)`. On one or two axes, the heads come before the axes in memory if those
        of the weights do.
    """
    weights = _checks.first_map("weights", weights, "taps")
    window = _window.take(weights.ndim - 3, kernel_size, stride, dilation, border)
    value = _checks.key_map("value", value, "weights", weights)
    _window.check_fit(window, weights.shape, value.shape)
    if weights.shape[-1] != window.taps():
        raise ValueError(f"weights must have the window's {window.taps()} taps, got {weights.shape[-1]}")
    sums: Tensor = _ops.window_sum(weights, value, *window, 1.0, _layout_of(weights))
    return sums


def _layout_of(x: Tensor) -> int:
    return _ops.HEADS_FIRST if x.ndim < 6 and x.stride(-2) > x.stride(-3) else _ops.HEADS_LAST


@overload
def merge_attention(
    outputs: Sequence[Tensor], lses: Sequence[Tensor], *, return_lse: Literal[False] = ...
) -> Tensor: ...
@overload
def merge_attention(
    outputs: Sequence[Tensor], lses: Sequence[Tensor], *, return_lse: Literal[True]
) -> tuple[Tensor, Tensor]: ...
@leaf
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

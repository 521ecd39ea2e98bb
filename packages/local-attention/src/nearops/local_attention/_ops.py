"""The registered operators: schemas, fakes and derivatives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import reference
from ._runtime.checks import accumulator
from ._runtime.derivatives import backward_composite
from ._runtime.operators import Operator, Saved, empty_like_if

BORDERS = ("mask", "zero", "shift")
Grads = Sequence[Tensor | None]


def count_taps(kh: int, kw: int, causal: bool) -> int:
    """Give the number of taps in a window."""
    return kh * kw // 2 + 1 if causal else kh * kw


# The three bilinear operators, whose derivatives are each other. csrc/problems.h defines them.

_WINDOW = "int kh, int kw, bool causal"


def _similar_backward(saved: Saved, grad: Tensor) -> Grads:
    (fine, coarse), window = saved.inputs, saved.options[:3]
    return (
        weighting(grad, coarse, *window) if saved.needs[0] else None,
        spread(grad, fine, coarse, *window) if saved.needs[1] else None,
    )


def _weighting_backward(saved: Saved, grad: Tensor) -> Grads:
    taps, coarse = saved.inputs
    return (
        similar(grad, coarse, *saved.options, 0.0) if saved.needs[0] else None,
        spread(taps, grad, coarse, *saved.options) if saved.needs[1] else None,
    )


def _spread_backward(saved: Saved, grad: Tensor) -> Grads:
    taps, fine, _ = saved.inputs
    return (
        similar(fine, grad, *saved.options, 0.0) if saved.needs[0] else None,
        weighting(taps, grad, *saved.options) if saved.needs[1] else None,
    )


similar: Operator = Operator(
    f"similar(Tensor fine, Tensor coarse, {_WINDOW}, float fill) -> Tensor",
    fake=lambda fine, _, *window: fine.new_empty(fine.shape[0], *fine.shape[2:], count_taps(*window[:3])),
    backward=_similar_backward,
    linear=(0, 1),
    tangent=lambda *args: similar.op(*args[:-1], 0.0),
    batched=(0, 1),
)
weighting: Operator = Operator(
    f"weighting(Tensor taps, Tensor coarse, {_WINDOW}) -> Tensor",
    fake=lambda taps, coarse, *_: taps.new_empty(taps.shape[0], coarse.shape[1], *taps.shape[1:3]),
    backward=_weighting_backward,
    linear=(0, 1),
    batched=(0, 1),
)
spread: Operator = Operator(
    f"spread(Tensor taps, Tensor fine, Tensor like, {_WINDOW}) -> Tensor",
    fake=lambda taps, fine, like, *_: like.new_empty(like.shape),
    backward=_spread_backward,
    linear=(0, 1),
    batched=(0, 1, 2),
)

# Fused attention. With `planar`, its results and gradients are NCHW in memory.

_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor? bias"
_OPTIONS = "int kh, int kw, int dh, int dw, bool causal, int border, float scale, bool planar"


def _new_map(like: Tensor, channels: int, planar: bool) -> Tensor:
    order = (0, 3, 4, 1, 2) if planar else range(5)
    return torch.empty_permuted(
        (*like.shape[:4], channels), tuple(order), dtype=like.dtype, device=like.device
    )


def _attention_fake(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    lse = query.new_empty(query.shape[:4], dtype=accumulator(query.dtype))
    return _new_map(query, value.shape[4], planar=rest[-1]), lse


def _attention_backward_fake(*args: Any) -> tuple[Tensor, ...]:
    (*maps, bias), (planar, *needs) = args[2:6], args[-5:]
    grads = [
        _new_map(x, x.shape[4], planar) if need else x.new_empty(0)
        for x, need in zip(maps, needs, strict=False)
    ]
    return (*grads, empty_like_if(needs[3], bias, maps[0]))


def _attention_composite(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *options: Any
) -> Any:
    kh, kw, dh, dw, causal, border, scale, _ = options
    window: dict[str, Any] = {"dilation": (dh, dw), "causal": causal, "border": BORDERS[border]}
    return reference.local_attention(
        query, key, value, (kh, kw), bias=bias, scale=scale, return_lse=True, **window
    )


def _attention_backward(saved: Saved, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:
    grad_out = torch.zeros_like(saved.outputs[0]) if grad_out is None else grad_out
    return attention_backward(grad_out, grad_lse, *saved.inputs, *saved.outputs, *saved.options, *saved.needs)


attention = Operator(
    f"attention({_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor)",
    fake=_attention_fake,
    backward=_attention_backward,
    composite=_attention_composite,
    saves_outputs=True,
    editable=True,
    batched=(0, 1, 2),
)
attention_backward = Operator(
    f"attention_backward(Tensor grad_out, Tensor? grad_lse, {_INPUTS}, Tensor out, Tensor lse, {_OPTIONS},"
    " bool need_query, bool need_key, bool need_value, bool need_bias) -> (Tensor, Tensor, Tensor, Tensor)",
    fake=_attention_backward_fake,
    composite=backward_composite(_attention_composite, grads=2, inputs=4, outputs=2, needs=4),
    batched=lambda *args: () if args[-1] else (0, 1, 2, 3, 4, 6, 7),  # the bias's gradient has no batch axis
)

# The merge of two attentions.

_PARTS = "Tensor a, Tensor b, Tensor lse_a, Tensor lse_b"


def _merge_composite(*parts: Tensor) -> Any:
    return reference.merge_attention(parts[:2], parts[2:], return_lse=True)


def _merge_backward(saved: Saved, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:
    grad_out = torch.zeros_like(saved.inputs[0]) if grad_out is None else grad_out
    return merge_backward(grad_out, grad_lse, *saved.inputs, *saved.needs)


merge = Operator(
    f"merge({_PARTS}) -> (Tensor, Tensor)",
    fake=lambda a, b, lse_a, lse_b: (a.new_empty(a.shape), lse_a.new_empty(lse_a.shape)),
    backward=_merge_backward,
    composite=_merge_composite,
    batched=lambda a, b, lse_a, lse_b: range(4) if min(a.dim(), b.dim()) > 2 else (),
)
merge_backward = Operator(
    f"merge_backward(Tensor grad_out, Tensor? grad_lse, {_PARTS},"
    " bool need_a, bool need_b, bool need_lse_a, bool need_lse_b) -> (Tensor, Tensor, Tensor, Tensor)",
    fake=lambda *args: tuple(map(empty_like_if, args[6:], args[2:6])),
    composite=backward_composite(_merge_composite, grads=2, inputs=4, outputs=0, needs=4),
    batched=lambda *args: range(6) if min(args[2].dim(), args[3].dim()) > 2 else (),
)

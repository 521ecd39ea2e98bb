"""The registered operators: schemas, fakes and derivatives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import reference
from ._runtime.checks import accumulator
from ._runtime.derivatives import Call, backward_composite
from ._runtime.operators import Operator, Saved, empty_like_if, fake_gradients

BORDERS = ("mask", "zero", "shift")
Grads = Sequence[Tensor | None]


def count_taps(kh: int, kw: int, causal: bool) -> int:
    """Give the number of taps in a window."""
    return kh * kw // 2 + 1 if causal else kh * kw


# The three bilinear operators, whose derivatives are each other. csrc/problems.h defines them.

_WINDOW = "int kh, int kw, bool causal"


def _similar_backward(saved: Saved, grad: Tensor) -> Grads:
    fine, coarse = saved.inputs
    *window, _fill = saved.options
    return (
        weighting(grad, coarse, *window) if saved.needs.fine else None,
        spread(grad, fine, coarse, *window) if saved.needs.coarse else None,
    )


def _weighting_backward(saved: Saved, grad: Tensor) -> Grads:
    taps, coarse = saved.inputs
    return (
        similar(grad, coarse, *saved.options, 0.0) if saved.needs.taps else None,
        spread(taps, grad, coarse, *saved.options) if saved.needs.coarse else None,
    )


def _spread_backward(saved: Saved, grad: Tensor) -> Grads:
    taps, fine, _ = saved.inputs
    return (
        similar(fine, grad, *saved.options, 0.0) if saved.needs.taps else None,
        weighting(taps, grad, *saved.options) if saved.needs.fine else None,
    )


def _similar_fake(call: Call) -> Any:
    batch, _, height, width = call.fine.shape
    return call.fine.new_empty(batch, height, width, count_taps(call.kh, call.kw, call.causal))


def _weighting_fake(call: Call) -> Any:
    batch, height, width, _ = call.taps.shape
    return call.taps.new_empty(batch, call.coarse.shape[1], height, width)


similar: Operator = Operator(
    f"similar(Tensor fine, Tensor coarse, {_WINDOW}, float fill) -> Tensor",
    fake=_similar_fake,
    backward=_similar_backward,
    linear=("fine", "coarse"),
    tangent=lambda call: similar.op(*call._replace(fill=0.0)),
    batched=("fine", "coarse"),
)
weighting: Operator = Operator(
    f"weighting(Tensor taps, Tensor coarse, {_WINDOW}) -> Tensor",
    fake=_weighting_fake,
    backward=_weighting_backward,
    linear=("taps", "coarse"),
    batched=("taps", "coarse"),
)
spread: Operator = Operator(
    f"spread(Tensor taps, Tensor fine, Tensor like, {_WINDOW}) -> Tensor",
    fake=lambda call: call.like.new_empty(call.like.shape),
    backward=_spread_backward,
    linear=("taps", "fine"),
    batched=("taps", "fine", "like"),
)

# Fused attention. With `planar`, its results and gradients are NCHW in memory.

_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor? bias"
_OPTIONS = "int kh, int kw, int dh, int dw, bool causal, int border, float scale, bool planar"


_MAPS = ("query", "key", "value")


def _new_map(like: Tensor, channels: int, planar: bool) -> Tensor:
    order = (0, 3, 4, 1, 2) if planar else range(5)
    return torch.empty_permuted(
        (*like.shape[:4], channels), tuple(order), dtype=like.dtype, device=like.device
    )


def _attention_fake(call: Call) -> tuple[Tensor, Tensor]:
    lse = call.query.new_empty(call.query.shape[:4], dtype=accumulator(call.query.dtype))
    return _new_map(call.query, call.value.shape[4], call.planar), lse


def _attention_backward_fake(call: Call) -> tuple[Tensor, ...]:
    maps = (call.query, call.need_query), (call.key, call.need_key), (call.value, call.need_value)
    grads = [_new_map(x, x.shape[4], call.planar) if need else x.new_empty(0) for x, need in maps]
    return *grads, empty_like_if(call.need_bias, call.bias, call.query)


def _attention_composite(call: Call) -> Any:
    return reference.local_attention(
        call.query,
        call.key,
        call.value,
        (call.kh, call.kw),
        dilation=(call.dh, call.dw),
        causal=call.causal,
        border=BORDERS[call.border],
        bias=call.bias,
        scale=call.scale,
        return_lse=True,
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
    batched=_MAPS,
)
attention_backward = Operator(
    f"attention_backward(Tensor grad_out, Tensor? grad_lse, {_INPUTS}, Tensor out, Tensor lse, {_OPTIONS},"
    " bool need_query, bool need_key, bool need_value, bool need_bias) -> (Tensor, Tensor, Tensor, Tensor)",
    fake=_attention_backward_fake,
    composite=backward_composite(_attention_composite),
    # The bias's gradient has no batch axis.
    batched=lambda call: () if call.need_bias else ("grad_out", "grad_lse", *_MAPS, "out", "lse"),
)

# The merge of two attentions.

_PARTS = "Tensor a, Tensor b, Tensor lse_a, Tensor lse_b"


def _merge_composite(call: Call) -> Any:
    return reference.merge_attention((call.a, call.b), (call.lse_a, call.lse_b), return_lse=True)


def _merge_batched(call: Call) -> Sequence[str]:
    tensors = [name for name in call._fields if not name.startswith("need_")]
    return tensors if min(call.a.dim(), call.b.dim()) > 2 else ()


def _merge_backward(saved: Saved, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:
    grad_out = torch.zeros_like(saved.inputs.a) if grad_out is None else grad_out
    return merge_backward(grad_out, grad_lse, *saved.inputs, *saved.needs)


merge = Operator(
    f"merge({_PARTS}) -> (Tensor, Tensor)",
    fake=lambda call: (call.a.new_empty(call.a.shape), call.lse_a.new_empty(call.lse_a.shape)),
    backward=_merge_backward,
    composite=_merge_composite,
    batched=_merge_batched,
)
merge_backward = Operator(
    f"merge_backward(Tensor grad_out, Tensor? grad_lse, {_PARTS},"
    " bool need_a, bool need_b, bool need_lse_a, bool need_lse_b) -> (Tensor, Tensor, Tensor, Tensor)",
    fake=fake_gradients,
    composite=backward_composite(_merge_composite),
    batched=_merge_batched,
)

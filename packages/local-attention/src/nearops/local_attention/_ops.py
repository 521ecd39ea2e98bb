"""The registered operators: schemas, fakes and derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import reference
from ._runtime.checks import accumulator
from ._runtime.derivatives import Call, backward_composite
from ._runtime.operators import Operator, Saved, fake_gradients
from ._window import BORDERS, Window

HEADS_LAST, PLANAR, HEADS_FIRST = range(3)
"""The order of a result in memory. csrc/window_arguments.h defines them."""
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

# The same on any window, with heads, a scale and a bias. A fourth operator gives the bias's gradient.

_AXES = "int[] size, int[] stride, int[] dilation, int[] border"


def _axes(call: Call) -> Window:
    return Window(call.size, call.stride, call.dilation, call.border)


def _axes_by_name(call: Call) -> dict[str, Any]:
    border = [BORDERS[number] for number in call.border]
    return {"kernel_size": call.size, "stride": call.stride, "dilation": call.dilation, "border": border}


def _new_map(like: Tensor, channels: int, layout: int) -> Tensor:
    *axes, head, channel = range(1, like.ndim)
    order = [(*axes, head, channel), (head, channel, *axes), (head, *axes, channel)][layout]
    return torch.empty_permuted(
        (*like.shape[:-1], channels), (0, *order), dtype=like.dtype, device=like.device
    )


def _scores_backward(saved: Saved, grad: Tensor) -> Grads:
    fine, coarse, _ = saved.inputs
    *options, _fill = saved.options
    return (
        window_sum(grad, coarse, *options) if saved.needs.fine else None,
        window_spread(grad, fine, coarse, *options) if saved.needs.coarse else None,
        window_offset_sums(grad, coarse, *_axes(saved.options)) if saved.needs.bias else None,
    )


def _sum_backward(saved: Saved, grad: Tensor) -> Grads:
    taps, coarse = saved.inputs
    return (
        window_scores(grad, coarse, None, *saved.options, 0.0) if saved.needs.taps else None,
        window_spread(taps, grad, coarse, *saved.options) if saved.needs.coarse else None,
    )


def _window_spread_backward(saved: Saved, grad: Tensor) -> Grads:
    taps, fine, _ = saved.inputs
    return (
        window_scores(fine, grad, None, *saved.options, 0.0) if saved.needs.taps else None,
        window_sum(taps, grad, *saved.options) if saved.needs.fine else None,
    )


def _offset_sums_backward(saved: Saved, grad: Tensor) -> Grads:
    fine, coarse = (x.new_zeros(*x.shape[:-1], 1) for x in saved.inputs)
    return (window_scores(fine, coarse, grad, *saved.options, 1.0, HEADS_LAST, 0.0),)


def _scores_composite(call: Call) -> Tensor:
    return reference.scores_with_fill(call.fine, call.coarse, _axes(call), call.bias, call.scale, call.fill)


window_scores: Operator = Operator(
    f"window_scores(Tensor fine, Tensor coarse, Tensor? bias, {_AXES},"
    " float scale, int layout, float fill) -> Tensor",
    fake=lambda call: _new_map(call.fine, _axes(call).taps(), call.layout),
    backward=_scores_backward,
    composite=_scores_composite,
    batched=("fine", "coarse"),
)
window_sum: Operator = Operator(
    f"window_sum(Tensor taps, Tensor coarse, {_AXES}, float scale, int layout) -> Tensor",
    fake=lambda call: _new_map(call.taps, call.coarse.shape[-1], call.layout),
    backward=_sum_backward,
    linear=("taps", "coarse"),
    batched=("taps", "coarse"),
)
window_spread: Operator = Operator(
    f"window_spread(Tensor taps, Tensor fine, Tensor like, {_AXES}, float scale, int layout) -> Tensor",
    fake=lambda call: _new_map(call.like, call.like.shape[-1], call.layout),
    backward=_window_spread_backward,
    linear=("taps", "fine"),
    batched=("taps", "fine", "like"),
)
window_offset_sums: Operator = Operator(
    f"window_offset_sums(Tensor taps, Tensor like, {_AXES}) -> Tensor",
    fake=lambda call: call.taps.new_empty(
        call.taps.shape[-2], *_axes(call).bias_sizes(), dtype=accumulator(call.taps.dtype)
    ),
    backward=_offset_sums_backward,
    linear=("taps",),
)

# Fused attention, in two forms: on any window, and more briefly on images with one border and no stride.

_MAPS = ("query", "key", "value")
_EXTRAS = ("extra_key", "extra_value")


def _fused(
    name: str, inputs: str, options: str, differentiable: Sequence[str], composite: Callable[[Call], Any]
) -> Operator:
    """Define a form and its backward operator. The last option is the layout of the results."""
    layout = options.split()[-1]
    batched = [x for x in (*_MAPS, *_EXTRAS, "key_mask") if x in inputs]

    def fake(call: Call) -> tuple[Tensor, Tensor]:
        lse = call.query.new_empty(call.query.shape[:-1], dtype=accumulator(call.query.dtype))
        return _new_map(call.query, call.value.shape[-1], getattr(call, layout)), lse

    def backward_fake(call: Call) -> tuple[Tensor, ...]:
        grads = list(fake_gradients(call))
        for i, x in enumerate((call.query, call.key, call.value)):
            if getattr(call, f"need_{_MAPS[i]}"):
                grads[i] = _new_map(x, x.shape[-1], getattr(call, layout))
        return tuple(grads)

    def formula(saved: Saved, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:
        grad_out = torch.zeros_like(saved.outputs[0]) if grad_out is None else grad_out
        needs = saved.needs[: len(differentiable)]
        return backward(grad_out, grad_lse, *saved.inputs, *saved.outputs, *saved.options, *needs)

    needs = ", ".join(f"bool need_{x}" for x in differentiable)
    backward = Operator(
        f"{name}_backward(Tensor grad_out, Tensor? grad_lse, {inputs}, Tensor out, Tensor lse,"
        f" {options}, {needs}) -> ({', '.join(['Tensor'] * len(differentiable))})",
        fake=backward_fake,
        composite=backward_composite(composite),
        # The bias's gradient has no batch axis.
        batched=lambda call: () if call.need_bias else ("grad_out", "grad_lse", *batched, "out", "lse"),
    )
    return Operator(
        f"{name}({inputs}, {options}) -> (Tensor, Tensor)",
        fake=fake,
        backward=formula,
        composite=composite,
        saves_outputs=True,
        editable=True,
        batched=batched,
    )


def _attention_composite(call: Call, **more: Any) -> Any:
    return reference.local_attention(
        call.query,
        call.key,
        call.value,
        causal=call.causal,
        bias=call.bias,
        scale=call.scale,
        return_lse=True,
        **more,
    )


_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor? bias"
attention = _fused(
    "attention",
    _INPUTS,
    "int kh, int kw, int dh, int dw, bool causal, int border, float scale, bool planar",
    (*_MAPS, "bias"),
    lambda call: _attention_composite(
        call, kernel_size=(call.kh, call.kw), dilation=(call.dh, call.dw), border=BORDERS[call.border]
    ),
)
window_attention = _fused(
    "window_attention",
    f"{_INPUTS}, Tensor? extra_key, Tensor? extra_value, Tensor? key_mask",
    f"{_AXES}, bool causal, float scale, int layout",
    (*_MAPS, "bias", *_EXTRAS),
    lambda call: _attention_composite(
        call,
        **_axes_by_name(call),
        key_mask=call.key_mask,
        extra_key=call.extra_key,
        extra_value=call.extra_value,
    ),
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

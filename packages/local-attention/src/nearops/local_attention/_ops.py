"""The registered operators, whose schemas are in csrc/ops.cpp: fakes and derivatives."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _portable, reference
from ._runtime.checks import accumulator
from ._runtime.derivatives import Call, backward_composite, needs_of
from ._runtime.operators import Operator, Saved, fake_gradients
from ._window import BORDERS, MASK, Window

HEADS_LAST, PLANAR, HEADS_FIRST = range(3)
"""The order of a result in memory. csrc/window_arguments.h defines them."""
Grads = Sequence[Tensor | None]


def count_taps(kh: int, kw: int, causal: bool) -> int:
    """Give the number of taps in a window."""
    return kh * kw // 2 + 1 if causal else kh * kw


# The three bilinear operators, whose derivatives are each other. csrc/problems.h defines them.


def _image_window(call: Call, border: int = MASK, dilation: Sequence[int] = (1, 1)) -> Window:
    return Window((call.kh, call.kw), (1, 1), dilation, (border, border))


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
    "similar",
    fake=_similar_fake,
    backward=_similar_backward,
    linear=("fine", "coarse"),
    tangent=lambda call: similar.op(*call._replace(fill=0.0)),
    batched=("fine", "coarse"),
    portable=lambda call: _portable.similar(
        call.fine, call.coarse, _image_window(call), call.causal, call.fill
    ),
    flops=lambda call: 2 * call.fine.numel() * count_taps(call.kh, call.kw, call.causal),
)
weighting: Operator = Operator(
    "weighting",
    fake=_weighting_fake,
    backward=_weighting_backward,
    linear=("taps", "coarse"),
    batched=("taps", "coarse"),
    portable=lambda call: _portable.weighting(call.taps, call.coarse, _image_window(call), call.causal),
    flops=lambda call: 2 * call.taps.numel() * call.coarse.shape[1],
)
spread: Operator = Operator(
    "spread",
    fake=lambda call: call.like.new_empty(call.like.shape),
    backward=_spread_backward,
    linear=("taps", "fine"),
    batched=("taps", "fine", "like"),
    flops=lambda call: 2 * call.taps.numel() * call.fine.shape[1],
)

# The same on any window, with heads, a scale and a bias. A fourth operator gives the bias's gradient.


def _axes(call: Call) -> Window:
    return Window(call.size, call.stride, call.dilation, call.border)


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


def _scores_portable(call: Call) -> Tensor:
    taps = _portable.Gathered(call.fine, call.coarse, _axes(call))
    return taps.scores(call.fine, call.coarse, call.bias, call.scale, call.fill).to(call.fine.dtype)


def _sum_portable(call: Call) -> Tensor:
    taps = _portable.Gathered(call.taps, call.coarse, _axes(call))
    out: Tensor = taps.weighted_sum(call.taps, call.coarse) * call.scale
    return out


window_scores: Operator = Operator(
    "window_scores",
    fake=lambda call: _new_map(call.fine, _axes(call).taps(), call.layout),
    backward=_scores_backward,
    composite=_scores_composite,
    batched=("fine", "coarse"),
    portable=_scores_portable,
    flops=lambda call: 2 * call.fine.numel() * _axes(call).taps(),
)
window_sum: Operator = Operator(
    "window_sum",
    fake=lambda call: _new_map(call.taps, call.coarse.shape[-1], call.layout),
    backward=_sum_backward,
    linear=("taps", "coarse"),
    batched=("taps", "coarse"),
    portable=_sum_portable,
    flops=lambda call: 2 * call.taps.numel() * call.coarse.shape[-1],
)
window_spread: Operator = Operator(
    "window_spread",
    fake=lambda call: _new_map(call.like, call.like.shape[-1], call.layout),
    backward=_window_spread_backward,
    linear=("taps", "fine"),
    batched=("taps", "fine", "like"),
    flops=lambda call: 2 * call.taps.numel() * call.fine.shape[-1],
)
window_offset_sums: Operator = Operator(
    "window_offset_sums",
    fake=lambda call: call.taps.new_empty(
        call.taps.shape[-2], *_axes(call).bias_sizes(), dtype=accumulator(call.taps.dtype)
    ),
    backward=_offset_sums_backward,
    linear=("taps",),
)

# Fused attention, in two forms: on any window, and more briefly on images with one border and no stride.

_MAPS = ("query", "key", "value")
_EXTRAS = ("extra_key", "extra_value")


def _fused(name: str, more: Sequence[str], window: Callable[[Call], Window], layout: str) -> Operator:
    """Define a form and its backward operator.

    Args:
        name: The forward operator's.
        more: Its tensors after the bias.
        window: Reads a call's window.
        layout: The option that gives the layout of the results.
    """
    batched = (*_MAPS, *more)
    differentiable = (*_MAPS, "bias", *(x for x in more if x in _EXTRAS))

    def composite(call: Call) -> Any:
        size, stride, dilation, border = window(call)
        return reference.local_attention(
            *(call.query, call.key, call.value, size),
            stride=stride,
            dilation=dilation,
            causal=call.causal,
            border=[BORDERS[number] for number in border],
            bias=call.bias,
            scale=call.scale,
            return_lse=True,
            **{x: getattr(call, x) for x in more},
        )

    def portable(call: Call) -> Any:
        maps, others = (call.query, call.key, call.value), [getattr(call, x) for x in more]
        return _portable.attention(*maps, call.bias, window(call), call.causal, call.scale, *others)

    def flops(call: Call, key_products: int = 1, value_products: int = 1) -> Any:
        taps = window(call).taps() // 2 + 1 if call.causal else window(call).taps()
        tokens = call.extra_key.shape[1] if more and call.extra_key is not None else 0
        channels = key_products * call.key.shape[-1] + value_products * call.value.shape[-1]
        return 2 * math.prod(call.query.shape[:-1]) * (taps + tokens) * channels

    def backward_flops(call: Call) -> Any:
        needs = needs_of(call)
        keys, values = (needs[x] or needs.get(f"extra_{x}", False) for x in ("key", "value"))
        return flops(call, needs["query"] + keys, (needs["query"] or keys or needs["bias"]) + values)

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

    backward = Operator(
        f"{name}_backward",
        fake=backward_fake,
        composite=backward_composite(composite),
        # The bias's gradient has no batch axis.
        batched=lambda call: () if call.need_bias else ("grad_out", "grad_lse", *batched, "out", "lse"),
        flops=backward_flops,
    )
    return Operator(
        name,
        fake=fake,
        backward=formula,
        composite=composite,
        saves_outputs=True,
        editable=True,
        batched=batched,
        portable=portable,
        flops=flops,
    )


attention = _fused(
    "attention", (), lambda call: _image_window(call, call.border, (call.dh, call.dw)), "planar"
)
window_attention = _fused("window_attention", (*_EXTRAS, "key_mask"), _axes, "layout")

# The merge of two attentions.


def _merge_composite(call: Call) -> Any:
    return reference.merge_attention((call.a, call.b), (call.lse_a, call.lse_b), return_lse=True)


def _merge_batched(call: Call) -> Sequence[str]:
    tensors = [name for name in call._fields if not name.startswith("need_")]
    return tensors if min(call.a.dim(), call.b.dim()) > 2 else ()


def _merge_backward(saved: Saved, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:
    grad_out = torch.zeros_like(saved.inputs.a) if grad_out is None else grad_out
    return merge_backward(grad_out, grad_lse, *saved.inputs, *saved.needs)


merge = Operator(
    "merge",
    fake=lambda call: (call.a.new_empty(call.a.shape), call.lse_a.new_empty(call.lse_a.shape)),
    backward=_merge_backward,
    composite=_merge_composite,
    batched=_merge_batched,
    portable=_merge_composite,
)
merge_backward = Operator(
    "merge_backward",
    fake=fake_gradients,
    composite=backward_composite(_merge_composite),
    batched=_merge_batched,
)

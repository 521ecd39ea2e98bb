"""The registered operators, whose schemas are in csrc/ops.cpp: fakes and derivatives."""

from typing import Any

import torch
from torch import Tensor

from . import _portable, reference
from ._arguments import METHODS
from ._runtime.derivatives import Call, backward_composite
from ._runtime.operators import Operator, Saved, fake_gradients

_MAPS = ("query", "key", "value", "saliency")


def _composite(call: Call) -> Any:
    inputs = call.query, call.key, call.value, call.prior, call.saliency
    return reference.relation(
        *inputs, call.sy, call.sx, call.dy, call.dx, call.scale, call.pad_logit, call.method
    )


def _fake(call: Call) -> tuple[Tensor, Tensor]:
    query, value, prior = call.query, call.value, call.prior
    (batch, channels, *size), groups = query.shape, prior.shape[0]
    layout = torch.channels_last if channels > groups else torch.contiguous_format
    lse = torch.empty(batch, groups, *size, dtype=prior.dtype, device=query.device, memory_format=layout)
    return query.new_empty(batch, value.shape[1], *size), lse


def _backward(saved: Saved, grad_out: Tensor | None, _: Tensor | None) -> Any:
    # The log-sum-exp only goes from the forward to the backward operator, which gives it no gradient.
    if grad_out is None:
        return ()
    return relation_backward(grad_out, *saved.inputs, *saved.outputs, *saved.options, *saved.needs)


def _flops(call: Call, key_products: int = 1, value_products: int = 1) -> Any:
    """Count any similarity of a query and a key as a dot product."""
    batch, channels, height, width = call.query.shape
    compared = 0 if call.method in (METHODS["none"], METHODS["key"]) else channels
    taps = call.prior.shape[1] * call.prior.shape[2]
    return (
        2 * batch * height * width * taps * (key_products * compared + value_products * call.value.shape[1])
    )


def _backward_flops(call: Call) -> Any:
    needs_logits = call.need_query or call.need_key or call.need_prior or call.need_saliency
    return _flops(call, call.need_query + call.need_key, needs_logits + call.need_value)


relation = Operator(
    "relation",
    fake=_fake,
    backward=_backward,
    composite=_composite,
    saves_outputs=True,
    editable=True,
    batched=_MAPS,
    portable=_portable.relation,
    flops=_flops,
)
relation_backward = Operator(
    "relation_backward",
    fake=fake_gradients,
    composite=backward_composite(_composite),
    # The prior's gradient has no batch axis.
    batched=lambda call: () if call.need_prior else ("grad_out", *_MAPS, "out", "lse"),
    flops=_backward_flops,
)

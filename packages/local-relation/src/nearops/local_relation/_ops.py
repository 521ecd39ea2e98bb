"""The registered operators: schemas, fakes and derivatives."""

from typing import Any

import torch
from torch import Tensor

from . import reference
from ._runtime.derivatives import Call, backward_composite
from ._runtime.operators import Operator, Saved, fake_gradients

_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor prior, Tensor? saliency"
_OPTIONS = "int sy, int sx, int dy, int dx, float scale, float pad_logit, int method"
_NEEDS = "bool need_query, bool need_key, bool need_value, bool need_prior, bool need_saliency"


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


relation = Operator(
    f"relation({_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor)",
    fake=_fake,
    backward=_backward,
    composite=_composite,
    saves_outputs=True,
    editable=True,
    batched=_MAPS,
)
relation_backward = Operator(
    f"relation_backward(Tensor grad_out, {_INPUTS}, Tensor out, Tensor lse, {_OPTIONS}, {_NEEDS})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    fake=fake_gradients,
    composite=backward_composite(_composite),
    # The prior's gradient has no batch axis.
    batched=lambda call: () if call.need_prior else ("grad_out", *_MAPS, "out", "lse"),
)

"""The registered operators: schemas, fakes and derivatives."""

from typing import Any

import torch
from torch import Tensor

from . import reference
from ._runtime.derivatives import backward_composite
from ._runtime.operators import Operator, Saved, empty_like_if

_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor prior, Tensor? saliency"
_OPTIONS = "int sy, int sx, int dy, int dx, float scale, float pad_logit, int method"
_NEEDS = "bool need_query, bool need_key, bool need_value, bool need_prior, bool need_saliency"


def _fake(query: Tensor, key: Tensor, value: Tensor, prior: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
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
    composite=reference.relation,
    saves_outputs=True,
    editable=True,
    batched=(0, 1, 2, 4),
)
relation_backward = Operator(
    f"relation_backward(Tensor grad_out, {_INPUTS}, Tensor out, Tensor lse, {_OPTIONS}, {_NEEDS})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    fake=lambda *args: tuple(
        empty_like_if(need, x, args[1]) for need, x in zip(args[-5:], args[1:6], strict=True)
    ),
    composite=backward_composite(reference.relation, grads=1, inputs=5, outputs=2, needs=5),
    batched=lambda *args: () if args[-2] else (0, 1, 2, 3, 5, 6, 7),  # the prior's gradient has no batch axis
)

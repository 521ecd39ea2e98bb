"""The registered operators of the layer-norm cells. It is an LSTM if `hidden` is there."""

import torch
from torch import Tensor

from . import reference
from ._ops import _ROWS, Grads, _or_empty
from ._runtime.derivatives import Call, needs_of, pull_back_call
from ._runtime.operators import Operator, Saved, empty_like_if

_PARAMETERS = ("input_weight", "hidden_weight", "bias", "cell_weight", "cell_bias")


def _parameter_sizes(call: Call) -> dict[str, int]:
    """Of the parameters that this kind of cell can have, in the order of the kernel's sums."""
    width, units = call.input.shape[1], call.state.shape[1]
    if call.hidden is None:
        return {"input_weight": width, "bias": width}
    return dict(zip(_PARAMETERS, (width, width, width, units, units), strict=True))


def _composite(call: Call) -> tuple[Tensor, ...]:
    if call.hidden is not None:
        return reference.layer_norm_lstm_cell(*call[:8], eps=call.eps)
    h = reference.layer_norm_gru_cell(
        call.input, call.state, call.input_weight, call.bias, eps=call.eps, update_bias=call.update_bias
    )
    return _or_empty([h, None], call.input)


def _backward(saved: Saved, grad_h: Tensor | None, grad_c: Tensor | None) -> Grads:
    inputs, needs = saved.inputs, saved.needs
    need_sums = any(getattr(needs, name) for name in _PARAMETERS)
    grad_c = None if inputs.hidden is None else grad_c
    *by_rows, sums = cell_backward(*inputs, grad_h, grad_c, *saved.options, *needs[:3], need_sums)
    if not need_sums:
        return tuple(by_rows)
    sizes = _parameter_sizes(inputs)
    by_name = dict(zip(sizes, sums.split(list(sizes.values())), strict=True))
    return *by_rows, *map(by_name.get, _PARAMETERS)


def _backward_fake(call: Call) -> tuple[Tensor, ...]:
    by_rows = (empty_like_if(needs_of(call)[name], getattr(call, name), call.state) for name in _ROWS)
    return *by_rows, call.state.new_empty(sum(_parameter_sizes(call).values()) if call.need_sums else 0)


def _backward_composite(call: Call) -> tuple[Tensor, ...]:
    sizes = _parameter_sizes(call)
    absent = {name: size for name, size in sizes.items() if getattr(call, name) is None}
    call = call._replace(**{name: call.state.new_full((n,), "weight" in name) for name, n in absent.items()})
    varied = {name: needs_of(call)[name] for name in _ROWS} | dict.fromkeys(sizes, call.need_sums)
    found = _or_empty(pull_back_call(_composite, call, varied, (call.grad_h, call.grad_c)), call.state)
    return *found[:3], torch.cat(found[3:])


cell = Operator(
    "norm_cell",
    fake=lambda call: (empty_like_if(True, call.state), empty_like_if(call.hidden is not None, call.state)),
    backward=_backward,
    composite=_composite,
    batched=_ROWS,
    portable=_composite,
)
cell_backward = Operator(
    "norm_cell_backward",
    fake=_backward_fake,
    composite=_backward_composite,
    batched=lambda call: () if call.need_sums else (*_ROWS, "grad_h", "grad_c"),
)

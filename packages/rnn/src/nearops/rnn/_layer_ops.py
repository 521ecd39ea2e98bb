"""The operators of a whole layer, whose schemas are in csrc/ops.cpp: fakes and derivatives.

`layer` gives the output, the last h and c, and, if it `keeps` them, three more for `layer_backward` alone.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _direction
from ._runtime.derivatives import Call, pull_back
from ._runtime.operators import Operator, Saved
from ._runtime.torch_internals import transforms_active
from ._settings import Weights


def _ways(call: Call) -> list[Weights]:
    """Name the eight arguments that follow `x`."""
    return [Weights(*call[first : first + 4], None) for first in (1, 5) if call[first] is not None]  # type: ignore[call-arg]


def _state_shape(call: Call) -> tuple[int, int, int]:
    return len(_ways(call)), call.x.shape[1], call.hidden_weight.shape[1]


def _empty(like: Tensor, *results: tuple[bool, Sequence[int]]) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(shape if wanted else (0,)) for wanted, shape in results)


def _fake(call: Call) -> tuple[Tensor, ...]:
    ways, batch, units = state = _state_shape(call)
    steps = call.x.shape[0]
    padded = units + (-units % (16 // call.x.element_size()) if call.pads else 0)
    kept = [
        (call.keeps, (ways, steps, batch, blocks * padded))
        for blocks in ((4, 1, 1) if call.lstm else (3, 1, 3))
    ]
    return _empty(call.x, (True, (steps, batch, ways * units)), (True, state), (call.lstm, state), *kept)


def _backward_fake(call: Call) -> tuple[Tensor, ...]:
    ways, _, units = state = _state_shape(call)
    gates, products = (4, 1) if call.lstm else (3, 2)
    return _empty(
        call.x,
        (call.need_x, call.x.shape),
        (call.need_input_weights, (ways * gates, units, call.x.shape[2])),
        (call.need_hidden_weights, (ways * gates, units, units)),
        (call.need_biases, (products * ways, gates, units)),
        (True, state),
        (call.need_first_h, state),
        (call.lstm, state),
    )


def _composite(call: Call) -> tuple[Tensor, ...]:
    def direction(weights: Weights, x: Tensor, states: list[Tensor], reverse: bool) -> Any:
        return _direction.run(weights, x, states, call.idle, call.reset, reverse)

    given = [call.first_h, call.first_c][: 1 + call.lstm]
    states = [call.x.new_zeros(_state_shape(call)) if state is None else state for state in given]
    out, lasts = _direction.in_turn(direction, _ways(call), call.x, states)
    return out, *lasts, *(unread.zero_() for unread in _fake(call)[1 + len(lasts) :])


def _backward(saved: Saved, *all_grads: Tensor | None) -> Sequence[Tensor | None]:
    inputs, needs, (lstm, tf32, pads, keeps) = saved.inputs, saved.needs, saved.options
    grads = *all_grads[:2], all_grads[2] if lstm else None
    if all(grad is None for grad in grads):
        return ()
    if not keeps or torch.is_grad_enabled() or transforms_active():
        assert layer.composite is not None
        return pull_back(layer.composite, (*inputs, lstm, tf32, pads, False), needs, grads)

    input_weights = needs.input_weight or needs.reverse_input_weight
    hidden_weights = needs.hidden_weight or needs.reverse_hidden_weight
    biases = needs.input_bias or needs.hidden_bias or needs.reverse_input_bias or needs.reverse_hidden_bias
    wanted = needs.x, input_weights, hidden_weights, biases, needs.first_h
    by_x, by_input, by_hidden, sums, by_h, recurrent, by_c = layer_backward(
        *inputs, *saved.outputs, *grads, lstm, tf32, pads, *wanted
    )
    ways, width = 1 + (inputs.reverse_hidden_weight is not None), inputs.hidden_weight.shape[0]

    def by_way(is_wanted: bool, grad: Tensor, count: int, *columns: int) -> Sequence[Tensor | None]:
        return grad.view(count, width, *columns).unbind() if is_wanted else [None] * count

    by_biases = by_way(biases, sums, ways if lstm else 2 * ways)
    by_weights = zip(
        by_way(input_weights, by_input, ways, inputs.x.shape[2]),
        by_way(hidden_weights, by_hidden, ways, inputs.hidden_weight.shape[1]),
        by_biases[:ways],
        by_biases[-ways:],
        strict=True,
    )
    listed = [grad for way in by_weights for grad in way] + [None] * 4 * (2 - ways)
    return by_x, *listed, by_h + recurrent if needs.first_h else None, by_c


def _flops(call: Call) -> int:
    rows = call.x.shape[0] * call.x.shape[1]
    return sum(2 * rows * (weights.input.numel() + weights.hidden.numel()) for weights in _ways(call))


def _backward_flops(call: Call) -> int:
    steps, batch, _ = call.x.shape
    multiplies_first = any(x is not None for x in (call.first_h, call.idle, call.reset))
    input_steps = steps * (call.need_x + call.need_input_weights)
    hidden_steps = steps - 1 + call.need_first_h + call.need_hidden_weights * (steps - 1 + multiplies_first)
    return sum(
        2 * batch * (input_steps * weights.input.numel() + hidden_steps * weights.hidden.numel())
        for weights in _ways(call)
    )


layer = Operator(
    "layer", fake=_fake, backward=_backward, composite=_composite, saves_outputs=slice(3, None), flops=_flops
)
# It has no derivative: `_backward` differentiates the composite form wherever a second one could follow.
layer_backward = Operator("layer_backward", fake=_backward_fake, flops=_backward_flops)


def _stack_fake(call: Call) -> tuple[Tensor, ...]:
    ways, (steps, batch, _), units = 1 + call.bidirectional, call.x.shape, call.weights[1].shape[1]
    state = call.layers * ways, batch, units
    return _empty(call.x, (True, (steps, batch, ways * units)), (True, state), (call.lstm, state))


def _stack_flops(call: Call) -> int:
    rows = call.x.shape[0] * call.x.shape[1]
    return sum(2 * rows * weight.numel() for weight in call.weights if weight.dim() == 2)


# It has no derivative, and serves only calls that could need none.
stack = Operator("stack", fake=_stack_fake, flops=_stack_flops)

"""The operators of a whole layer, whose schemas are in csrc/ops.cpp: fakes and derivatives.

`layer` gives the output, the last h and c, and, if it `keeps` them, three more for `layer_backward` alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _direction, _ops
from ._runtime.derivatives import Call, pull_back
from ._runtime.operators import Operator, Saved
from ._runtime.recording import is_recording
from ._runtime.torch_internals import transforms_active
from ._settings import Weights


def _ways(call: Call) -> list[Weights]:
    """Name the eight arguments that follow `x`."""
    return [Weights(*call[first : first + 4], None) for first in (1, 5) if call[first] is not None]  # type: ignore[call-arg]


def _shapes(call: Call) -> tuple[tuple[int, ...], ...]:
    """Give those of a state, of the states at every step, and of the gates."""
    ways, (steps, batch, _), (width, units) = len(_ways(call)), call.x.shape, call.hidden_weight.shape
    return (ways, batch, units), (ways, steps, batch, units), (ways, steps, batch, width)


def _empty(like: Tensor, *results: tuple[bool, Sequence[int]]) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(shape if wanted else (0,)) for wanted, shape in results)


def _fake(call: Call) -> tuple[Tensor, ...]:
    state, states, gates = _shapes(call)
    out = (*states[1:3], state[0] * state[2])
    kept = [(call.keeps, shape) for shape in (gates, states, states if call.lstm else gates)]
    return _empty(call.x, (True, out), (True, state), (call.lstm, state), *kept)


def _backward_fake(call: Call) -> tuple[Tensor, ...]:
    state, _, gates = _shapes(call)
    sums = [(call.need_sums and wanted, (gates[0], gates[3])) for wanted in (not call.lstm, True)]
    return _empty(call.x, (not call.lstm, gates), (True, gates), (True, state), (call.lstm, state), *sums)


def _composite(call: Call) -> tuple[Tensor, ...]:
    def direction(weights: Weights, x: Tensor, states: list[Tensor], reverse: bool) -> Any:
        return _direction.run(weights, x, states, call.idle, call.reset, reverse)

    given = [call.first_h, call.first_c][: 1 + call.lstm]
    states = [call.x.new_zeros(_shapes(call)[0]) if state is None else state for state in given]
    out, lasts = _direction.in_turn(direction, _ways(call), call.x, states)
    return out, *lasts, *(unread.zero_() for unread in _fake(call)[1 + len(lasts) :])


def _backward(saved: Saved, *all_grads: Tensor | None) -> Sequence[Tensor | None]:
    inputs, needs, (lstm, tf32, keeps) = saved.inputs, saved.needs, saved.options
    grads = *all_grads[:2], all_grads[2] if lstm else None
    if all(grad is None for grad in grads):
        return ()
    if not keeps or torch.is_grad_enabled() or transforms_active():
        assert layer.composite is not None
        return pull_back(layer.composite, (*inputs, lstm, tf32, False), needs, grads)

    biases = any(wanted.input_bias or wanted.hidden_bias for wanted in _ways(needs))
    by_input, by_hidden, by_h, by_c, *sums = layer_backward(
        *inputs, *saved.outputs, *grads, lstm, tf32, biases
    )
    product: Callable[[Tensor, Tensor], Tensor] = _ops.tf32_product if tf32 else torch.mm
    cut = _ops.cut_steps(inputs.reset, inputs.idle)
    by_x, by_weights = None, []
    for way, (weights, wanted) in enumerate(zip(_ways(inputs), _ways(needs), strict=False)):
        hidden = by_hidden[way]
        rows = (hidden if lstm else by_input[way]).flatten(0, 1)
        if needs.x:
            part = product(rows, weights.input)
            by_x = part if by_x is None else by_x.add_(part)
        by_input_weight = product(rows.T, inputs.x.flatten(0, 1)) if wanted.input else None
        by_hidden_bias = sums[1][way] if biases else None
        by_input_bias = sums[0][way] if biases and not lstm else by_hidden_bias

        # Steps that make no use of the hidden weight are cut out, since 0 times a NaN is not 0.
        # Idle ones have no gradient to begin with.
        if inputs.reset is not None:
            _clear_rows(hidden, inputs.reset[..., None])
        first_h = None if inputs.first_h is None else inputs.first_h[way]
        by_hidden_weight = None
        if wanted.hidden:
            by_hidden_weight = _hidden_weight_grad(product, hidden, first_h, saved.outputs[1][way], cut, way)
        if needs.first_h:
            recurrent = product(hidden[-way], weights.hidden)
            by_h[way] += recurrent if cut is None else recurrent.masked_fill_(cut[-way], 0)
        by_weights += [by_input_weight, by_hidden_weight, by_input_bias, by_hidden_bias]
    by_weights += [None] * (8 - len(by_weights))
    return None if by_x is None else by_x.view(inputs.x.shape), *by_weights, by_h, by_c


def _hidden_weight_grad(
    product: Callable[[Tensor, Tensor], Tensor],
    by_hidden: Tensor,
    first_h: Tensor | None,
    h: Tensor,
    cut: Tensor | None,
    reverse: int,
) -> Tensor:
    """Multiply each step's gradient by the state that entered it."""
    if cut is None:  # so the states need no copy
        later, earlier = (slice(-1), slice(1, None)) if reverse else (slice(1, None), slice(-1))
        grad = product(by_hidden[later].flatten(0, 1).T, h[earlier].flatten(0, 1))
        return grad if first_h is None else grad.add_(product(by_hidden[-reverse].T, first_h))
    entering = _ops.entering_states(
        h.new_zeros(h.shape[1:]) if first_h is None else first_h, h, bool(reverse)
    )
    return product(by_hidden.flatten(0, 1).T, _clear_rows(entering, cut).flatten(0, 1))


torch.library.register_fake("nearops_rnn::clear_rows_", lambda x, marked: x)


def _clear_rows(x: Tensor, marked: Tensor) -> Tensor:
    """Zero the marked rows in place. A graph gets torch's own operator, which its compiler knows."""
    if type(x) is not Tensor or is_recording():
        return x.masked_fill_(marked, 0)
    torch.ops.nearops_rnn.clear_rows_(x, marked)
    return x


def _flops(call: Call) -> int:
    rows = call.x.shape[0] * call.x.shape[1]
    return sum(2 * rows * (weights.input.numel() + weights.hidden.numel()) for weights in _ways(call))


def _backward_flops(call: Call) -> int:
    """Count without the first step's product, which is the caller's."""
    rows = (call.x.shape[0] - 1) * call.x.shape[1]
    return sum(2 * rows * weights.hidden.numel() for weights in _ways(call))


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

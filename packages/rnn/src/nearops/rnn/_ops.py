"""The registered operators, whose schemas are in csrc/ops.cpp: fakes and derivatives.

What a GRU lacks comes back empty.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _portable, reference
from ._runtime.derivatives import Call, needs_of, pull_back, pull_back_call
from ._runtime.operators import Operator, Saved, empty_like_if
from ._runtime.torch_internals import transforms_active

Grads = Sequence[Tensor | None]


def _or_empty(results: Grads, like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if x is None else x for x in results)


# One step.

_ROWS = ("input", "hidden", "state")


def _cell_composite(call: Call) -> tuple[Tensor, ...]:
    inputs = call.input, call.hidden, call.state, call.input_bias, call.hidden_bias
    if call.lstm:
        return reference.lstm_cell(*inputs)
    return _or_empty([reference.gru_cell(*inputs), None], call.input)


def _cell_backward(saved: Saved, grad_h: Tensor | None, grad_c: Tensor | None) -> Grads:
    (lstm,), needs = saved.options, saved.needs
    # The kernel sums the biases' gradients over the batch, which must not take in vmap's axis.
    sums = (needs.input_bias or needs.hidden_bias) and not transforms_active()
    need_input = needs.input or (needs.input_bias and not sums)
    need_hidden = needs.hidden or (needs.hidden_bias and not sums)
    wanted = (need_input or need_hidden, False) if lstm else (need_input, need_hidden)  # the LSTM's are equal
    by_input, by_hidden, by_state, summed = cell_backward(
        *saved.inputs, grad_h, grad_c if lstm else None, lstm, *wanted, needs.state, sums
    )
    by_hidden = by_input if lstm else by_hidden
    if sums:
        return by_input, by_hidden, by_state, *((summed, summed) if lstm else summed.view(2, -1))
    input_sum = by_input.sum(0) if needs.input_bias else None
    hidden_sum = (
        None if not needs.hidden_bias else input_sum if lstm and needs.input_bias else by_hidden.sum(0)
    )
    return by_input, by_hidden, by_state, input_sum, hidden_sum


def _cell_backward_fake(call: Call) -> tuple[Tensor, ...]:
    sums = call.state.new_empty((4 if call.lstm else 6) * call.state.shape[1] if call.need_sums else 0)
    return (
        empty_like_if(call.need_input, call.input),
        empty_like_if(call.need_hidden, call.hidden),
        empty_like_if(call.need_state, call.state),
        sums,
    )


def _cell_backward_composite(call: Call) -> tuple[Tensor, ...]:
    varied = dict.fromkeys(_ROWS, True)
    by_input, by_hidden, by_state = pull_back_call(_cell_composite, call, varied, (call.grad_h, call.grad_c))
    gates: Any = [by_input] if call.lstm else [by_input, by_hidden]
    summed = torch.cat([x.sum(0) for x in gates]) if call.need_sums else None
    results = zip((by_input, by_hidden, by_state, summed), needs_of(call).values(), strict=True)
    return _or_empty([x if need else None for x, need in results], call.input)


cell = Operator(
    "cell",
    fake=lambda call: (empty_like_if(True, call.state), empty_like_if(call.lstm, call.state)),
    backward=_cell_backward,
    composite=_cell_composite,
    batched=_ROWS,
    portable=_cell_composite,
)
cell_backward = Operator(
    "cell_backward",
    fake=_cell_backward_fake,
    composite=_cell_backward_composite,
    batched=lambda call: () if call.need_sums else (*_ROWS, "grad_h", "grad_c"),
)

# A matrix product that may round to TF32, whatever torch's switch for matrix products says.


def _product_backward(saved: Saved, grad: Tensor) -> Grads:
    (left, right), needs = saved.inputs, saved.needs
    by_left = tf32_product(grad, right.T) if needs.left else None
    # Laid out like the weight that `right` transposes.
    by_right = tf32_product(grad.T, left).T if needs.right else None
    return by_left, by_right


tf32_product = Operator(
    "tf32_product",
    fake=lambda call: call.left.new_empty(call.left.shape[0], call.right.shape[1]),
    backward=_product_backward,
    linear=("left", "right"),
    batched=("left",),
    portable=lambda call: call.left @ call.right,
    flops=lambda call: 2 * call.left.numel() * call.right.shape[1],
)

# One layer in one direction. The results are h at every step, the last h and c, and, for the backward
# operator alone, c and the recurrent product at every step.


def _sequence_fake(call: Call) -> tuple[Tensor, ...]:
    gates, h, lstm = call.gates, call.first_h, call.first_c is not None
    steps = h.new_empty(gates.shape[0], *h.shape)
    return (
        steps,
        h.new_empty(h.shape),
        empty_like_if(lstm, h),
        empty_like_if(lstm, steps),
        gates.new_empty(gates.shape),
    )


def _sequence_composite(call: Call) -> tuple[Tensor, ...]:
    gates = call.gates
    steps, h, c = reference.sequence(
        gates, call.weight, call.bias, call.first_h, call.first_c, call.idle, call.reset, call.reverse
    )
    return _or_empty(
        [steps, h, c, None if c is None else torch.zeros_like(steps), torch.zeros_like(gates)], gates
    )


def _sequence_backward_fake(call: Call) -> tuple[Tensor, ...]:
    lstm = call.first_c is not None
    gates, h = call.gates, call.first_h
    return tuple(map(empty_like_if, (not lstm, True, True, lstm), (gates, gates, h, h)))


def _sequence_backward_composite(call: Call) -> tuple[Tensor, ...]:
    gates, first_h, first_c = call.gates, call.first_h, call.first_c

    # Each step's h is an output of its own. Stacked, each would get a derivative the size of the whole stack.
    def run(gates: Tensor, nudge: Tensor, h: Tensor, c: Tensor | None) -> Any:
        each_h, *last = reference.sequence_steps(
            gates, call.weight, call.bias, h, c, call.idle, call.reset, call.reverse, nudge, first_h
        )
        return (*each_h, *last)

    needs = (first_c is None, True, True, first_c is not None)
    each_grad = [None] * gates.shape[0] if call.grad_h is None else call.grad_h.unbind()
    inputs = gates, torch.zeros_like(gates), first_h, first_c
    return _or_empty(pull_back(run, inputs, needs, [*each_grad, call.grad_last_h, call.grad_last_c]), gates)


def first_steps(like: Tensor, idle: Tensor | None, reverse: bool) -> Tensor:
    """Mark the step at which each row begins: (T, B), as the first two axes of `like`."""
    live = like.new_ones(like.shape[:2], dtype=torch.bool) if idle is None else ~idle
    return live & (live.cumsum(0) == (live.sum(0) if reverse else 1))


def entering_states(first_h: Tensor, h: Tensor, reverse: bool) -> Tensor:
    """Give the h that enters each step, from the one that leaves it."""
    return torch.cat([h[1:], first_h[None]] if reverse else [first_h[None], h[:-1]])


def cut_steps(*flags: Tensor | None) -> Tensor | None:
    """Join (T, B) marks of the steps that make no use of the hidden weight into one (T, B, 1), if any."""
    given = [marks for marks in flags if marks is not None]
    return functools.reduce(torch.logical_or, given)[..., None] if given else None


def _sequence_backward(
    from_nothing: bool,
    saved: Saved,
    grad_h: Tensor | None,
    grad_last_h: Tensor | None,
    grad_last_c: Tensor | None,
    *_: Any,
) -> Grads:
    _gates, weight, _bias, first_h, first_c, idle, reset = saved.inputs
    h, _last_h, _last_c, c, hidden = saved.outputs
    lstm, (reverse, tf32), needs = first_c is not None, saved.options, saved.needs
    product = tf32_product if tf32 else torch.mm
    grads = grad_h, grad_last_h, grad_last_c if lstm else None
    if all(grad is None for grad in grads):
        return ()
    by_gates, by_hidden, by_h, by_c = sequence_backward(
        *saved.inputs, h, c if lstm else None, hidden, *grads, *saved.options
    )

    by_weight = None
    if needs.weight:
        entering = entering_states(first_h, h, reverse)
        # Steps that make no use of the weight are cut out, since 0 times a NaN is not 0.
        unused = cut_steps(reset, idle, first_steps(h, idle, reverse) if from_nothing else None)
        factors = [x if unused is None else torch.where(unused, 0, x) for x in (by_hidden, entering)]
        by_weight = product(factors[0].flatten(0, 1).T, factors[1].flatten(0, 1))
    if needs.first_h:
        first = -1 if reverse else 0
        recurrent = product(by_hidden[first], weight)
        for cut in (reset, idle):
            recurrent = recurrent if cut is None else recurrent.masked_fill(cut[first, :, None], 0)
        by_h = by_h + recurrent
    return (
        by_hidden if lstm else by_gates,
        by_weight,
        by_hidden.sum((0, 1)) if needs.bias else None,
        by_h,
        by_c,
    )


def _sequence_operator(name: str, from_nothing: bool) -> Operator:
    return Operator(
        name,
        fake=_sequence_fake,
        backward=functools.partial(_sequence_backward, from_nothing),
        composite=_sequence_composite,
        saves_outputs=True,
        portable=_portable.sequence,
        flops=lambda call: 2 * call.gates.numel() * call.weight.shape[1],
    )


sequence = _sequence_operator("sequence", False)
# Its first_h is zeros that stand for no state, so a NaN in a row's first step does not reach the weight.
sequence_from_nothing = _sequence_operator("sequence_from_nothing", True)
sequence_backward = Operator(
    "sequence_backward",
    fake=_sequence_backward_fake,
    composite=_sequence_backward_composite,
    # The first step's product is the caller's.
    flops=lambda call: 2 * (call.gates.shape[0] - 1) * call.gates.shape[1] * call.weight.numel(),
)

"""One layer in one direction."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from . import _ops
from ._runtime import checks
from ._runtime.recording import is_recording
from ._settings import Weights

Direction = Callable[[Weights, Tensor, list[Tensor], bool], tuple[Tensor, list[Tensor]]]
"""Takes the weights, the input, the states, and whether time runs backwards."""

_STEP_OVERHEAD = 2_000_000
"""What a step costs in Python, in multiplications of a CPU."""


def uses_tf32(x: Tensor) -> bool:
    """Tell whether products of this tensor may round to TF32."""
    return x.is_cuda and x.dtype == torch.float32 and _allows_tf32()


def _allows_tf32() -> bool:
    """Read the switch that torch's own recurrent modules obey. A compiled graph is guarded on it."""
    cudnn: Any = torch.backends.cudnn
    return bool(cudnn.rnn.fp32_precision == "tf32")


def extra_units(units: int, like: Tensor) -> int:
    """Count the units to add, for a kernel on the tensor cores to take the whole sequence."""
    return -units % (16 // like.element_size()) if units > 32 else 0


def in_turn(
    direction: Direction, ways: list[Weights], x: Tensor, states: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Run a layer's directions one after the other. States are (direction, B, H)."""
    results = [
        direction(weights, x, [state[i] for state in states], i == 1) for i, weights in enumerate(ways)
    ]
    out = torch.cat([out for out, _ in results], -1) if len(ways) == 2 else results[0][0]
    return out, [torch.stack([lasts[i] for _, lasts in results]) for i in range(len(states))]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not uses_tf32(x):
        return F.linear(x, weight, bias)
    out: Tensor = _ops.tf32_product(x.flatten(0, 1), weight.T).unflatten(0, x.shape[:2])
    return out if bias is None else out + bias


def _sequence(
    run: Callable[..., Any], gates: Tensor, weight: Tensor, bias: Any, h: Tensor, c: Any, *flags: Any
) -> tuple[Tensor, Tensor, Any]:
    """Run the operator, with units that stay zero added if that lets the persistent kernel take it."""
    units, tf32 = h.shape[1], uses_tf32(gates)
    extra = extra_units(units, gates) if tf32 or (gates.is_cuda and gates.element_size() == 2) else 0
    if not extra:
        out, h, c = run(gates, weight, bias, h, c, *flags, tf32)[:3]
        return out, h, c

    def widen(x: Tensor | None) -> Any:
        return None if x is None else F.pad(x.unflatten(-1, (-1, units)), (0, extra)).flatten(-2)

    weight = widen(widen(weight).T).T
    out, h, last_c = run(widen(gates), weight, widen(bias), widen(h), widen(c), *flags, tf32)[:3]
    return out[..., :units].contiguous(), h[:, :units], None if c is None else last_c[:, :units]


def run(
    weights: Weights,
    x: Tensor,
    states: list[Tensor],
    idle: Tensor | None,
    reset: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, list[Tensor]]:
    """Give h at every step, and the last states. It is an LSTM if there are two."""
    dtype, others = states[0].dtype, list(weights[1:])
    if checks.under_autocast(x):
        others = [None if weight is None else weight.to(dtype) for weight in others]
    weight, input_bias, bias, projection = others
    assert weight is not None
    if len(states) == 2 and input_bias is not None and bias is not None:  # one sum then gives both gradients
        both = input_bias + bias  # added by whichever kernel does so for nothing
        input_bias, bias = (None, both) if uses_tf32(x) else (both, None)
    gates = _linear(x, weights.input, input_bias)
    if gates.dtype == dtype:
        return _recur(gates, weight, bias, projection, states, idle, reset, reverse)
    with torch.autocast(x.device.type, enabled=False):
        return _recur(gates.to(dtype), weight, bias, projection, states, idle, reset, reverse)


def _recur(
    gates: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
    states: list[Tensor],
    idle: Tensor | None,
    reset: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, list[Tensor]]:
    """Do the rest of `run`, from the input's gates."""
    if projection is not None:
        project = _with_folded_projection if _folding_pays(gates, projection) else _projecting_each_step
        return project(gates, weight, bias, projection, states, idle, reset, reverse)
    h, c = states if len(states) == 2 else (states[0], None)
    out, h, c = _sequence(_ops.sequence, gates, weight, bias, h, c, idle, reset, reverse)
    return out, [h, c][: len(states)]


def _folding_pays(gates: Tensor, projection: Tensor) -> bool:
    """Folding makes the products larger. A loop in Python is slow for a GPU, and is unrolled in a graph."""
    if not gates.is_cpu or gates.dtype in checks.HALVES or is_recording():
        return True
    (steps, batch, width), (outputs, units) = gates.shape, projection.shape
    folded = width * units * (outputs + steps * batch)
    return folded < steps * (_STEP_OVERHEAD + batch * outputs * (width + units))


def _with_folded_projection(
    gates: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor,
    states: list[Tensor],
    idle: Tensor | None,
    reset: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, list[Tensor]]:
    """Multiply the projection into the weight. The first h is not its product, so that enters the gates."""
    h, c = states
    first = _ops.first_steps(gates, idle, reverse)
    folded = weight @ projection
    # A NaN in the projection must reach the later steps only.
    spoiled = (0 * folded.detach()).sum(1, dtype=folded.dtype)
    h = h if reset is None else h.masked_fill((first & reset).any(0)[:, None], 0)
    entering = torch.where(first[..., None], F.linear(h, weight), spoiled)
    gates = gates + (entering if reset is None else entering.masked_fill(reset[..., None], 0))
    arguments = gates, folded.nan_to_num(0, 0, 0), bias, torch.zeros_like(c), c, idle, reset, reverse
    out, h, c = _sequence(_ops.sequence_from_nothing, *arguments)
    return F.linear(out, projection), [
        torch.where(first.any(0)[:, None], F.linear(h, projection), states[0]),
        c,
    ]


def _projecting_each_step(
    gates: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor,
    states: list[Tensor],
    idle: Tensor | None,
    reset: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, list[Tensor]]:
    def chosen(flags: Tensor | None, time: int, then: Tensor | float, otherwise: Tensor) -> Tensor:
        return otherwise if flags is None else torch.where(flags[time, :, None], then, otherwise)

    (h, c), outputs, way = states, [], -1 if reverse else 1
    for time, gate in list(enumerate(gates.unbind()))[::way]:
        hidden = chosen(reset, time, 0, F.linear(chosen(reset, time, 0, h), weight))
        wide_h, new_c = _ops.cell(gate, hidden, chosen(reset, time, 0, c), None, bias, True)
        h, c = chosen(idle, time, h, F.linear(wide_h, projection)), chosen(idle, time, c, new_c)
        outputs.append(h)
    return torch.stack(outputs[::way]), [h, c]

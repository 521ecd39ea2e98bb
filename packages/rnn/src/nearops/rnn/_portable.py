"""The layers for ONNX: its own `LSTM` and `GRU` nodes, and a loop for what those lack."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import reference
from ._runtime import onnx_nodes
from ._runtime.derivatives import Call
from ._settings import Settings, Weights

_GATE_ORDER = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2)}
"""ONNX's gates, as their places among torch's."""


def layer(
    settings: Settings, ways: Sequence[Weights], x: Tensor, states: Sequence[Tensor], idle: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """Run a layer without resets or a projection, in each of its directions. States are (direction, B, H)."""
    order, units = _GATE_ORDER[settings.mode], settings.hidden_size

    def stacked(name: str) -> Tensor:
        weight = torch.stack([getattr(weights, name) for weights in ways])
        return torch.cat([weight[:, gate * units : (gate + 1) * units] for gate in order], 1)

    bias = (
        None if ways[0].input_bias is None else torch.cat([stacked("input_bias"), stacked("hidden_bias")], 1)
    )
    # ONNX does not say what a length of 0 gives, so such a row takes one step, which is then discarded.
    lengths = None if idle is None else (~idle).sum(0).clamp(min=1).int()
    attributes = {"hidden_size": units, "direction": "bidirectional" if settings.bidirectional else "forward"}
    attributes |= {"linear_before_reset": 1} if settings.mode == "GRU" else {}
    shapes = [(x.shape[0], *states[0].shape), *(state.shape for state in states)]
    inputs = [x, stacked("input"), stacked("hidden"), bias, lengths, *states]
    out, *lasts = onnx_nodes.node(settings.mode, inputs, attributes, shapes)
    if idle is not None:
        lasts = [
            torch.where(idle[0, :, None], state, last) for state, last in zip(states, lasts, strict=True)
        ]
    return out.transpose(1, 2).reshape(x.shape[0], x.shape[1], len(ways) * units), lasts


def sequence(call: Call) -> tuple[Tensor, Tensor, Tensor | None]:
    """Give the first three results of the operator `sequence`."""
    state = [call.first_h] if call.first_c is None else [call.first_h, call.first_c]
    states, gates = len(state), call.gates
    never = gates.new_zeros(gates.shape[:2], dtype=torch.bool)
    over_time = [gates, *(never.clone() if flags is None else flags for flags in (call.idle, call.reset))]

    def step(*tensors: Tensor) -> list[Tensor]:
        gate, idle, reset, weight, bias = tensors[states:]
        c = tensors[1] if states == 2 else None
        _, h, c = reference.sequence_steps(
            gate[None], weight, bias, tensors[0], c, idle[None], reset[None], False
        )
        return [h, h.clone()] if c is None else [h, c, h.clone()]

    def in_order(x: Tensor) -> Any:
        return x.flip(0) if call.reverse else x

    constants = [call.weight, gates.new_zeros(gates.shape[2]) if call.bias is None else call.bias]
    name = "an LSTM or a GRU with reset or proj_size"
    *last, out = onnx_nodes.scan(name, step, state, [in_order(x) for x in over_time], constants)
    return in_order(out), last[0], last[1] if states == 2 else None

"""What a sequence module does: takes its input in any form, and runs the layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

from . import _checks, _direction, _packed, _portable
from ._runtime import checks
from ._runtime.recording import in_onnx_export, is_tracing, leaf
from ._settings import Settings, Weights

_Direction = Callable[[Weights, Tensor, list[Tensor], bool], tuple[Tensor, list[Tensor]]]


@leaf
def run(
    settings: Settings, all_weights: Sequence[Sequence[Tensor]], input: Any, hx: Any, reset: Any, lengths: Any
) -> tuple[Any, Any]:
    """Give the output and the last state, or the LSTM's pair of them."""
    weights = [Weights.of(listed) for listed in all_weights]
    if not isinstance(input, PackedSequence):
        out, states = _run_padded(settings, weights, input, hx, reset, lengths)
        return out, tuple(states) if len(states) == 2 else states[0]
    if reset is not None or lengths is not None:
        raise ValueError("reset and lengths need a padded input, got a PackedSequence")
    if in_onnx_export():
        raise NotImplementedError(f"{settings.mode} cannot be exported on a PackedSequence: give it lengths")
    packed, states = _run_packed(settings, weights, input, hx)
    return packed, tuple(states) if len(states) == 2 else states[0]


def _states(settings: Settings, hx: Any, batch: tuple[int, ...], input: Tensor) -> list[Tensor]:
    sizes = [settings.proj_size or settings.hidden_size, settings.hidden_size][
        : 2 if settings.mode == "LSTM" else 1
    ]
    count = settings.num_layers * (1 + settings.bidirectional)
    return _autocast_states(_checks.states(hx, [(count, *batch, size) for size in sizes], input))


def _autocast_states(states: list[Tensor]) -> list[Tensor]:
    """Give the states in the dtype that the recurrence runs in.

    Under autocast, torch.nn keeps a float32 state on the CPU, and lowers it for cuDNN.
    """
    if not checks.under_autocast(states[0]):
        return states
    if states[0].is_cpu and any(state.dtype == torch.float32 for state in states):
        return [state.float() for state in states]
    return [checks.floating("hx", state) for state in states]


def _run_packed(
    settings: Settings, weights: list[Weights], input: PackedSequence, hx: Any
) -> tuple[PackedSequence, list[Tensor]]:
    data = _checks.features(input.data, (2,), settings.input_size, weights[0].input)
    states = _states(settings, hx, (int(input.batch_sizes[0]),), data)
    if input.sorted_indices is not None:
        states = [state[:, input.sorted_indices] for state in states]
    out, states = _stack(
        settings, weights, data, states, None, _packed.Blocks(input.batch_sizes, data.device).run
    )
    if input.unsorted_indices is not None:
        states = [state[:, input.unsorted_indices] for state in states]
    return PackedSequence(out, *input[1:]), states


def _run_padded(
    settings: Settings, weights: list[Weights], input: Any, hx: Any, reset: Any, lengths: Any
) -> tuple[Tensor, list[Tensor]]:
    input = _checks.features(input, (2, 3), settings.input_size, weights[0].input)
    if reset is not None:
        if settings.bidirectional:
            raise ValueError("reset needs a module of one direction, got a bidirectional one")
        reset = _checks.reset(reset, input)

    def time_first(x: Tensor) -> Tensor:
        return x.unsqueeze(1) if input.dim() == 2 else x.transpose(0, 1) if settings.batch_first else x

    x, reset = time_first(input), None if reset is None else time_first(reset)
    if input.dim() == 3:
        out, states = _run_time_first(
            settings, weights, x, _states(settings, hx, (x.shape[1],), x), reset, lengths
        )
        return time_first(out), states
    states = [state.unsqueeze(1) for state in _states(settings, hx, (), x)]
    out, states = _run_time_first(settings, weights, x, states, reset, lengths)
    return out.squeeze(1), [state.squeeze(1) for state in states]


def _run_time_first(
    settings: Settings,
    weights: list[Weights],
    x: Tensor,
    states: list[Tensor],
    reset: Tensor | None,
    lengths: Any,
) -> tuple[Tensor, list[Tensor]]:
    if x.shape[0] == 0:
        raise ValueError(f"input must have at least one step, got {tuple(x.shape)}")
    idle = None
    if lengths is not None:
        steps = torch.arange(x.shape[0], device=x.device)
        idle = steps[:, None] >= _checks.lengths(lengths, x.shape[0], x.shape[1]).to(x.device)
        x, reset = x.masked_fill(idle[..., None], 0), None if reset is None else reset & ~idle

    def direction(
        weights: Weights, x: Tensor, states: list[Tensor], reverse: bool
    ) -> tuple[Tensor, list[Tensor]]:
        return _direction.run(weights, x, states, idle, reset, reverse)

    has_node = in_onnx_export() and reset is None and not settings.proj_size
    out, states = _stack(settings, weights, x, states, idle, None if has_node else direction)
    is_the_operators = not (settings.bidirectional or settings.proj_size or idle is not None)
    if is_the_operators and (out.requires_grad or is_tracing()):
        out = out.clone()  # the backward pass needs the operator's own, and the caller may edit this one
    return out, states


def _stack(
    settings: Settings,
    weights: list[Weights],
    x: Tensor,
    states: list[Tensor],
    idle: Tensor | None,
    direction: _Direction | None,
) -> tuple[Tensor, list[Tensor]]:
    """Run each layer on the output of the one before: by `direction`, or else as ONNX's node."""
    ways = 1 + settings.bidirectional
    finals: list[Sequence[Tensor]] = []
    for first in range(0, len(weights), ways):
        x = checks.floating("input", F.dropout(x, settings.dropout) if first and settings.dropout else x)
        if direction is None:
            layer = slice(first, first + ways)
            x, lasts = _portable.layer(settings, weights[layer], x, [state[layer] for state in states], idle)
            finals += zip(*(last.unbind() for last in lasts), strict=True)
        else:
            results = [
                direction(weights[i], x, [state[i] for state in states], i > first)
                for i in range(first, first + ways)
            ]
            x = torch.cat([out for out, _ in results], -1) if settings.bidirectional else results[0][0]
            finals += [last for _, last in results]
        x = x if idle is None else x.masked_fill(idle[..., None], 0)
    return x, [torch.stack([last[i] for last in finals]) for i in range(len(states))]

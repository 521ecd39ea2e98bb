"""What a sequence module does: takes its input in any form, and runs the layers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

from . import _checks, _direction, _layer, _packed, _portable
from ._runtime import checks
from ._runtime.recording import in_onnx_export, is_tracing, leaf
from ._settings import Settings, Weights

_Layer = Callable[[list[Weights], Tensor, list[Tensor]], tuple[Tensor, list[Tensor]]]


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
    layer = functools.partial(_direction.in_turn, _packed.Blocks(input.batch_sizes, data.device).run)
    out, states = _stack(settings, weights, data, states, None, layer)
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
    batch = (x.shape[1],) if input.dim() == 3 else ()
    states = [] if hx is None and _is_one_operator(settings, x) else _states(settings, hx, batch, x)
    if input.dim() == 3:
        out, states = _run_time_first(settings, weights, x, states, reset, lengths)
        return time_first(out), states
    out, states = _run_time_first(
        settings, weights, x, [state.unsqueeze(1) for state in states], reset, lengths
    )
    return out.squeeze(1), [state.squeeze(1) for state in states]


def _is_one_operator(settings: Settings, x: Tensor) -> bool:
    """Tell whether each layer is. Autocast on the CPU gives its two products different dtypes."""
    return not (settings.proj_size or in_onnx_export() or (x.is_cpu and checks.under_autocast(x)))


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
    elif settings.num_layers > 1 and _is_one_operator(settings, x):
        results = _layer.run_stack(settings, weights, checks.floating("input", x), states, reset)
        if results is not None:
            return results

    def direction(
        weights: Weights, x: Tensor, states: list[Tensor], reverse: bool
    ) -> tuple[Tensor, list[Tensor]]:
        return _direction.run(weights, x, states, idle, reset, reverse)

    def layer(ways: list[Weights], x: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        if _is_one_operator(settings, x):
            return _layer.run(ways, x, states, idle, reset, settings.mode == "LSTM")
        if in_onnx_export() and reset is None and not settings.proj_size:
            return _portable.layer(settings, ways, x, states, idle)
        out, states = _direction.in_turn(direction, ways, x, states)
        is_saved = len(ways) == 1 and not settings.proj_size and (out.requires_grad or is_tracing())
        return out.clone() if is_saved else out, states  # which the caller may edit

    return _stack(settings, weights, x, states, idle, layer)


def _stack(
    settings: Settings,
    weights: list[Weights],
    x: Tensor,
    states: list[Tensor],
    idle: Tensor | None,
    layer: _Layer,
) -> tuple[Tensor, list[Tensor]]:
    """Run each layer on the output of the one before."""
    ways, is_alone = 1 + settings.bidirectional, settings.num_layers == 1
    finals = []
    for first in range(0, len(weights), ways):
        own = slice(first, first + ways)
        x = checks.floating("input", F.dropout(x, settings.dropout) if first and settings.dropout else x)
        x, lasts = layer(weights[own], x, states if is_alone else [state[own] for state in states])
        x = x if idle is None else x.masked_fill(idle[..., None], 0)
        finals.append(lasts)
    return x, finals[0] if is_alone else [torch.cat(lasts) for lasts in zip(*finals, strict=True)]

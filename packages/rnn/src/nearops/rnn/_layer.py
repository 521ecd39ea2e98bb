"""One layer without a projection, in all of its directions, as one operator."""

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from . import _direction, _layer_ops
from ._runtime import checks
from ._runtime.operators import may_be_differentiated
from ._runtime.recording import is_recording, is_tracing
from ._settings import Settings, Weights

_ROW_BYTES = 16
_MANY_WEIGHTS = 2**21
"""Up to so many hidden weights, padding costs less than the launches that it spares."""
_USES_THAT_REPAY_A_COPY = 96
"""Copying a weight takes as long as so many unaligned multiplications by it waste."""
_ROWS_OF_A_PASS = 64
"""Reading the hidden weight anew for a step costs as much as multiplying it by so many rows."""
_ROWS_OF_A_LONE_STEP = 64
"""Up to these, a single step has a kernel that needs no padding."""
_SHORT_STEPS, _SHORT_ROWS, _UNITS_IN_WARPS = 16, 1024, 64
"""Up to these, float32 is quicker without the tensor cores than with the launches that pad for them."""


def _pads(ways: list[Weights], x: Tensor, has_state: bool) -> bool:
    """Tell whether to copy the arguments into rows of whole 16 bytes, which the tensor cores need."""
    if not (_direction.uses_tf32(x) or (x.is_cuda and x.element_size() == 2)):
        return False
    if is_recording():
        return True
    steps, batch, _ = x.shape
    if steps == 1 and batch <= _ROWS_OF_A_LONE_STEP:
        return False
    is_short = steps <= _SHORT_STEPS and steps * batch <= _SHORT_ROWS
    if is_short and x.dtype == torch.float32 and ways[0].hidden.shape[1] <= _UNITS_IN_WARPS:
        return False
    if steps > 1 and ways[0].hidden.numel() <= _MANY_WEIGHTS:
        return True
    return _uses_of_a_copy(ways, x, has_state) >= _USES_THAT_REPAY_A_COPY


def _uses_of_a_copy(ways: list[Weights], x: Tensor, has_state: bool) -> float:
    """Count the multiplications that padding would speed up, for each weight that it would copy."""
    steps, batch, _ = x.shape
    multiple = _ROW_BYTES // x.element_size()
    adds_units = ways[0].hidden.shape[1] % multiple != 0
    hidden_rows = (steps if has_state else steps - 1) * (batch + _ROWS_OF_A_PASS)
    copied = sped_up = 0
    for way in ways:
        for weight, rows in ((way.input, steps * batch), (way.hidden, hidden_rows)):
            is_ragged = any(side % multiple for side in weight.shape)
            copied += weight.numel() if is_ragged or adds_units else 0
            sped_up += weight.numel() * rows if is_ragged else 0
    return sped_up / max(copied, 1)


def run(
    ways: list[Weights],
    x: Tensor,
    states: list[Tensor],
    idle: Tensor | None,
    reset: Tensor | None,
    lstm: bool,
) -> tuple[Tensor, list[Tensor]]:
    """Give the output and the last states. States are (direction, B, H), and none at all stand for zeros."""
    if checks.under_autocast(x):
        ways = [_cast(way, x.dtype) for way in ways]
    weights = (*ways[0][:4], *(ways[1][:4] if len(ways) == 2 else (None,) * 4))
    tensors = (x, *weights, *(*states, None, None)[:2])
    # A trace is checked by a second one without gradients, and the two must be equal.
    keeps = is_tracing() or (
        torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    )
    options = lstm, _direction.uses_tf32(x), _pads(ways, x, len(states) > 0), keeps
    out, *lasts = _layer_ops.layer(*tensors, idle, reset, *options)[: 2 + lstm]
    return out, lasts


def run_stack(
    settings: Settings, weights: list[Weights], x: Tensor, states: list[Tensor], reset: Tensor | None
) -> tuple[Tensor, list[Tensor]] | None:
    """Run every layer as one operator, if no derivative could be needed."""
    listed = [weight for way in weights for weight in way if weight is not None]
    if settings.dropout or may_be_differentiated(x, *states, *listed) or has_torch_function(listed):
        return None
    if checks.under_autocast(x):
        listed = [weight.to(x.dtype) for weight in listed]
    lstm = settings.mode == "LSTM"
    pads = _pads(weights, x, len(states) > 0)
    options = settings.num_layers, settings.bidirectional, lstm, _direction.uses_tf32(x), pads
    out, *lasts = _layer_ops.stack(x, *(*states, None, None)[:2], reset, listed, *options)
    return out, lasts[: 1 + lstm]


def _cast(weights: Weights, dtype: torch.dtype) -> Weights:
    return Weights._make(None if weight is None else weight.to(dtype) for weight in weights)

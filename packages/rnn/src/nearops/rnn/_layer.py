"""One layer without a projection, in all of its directions, as one operator."""

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from . import _direction, _layer_ops
from ._runtime import checks
from ._runtime.operators import may_be_differentiated
from ._runtime.recording import is_recording, is_tracing
from ._settings import Settings, Weights

_FEW_ROWS, _MANY_WEIGHTS = 8, 2**20
"""Copying so many weights takes longer than their products with so few rows, over all steps."""
_FEW_STEPS, _FEW_ROWS_OF_FEW_STEPS = 3, 128
"""The same, with too few steps to gain a kernel for the whole sequence."""
_ROWS_OF_A_LONE_STEP = 64
"""Up to these, a single step has a kernel that needs no padding."""
_SHORT_STEPS, _SHORT_ROWS, _UNITS_IN_WARPS = 16, 1024, 64
"""Up to these, float32 is quicker without the tensor cores than with the launches that pad for them."""


def _pads(weights: Weights, x: Tensor) -> bool:
    """Tell whether to copy the arguments into rows of whole 16 bytes, which the tensor cores need."""
    if not (_direction.uses_tf32(x) or (x.is_cuda and x.element_size() == 2)):
        return False
    if is_recording():
        return True
    steps, batch, _ = x.shape
    if steps == 1 and batch <= _ROWS_OF_A_LONE_STEP:
        return False
    is_short = steps <= _SHORT_STEPS and steps * batch <= _SHORT_ROWS
    if is_short and x.dtype == torch.float32 and weights.hidden.shape[1] <= _UNITS_IN_WARPS:
        return False
    few_rows = _FEW_ROWS_OF_FEW_STEPS if steps <= _FEW_STEPS else _FEW_ROWS
    return steps * batch >= few_rows or weights.hidden.numel() <= _MANY_WEIGHTS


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
    options = lstm, _direction.uses_tf32(x), _pads(ways[0], x), keeps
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
    options = settings.num_layers, settings.bidirectional, lstm, _direction.uses_tf32(x), _pads(weights[0], x)
    out, *lasts = _layer_ops.stack(x, *(*states, None, None)[:2], reset, listed, *options)
    return out, lasts[: 1 + lstm]


def _cast(weights: Weights, dtype: torch.dtype) -> Weights:
    return Weights._make(None if weight is None else weight.to(dtype) for weight in weights)

"""One layer without a projection, in all of its directions, as one operator."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import has_torch_function

from . import _direction, _layer_ops
from ._runtime import checks
from ._runtime.operators import may_be_differentiated
from ._runtime.recording import is_recording, is_tracing
from ._settings import Settings, Weights

_STEPS_WORTH_PADDING = 8
"""With fewer, copying the weights costs more launches than the general path."""
_PRODUCT_WORTH_PADDING = 2**31
"""The multiplications from which a product gains more by alignment than the copies cost."""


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
    tf32, units, extra = _direction.uses_tf32(x), ways[0].hidden.shape[1], 0
    if tf32 or (x.is_cuda and x.element_size() == 2):
        extra_inputs = -x.shape[2] % (16 // x.element_size())
        if extra_inputs and not is_recording() and x.numel() * len(ways[0].input) > _PRODUCT_WORTH_PADDING:
            x = F.pad(x, (0, extra_inputs))
            ways = [way._replace(input=F.pad(way.input, (0, extra_inputs))) for way in ways]
        recurrent = x.shape[0] * x.shape[1] * ways[0].hidden.numel()
        if is_recording() or x.shape[0] >= _STEPS_WORTH_PADDING or recurrent > _PRODUCT_WORTH_PADDING:
            extra = _direction.extra_units(units, x)
    if extra:
        ways, states = [_widened(way, extra) for way in ways], [F.pad(state, (0, extra)) for state in states]

    weights = (*ways[0][:4], *(ways[1][:4] if len(ways) == 2 else (None,) * 4))
    tensors = (x, *weights, *(*states, None, None)[:2])
    # A trace is checked by a second one without gradients, and the two must be equal.
    keeps = is_tracing() or (
        torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    )
    out, *lasts = _layer_ops.layer(*tensors, idle, reset, lstm, tf32, keeps)[: 2 + lstm]
    if extra:
        out = out.unflatten(2, (len(ways), -1))[..., :units].contiguous().flatten(2)
        lasts = [last[..., :units].contiguous() for last in lasts]
    return out, lasts


def lone_step(
    settings: Settings, weights: list[Weights], x: Tensor, states: list[Tensor], reset: Tensor | None
) -> tuple[Tensor, list[Tensor]] | None:
    """Run every layer as one operator, if this is a small single step that needs no derivative."""
    if is_recording() or x.shape[0] != 1 or x.shape[1] * weights[0].hidden.numel() > _PRODUCT_WORTH_PADDING:
        return None
    listed = [weight for way in weights for weight in way if weight is not None]
    if settings.dropout or may_be_differentiated(x, *states, *listed) or has_torch_function(listed):
        return None
    if checks.under_autocast(x):
        listed = [weight.to(x.dtype) for weight in listed]
    lstm = settings.mode == "LSTM"
    options = settings.num_layers, settings.bidirectional, lstm, _direction.uses_tf32(x)
    out, *lasts = _layer_ops.stack(x, *(*states, None, None)[:2], reset, listed, *options)
    return out, lasts[: 1 + lstm]


def _cast(weights: Weights, dtype: torch.dtype) -> Weights:
    return Weights._make(None if weight is None else weight.to(dtype) for weight in weights)


def _widened(weights: Weights, extra: int) -> Weights:
    """Add units that no other unit hears. Their input weights are ones, as 0 times an infinity is a NaN."""
    units = weights.hidden.shape[1]

    def padded(x: Tensor, *sides: int, value: float = 0) -> Tensor:
        return F.pad(x.unflatten(0, (-1, units)), sides, value=value).flatten(0, 1)

    input_bias, hidden_bias = (None if bias is None else padded(bias, 0, extra) for bias in weights[2:4])
    input, hidden = padded(weights.input, 0, 0, 0, extra, value=1), padded(weights.hidden, 0, extra, 0, extra)
    return Weights(input, hidden, input_bias, hidden_bias, None)

"""One step of a cell, from gates that have been multiplied already."""

from typing import Any

import torch
from torch import Tensor

from . import _checks, _ops
from ._runtime import checks
from ._runtime.recording import leaf


def _as_state(value: Any, state: Tensor) -> Any:
    """Under autocast, give a gate or a bias in the state's dtype. What is wrong with it is found later."""
    castable = isinstance(value, Tensor) and value.dtype in (torch.float32, *checks.HALVES)
    return value.to(state.dtype) if castable and state.dtype != torch.float64 else value


def _cell(
    gates: int,
    input_gate: Tensor,
    hidden_gate: Tensor,
    state: Tensor,
    ibias: Tensor | None,
    hbias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    state_name = "cx" if gates == 4 else "hx"
    like = "input_gate", checks.floating("input_gate", input_gate, autocast=False)
    if checks.under_autocast(input_gate):
        state = _checks.carried(state_name, state, like, ("B", "H"))
        input_gate, hidden_gate, ibias, hbias = (
            _as_state(x, state) for x in (input_gate, hidden_gate, ibias, hbias)
        )
        like = "input_gate", input_gate
    hidden_gate = checks.floating("hidden_gate", hidden_gate, like=like)
    state = checks.floating(state_name, state, ("B", "H"), like)
    batch, width = state.shape[0], gates * state.shape[1]
    for name, gate in (like, ("hidden_gate", hidden_gate)):
        checks.shape(name, gate, (batch, width), f"{gates} gates for each element of {state_name}")

    def flat(name: str, bias: Tensor | None) -> Tensor | None:
        if bias is None:
            return None
        bias = checks.floating(name, bias, like=like)
        checks.shape(
            name,
            bias,
            (1, width) if bias.dim() == 2 else (width,),
            f"{gates} gates for each unit of {state_name}",
        )
        return bias.squeeze(0) if bias.dim() == 2 else bias

    result: tuple[Tensor, Tensor] = _ops.cell(
        input_gate, hidden_gate, state, flat("ibias", ibias), flat("hbias", hbias), gates == 4
    )
    return result


@leaf
def gru_cell(
    input_gate: Tensor,
    hidden_gate: Tensor,
    hx: Tensor,
    ibias: Tensor | None = None,
    hbias: Tensor | None = None,
) -> Tensor:
    """Take one step of a GRU.

    Args:
        input_gate: The input times its weights, `(B, 3 * H)`, in the order r, z, n.
        hidden_gate: `hx` times its weights, alike.
        hx: The state, `(B, H)`.
        ibias: Added to `input_gate`: `(3 * H,)` or `(1, 3 * H)`.
        hbias: Added to `hidden_gate`, alike.

    Returns:
        The new state.
    """
    return _cell(3, input_gate, hidden_gate, hx, ibias, hbias)[0]


@leaf
def lstm_cell(
    input_gate: Tensor,
    hidden_gate: Tensor,
    cx: Tensor,
    ibias: Tensor | None = None,
    hbias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Take one step of an LSTM.

    Args:
        input_gate: The input times its weights, `(B, 4 * H)`, in the order i, f, g, o.
        hidden_gate: The hidden state times its weights, alike.
        cx: The cell state, `(B, H)`.
        ibias: Added to `input_gate`: `(4 * H,)` or `(1, 4 * H)`.
        hbias: Added to `hidden_gate`, alike.

    Returns:
        The new hidden state and cell state.
    """
    return _cell(4, input_gate, hidden_gate, cx, ibias, hbias)


class GRUFused:
    """`gru_cell`, called as `GRUFused.apply(...)` or `GRUFused()(...)`."""

    apply = __call__ = staticmethod(gru_cell)


class LSTMFused:
    """`lstm_cell`, called as `LSTMFused.apply(...)` or `LSTMFused()(...)`."""

    apply = __call__ = staticmethod(lstm_cell)

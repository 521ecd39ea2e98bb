"""The operators in plain PyTorch. They define the results, and check nothing."""

import torch
from torch import Tensor


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def gru_cell(
    input_gate: Tensor,
    hidden_gate: Tensor,
    hx: Tensor,
    ibias: Tensor | None = None,
    hbias: Tensor | None = None,
) -> Tensor:
    """Define `nearops.rnn.gru_cell`."""
    a_r, a_z, a_n = _biased(input_gate, ibias).tensor_split(3, -1)
    b_r, b_z, b_n = _biased(hidden_gate, hbias).tensor_split(3, -1)
    n = (a_n + (a_r + b_r).sigmoid() * b_n).tanh()
    return n + (a_z + b_z).sigmoid() * (hx - n)


def lstm_cell(
    input_gate: Tensor,
    hidden_gate: Tensor,
    cx: Tensor,
    ibias: Tensor | None = None,
    hbias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Define `nearops.rnn.lstm_cell`."""
    i, f, g, o = (_biased(input_gate, ibias) + _biased(hidden_gate, hbias)).tensor_split(4, -1)
    cy = f.sigmoid() * cx + i.sigmoid() * g.tanh()
    return o.sigmoid() * cy.tanh(), cy


def _normed(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    x = centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
    return _biased(x if weight is None else x * weight, bias)


def layer_norm_gru_cell(
    gates: Tensor,
    hx: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-3,
    update_bias: float = -1.0,
) -> Tensor:
    """Define `nearops.rnn.layer_norm_gru_cell`."""
    r, c, u = _normed(gates, weight, bias, eps).tensor_split(3, -1)
    return hx + (u + update_bias).sigmoid() * ((r.sigmoid() * c).tanh() - hx)


def layer_norm_lstm_cell(
    input_gate: Tensor,
    hidden_gate: Tensor,
    cx: Tensor,
    input_weight: Tensor | None,
    hidden_weight: Tensor | None,
    bias: Tensor | None,
    cell_weight: Tensor | None,
    cell_bias: Tensor | None,
    *,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """Define `nearops.rnn.layer_norm_lstm_cell`."""
    gates = _normed(input_gate, input_weight, bias, eps) + _normed(hidden_gate, hidden_weight, None, eps)
    i, f, g, o = gates.tensor_split(4, -1)
    cy = f.sigmoid() * cx + i.sigmoid() * g.tanh()
    return o.sigmoid() * _normed(cy, cell_weight, cell_bias, eps).tanh(), cy


def sequence_steps(
    gates: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    h: Tensor,
    c: Tensor | None,
    idle: Tensor | None,
    reset: Tensor | None,
    reverse: bool,
    nudge: Tensor | None = None,
    multiplied_h: Tensor | None = None,
) -> tuple[list[Tensor], Tensor, Tensor | None]:
    """Run one layer in one direction, from the input's gates `(T, B, gates * H)`. It is a GRU if `c` is None.

    Where `reset`, the entering state is zero; where `idle`, the state passes unchanged. The last two
    arguments expose what the backward kernel differentiates by: `nudge` is added to the hidden gates, and
    `multiplied_h` stands for `h` in the first step's matrix product.

    Returns:
        `h` after every step, and the last `h` and `c`.
    """

    def choose(flags: Tensor | None, time: int, then: Tensor | float, otherwise: Tensor) -> Tensor:
        return otherwise if flags is None else torch.where(flags[time, :, None], then, otherwise)

    outputs: list[Tensor] = []
    nudges = None if nudge is None else nudge.unbind()
    for time, input_gate in list(enumerate(gates.unbind()))[:: -1 if reverse else 1]:
        entering = choose(reset, time, 0, h if outputs or multiplied_h is None else multiplied_h)
        hidden_gate = choose(reset, time, 0, entering @ weight.T)
        hidden_gate = hidden_gate if nudges is None else hidden_gate + nudges[time]
        if c is None:
            new_h = gru_cell(input_gate, hidden_gate, choose(reset, time, 0, h), None, bias)
        else:
            new_h, new_c = lstm_cell(input_gate, hidden_gate, choose(reset, time, 0, c), None, bias)
            c = choose(idle, time, c, new_c)
        h = choose(idle, time, h, new_h)
        outputs.append(h)
    return outputs[:: -1 if reverse else 1], h, c


def sequence(
    gates: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    h: Tensor,
    c: Tensor | None,
    idle: Tensor | None,
    reset: Tensor | None,
    reverse: bool,
    nudge: Tensor | None = None,
    multiplied_h: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Do `sequence_steps`, with the steps stacked: `(T, B, H)`."""
    steps, h, c = sequence_steps(gates, weight, bias, h, c, idle, reset, reverse, nudge, multiplied_h)
    return torch.stack(steps), h, c

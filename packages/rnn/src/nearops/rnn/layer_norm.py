"""Cells whose gates pass through a layer norm: the functions, and modules over them."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from . import _checks, _norm_ops
from ._runtime import checks
from ._runtime.checks import Int
from ._runtime.recording import leaf
from .cells import take_step
from .functional import _as_state


def _take(
    gates: int, state: tuple[str, Tensor], rows: dict[str, Tensor], parameters: dict[str, Tensor | None]
) -> tuple[Tensor, list[Any]]:
    """Check a cell's state, then its `rows` of gates and its parameters, and give them in one dtype."""
    (state_name, carried), (name, first) = state, next(iter(rows.items()))
    like = name, checks.floating(name, first, autocast=False)
    given = rows | parameters
    if checks.under_autocast(first):
        carried = _checks.carried(state_name, carried, like, ("B", "H"))
        given = {key: _as_state(x, carried) for key, x in given.items()}
        like = name, cast(Tensor, given[name])
    carried = checks.floating(state_name, carried, ("B", "H"), like)
    batch, units = carried.shape
    for key, x in given.items():
        if x is not None or key in rows:
            count = 1 if key.startswith("cell_") else gates
            shape = (batch, count * units) if key in rows else (count * units,)
            given[key] = taken = checks.floating(key, cast(Tensor, x), like=like)
            checks.shape(key, taken, shape, f"{count} for each unit of {state_name}")
    return carried, list(given.values())


def _epsilon(eps: float) -> float:
    eps = checks.number("eps", eps)
    if not eps >= 0:
        raise ValueError(f"eps must be at least 0, got {eps}")
    return eps


@leaf
def layer_norm_gru_cell(
    gates: Tensor,
    hx: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-3,
    update_bias: float = -1.0,
) -> Tensor:
    """Take one step of Dreamer's GRU.

    With `r, c, u` the thirds of one layer norm over all the gates, the new state is
    `lerp(hx, tanh(sigmoid(r) * c), sigmoid(u + update_bias))`.

    Args:
        gates: The input and the state times their weights, `(B, 3 * H)`.
        hx: The state, `(B, H)`.
        weight: The norm's, `(3 * H,)`.
        bias: The norm's, alike.
        eps: Added to the variance.
        update_bias: Added to the update gate.
    """
    hx, (gates, weight, bias) = _take(3, ("hx", hx), {"gates": gates}, {"weight": weight, "bias": bias})
    options = _epsilon(eps), checks.number("update_bias", update_bias)
    h: Tensor = _norm_ops.cell(gates, None, hx, weight, None, bias, None, None, *options)[0]
    return h


@leaf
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
    """Take one step of a layer-norm LSTM, and give the new hidden state and cell state.

    The gates i, f, g, o are `LN(input_gate) * input_weight + LN(hidden_gate) * hidden_weight + bias`, and the
    hidden state is `sigmoid(o) * tanh(LN(cy) * cell_weight + cell_bias)`.

    Args:
        input_gate: The input times its weights, `(B, 4 * H)`.
        hidden_gate: The hidden state times its weights, alike.
        cx: The cell state, `(B, H)`.
        input_weight: `(4 * H,)`. Like each of the next four, it may be None.
        hidden_weight: `(4 * H,)`.
        bias: `(4 * H,)`.
        cell_weight: `(H,)`.
        cell_bias: `(H,)`.
        eps: Added to each variance.
    """
    parameters = {"input_weight": input_weight, "hidden_weight": hidden_weight, "bias": bias}
    parameters |= {"cell_weight": cell_weight, "cell_bias": cell_bias}
    cx, taken = _take(4, ("cx", cx), {"input_gate": input_gate, "hidden_gate": hidden_gate}, parameters)
    h, c = _norm_ops.cell(*taken[:2], cx, *taken[2:], _epsilon(eps), 0.0)
    return h, c


@leaf
def _step(input: Tensor, hx: Any, weight_ih: Tensor, weight_hh: Tensor, *norms: Tensor) -> Any:
    """Give the next state, or the LSTM's pair of them. The GRU has two parameters in `norms`."""
    is_gru = len(norms) == 2

    def cell(input_gate: Tensor, hidden_gate: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        if is_gru:
            return (layer_norm_gru_cell(input_gate + hidden_gate, state, *norms),)
        return layer_norm_lstm_cell(input_gate, hidden_gate, state, *norms)

    return take_step(cell, input, hx, 1 if is_gru else 2, weight_ih, weight_hh)


class _NormCell(nn.Module):
    """The two products' weights, and the norms' parameters, each with so many numbers to a unit."""

    def __init__(
        self, input_size: Int, hidden_size: Int, gates: int, norms: dict[str, int], **factory: Any
    ) -> None:
        super().__init__()
        self.input_size = checks.integer("input_size", input_size)
        self.hidden_size = units = checks.integer("hidden_size", hidden_size)
        self.weight_ih = nn.Parameter(torch.empty(gates * units, self.input_size, **factory))
        self.weight_hh = nn.Parameter(torch.empty(gates * units, units, **factory))
        self._norm_names = tuple(norms)
        for name, count in norms.items():
            self.register_parameter(name, nn.Parameter(torch.empty(count * units, **factory)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the products' weights as torch.nn's cells do. The norms' weights are 1, and their biases 0."""
        for weight in (self.weight_ih, self.weight_hh):
            nn.init.uniform_(weight, -(self.hidden_size**-0.5), self.hidden_size**-0.5)
        for name in self._norm_names:
            nn.init.constant_(getattr(self, name), name.endswith("weight"))

    def extra_repr(self) -> str:
        """Give the sizes."""
        return f"{self.input_size}, {self.hidden_size}"

    def _run(self, input: Tensor, hx: Any) -> Any:
        norms = [getattr(self, name) for name in self._norm_names]
        return _step(input, hx, self.weight_ih, self.weight_hh, *norms)


class LayerNormGRUCell(_NormCell):
    """Dreamer's GRU on `layer_norm_gru_cell`, called as `torch.nn.GRUCell` is."""

    def __init__(self, input_size: Int, hidden_size: Int, device: Any = None, dtype: Any = None) -> None:
        super().__init__(input_size, hidden_size, 3, {"weight": 3, "bias": 3}, device=device, dtype=dtype)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """Give the next state."""
        h: Tensor = self._run(input, hx)
        return h


class LayerNormLSTMCell(_NormCell):
    """A cell on `layer_norm_lstm_cell`, called as `torch.nn.LSTMCell` is."""

    def __init__(self, input_size: Int, hidden_size: Int, device: Any = None, dtype: Any = None) -> None:
        norms = {"input_weight": 4, "hidden_weight": 4, "bias": 4, "cell_weight": 1, "cell_bias": 1}
        super().__init__(input_size, hidden_size, 4, norms, device=device, dtype=dtype)

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """Give the next hidden state and cell state."""
        h, c = self._run(input, hx)
        return h, c

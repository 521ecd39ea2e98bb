"""The cell modules."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from . import _checks
from ._runtime import checks
from .functional import gru_cell, lstm_cell


def _step(module: nn.RNNCellBase, input: Tensor, hx: Any, states: int) -> tuple[Any, ...]:
    """Give the arguments of the cell's function."""
    input = _checks.features(input, (1, 2), module.input_size, module.weight_ih)
    given = _checks.states(hx, [(*input.shape[:-1], module.hidden_size)] * states, input)
    input, *given = (x[None] if x.dim() == 1 else x for x in (input, *given))
    return (
        F.linear(input, module.weight_ih),
        F.linear(given[0], module.weight_hh),
        given[-1],
        module.bias_ih,
        module.bias_hh,
    )


class GRUCell(nn.GRUCell):
    """`torch.nn.GRUCell` on `gru_cell`."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(input_size, hidden_size, checks.flag("bias", bias), device, dtype)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """Give the next state."""
        h = gru_cell(*_step(self, input, hx, 1))
        return h[0] if input.dim() == 1 else h


class LSTMCell(nn.LSTMCell):
    """`torch.nn.LSTMCell` on `lstm_cell`."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(input_size, hidden_size, checks.flag("bias", bias), device, dtype)

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """Give the next hidden state and cell state."""
        h, c = lstm_cell(*_step(self, input, hx, 2))
        return (h[0], c[0]) if input.dim() == 1 else (h, c)

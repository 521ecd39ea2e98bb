"""The cell modules."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from . import _checks, _ops
from ._runtime import checks
from ._runtime.recording import leaf
from .functional import gru_cell, lstm_cell


def take_step(
    cell: Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]],
    input: Tensor,
    hx: Any,
    states: int,
    weight_ih: Tensor,
    weight_hh: Tensor,
) -> Any:
    """Give the next state, or the LSTM's pair of them, by `cell(input_gate, hidden_gate, carried state)`."""
    input = _checks.features(input, (1, 2), weight_ih.shape[1], weight_ih)
    given = _checks.states(hx, [(*input.shape[:-1], weight_hh.shape[1])] * states, input)
    is_batched = input.dim() == 2
    if not is_batched:
        input, given = input[None], [x[None] for x in given]
    results = cell(F.linear(input, weight_ih), F.linear(given[0], weight_hh), given[-1])
    results = results if is_batched else tuple(x[0] for x in results)
    return results[0] if states == 1 else results


@leaf
def _step(input: Tensor, hx: Any, states: int, weight_ih: Tensor, weight_hh: Tensor, *biases: Any) -> Any:
    def cell(input_gate: Tensor, hidden_gate: Tensor, state: Tensor) -> Any:
        arguments = input_gate, hidden_gate, state, *biases
        if checks.under_autocast(input):
            return (gru_cell(*arguments),) if states == 1 else lstm_cell(*arguments)
        # The gates are right by construction, and a rollout is bound by the time of checking them.
        return _ops.cell(*arguments, states == 2)[:states]

    return take_step(cell, input, hx, states, weight_ih, weight_hh)


class GRUCell(nn.GRUCell):
    """`torch.nn.GRUCell` on `gru_cell`."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(input_size, hidden_size, checks.flag("bias", bias), device, dtype)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """Give the next state."""
        h: Tensor = _step(input, hx, 1, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        return h


class LSTMCell(nn.LSTMCell):
    """`torch.nn.LSTMCell` on `lstm_cell`."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(input_size, hidden_size, checks.flag("bias", bias), device, dtype)

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """Give the next hidden state and cell state."""
        h, c = _step(input, hx, 2, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        return h, c

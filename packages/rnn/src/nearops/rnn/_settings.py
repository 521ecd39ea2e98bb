"""What the layers' code needs of a module, which may be one of ours or one of torch.nn's."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn


class Settings(NamedTuple):
    """A module's arguments. `dropout` is 0 in evaluation mode."""

    mode: str
    input_size: int
    hidden_size: int
    num_layers: int
    batch_first: bool
    dropout: float
    bidirectional: bool
    proj_size: int

    @staticmethod
    def of(module: nn.RNNBase) -> "Settings":
        """Read a module's."""
        return Settings(
            mode=module.mode,
            input_size=module.input_size,
            hidden_size=module.hidden_size,
            num_layers=module.num_layers,
            batch_first=module.batch_first,
            dropout=module.dropout if module.training else 0.0,
            bidirectional=module.bidirectional,
            proj_size=module.proj_size,
        )


class Weights(NamedTuple):
    """Of one layer in one direction."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None
    hidden_bias: Tensor | None
    projection: Tensor | None

    @staticmethod
    def of(listed: Sequence[Tensor]) -> "Weights":
        """Name an entry of a module's `all_weights`."""
        input_bias, hidden_bias = listed[2:4] if len(listed) > 3 else (None, None)
        return Weights(listed[0], listed[1], input_bias, hidden_bias, listed[-1] if len(listed) % 2 else None)

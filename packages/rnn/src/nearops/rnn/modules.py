"""The sequence modules."""

from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from . import _checks, _layers
from ._runtime.checks import TensorLike
from ._settings import Settings

_ARGUMENTS = ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional")


# Not a subclass of nn.LSTM or nn.GRU, whose instances torch.compile refuses.
class _Recurrent(nn.RNNBase):
    def __init__(self, mode: str, *args: Any, **kwargs: Any) -> None:
        positional, keywords = _checks.constructor_flags(_ARGUMENTS, args, kwargs)
        super().__init__(mode, *positional, **keywords)

    def flatten_parameters(self) -> None:
        """Do nothing: the weights need no special layout."""


class LSTM(_Recurrent):
    """`torch.nn.LSTM`, with its arguments and state dict, plus `reset` and `lengths`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("LSTM", *args, **kwargs)

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: tuple[Tensor, Tensor] | None = None,
        *,
        reset: TensorLike | None = None,
        lengths: TensorLike | None = None,
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        """Run the sequence.

        Args:
            input: As for `torch.nn.LSTM`.
            hx: As for `torch.nn.LSTM`.
            reset: Bools, or zeros and ones, shaped like `input` without its last axis. Where it is true, the
                state entering that step is zero in every layer. One direction only.
            lengths: `(B,)` whole numbers, on any device. The result is that of packing, and padding again
                with zeros.

        Returns:
            The output, and the last `(h, c)`.
        """
        out, (h, c) = _layers.run(Settings.of(self), self.all_weights, input, hx, reset, lengths)
        return out, (h, c)


class GRU(_Recurrent):
    """`torch.nn.GRU`, with its arguments and state dict, plus `reset` and `lengths`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("GRU", *args, **kwargs)
        if self.proj_size:
            raise ValueError(f"proj_size is for the LSTM only, got {self.proj_size}")

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        reset: TensorLike | None = None,
        lengths: TensorLike | None = None,
    ) -> tuple[Any, Tensor]:
        """Run the sequence, as `LSTM.forward` does. It gives the output and the last state."""
        out, h = _layers.run(Settings.of(self), self.all_weights, input, hx, reset, lengths)
        return out, h

"""Moves a model's recurrent layers between torch.nn's kernels and ours, by changing their classes."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from . import _layers
from ._settings import Settings
from .cells import GRUCell, LSTMCell
from .modules import GRU, LSTM

_Model = TypeVar("_Model", bound=nn.Module)


def _forward(self: nn.RNNBase, input: Any, hx: Any = None, *, reset: Any = None, lengths: Any = None) -> Any:
    """Run the sequence, as `nearops.rnn.LSTM.forward` does."""
    out, last = _layers.run(Settings.of(self), self.all_weights, input, hx, reset, lengths)
    return out, (last[0], last[1]) if self.mode == "LSTM" else last  # spelled out, for torch.fx


class AcceleratedLSTM(nn.LSTM):
    """What `accelerate` makes of a `torch.nn.LSTM`."""

    forward = _forward


class AcceleratedGRU(nn.GRU):
    """What `accelerate` makes of a `torch.nn.GRU`."""

    forward = _forward


_OURS: dict[type, type] = {
    nn.LSTM: AcceleratedLSTM,
    nn.GRU: AcceleratedGRU,
    nn.LSTMCell: LSTMCell,
    nn.GRUCell: GRUCell,
}
_TORCHS: dict[type, type] = {LSTM: nn.LSTM, GRU: nn.GRU} | {ours: theirs for theirs, ours in _OURS.items()}


@functools.cache
def _accelerated(kind: type) -> type:
    """Give the class that stands for `kind`. A subclass gets ours between itself and torch's."""
    ours = next((ours for theirs, ours in _OURS.items() if issubclass(kind, theirs)), None)
    if ours is None or issubclass(kind, ours):
        return kind
    if kind in _OURS:
        return ours

    def reduce(self: nn.Module, _: int) -> tuple[Any, ...]:  # pickle cannot find this class by its name
        return _new_accelerated, (kind,), self.__getstate__()

    joined = type(kind.__name__, (kind, ours), {"__module__": kind.__module__, "__reduce_ex__": reduce})
    _TORCHS[joined] = kind
    return joined


def _new_accelerated(kind: type) -> Any:
    return object.__new__(_accelerated(kind))


def _swap(model: nn.Module, replacement: Callable[[type], type]) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        if not isinstance(module, (nn.RNNBase, nn.RNNCellBase)):
            continue
        kind = type(module)
        if parametrize.is_parametrized(
            module
        ):  # whose class is a layer over the real one, and must stay on top
            module.__class__ = type(kind.__name__, (replacement(kind.__bases__[0]),), dict(vars(kind)))
        else:
            module.__class__ = replacement(kind)


def accelerate(model: _Model) -> _Model:
    """Make every `torch.nn.LSTM`, `GRU`, `LSTMCell` and `GRUCell` in a model run our kernels, in place.

    Each stays an instance of its class, with the same parameters and hooks. A subclass keeps its own
    methods, and reaches our kernels through `super().forward`. The sequence modules now take `reset` and
    `lengths` too.

    Returns:
        The model.
    """
    _swap(model, _accelerated)
    return model


def restore(model: _Model) -> _Model:
    """Undo `accelerate`, and turn our own `LSTM`, `GRU` and their cells into torch.nn's too, in place.

    `torch.jit.script` and `quantize_dynamic` need this. A subclass of one of our modules stays as it is.

    Returns:
        The model.
    """
    _swap(model, lambda kind: _TORCHS.get(kind, kind))
    for module in model.modules():
        if isinstance(module, (nn.LSTM, nn.GRU)):
            module.flatten_parameters()
    return model

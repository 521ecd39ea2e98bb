"""Fused GRU and LSTM cells, and whole sequences."""

from ._runtime.library import build_info, force_path, general_kernels, trace_kernels
from .cells import GRUCell, LSTMCell
from .functional import GRUFused, LSTMFused, gru_cell, lstm_cell
from .modules import GRU, LSTM

__version__ = build_info().version
__all__ = [
    "GRU",
    "LSTM",
    "GRUCell",
    "GRUFused",
    "LSTMCell",
    "LSTMFused",
    "build_info",
    "force_path",
    "general_kernels",
    "gru_cell",
    "lstm_cell",
    "trace_kernels",
]

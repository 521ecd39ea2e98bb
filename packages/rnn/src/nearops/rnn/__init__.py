"""Fused GRU and LSTM cells, and whole sequences."""

from ._runtime.library import build_info, force_path, general_kernels, library_path, trace_kernels
from .cells import GRUCell, LSTMCell
from .functional import GRUFused, LSTMFused, gru_cell, lstm_cell
from .layer_norm import LayerNormGRUCell, LayerNormLSTMCell, layer_norm_gru_cell, layer_norm_lstm_cell
from .modules import GRU, LSTM
from .swapping import accelerate, restore

__version__ = build_info().version
__all__ = [
    "GRU",
    "LSTM",
    "GRUCell",
    "GRUFused",
    "LSTMCell",
    "LSTMFused",
    "LayerNormGRUCell",
    "LayerNormLSTMCell",
    "accelerate",
    "build_info",
    "force_path",
    "general_kernels",
    "gru_cell",
    "layer_norm_gru_cell",
    "layer_norm_lstm_cell",
    "library_path",
    "lstm_cell",
    "restore",
    "trace_kernels",
]

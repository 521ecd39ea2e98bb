"""Sliding-window attention on lines, images and volumes."""

from ._runtime.library import build_info, force_path, general_kernels, library_path, trace_kernels
from .functional import f_similar, f_weighting, local_attention, merge_attention, window_scores, window_sum
from .modules import LocalAttention, TorchLocalAttention, WindowAttention

__version__ = build_info().version
__all__ = [
    "LocalAttention",
    "TorchLocalAttention",
    "WindowAttention",
    "build_info",
    "f_similar",
    "f_weighting",
    "force_path",
    "general_kernels",
    "library_path",
    "local_attention",
    "merge_attention",
    "trace_kernels",
    "window_scores",
    "window_sum",
]

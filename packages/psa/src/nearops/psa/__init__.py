"""PSANet's point-wise spatial attention."""

from ._runtime.library import build_info, force_path, general_kernels, library_path, trace_kernels
from .functional import psa_attention, psa_mask, psa_softmax
from .modules import PSA, PSAMask

__version__ = build_info().version
__all__ = [
    "PSA",
    "PSAMask",
    "build_info",
    "force_path",
    "general_kernels",
    "library_path",
    "psa_attention",
    "psa_mask",
    "psa_softmax",
    "trace_kernels",
]

"""LR-Net's local relation operator and layer."""

from ._runtime.library import build_info, force_path, general_kernels, library_path, trace_kernels
from .functional import local_relation
from .modules import LocalRelation

__version__ = build_info().version
__all__ = [
    "LocalRelation",
    "build_info",
    "force_path",
    "general_kernels",
    "library_path",
    "local_relation",
    "trace_kernels",
]

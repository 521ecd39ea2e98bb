"""The path by which programs and pickles of version 0.1 find these functions."""

from .functional import grouping, subtraction
from .originals import aggregation, interpolation, interpolation2, interpolation_v2, queryandgroup

__all__ = [
    "aggregation",
    "grouping",
    "interpolation",
    "interpolation2",
    "interpolation_v2",
    "queryandgroup",
    "subtraction",
]

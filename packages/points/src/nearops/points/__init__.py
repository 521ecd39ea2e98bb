"""Attention, sampling and neighbour search on point clouds."""

from . import attention, attention_steps, neighbors, search  # noqa: F401
from ._runtime.library import build_info, force_path, general_kernels, library_path, trace_kernels
from .edges import Edges
from .functional import (
    edge_attention,
    edge_dot,
    edge_softmax,
    edge_sum,
    farthest_point_sample,
    grouping,
    knn,
    subtraction,
)
from .originals import (
    Divide2Patch,
    aggregation,
    attention_step1,
    attention_step1_v2,
    attention_step2,
    attention_step2_v2,
    attention_step2_with_rel_pos_value,
    attention_step2_with_rel_pos_value_v2,
    dot_prod_with_idx,
    dot_prod_with_idx_v2,
    dot_prod_with_idx_v3,
    furthestsampling,
    interpolation,
    interpolation2,
    interpolation_v2,
    knnquery,
    queryandgroup,
)

__version__ = build_info().version
__all__ = [
    "Divide2Patch",
    "Edges",
    "aggregation",
    "attention_step1",
    "attention_step1_v2",
    "attention_step2",
    "attention_step2_v2",
    "attention_step2_with_rel_pos_value",
    "attention_step2_with_rel_pos_value_v2",
    "build_info",
    "dot_prod_with_idx",
    "dot_prod_with_idx_v2",
    "dot_prod_with_idx_v3",
    "edge_attention",
    "edge_dot",
    "edge_softmax",
    "edge_sum",
    "farthest_point_sample",
    "force_path",
    "furthestsampling",
    "general_kernels",
    "grouping",
    "interpolation",
    "interpolation2",
    "interpolation_v2",
    "knn",
    "knnquery",
    "library_path",
    "queryandgroup",
    "subtraction",
    "trace_kernels",
]

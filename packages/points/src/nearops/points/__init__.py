"""Attention, sampling and neighbour search on point clouds."""

from ._runtime.library import build_info, general_kernels, trace_kernels
from .attention import edge_attention, edge_dot, edge_softmax, edge_sum
from .attention_steps import (
    attention_step1,
    attention_step1_v2,
    attention_step2,
    attention_step2_v2,
    attention_step2_with_rel_pos_value,
    attention_step2_with_rel_pos_value_v2,
    dot_prod_with_idx,
    dot_prod_with_idx_v2,
    dot_prod_with_idx_v3,
)
from .edges import Edges
from .neighbors import (
    aggregation,
    grouping,
    interpolation,
    interpolation2,
    interpolation_v2,
    queryandgroup,
    subtraction,
)
from .search import Divide2Patch, farthest_point_sample, furthestsampling, knn, knnquery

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
    "furthestsampling",
    "general_kernels",
    "grouping",
    "interpolation",
    "interpolation2",
    "interpolation_v2",
    "knn",
    "knnquery",
    "queryandgroup",
    "subtraction",
    "trace_kernels",
]

"""Attention, sampling and neighbour search on point clouds."""

from . import attention, attention_steps, neighbors, search  # noqa: F401
from ._runtime.library import build_info, force_path, general_kernels, library_path, trace_kernels
from .cells import pool, voxelize
from .clouds import ball_query, chamfer_distance, farthest_point_sample, knn, offsets
from .edges import Edges
from .functional import (
    edge_attention,
    edge_dot,
    edge_softmax,
    edge_sum,
    gather_columns,
    grouping,
    subtraction,
    weighted_sum,
)
from .layers import GroupedVectorAttention, PointTransformerLayer, StratifiedAttention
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
from .stratified import stratified_edges

__version__ = build_info().version
__all__ = [
    "Divide2Patch",
    "Edges",
    "GroupedVectorAttention",
    "PointTransformerLayer",
    "StratifiedAttention",
    "aggregation",
    "attention_step1",
    "attention_step1_v2",
    "attention_step2",
    "attention_step2_v2",
    "attention_step2_with_rel_pos_value",
    "attention_step2_with_rel_pos_value_v2",
    "ball_query",
    "build_info",
    "chamfer_distance",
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
    "gather_columns",
    "general_kernels",
    "grouping",
    "interpolation",
    "interpolation2",
    "interpolation_v2",
    "knn",
    "knnquery",
    "library_path",
    "offsets",
    "pool",
    "queryandgroup",
    "stratified_edges",
    "subtraction",
    "trace_kernels",
    "voxelize",
    "weighted_sum",
]

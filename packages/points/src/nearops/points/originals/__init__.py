"""The functions that exist for their names in pointops2. Under autocast they work in float32, as those do."""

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
from .neighbors import aggregation, interpolation, interpolation2, interpolation_v2, queryandgroup
from .search import Divide2Patch, furthestsampling, knnquery

__all__ = [
    "Divide2Patch",
    "aggregation",
    "attention_step1",
    "attention_step1_v2",
    "attention_step2",
    "attention_step2_v2",
    "attention_step2_with_rel_pos_value",
    "attention_step2_with_rel_pos_value_v2",
    "dot_prod_with_idx",
    "dot_prod_with_idx_v2",
    "dot_prod_with_idx_v3",
    "furthestsampling",
    "interpolation",
    "interpolation2",
    "interpolation_v2",
    "knnquery",
    "queryandgroup",
]

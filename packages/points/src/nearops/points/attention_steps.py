"""The path by which programs and pickles of version 0.1 find these functions."""

from .originals import (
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

__all__ = [
    "attention_step1",
    "attention_step1_v2",
    "attention_step2",
    "attention_step2_v2",
    "attention_step2_with_rel_pos_value",
    "attention_step2_with_rel_pos_value_v2",
    "dot_prod_with_idx",
    "dot_prod_with_idx_v2",
    "dot_prod_with_idx_v3",
]

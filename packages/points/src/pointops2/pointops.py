"""The functions of pointops2, which are those of `nearops.points`."""

from nearops.points import Divide2Patch, aggregation, attention_step1, attention_step1_v2, attention_step2, attention_step2_v2, attention_step2_with_rel_pos_value, attention_step2_with_rel_pos_value_v2, dot_prod_with_idx, dot_prod_with_idx_v2, dot_prod_with_idx_v3, furthestsampling, grouping, interpolation, interpolation2, interpolation_v2, knnquery, queryandgroup, subtraction

__all__ = ['Divide2Patch', 'aggregation', 'attention_step1', 'attention_step1_v2', 'attention_step2', 'attention_step2_v2', 'attention_step2_with_rel_pos_value', 'attention_step2_with_rel_pos_value_v2', 'dot_prod_with_idx', 'dot_prod_with_idx_v2', 'dot_prod_with_idx_v3', 'furthestsampling', 'grouping', 'interpolation', 'interpolation2', 'interpolation_v2', 'knnquery', 'queryandgroup', 'subtraction']

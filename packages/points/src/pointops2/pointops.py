"""The functions and classes of pointops2. Under autocast they give float32, as the original does."""

from nearops.points import functional
from nearops.points.originals import (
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
from nearops.points.originals._precision import float32_under_autocast

__all__ = [
    "Aggregation",
    "AttentionStep1",
    "AttentionStep1_v2",
    "AttentionStep2",
    "AttentionStep2WithRelPosValue",
    "AttentionStep2WithRelPosValue_v2",
    "AttentionStep2_v2",
    "Divide2Patch",
    "DotProdWithIdx",
    "DotProdWithIdx_v2",
    "DotProdWithIdx_v3",
    "FurthestSampling",
    "Grouping",
    "Interpolation",
    "KNNQuery",
    "Subtraction",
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
    "grouping",
    "interpolation",
    "interpolation2",
    "interpolation_v2",
    "knnquery",
    "queryandgroup",
    "subtraction",
]

grouping = float32_under_autocast(functional.grouping)
subtraction = float32_under_autocast(functional.subtraction)
grouping.__module__ = subtraction.__module__ = __name__  # where pickle looks for them

# The original's autograd Functions, of which programs use `apply` alone.


class FurthestSampling:
    """`apply` is `furthestsampling`."""

    apply = staticmethod(furthestsampling)


class KNNQuery:
    """`apply` is `knnquery`."""

    apply = staticmethod(knnquery)


class Grouping:
    """`apply` is `grouping`."""

    apply = staticmethod(grouping)


class AttentionStep1:
    """`apply` is `attention_step1`."""

    apply = staticmethod(attention_step1)


class AttentionStep1_v2:
    """`apply` is `attention_step1_v2`."""

    apply = staticmethod(attention_step1_v2)


class AttentionStep2:
    """`apply` is `attention_step2`."""

    apply = staticmethod(attention_step2)


class AttentionStep2_v2:
    """`apply` is `attention_step2_v2`."""

    apply = staticmethod(attention_step2_v2)


class DotProdWithIdx:
    """`apply` is `dot_prod_with_idx`."""

    apply = staticmethod(dot_prod_with_idx)


class DotProdWithIdx_v2:
    """`apply` is `dot_prod_with_idx_v2`."""

    apply = staticmethod(dot_prod_with_idx_v2)


class DotProdWithIdx_v3:
    """`apply` is `dot_prod_with_idx_v3`."""

    apply = staticmethod(dot_prod_with_idx_v3)


class AttentionStep2WithRelPosValue:
    """`apply` is `attention_step2_with_rel_pos_value`."""

    apply = staticmethod(attention_step2_with_rel_pos_value)


class AttentionStep2WithRelPosValue_v2:
    """`apply` is `attention_step2_with_rel_pos_value_v2`."""

    apply = staticmethod(attention_step2_with_rel_pos_value_v2)


class Subtraction:
    """`apply` is `subtraction`."""

    apply = staticmethod(subtraction)


class Aggregation:
    """`apply` is `aggregation`."""

    apply = staticmethod(aggregation)


class Interpolation:
    """`apply` is `interpolation2`."""

    apply = staticmethod(interpolation2)

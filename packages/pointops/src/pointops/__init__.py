"""nearops's stand-in for Pointcept's pointops. Clouds are concatenated, and offsets hold their ends."""

import torch

from .features import (
    aggregation,
    attention_fusion_step,
    attention_relation_step,
    ball_query_and_group,
    grouping,
    grouping2,
    interpolation,
    interpolation2,
    knn_query_and_group,
    query_and_group,
    subtraction,
)
from .query import (
    ball_query,
    batch2offset,
    farthest_point_sampling,
    knn_query,
    offset2batch,
    random_ball_query,
)

__all__ = [
    "aggregation",
    "attention_fusion_step",
    "attention_relation_step",
    "ball_query",
    "ball_query_and_group",
    "batch2offset",
    "farthest_point_sampling",
    "grouping",
    "grouping2",
    "interpolation",
    "interpolation2",
    "knn_query",
    "knn_query_and_group",
    "offset2batch",
    "query_and_group",
    "random_ball_query",
    "subtraction",
]

for _name in __all__:
    torch.fx.wrap(_name)

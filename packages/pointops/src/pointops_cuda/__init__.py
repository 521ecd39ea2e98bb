"""nearops's stand-in for Point Transformer's extension: ten of the raw functions of `pointops2_cuda`."""

import _nearops_pointops  # noqa: F401  (it says what to install)
from pointops2_cuda import (
    aggregation_backward_cuda,
    aggregation_forward_cuda,
    furthestsampling_cuda,
    grouping_backward_cuda,
    grouping_forward_cuda,
    interpolation_backward_cuda,
    interpolation_forward_cuda,
    knnquery_cuda,
    subtraction_backward_cuda,
    subtraction_forward_cuda,
)

__all__ = [
    "aggregation_backward_cuda",
    "aggregation_forward_cuda",
    "furthestsampling_cuda",
    "grouping_backward_cuda",
    "grouping_forward_cuda",
    "interpolation_backward_cuda",
    "interpolation_forward_cuda",
    "knnquery_cuda",
    "subtraction_backward_cuda",
    "subtraction_forward_cuda",
]

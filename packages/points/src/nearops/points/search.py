"""The path by which programs and pickles of version 0.1 find these functions."""

from .clouds import farthest_point_sample, knn
from .originals import Divide2Patch, furthestsampling, knnquery

__all__ = ["Divide2Patch", "farthest_point_sample", "furthestsampling", "knn", "knnquery"]

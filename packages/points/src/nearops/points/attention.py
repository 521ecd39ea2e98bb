"""The path by which programs and pickles of version 0.1 find these functions."""

from .functional import edge_attention, edge_dot, edge_softmax, edge_sum

__all__ = ["edge_attention", "edge_dot", "edge_softmax", "edge_sum"]

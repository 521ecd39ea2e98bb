"""nearops's stand-in for KNN_CUDA."""

import torch
from torch import Tensor, nn

from _nearops_pointops import points, require_shape

__version__ = "0.2"
__all__ = ["KNN", "knn"]


def _search(ref: Tensor, query: Tensor, k: int, coordinates_last: bool) -> tuple[Tensor, Tensor]:
    for name, value, count in (("ref", ref, "N"), ("query", query, "M")):
        require_shape(name, value, "B", *((count, "D") if coordinates_last else ("D", count)))
    own, others = (x.float() if coordinates_last else x.float().transpose(1, 2) for x in (ref, query))
    if k > own.shape[1]:
        raise ValueError(f"k must be at most the number of points in ref, {own.shape[1]}, got {k}")
    index, distance = points.knn(own, own if query is ref else others, k)
    if not coordinates_last:
        index, distance = (x.transpose(1, 2).contiguous() for x in (index, distance))
    return distance, index.long()


def knn(ref: Tensor, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Give `(D, M)` queries the distances and int64 indices, both `(k, M)`, of the nearest of `(D, N)`."""
    require_shape("ref", ref, "D", "N")
    require_shape("query", query, "D", "M")
    distance, index = _search(ref[None], query[None], k, False)
    return distance[0], index[0]


torch.fx.wrap("_search")
torch.fx.wrap("knn")


class KNN(nn.Module):
    """`knn` on batches. `transpose_mode` swaps the last two axes of the inputs and of the results."""

    def __init__(self, k: int, transpose_mode: bool = False) -> None:
        super().__init__()
        self.k, self._t = k, transpose_mode

    def forward(self, ref: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        """Give the distances and the indices, nearest first."""
        distance, index = _search(ref, query, self.k, self._t)
        return distance, index

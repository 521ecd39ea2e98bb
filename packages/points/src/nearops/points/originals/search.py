"""The sampling and neighbour search of pointops2."""

from torch import Tensor

from .._checks import Inspection
from .._runtime import checks
from .._runtime.checks import Int, TensorLike
from .._runtime.recording import leaf
from .._search import padded_knn
from ..clouds import farthest_point_sample

furthestsampling = farthest_point_sample


@leaf
def knnquery(
    nsample: Int,
    xyz: Tensor,
    new_xyz: Tensor | None,
    offset: TensorLike,
    new_offset: TensorLike,
    *,
    check: bool = True,
) -> tuple[Tensor, Tensor]:
    """Do `knn`, padding a short cloud with its first index and 1e5. `new_xyz=None` means `xyz`."""
    index, squared = padded_knn(nsample, xyz, new_xyz, offset, new_offset, check)
    return index, squared.sqrt()


@leaf
def Divide2Patch(
    nsample: Int,
    xyz: Tensor,
    offset: TensorLike,
    return_offset: bool = False,
    anchor_scale: Int | None = None,
    *,
    num_samples: Int | None = None,
    check: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """Sample `n // (anchor_scale or nsample)` anchors from each cloud, and give their `knnquery` indices.

    With `return_offset`, it also gives each cloud's end among the anchors. `num_samples` is their total.
    """
    scale = (
        checks.integer("anchor_scale", anchor_scale) if anchor_scale else checks.integer("nsample", nsample)
    )
    checks.tensor("xyz", xyz)
    offset = Inspection("xyz", xyz, enabled=False).ends("offset", offset, None)
    new_offset = (offset.diff(prepend=offset.new_zeros(1)) // scale).cumsum(0).int()
    anchors = farthest_point_sample(xyz, offset, new_offset, num_samples=num_samples, check=check)
    index = padded_knn(nsample, xyz, xyz[anchors], offset, new_offset, check=False)[0]
    return (index, new_offset) if checks.flag("return_offset", return_offset) else index

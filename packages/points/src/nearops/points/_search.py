"""Brings clouds into the one form that the kernels take: concatenated, with three coordinates or more."""

import dataclasses

import torch
from torch import Tensor
from torch.nn import functional as F

from . import _checks, _ops
from ._checks import Inspection
from ._runtime import checks
from ._runtime.checks import Int, TensorLike
from ._runtime.recording import is_recording


@dataclasses.dataclass
class Clouds:
    """One cloud, concatenated clouds, or a batch."""

    coordinates: Tensor
    """`(N, D)` or `(B, N, D)`."""
    offset: Tensor | None

    @classmethod
    def take(
        cls, given: Inspection, name: str, xyz: Tensor, offset_name: str, offset: TensorLike | None
    ) -> "Clouds":
        """Take `(N, D)` points with or without their offset, or a `(B, N, D)` batch."""
        xyz = given.coordinates(name, xyz)
        if offset is not None and xyz.dim() == 3:
            raise ValueError(f"{offset_name} must be None, since {name} is a batch: {tuple(xyz.shape)}")
        return cls(xyz, None if offset is None else given.ends(offset_name, offset, xyz.shape[0]))

    @property
    def is_batch(self) -> bool:
        """Whether the caller gave `(B, N, D)`."""
        return self.coordinates.dim() == 3

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the caller's points, without the coordinates."""
        return tuple(self.coordinates.shape[:-1])

    @property
    def xyz(self) -> Tensor:
        """The points, concatenated."""
        return self.coordinates.flatten(0, 1) if self.is_batch else self.coordinates

    @property
    def ends(self) -> Tensor | None:
        """Where each cloud ends among those. None for one cloud."""
        return (
            equal_ends(self.shape[0], self.shape[1], self.coordinates.device)
            if self.is_batch
            else self.offset
        )

    def bounds(self) -> Tensor:
        """Give where each cloud begins, and where the last one ends, in int64."""
        ends = self.ends
        if ends is None:
            return torch.arange(2, device=self.coordinates.device) * self.shape[0]
        return F.pad(ends.long(), (1, 0))

    def for_kernels(self, dtype: torch.dtype, batched: bool = False) -> Tensor:
        """Give the points with zeros for missing coordinates, which changes no distance."""
        xyz = checks.cast_to((self.coordinates if batched else self.xyz).detach(), dtype)
        return xyz if xyz.shape[-1] >= 3 else F.pad(xyz, (0, 3 - xyz.shape[-1]))

    def within_clouds(self, index: Tensor) -> Tensor:
        """Count a batch's `(B, M, k)` indices from each cloud's first point. Padding stays -1."""
        if _is_plainly_many(self.shape[1]):
            return index.fmod(self.shape[1])
        firsts = torch.arange(self.shape[0], dtype=index.dtype, device=index.device) * self.shape[1]
        return (index - firsts[:, None, None]).clamp(min=-1)


def _is_plainly_many(size: int) -> bool:
    """Tell whether a form with fewer launches may rely on a size above 1, which a recorded graph may not."""
    return not is_recording() and size > 1


def equal_ends(clouds: int, size: int, device: torch.device) -> Tensor:
    """Give the ends of clouds of one size."""
    if _is_plainly_many(size):
        return torch.arange(size, (clouds + 1) * size, size, device=device)
    return torch.arange(1, clouds + 1, device=device) * size


@dataclasses.dataclass
class Search:
    """Points, and queries that look among them, cloud by cloud."""

    given: Inspection
    """It has still to be finished."""
    points: Clouds
    queries: Clouds

    @classmethod
    def take(
        cls,
        xyz: Tensor,
        query: Tensor,
        offset: TensorLike | None,
        query_offset: TensorLike | None,
        check: bool,
        names: tuple[str, str, str, str] = ("xyz", "query_xyz", "offset", "query_offset"),
    ) -> "Search":
        """Take the arguments, which the caller knows by `names`."""
        checks.tensor(names[0], xyz)
        given = Inspection(names[0], xyz, check)
        points = Clouds.take(given, names[0], xyz, names[2], offset)
        if query is xyz and (query_offset is None or query_offset is offset):
            return cls(given, points, points)
        queries = Clouds.take(given, names[1], query, names[3], query_offset)
        if (offset is None) != (query_offset is None):
            raise ValueError(f"{names[2]} and {names[3]} must both be given or both be None")
        if points.offset is not None and queries.offset is not None:
            given.same_clouds(names[3], queries.offset, points.offset.shape[0])
        return cls(given, points, queries)

    def operands(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """Give the first arguments of each operator that searches."""
        points, queries = self.points, self.queries
        dtype = torch.promote_types(points.coordinates.dtype, queries.coordinates.dtype)
        batched = points.is_batch and not is_recording()  # spares two launches, but has no ONNX form
        xyz = points.for_kernels(dtype, batched)
        query = xyz if queries.coordinates is points.coordinates else queries.for_kernels(dtype, batched)
        return (xyz, query, None, None) if batched else (xyz, query, points.ends, queries.ends)

    def as_given(self, index: Tensor, squared: Tensor) -> tuple[Tensor, Tensor]:
        """Lay an operator's results out as the queries came."""
        if not self.queries.is_batch:
            return index, squared
        shape = *self.queries.shape, index.shape[1]
        return self.points.within_clouds(index.view(shape)), squared.view(shape)


def padded_knn(
    nsample: Int, xyz: Tensor, new_xyz: Tensor | None, offset: TensorLike, new_offset: TensorLike, check: bool
) -> tuple[Tensor, Tensor]:
    """Do `knnquery`, with squared distances."""
    count = _checks.count("nsample", nsample, least=1)
    checks.tensor("xyz", xyz, ("N", "3"))
    query = xyz if new_xyz is None else new_xyz
    search = Search.take(xyz, query, offset, new_offset, check, ("xyz", "new_xyz", "offset", "new_offset"))
    search.given.finish()
    index, squared = _ops.knn(*search.operands(), count)
    # A short cloud is all there in the row, so its first index is the row's least. An empty one keeps -1.
    missing = index < 0
    first = torch.where(missing, index[:, :1], index).amin(1, keepdim=True)
    return torch.where(missing, first, index), squared.masked_fill(missing, 1e10)

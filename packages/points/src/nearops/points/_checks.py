"""Checks of indices, offsets and coordinates, whose values are on the device."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._runtime import checks
from ._runtime.checks import Int, TensorLike
from ._runtime.operators import Operator
from ._runtime.recording import read_size

FEATURES = ("N", "heads", "d")
WIDE = torch.float32, torch.float64
MOST_POINTS = 2**31 - 257
_MAY_WAIT = os.environ.get("NEAROPS_CHECK") != "0"
_NO_LIMIT = 2**63 - 1
FINITE, WITHIN, RISING, ENDS, OFFSETS = range(5)
"""The rules of csrc/problems/faults.h."""

_breaks = Operator("faults", fake=lambda call: call.first.new_empty((), dtype=torch.bool))

_Test = tuple[Tensor, tuple[int, int, int] | None, Callable[[], Exception]]
"""Values with their rule and its bounds, or else truth values of which none may be true. Then the error."""


def _any_fails(tests: list[_Test]) -> Tensor:
    values = [value for value, rule, _ in tests if rule]
    rules = [number for _, rule, _ in tests if rule for number in rule]
    verdicts: list[Tensor] = [_breaks(values[0], values[1:], rules)] if values else []
    verdicts += [wrong.any() for wrong, rule, _ in tests if not rule]
    return functools.reduce(torch.logical_or, verdicts)


def count(name: str, value: Int, least: int = 0) -> int:
    """Take a number of points."""
    return checks.size(name, value, least, MOST_POINTS)


def length(name: str, value: Any) -> float:
    """Take a radius, or the size of a cell."""
    number = checks.number(name, value)
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {number}")
    return number


class Inspection:
    """Takes a function's arguments, and tests all their values with one wait for the device.

    Args:
        name: The argument that sets the device.
        anchor: Its tensor.
        enabled: Whether to test values at all.
    """

    def __init__(self, name: str, anchor: Tensor, enabled: bool) -> None:
        self.like = name, anchor
        self.enabled = checks.flag("check", enabled) and _MAY_WAIT and checks.can_read_values(anchor)
        self._tests: list[_Test] = []

    def fail_if(self, wrong: Tensor, error: Callable[[], Exception]) -> None:
        """Have `finish` raise if any element of `wrong` is true."""
        self._tests.append((wrong, None, error))

    def require(
        self, value: Tensor, rule: int, error: Callable[[], Exception], least: int = 0, most: int = _NO_LIMIT
    ) -> None:
        """Have `finish` raise if `value` breaks a rule."""
        self._tests.append((value, (rule, least, most), error))

    def finish(self, question: Tensor | None = None) -> int | None:
        """Raise the first fault. The same wait answers `question`, a count that is not negative."""
        if not self.enabled:
            return None
        if not self._tests:
            return None if question is None else int(question)
        failed = _any_fails(self._tests)
        answer = -int(failed) if question is None else int(question.masked_fill(failed, -1))
        if answer < 0:
            raise next(test[2]() for test in self._tests if _any_fails([test]))
        return answer

    def finish_with_size(self, size: Tensor, name: str, promised: Int | None) -> int:
        """Do `finish`, and give an output's size. That takes a wait, unless the caller has `promised` it."""
        found = self.finish(size)
        if promised is None:
            return read_size(size) if found is None else found
        promised = checks.size(name, promised, 0)
        if found is not None and found != promised:
            raise ValueError(f"{name} must be {found} for this input, got {promised}")
        return promised

    def integers(self, name: str, value: TensorLike, axes: tuple[str, ...] | None) -> Tensor:
        """Take a tensor of int32 or int64, or integers in an array or a list."""
        if not isinstance(value, Tensor):
            value = checks.as_tensor(name, value, self.like[1].device)
        checks.tensor(name, value, axes)
        if value.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be int32 or int64, got {value.dtype}")
        checks.same_device(name, value, *self.like)
        return value

    def index(
        self,
        name: str,
        value: TensorLike,
        axes: tuple[str, ...] | None,
        limit: int | None,
        count: int | None = None,
        least: int = 0,
    ) -> Tensor:
        """Take indices below `limit`, with `count` along their first axis."""
        value = self.integers(name, value, axes)
        if axes is not None and count is not None and value.shape[0] != count:
            raise ValueError(f"{name} must have {axes[0]} = {count} entries, got {value.shape[0]}")
        if self.enabled:
            self.require(
                value,
                WITHIN,
                lambda: IndexError(
                    f"{name} must be in [{least}, {'inf' if limit is None else limit}),"
                    f" got {int(value.min())} to {int(value.max())}"
                ),
                least,
                _NO_LIMIT if limit is None else min(limit, MOST_POINTS) - 1,
            )
        return value

    def table_index(self, name: str, value: TensorLike, length: int, edges: int) -> Tensor:
        """Take a table row for each edge and axis."""
        value = self.index(name, value, ("M", "3"), length, edges)
        checks.shape(name, value, (edges, 3), "an index per edge and axis")
        return value

    def same_clouds(self, name: str, value: Tensor, clouds: int) -> None:
        """Check that a tensor has an entry for each cloud."""
        if value.shape[0] != clouds:
            self.finish()  # a fault in the offset that gave `clouds` would be the real one
            raise ValueError(
                f"{name} must have an entry for each of the {clouds} clouds, got {value.shape[0]}"
            )

    def ends(self, name: str, value: TensorLike, total: int | None, clouds: int | None = None) -> Tensor:
        """Take the end of each cloud among `total` points."""
        value = self.integers(name, value, ("clouds",))
        if clouds is not None:
            self.same_clouds(name, value, clouds)
        if self.enabled:
            goal = "" if total is None else f" up to {total}"
            self.require(
                value,
                RISING if total is None else ENDS,
                lambda: ValueError(
                    f"{name} must hold each cloud's end, rising{goal}{_mistake(value, total)};"
                    f" got {_sample(value)}"
                ),
                most=_NO_LIMIT if total is None else total,
            )
        return value

    def offsets(self, name: str, value: TensorLike, edges: int, queries: int | None = None) -> Tensor:
        """Take where each query's edges begin, and where the last one's end."""
        value = self.integers(name, value, ("N + 1",))
        if value.shape[0] == 0 or (queries is not None and value.shape[0] != queries + 1):
            wanted = "" if queries is None else f" = {queries + 1}"
            raise ValueError(f"{name} must have N + 1{wanted} entries, got {value.shape[0]}")
        if self.enabled:
            self.require(
                value,
                OFFSETS,
                lambda: ValueError(
                    f"{name} must rise from 0 to the number of edges, {edges}, got {_sample(value)}"
                ),
                most=edges,
            )
        return value

    def coordinates(self, name: str, value: Tensor) -> Tensor:
        """Take finite points, laid out as the first argument's are, and give them in float32 or better."""
        checks.floating(name, value, autocast=False)
        if value.dim() not in (2, 3) or value.shape[-1] == 0:
            raise ValueError(f"{name} must have shape (N, D) or (B, N, D), got {tuple(value.shape)}")
        first_name, first = self.like
        if value is not first:
            expected = *first.shape[:-2], value.shape[-2], first.shape[-1]
            checks.shape(name, value, expected, f"{first_name}'s clouds and coordinates")
            checks.same_device(name, value, first_name, first)
        value = wide(value)
        if self.enabled:
            self.require(
                value.detach(),
                FINITE,
                lambda: ValueError(
                    f"{name} must be finite, got {int((~value.isfinite()).sum())} NaN or infinite coordinates"
                ),
            )
        return value


def in_space(name: str, value: Tensor) -> Tensor:
    """Take concatenated points of three coordinates, without looking at their values."""
    checks.floating(name, value, ("N", "3"), autocast=False)
    checks.shape(name, value, (value.shape[0], 3), "three coordinates a point")
    return wide(value)


def _mistake(value: Tensor, total: int | None) -> str:
    """Tell what was given in place of the clouds' ends, if that shows."""
    if len(value) == 0 or (value < 0).any():
        return ""
    rises = bool((value.diff() >= 0).all())
    if len(value) == total and total > 1 and (rises or value.sum() != total):
        return ", not each point's cloud number (a cloud ends where those numbers pass its own)"
    if rises and value[0] == 0 and total is not None and value[-1] < total:
        return f", not its start (drop the leading 0, and append {total})"
    if value.sum() == total or (total is None and not rises):
        return ", not its count (use cumsum)"
    return ""


def _sample(value: Tensor) -> str:
    shown = [str(int(entry)) for entry in (value if len(value) <= 8 else torch.cat([value[:4], value[-4:]]))]
    return "[" + ", ".join(shown if len(value) <= 8 else [*shown[:4], "...", *shown[4:]]) + "]"


def wide(x: Tensor) -> Tensor:
    """Give a tensor in the dtype that the kernels over edges take."""
    return x if x.dtype in WIDE else x.float()


def neighbors(name: str, rows: Tensor, idx: TensorLike, check: bool, lists: int | None = None) -> Tensor:
    """Take lists of neighbours among `rows`, in which -1 is no neighbour."""
    given = Inspection(name, rows, check)
    index = given.index("idx", idx, ("m", "nsample"), rows.shape[0], lists, least=-1)
    given.finish()
    return index


def features(name: str, value: Tensor, like: tuple[str, Tensor], count: int | None = None) -> Tensor:
    """Take `(count, heads, d)` features with the heads and depth of `like`."""
    value = checks.floating(name, value, FEATURES, like)
    shape, other = value.shape, like[1].shape
    expected = shape[0] if count is None else count, other[1], other[2]
    if shape != expected:
        checks.shape(name, value, expected, f"a row per point, with {like[0]}'s heads and depth")
    return value


def per_edge(
    name: str, value: Tensor, like: tuple[str, Tensor], edges: int | None = None, widens: bool = True
) -> Tensor:
    """Take a number per edge and head, in any floating-point dtype."""
    checks.floating(name, value, ("M", "heads"), autocast=False)
    checks.same_device(name, value, *like)
    checks.shape(
        name,
        value,
        (value.shape[0] if edges is None else edges, like[1].shape[1]),
        "a number per edge and head",
    )
    if not widens and value.dtype == like[1].dtype:
        return value
    return checks.cast_to(value, checks.accumulator(like[1].dtype))


def table(
    name: str, value: Tensor, like: tuple[str, Tensor], length: int | None = None, widens: bool = True
) -> Tensor:
    """Take an `(L, heads, d, 3)` table, and give it as the kernels read it: `(3, L, heads, d)`."""
    checks.floating(name, value, ("L", "heads", "d", "3"), autocast=False)
    checks.same_device(name, value, *like)
    rows = value.shape[0] if length is None else length
    checks.shape(
        name,
        value,
        (rows, *like[1].shape[1:], 3),
        f"one length for all tables, and {like[0]}'s heads and depth",
    )
    value = checks.cast_to(value, checks.accumulator(like[1].dtype)) if widens else value
    return value.permute(3, 0, 1, 2).contiguous()

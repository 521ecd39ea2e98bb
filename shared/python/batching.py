"""The vmap rule of every operator."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .derivatives import Call

Batched: TypeAlias = Sequence[str] | Callable[[Call], Sequence[str]]


def rule(op: Callable[..., Any], call_type: Callable[..., Call], batched: Batched) -> Callable[..., Any]:
    """Fold the mapped axis into the operator's own batch axis where it has one, and loop otherwise."""

    def apply(info: Any, given_axes: Sequence[Any], *args: Any) -> Any:
        size = info.batch_size
        axes = [axis if isinstance(axis, int) else None for axis in given_axes]  # an int[] has a list of None
        call = call_type(*args)
        foldable = [call._fields.index(name) for name in (batched(call) if callable(batched) else batched)]
        if all(axis is None or i in foldable for i, axis in enumerate(axes)):
            result = op(*[_fold(x, axes[i], size) if i in foldable else x for i, x in enumerate(args)])
            outputs = [x.unflatten(0, (size, x.shape[0] // size)) for x in _as_tuple(result)]
        else:
            calls = [
                op(*[x if axis is None else x.select(axis, step) for x, axis in zip(args, axes, strict=True)])
                for step in range(size)
            ]
            result = calls[0]
            outputs = [torch.stack(parts) for parts in zip(*map(_as_tuple, calls), strict=True)]
        return (tuple(outputs), (0,) * len(outputs)) if isinstance(result, tuple) else (outputs[0], 0)

    return apply


def _fold(value: Tensor | None, axis: int | None, size: int) -> Tensor | None:
    if value is None:
        return None
    return (value.expand(size, *value.shape) if axis is None else value.movedim(axis, 0)).flatten(0, 1)


def _as_tuple(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)

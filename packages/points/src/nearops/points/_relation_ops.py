"""The registered operators of vector attention. csrc/problems/relation.h defines them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _ops
from ._edge_ops import Grads, avoids_atomics
from ._runtime.derivatives import Call, needs_of, pull_back_call
from ._runtime.operators import Operator, Saved

MOMENTS, GROUPED, PER_POINT, SHARED = range(4)
_AFFINE_ROWS, _NORM_ROWS = 4, 2


class Relation(NamedTuple):
    """The terms of a `(points, slots, channels)` tensor that is never stored."""

    affine: Tensor
    position: Tensor | None
    slots: Tensor | None
    key: Tensor | None
    query: Tensor | None
    norm: Tensor | None
    neighbors: Tensor


def _activations(call: Call) -> Tensor:
    x = call.affine[-1].expand(*call.index.shape, -1)
    x = x if call.key is None else x + _ops.gather(call.key, call.index)
    x = x if call.query is None else x - call.query[:, None]
    x = x if call.slots is None else x + call.slots
    x = x if call.position is None else x + call.position @ call.affine[:-1]
    y: Tensor = x if call.norm is None else (x * call.norm[0] + call.norm[1]).relu()
    return y


def _dot_composite(call: Call) -> Tensor:
    dots: Tensor = _activations(call) @ call.matrix.T
    return dots


def _sum_composite(call: Call) -> Tensor:
    y = _activations(call)
    if call.form == MOMENTS:
        y = y.flatten(0, 1).double()
        return torch.stack([y.sum(0), (y * y).sum(0)])
    if call.form == PER_POINT:
        sums: Tensor = (call.weights.transpose(1, 2) @ y).transpose(0, 1).contiguous()
        return sums
    weights: Tensor = call.weights[..., torch.arange(y.shape[2], device=y.device) % call.weights.shape[2]]
    return (y * weights).sum(1)


def _shapes(call: Call) -> dict[str, tuple[int, ...]]:
    """Give those of the backward operator's results."""
    (points, slots), channels = call.index.shape, call.affine.shape[1]
    groups = 1 if call.weights is None else call.weights.shape[2]
    return {
        "sums": (_AFFINE_ROWS + _NORM_ROWS + (groups if call.form == SHARED else 0), channels),
        "position": (points, slots, 3),
        "slots": (points, slots, channels),
        "key": (0 if call.key is None else call.key.shape[0], channels),
        "query": (points, channels),
        "weights": (points, slots, groups),
    }


def _backward_fake(call: Call) -> tuple[Tensor, ...]:
    needs = needs_of(call)
    return tuple(
        call.affine.new_empty(shape if needs.get(name, True) else 0) for name, shape in _shapes(call).items()
    )


def _backward_composite(call: Call) -> tuple[Tensor, ...]:
    def total(call: Call) -> Tensor:
        if call.form == SHARED:
            return torch.sum(_dot_composite(call) * call.weights)
        return torch.sum(_sum_composite(call).to(call.matrix.dtype) * call.matrix)

    needs, shapes = needs_of(call), _shapes(call)
    absent = [name for name, need in needs.items() if need and getattr(call, name) is None]
    call = call._replace(**{name: call.affine.new_zeros(shapes[name]) for name in absent})
    varied = {"affine": True, "norm": call.norm is not None, "matrix": call.form == SHARED, **needs}
    affine, norm, matrix, *others = pull_back_call(total, call, varied, [call.affine.new_ones(())])
    norm = torch.zeros_like(call.affine[:_NORM_ROWS]) if norm is None else norm
    sums = torch.cat([x for x in (affine, norm, matrix) if x is not None])
    return sums, *(call.affine.new_empty(0) if x is None else x for x in others)


def _grads(saved: Saved, weights: Tensor | None, matrix: Tensor, form: int) -> Grads:
    """Give the gradients of the terms, and then that of the one factor which is an input."""
    terms, needs = Relation(*saved.inputs[:-1]), saved.needs
    apart = needs.key and (matrix.is_cpu or avoids_atomics(matrix))
    wanted = (
        needs.position,
        needs.slots or apart,
        needs.key and not apart,
        needs.query,
        form != SHARED and needs[-1],
    )
    sums, position, slots, key, query, by_weights = relation_backward(*terms, weights, matrix, form, *wanted)
    if apart:
        assert terms.key is not None
        key = _ops.scatter(slots, terms.neighbors, terms.key.shape[0])
    affine, norm, by_matrix = sums.tensor_split([_AFFINE_ROWS, _AFFINE_ROWS + _NORM_ROWS])
    return affine, position, slots, key, query, norm, None, by_matrix if form == SHARED else by_weights


def _sum_fake(call: Call) -> Any:
    points, channels = call.index.shape[0], call.affine.shape[1]
    if call.form == MOMENTS:
        return call.affine.new_empty(2, channels, dtype=torch.float64)
    return call.affine.new_empty(*call.weights.shape[2:] if call.form == PER_POINT else (), points, channels)


def _flops(call: Call, groups: int) -> int:
    products = groups + (0 if call.position is None else 3)
    return int(2 * math.prod(call.index.shape) * call.affine.shape[1] * products)


def _weighted_flops(call: Call) -> int:
    return 0 if call.form == MOMENTS else _flops(call, 1 if call.form == GROUPED else call.weights.shape[2])


relation_dot = Operator(
    "relation_dot",
    fake=lambda call: call.affine.new_empty(*call.index.shape, call.matrix.shape[0]),
    backward=lambda saved, grad: _grads(saved, grad, saved.inputs.matrix, SHARED),
    composite=_dot_composite,
    portable=_dot_composite,
    flops=lambda call: _flops(call, call.matrix.shape[0]),
)
relation_sum = Operator(
    "relation_sum",
    fake=_sum_fake,
    backward=lambda saved, grad: _grads(
        saved, saved.inputs.weights, grad.to(saved.inputs.affine.dtype), saved.options.form
    ),
    composite=_sum_composite,
    portable=_sum_composite,
    flops=_weighted_flops,
)
relation_backward = Operator(
    "relation_backward",
    fake=_backward_fake,
    composite=_backward_composite,
    flops=lambda call: 2 * _weighted_flops(call),
)

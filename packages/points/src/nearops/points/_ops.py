"""The registered operators over coordinates and neighbour lists. csrc/ops.cpp has their schemas."""

import torch
from torch import Tensor

from . import _portable
from ._edge_ops import Grads, Graph, avoids_atomics
from ._runtime.checks import accumulator
from ._runtime.derivatives import Call, backward_composite
from ._runtime.operators import Operator, Saved, fake_gradients

sample = Operator(
    "sample",
    fake=lambda call: call.xyz.new_empty(call.samples, dtype=torch.int32),
    portable=_portable.sample,
)
knn = Operator(
    "knn",
    fake=lambda call: (
        call.xyz.new_empty(call.query_xyz.shape[0], call.k, dtype=torch.int32),
        call.xyz.new_empty(call.query_xyz.shape[0], call.k),
    ),
    portable=_portable.knn,
)


def scatter(slots: Tensor, index: Tensor, count: int) -> Tensor:
    """Add the (n, s, c) `slots` into the `count` rows that `index` names: the transpose of `gather`."""
    wide = slots.to(accumulator(slots.dtype))
    if not avoids_atomics(slots):
        result: Tensor = _scatter(wide, index, count)
        return result.to(slots.dtype)
    rows = wide.flatten(0, 1)[:, None]
    graph = Graph(index.flatten(), torch.arange(index.numel(), device=index.device, dtype=torch.int32))
    return graph.sum(rows.new_ones(index.numel(), 1), rows, None, count)[:, 0].to(slots.dtype)


_scatter: Operator = Operator(
    "scatter",
    fake=lambda call: call.slots.new_empty(call.count, call.slots.shape[2]),
    backward=lambda saved, grad: [gather(grad, saved.inputs.index)],
    linear=("slots",),
    unsaved=("slots",),
    portable=lambda call: _portable.sum_by(call.index.flatten(), call.slots.flatten(0, 1), call.count),
)
gather: Operator = Operator(
    "gather",
    fake=lambda call: call.rows.new_empty(*call.index.shape, call.rows.shape[1]),
    backward=lambda saved, grad: [scatter(grad, saved.inputs.index, saved.shapes["rows"][0])],
    linear=("rows",),
    unsaved=("rows",),
    portable=lambda call: _portable.gather(*call),
)


def _aggregate_composite(call: Call) -> Tensor:
    rows, position, weight, index = call.rows, call.position, call.weight, call.index
    channel = torch.arange(rows.shape[1], device=rows.device) % weight.shape[2]
    terms: Tensor = (gather(rows, index) + position) * weight[..., channel]
    return terms.masked_fill(((index < 0) | (index >= rows.shape[0]))[..., None], 0).sum(1)


def _aggregate_backward(saved: Saved, grad: Tensor) -> Grads:
    rows, _, _, index = saved.inputs
    needs = saved.needs
    apart = needs.rows and (rows.dtype != accumulator(rows.dtype) or avoids_atomics(rows))
    by_row, by_slot, by_weight = aggregate_backward(
        grad, *saved.inputs, needs.rows and not apart, needs.position or apart, needs.weight
    )
    return scatter(by_slot, index, rows.shape[0]) if apart else by_row, by_slot, by_weight


aggregate = Operator(
    "aggregate",
    fake=lambda call: call.rows.new_empty(call.index.shape[0], call.rows.shape[1]),
    backward=_aggregate_backward,
    linear=(("rows", "position"), "weight"),
    portable=_aggregate_composite,
    flops=lambda call: 2 * call.position.numel(),
)
aggregate_backward = Operator(
    "aggregate_backward",
    fake=fake_gradients,
    composite=backward_composite(_aggregate_composite),
    flops=lambda call: (
        2 * call.position.numel() * ((call.need_rows or call.need_position) + call.need_weight)
    ),
)

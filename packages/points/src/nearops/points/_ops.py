"""The registered operators over coordinates and neighbour lists. csrc/ops.cpp has their schemas."""

import math

import torch
from torch import Tensor

from . import _portable
from ._edge_ops import Grads, Graph, avoids_atomics
from ._runtime.checks import accumulator, cast_to
from ._runtime.derivatives import Call, backward_composite
from ._runtime.operators import Operator, Saved, fake_gradients
from ._runtime.recording import in_onnx_export

sample = Operator(
    "sample",
    fake=lambda call: call.xyz.new_empty(call.samples, dtype=torch.int32),
    portable=_portable.sample,
)


def _queries(call: Call) -> int:
    count: int = math.prod(call.query_xyz.shape[:-1])
    return count


def _fake_lists(call: Call) -> tuple[Tensor, Tensor]:
    shape = _queries(call), call.k
    return call.xyz.new_empty(shape, dtype=torch.int32), call.xyz.new_empty(shape)


knn = Operator("knn", fake=_fake_lists, portable=_portable.knn)
ball = Operator("ball", fake=_fake_lists, portable=_portable.ball)
ball_counts = Operator(
    "ball_counts",
    fake=lambda call: call.xyz.new_empty(_queries(call), dtype=torch.int64),
    portable=_portable.ball_counts,
)
ball_members = Operator(
    "ball_members",
    fake=lambda call: call.xyz.new_empty(call.members, dtype=torch.int32),
    portable=_portable.ball_members,
)


def count_below(ascending: Tensor, values: Tensor) -> Tensor:
    """Give for each of `values` how many of `ascending` are less. Both are int64."""
    if in_onnx_export():
        return _portable.count_below(ascending, values)
    return torch.searchsorted(ascending.contiguous(), values)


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


def weighted_rows(rows: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """Give `(rows[index] * weight[..., None]).sum(1)` without storing the terms."""
    own = torch.arange(index.shape[0], dtype=torch.int32, device=index.device)[:, None].expand_as(index)
    graph, dtype = Graph(own.flatten(), index.flatten(), is_sorted=True), accumulator(rows.dtype)
    sums = graph.sum(weight.reshape(-1, 1).to(dtype), rows.to(dtype)[:, None], None, index.shape[0])
    return cast_to(sums[:, 0], rows.dtype)


def _spread_columns(terms: Tensor, index: Tensor, weight: Tensor | None, count: int) -> Tensor:
    """Do the transpose of `gather_columns`."""
    wide = cast_to(terms, accumulator(terms.dtype))
    if not avoids_atomics(terms):
        return cast_to(_scatter_columns(wide, index, weight, count), terms.dtype)
    slots = wide.transpose(1, 2).unsqueeze(2).expand(*index.shape, -1)
    slots = slots if weight is None else slots * weight.unsqueeze(3)
    rows = scatter(slots.flatten(0, 1), _portable.over_batch(index, count).flatten(0, 1), len(index) * count)
    return cast_to(rows.unflatten(0, (len(index), count)).transpose(1, 2), terms.dtype)


def _slot_dots(columns: Tensor, terms: Tensor, index: Tensor) -> Tensor:
    """Give each slot the dot product of its column with its output's terms: the gradient of its weight."""
    picked = gather_columns(columns, index.flatten(1).unsqueeze(2), None).unflatten(2, index.shape[1:])
    dtype = accumulator(columns.dtype)
    dots: Tensor = (picked.to(dtype) * terms.unsqueeze(3)).sum(1)
    return dots.masked_fill((index < 0) | (index >= columns.shape[2]), 0)


def _gather_columns_backward(saved: Saved, grad: Tensor) -> Grads:
    columns, index, weight = saved.inputs
    return (
        _spread_columns(grad, index, weight, columns.shape[2]) if saved.needs.columns else None,
        None,
        _slot_dots(columns, grad, index) if saved.needs.weight else None,
    )


def _scatter_columns_backward(saved: Saved, grad: Tensor) -> Grads:
    terms, index, weight = saved.inputs
    return (
        gather_columns(grad, index, weight) if saved.needs.terms else None,
        None,
        _slot_dots(grad, terms, index) if saved.needs.weight else None,
    )


def _column_flops(call: Call) -> int:
    return 0 if call.weight is None else int(2 * call.weight.numel() * call[0].shape[1])


gather_columns: Operator = Operator(
    "gather_columns",
    fake=lambda call: call.columns.new_empty(*call.columns.shape[:2], call.index.shape[1]),
    backward=_gather_columns_backward,
    linear=("columns", "weight"),
    batched=lambda call: call._fields[: 2 if call.weight is None else 3],
    portable=_portable.gather_columns,
    flops=_column_flops,
)
_scatter_columns: Operator = Operator(
    "scatter_columns",
    fake=lambda call: call.terms.new_empty(*call.terms.shape[:2], call.count),
    backward=_scatter_columns_backward,
    linear=("terms", "weight"),
    batched=lambda call: call._fields[: 2 if call.weight is None else 3],
    flops=_column_flops,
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

"""The steps of Point Transformer's layers, over the operators that store nothing of a layer's full width.

They work in float32 or better, under autocast too, and read a layer's parts without calling them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F

from . import _checks, _edge_ops, _ops
from ._fold_ops import fold, scale_and_shift
from ._relation_ops import GROUPED, MOMENTS, PER_POINT, Relation, relation_dot, relation_sum
from ._runtime.checks import cast_to
from ._runtime.operators import may_be_differentiated
from ._runtime.recording import leaf

Linear: TypeAlias = Sequence[Tensor]
"""A weight and a bias."""
_FEW_GROUPS = 12
"""Up to which each takes a product of its own: a batched one sums a weight's gradient in one block."""


def linear_of(module: Any) -> Linear:
    """Read an `nn.Linear`."""
    return module.weight, module.bias


class Norm(NamedTuple):
    """What a batch norm has."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None
    momentum: float | None
    eps: float
    training: bool
    is_shared: bool
    process_group: Any

    @staticmethod
    def of(module: Any) -> "Norm":
        """Read an `nn.BatchNorm1d` or an `nn.SyncBatchNorm`."""
        is_shared = isinstance(module, nn.SyncBatchNorm)
        is_frozen = module.training and not module.track_running_stats
        return Norm(
            weight=module.weight,
            bias=module.bias,
            running_mean=None if is_frozen else module.running_mean,
            running_var=None if is_frozen else module.running_var,
            num_batches_tracked=module.num_batches_tracked,
            momentum=module.momentum,
            eps=module.eps,
            training=module.training,
            is_shared=is_shared and module.training,
            process_group=module.process_group if is_shared else None,
        )


def _batch_norm(terms: Relation, bias: Tensor, norm: Norm) -> Tensor:
    """Give the scale and the shift under the batch's statistics, and update the running ones."""
    sums, dtype = relation_sum(*terms, None, MOMENTS), terms.affine.dtype
    count: Any = math.prod(terms.neighbors.shape)
    if norm.is_shared and distributed.is_initialized():
        from torch.distributed.nn.functional import all_reduce  # which takes long to import

        sums, counts = all_reduce(F.pad(sums, (0, 0, 0, 1), value=count), group=norm.process_group).split(2)
        count = counts[0].detach()
        sums, divisor, is_empty = sums / count, 1, False
    elif count == 1:
        raise ValueError("a batch norm needs more than one neighbour in all to train on, got 1")
    else:
        is_empty = count == 0
        divisor = 1 if is_empty else count
    parameters = [cast_to(x, dtype) for x in (bias, norm.weight, norm.bias)]
    folded: tuple[Tensor, Tensor] = fold(sums, *parameters, divisor, norm.eps)
    if not is_empty:
        _update(norm, folded[1].detach(), count)
    return folded[0]


def _update(norm: Norm, statistics: Tensor, count: Tensor | int) -> None:
    if norm.running_mean is None or norm.running_var is None or norm.num_batches_tracked is None:
        return
    dtype, batches = norm.running_mean.dtype, norm.num_batches_tracked.add_(1)
    rate: Any = 1 / batches.to(dtype) if norm.momentum is None else norm.momentum
    mean, variance = statistics.unbind()
    norm.running_mean.lerp_(cast_to(mean, dtype), rate)
    norm.running_var.lerp_(cast_to(variance * (count / (count - 1)), dtype), rate)


def _normed(terms: Relation, bias: Tensor, norm: Norm) -> Relation:
    """Put a bias, a batch norm and a ReLU behind the terms."""
    if norm.training or norm.running_mean is None or norm.running_var is None:
        return terms._replace(norm=_batch_norm(terms, bias, norm))
    mean, variance = _checks.wide(norm.running_mean) - bias, _checks.wide(norm.running_var)
    folded = scale_and_shift(mean, variance, norm.weight, norm.bias, norm.eps)
    return terms._replace(norm=cast_to(folded, terms.affine.dtype))


class _Terms:
    """Makes relations over one list of neighbours, in one dtype."""

    def __init__(self, xyz: Tensor, index: Tensor, like: Tensor) -> None:
        self.index, self.dtype = index, _checks.wide(like).dtype
        xyz = _checks.wide(xyz)  # subtracted before any rounding
        gaps = _ops.gather(xyz, index) - xyz[:, None]
        self.relative = gaps.masked_fill(index[..., None] < 0, 0).to(self.dtype)

    def __call__(self, affine: Tensor, position: Tensor | None = None, **others: Tensor | None) -> Relation:
        given = [affine, position, *(others.get(name) for name in ("slots", "key", "query"))]
        cast: Any = [None if x is None else cast_to(x, self.dtype) for x in given]
        return Relation._make([*cast, None, self.index])

    def dot(self, terms: Relation, matrix: Tensor) -> Tensor:
        dots: Tensor = relation_dot(*terms, cast_to(matrix, self.dtype))
        return dots

    def encoded(self, embed: Linear, norm: Norm) -> Relation:
        """Give the hidden layer of an encoding of the relative positions."""
        return _normed(self(_linear(embed[0]), self.relative), embed[1], norm)

    def attention_weights(self, logits: dict[str, Any], bias: Tensor, norm: Norm, last: Linear) -> Tensor:
        """A softmax ignores the last bias. It is taken in all the same, so that it has its gradient of 0."""
        hidden = _normed(self(bias.new_zeros(4, bias.shape[0]), **logits), bias, norm)
        scores = self.dot(hidden, last[0].add(last[1][:, None], alpha=0))
        offsets = torch.arange(scores.shape[0] + 1, device=scores.device) * scores.shape[1]
        weights: Tensor = _edge_ops.softmax(scores.flatten(0, 1), offsets, None)
        return weights.view_as(scores)


def _linear(weight: Tensor) -> Tensor:
    return F.pad(weight.T, (0, 0, 0, 1))


def _constant(bias: Tensor) -> Tensor:
    return F.pad(bias[None], (0, 0, 3, 0))


@leaf
def point_transformer(
    xyz: Tensor, index: Tensor, qkv: Sequence[Tensor], linears: Sequence[Linear], norms: Sequence[Norm]
) -> Tensor:
    """Attend as Point Transformer does. The parts are those of `linear_p` and then of `linear_w`."""
    (query, key, value), (embed, widen, narrow, last) = qkv, linears
    terms = _Terms(xyz, index, value)
    identity = torch.eye(3, dtype=terms.dtype, device=xyz.device)
    hidden = terms.dot(terms.encoded(embed, norms[0]), identity)
    relation = _normed(terms(_linear(widen[0]), hidden, key=key, query=query), widen[1], norms[1])
    weights = terms.attention_weights({"slots": terms.dot(relation, narrow[0])}, narrow[1], norms[2], last)
    values = terms(torch.cat([widen[0].T, widen[1][None]]), hidden, key=value)
    out: Tensor = relation_sum(*values, weights, GROUPED)
    return out.to(value.dtype)


def _interleaved(rows: Tensor, groups: int) -> Tensor:
    """Move channel `g * size + i` to `i * groups + g`."""
    return rows.reshape(-1, groups, rows.shape[1] // groups).transpose(1, 2).flatten(1)


def _by_group(pooled: Tensor, weight: Tensor) -> Tensor:
    """Multiply each group's `(N, C)` by its own rows of a `(C, C)` weight. It gives `(N, groups, size)`."""
    groups, _, channels = pooled.shape
    blocks = weight.reshape(groups, -1, channels).transpose(1, 2)
    if pooled.is_cuda and groups <= _FEW_GROUPS and may_be_differentiated(weight):
        return torch.stack([rows @ block for rows, block in zip(pooled, blocks, strict=True)], 1)
    return torch.bmm(pooled, blocks).transpose(0, 1)


@leaf
def grouped_vector(
    xyz: Tensor,
    index: Tensor,
    qkv: Sequence[Tensor],
    weight_encoding: tuple[Linear, Norm, Linear],
    bias_encoding: tuple[Linear, Norm, Linear] | None,
    multiplier: tuple[Linear, Norm, Linear] | None,
    dropout: float,
) -> Tensor:
    """Attend as Point Transformer V2 does.

    The linear layers commute with the sums. So each term of the weights' input is narrowed alone, and the
    encoding's hidden layer is summed over the neighbours before its last linear layer.
    """
    (query, key, value), ((narrow, narrow_bias), norm, last) = qkv, weight_encoding
    terms, groups = _Terms(xyz, index, value), narrow.shape[0]
    with torch.autocast(xyz.device.type, enabled=False):
        query, key, narrow = (x.to(terms.dtype) for x in (query, key, narrow))
        logits: dict[str, Any] = (
            {"key": key @ narrow.T, "query": query @ narrow.T} if multiplier is None else {}
        )
        if multiplier is not None:
            hidden = terms.encoded(*multiplier[:2])
            factors = terms.dot(hidden, multiplier[2][0]) + multiplier[2][1]
            logits["slots"] = ((_ops.gather(key, index) - query[:, None]) * factors) @ narrow.T
        widen_bias = narrow.new_zeros(narrow.shape[1])
        if bias_encoding is not None:
            hidden = terms.encoded(*bias_encoding[:2])
            widen, widen_bias = (x.to(terms.dtype) for x in bias_encoding[2])
            encoded = terms.dot(hidden, narrow @ widen)
            logits["slots"] = encoded if multiplier is None else logits["slots"] + encoded
            narrow_bias = narrow_bias + (narrow * widen_bias).sum(1)

        weights = terms.attention_weights(logits, narrow_bias, norm, last)
        weights = (F.dropout(weights, dropout) if dropout else weights).masked_fill(index[..., None] < 0, 0)
        values = terms(_interleaved(_constant(widen_bias), groups), key=_interleaved(value, groups))
        out: Tensor = relation_sum(*values, weights, GROUPED).unflatten(1, (-1, groups)).transpose(1, 2)
        if bias_encoding is not None:
            out = _by_group(relation_sum(*hidden, weights, PER_POINT), widen) + out
    return out.flatten(1).to(value.dtype)

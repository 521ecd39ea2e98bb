"""The operators that fold a bias and a batch norm into a scale and a shift. See csrc/problems/fold.h."""

import torch
from torch import Tensor

from ._edge_ops import Grads
from ._runtime.derivatives import Call, pull_back
from ._runtime.operators import Operator, Saved


def scale_and_shift(mean: Tensor, variance: Tensor, weight: Tensor, shift: Tensor, eps: float) -> Tensor:
    """Give the `(2, channels)` norm of terms with these statistics."""
    scale = weight * (variance + eps).rsqrt()
    return torch.stack([scale, shift - mean * scale])


def _composite(call: Call) -> tuple[Tensor, Tensor]:
    mean, square = (call.sums / call.count).unbind()
    variance = torch.addcmul(square, mean, mean, value=-1).clamp(min=0)
    statistics = torch.stack([mean + call.bias, variance]).detach()
    mean = mean.add(call.bias, alpha=0)  # which gives the bias its gradient of 0
    norm = scale_and_shift(mean, variance, call.weight, call.shift, call.eps)
    return norm.to(call.weight.dtype), statistics.to(call.weight.dtype)


def _backward(saved: Saved, grad: Tensor | None, _: Tensor | None) -> Grads:
    if grad is None:
        return ()
    by_sums, by_parameters = _fold_backward(saved.inputs.sums, saved.inputs.weight, grad, *saved.options)
    return by_sums, *by_parameters.unbind()


def _backward_composite(call: Call) -> tuple[Tensor, Tensor]:
    assert fold.composite is not None
    zeros = torch.zeros_like(call.weight)
    arguments = call.sums, zeros, call.weight, zeros, call.count, call.eps
    by_sums, *by_parameters = pull_back(fold.composite, arguments, [True] * 4, [call.grad, None])
    return by_sums, torch.stack(by_parameters)  # type: ignore[arg-type, return-value]


fold = Operator(
    "fold",
    fake=lambda call: (call.weight.new_empty(call.sums.shape), call.weight.new_empty(call.sums.shape)),
    backward=_backward,
    composite=_composite,
    portable=_composite,
)
"""It gives the norm, and the mean and the variance, which have no derivative."""
_fold_backward = Operator(
    "fold_backward",
    fake=lambda call: (call.sums.new_empty(call.sums.shape), call.weight.new_empty(3, call.weight.shape[0])),
    composite=_backward_composite,
)

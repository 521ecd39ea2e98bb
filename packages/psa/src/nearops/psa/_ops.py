"""The registered operators: schemas, fakes and derivatives. csrc/problems.h defines the two forms."""

from typing import Any

from torch import Tensor

from ._runtime.operators import Operator
from ._runtime.softmax import softmax_and_lse

_OPTIONS = "bool distribute, SymInt mask_height, SymInt mask_width"


def _new_matrix(masks: Tensor, *_: Any) -> Tensor:
    batch, _channels, height, width = masks.shape
    return masks.new_empty(batch, height * width, height, width)


def _new_masks(matrix: Tensor, *rest: Any) -> Tensor:
    return matrix.new_empty(matrix.shape[0], rest[-2] * rest[-1], *matrix.shape[2:])


def _softmax_composite(masks: Tensor, *options: Any) -> Tensor:
    return softmax_and_lse(to_matrix(masks, *options).movedim(1, -1))[0].movedim(-1, 1).contiguous()


def _softmax_backward_composite(grad: Tensor, out: Tensor, *options: Any) -> Any:
    return to_masks(out * (grad - (grad * out).sum(1, keepdim=True)), *options)


to_matrix: Operator = Operator(
    f"to_matrix(Tensor masks, {_OPTIONS}) -> Tensor",
    fake=_new_matrix,
    backward=lambda saved, grad: [to_masks(grad, *saved.options)],
    linear=(0,),
    unsaved=(0,),
    batched=(0,),
)
to_masks: Operator = Operator(
    f"to_masks(Tensor matrix, {_OPTIONS}) -> Tensor",
    fake=_new_masks,
    backward=lambda saved, grad: [to_matrix(grad, *saved.options)],
    linear=(0,),
    unsaved=(0,),
    batched=(0,),
)
softmax_backward = Operator(
    f"softmax_backward(Tensor grad, Tensor out, {_OPTIONS}) -> Tensor",
    fake=_new_masks,
    composite=_softmax_backward_composite,
    batched=(0, 1),
)
softmax = Operator(
    f"softmax(Tensor masks, {_OPTIONS}) -> Tensor",
    fake=_new_matrix,
    backward=lambda saved, grad: [softmax_backward(grad, *saved.outputs, *saved.options)],
    composite=_softmax_composite,
    unsaved=(0,),
    saves_outputs=True,
    batched=(0,),
)

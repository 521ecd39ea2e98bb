"""The registered operators, whose schemas are in csrc/ops.cpp: fakes and derivatives.

csrc/problems.h defines the two forms.
"""

from typing import Any

from torch import Tensor

from . import reference
from ._runtime.derivatives import Call
from ._runtime.operators import Operator, Saved
from ._runtime.softmax import softmax_and_lse


def _options(call: Call) -> tuple[bool, int, int]:
    return call.distribute, call.mask_height, call.mask_width


def _new_matrix(call: Call) -> Any:
    batch, _, height, width = call.masks.shape
    return call.masks.new_empty(batch, height * width, height, width)


def _new_masks(matrix: Tensor, call: Call) -> Tensor:
    batch, _, height, width = matrix.shape
    return matrix.new_empty(batch, call.mask_height * call.mask_width, height, width)


def _softmax_composite(call: Call) -> Tensor:
    return softmax_and_lse(to_matrix(*call).permute(0, 2, 3, 1))[0].permute(0, 3, 1, 2).contiguous()


def _softmax_backward_composite(call: Call) -> Any:
    grad, out = call.grad, call.out
    return to_masks(out * (grad - (grad * out).sum(1, keepdim=True)), *_options(call))


to_matrix: Operator = Operator(
    "to_matrix",
    fake=_new_matrix,
    backward=lambda saved, grad: [to_masks(grad, *saved.options)],
    linear=("masks",),
    unsaved=("masks",),
    batched=("masks",),
    portable=lambda call: reference.psa_mask(*call),
)
to_masks: Operator = Operator(
    "to_masks",
    fake=lambda call: _new_masks(call.matrix, call),
    backward=lambda saved, grad: [to_matrix(grad, *saved.options)],
    linear=("matrix",),
    unsaved=("matrix",),
    batched=("matrix",),
)
softmax_backward = Operator(
    "softmax_backward",
    fake=lambda call: _new_masks(call.grad, call),
    composite=_softmax_backward_composite,
    batched=("grad", "out"),
)
softmax = Operator(
    "softmax",
    fake=_new_matrix,
    backward=lambda saved, grad: [softmax_backward(grad, *saved.outputs, *saved.options)],
    composite=_softmax_composite,
    unsaved=("masks",),
    saves_outputs=True,
    batched=("masks",),
    portable=_softmax_composite,
)


def _beside_grads(saved: Saved, grad: Tensor) -> list[Tensor | None]:
    _, channels, height, width = saved.shapes["small"]
    return [grad[:, :channels], beside_backward(grad, height, width) if saved.needs.small else None]


def _beside_backward_grads(saved: Saved, grad: Tensor) -> list[Tensor]:
    return [beside(grad.new_zeros(*grad.shape[:2], *saved.shapes["grad"][2:]), grad)]


beside: Operator = Operator(
    "beside",
    fake=lambda call: call.input.new_empty(
        call.input.shape[0], 2 * call.input.shape[1], *call.input.shape[2:]
    ),
    backward=_beside_grads,
    linear=(("input", "small"),),
    unsaved=("input", "small"),
    batched=("input", "small"),
)
beside_backward: Operator = Operator(
    "beside_backward",
    fake=lambda call: call.grad.new_empty(
        call.grad.shape[0], call.grad.shape[1] // 2, call.height, call.width
    ),
    backward=_beside_backward_grads,
    linear=("grad",),
    unsaved=("grad",),
    batched=("grad",),
)


def _transposed_grads(saved: Saved, grad: Tensor) -> list[Tensor | None]:
    back = transposed(grad, None, None) if saved.needs.matrices or saved.needs.more else None
    return [back, back, grad]


# It gives `(matrices + more).mT + onto`.
transposed: Operator = Operator(
    "transposed",
    fake=lambda call: call.matrices.new_empty(call.matrices.mT.shape),
    backward=_transposed_grads,
    linear=(("matrices", "more", "onto"),),
    unsaved=("matrices", "more", "onto"),
    batched=lambda call: [name for name, x in call._asdict().items() if x is not None],
)

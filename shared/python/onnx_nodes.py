"""The nodes of an ONNX graph that no plain function of torch gives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import torch_internals
from .recording import is_tracing


def scan(
    name: str,
    step: Callable[..., Sequence[Tensor]],
    state: Sequence[Tensor],
    sequences: Sequence[Tensor],
    constants: Sequence[Tensor],
) -> Sequence[Tensor]:
    """Make a loop over the first axis of `sequences`, as one `Scan` node.

    Args:
        name: The operator that needs it.
        step: Takes the state, an entry of each sequence and the constants, and no other tensor. It gives the
            next state and then its outputs, each a tensor of its own.
        state: What enters the first step.
        sequences: They must not be empty.
        constants: What every step reads.

    Returns:
        The last state, and then the outputs, stacked.
    """
    if is_tracing():
        raise NotImplementedError(
            f"{name} becomes a loop in ONNX, which needs the default exporter: leave out dynamo=False"
        )
    with torch.no_grad():
        state, sequences, constants = (
            [x.detach().contiguous() for x in xs] for xs in (state, sequences, constants)
        )
        results: Sequence[Tensor] = torch_internals.scan_operator()(step, state, sequences, tuple(constants))
    return results


def node(
    kind: str, inputs: Sequence[Tensor | None], attributes: dict[str, Any], shapes: Sequence[Sequence[int]]
) -> Sequence[Tensor]:
    """Make a standard node, whose outputs have these shapes and the dtype of its first input."""
    if is_tracing():
        return _TracedNode.apply(kind, attributes, shapes, *inputs)  # type: ignore[no-any-return]
    assert inputs[0] is not None
    dtypes = [inputs[0].dtype] * len(shapes)
    return torch.onnx.ops.symbolic_multi_out(kind, inputs, attributes, dtypes=dtypes, shapes=shapes)


class _TracedNode(torch.autograd.Function):
    """`node` for the exporter that traces. Its attributes are integers and strings."""

    @staticmethod
    def forward(_: Any, __: str, ___: Any, shapes: Any, first: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        return tuple(first.new_zeros([int(size) for size in shape]) for shape in shapes)

    @staticmethod
    def symbolic(graph: Any, kind: str, attributes: dict[str, Any], shapes: Any, *inputs: Any) -> Any:
        typed = {f"{name}_{'s' if isinstance(x, str) else 'i'}": x for name, x in attributes.items()}
        given = [torch.onnx.symbolic_opset9.unused(graph) if x is None else x for x in inputs]
        return graph.op(kind, *given, **typed, outputs=len(shapes))

"""Handles for fvcore's FLOP counter, which counts a multiplication and an addition as one."""

import math
from collections.abc import Sequence
from typing import Any


def _shape(value: Any) -> list[int]:
    sizes: list[int] = value.type().sizes()
    return sizes


def _qk_flop(inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
    """Count a dot product and a bias for each score."""
    return math.prod(_shape(outputs[0])) * (_shape(inputs[0])[-1] + 1)


def _av_flop(inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
    """Count a value's channels for each weight."""
    return math.prod(_shape(inputs[0])) * _shape(inputs[1])[-1]


qk_1d_rpb_flop = qk_2d_rpb_flop = qk_3d_rpb_flop = _qk_flop
av_1d_flop = av_2d_flop = av_3d_flop = _av_flop


def _fused_flop(inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
    """Count both steps, from the arguments of either of nearops's operators for fused attention."""
    node = outputs[0].node()
    if node.kind() == "prim::PythonOp":  # as it is where gradients are recorded
        options = node.scalar_args()[-1]
    else:
        options = [x.toIValue() or _integers(x) for x in inputs if x.type().kind() in ("IntType", "ListType")]
    taps = math.prod(options[:2] if isinstance(options[0], int) else options[0])
    query, _, value, *others = (_shape(x) for x in inputs if x.type().kind() == "TensorType")
    tokens = (
        others[-1][1] if len(others) >= 2 else 0
    )  # NATTEN has no key mask, so these are its additional values
    return int(math.prod(query[:-1]) * (taps + tokens) * (query[-1] + 1 + value[-1]))


def _integers(value: Any) -> list[int]:
    return [item.toIValue() for item in value.node().inputs()]


def add_natten_handle(flop_ctr: Any) -> Any:
    """Teach a `FlopCountAnalysis` the operators behind this package, and give it back."""
    handles = {
        "window_scores": _qk_flop,
        "window_sum": _av_flop,
        "attention": _fused_flop,
        "window_attention": _fused_flop,
    }
    for name, handle in handles.items():
        flop_ctr.set_op_handle(f"nearops_local_attention::{name}", handle)
        flop_ctr.set_op_handle(f"prim::PythonOp.nearops_local_attention_{name}", handle)
    return flop_ctr


def get_flops(model: Any, input: Any, disable_warnings: bool = False) -> Any:
    """Count a forward pass with fvcore, which must be installed."""
    from fvcore.nn import FlopCountAnalysis  # type: ignore[import-not-found]

    return (
        add_natten_handle(FlopCountAnalysis(model, input))
        .unsupported_ops_warnings(not disable_warnings)
        .total()
    )

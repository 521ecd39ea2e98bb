"""The 28 raw functions of the `pointops2_cuda` extension, for code that carries its own wrappers.

Each takes its arguments by position, ignores the leading sizes, and overwrites its last tensors. Indices
go to int32 or int64. Numbers go to float32 or float64, and half precision is then worked on in float32; or
else to the half-precision dtype that all the inputs have.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nearops import points
from nearops.points import _checks, _search
from nearops.points._runtime import checks

Raw = Callable[..., None]


def _check_target(name: str, target: Tensor, inputs: Sequence[Tensor]) -> None:
    """Check that a buffer's dtype holds what is written to it."""
    checks.tensor(name, target)
    if name == "idx":
        if target.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be int32 or int64, got {target.dtype}")
    elif target.dtype not in _checks.WIDE and (
        target.dtype not in checks.HALVES or any(x.dtype != target.dtype for x in inputs)
    ):
        raise TypeError(f"{name} must be float32, float64 or the inputs' dtype, got {target.dtype}")


def _raw(signature: str, compute: Callable[[dict[str, Any]], Sequence[Tensor]]) -> Raw:
    """Make a function of the arguments in `signature`, which writes to those after the bar."""
    names, targets = signature.replace("|", "").split(), signature.split("|")[1].split()

    def function(*args: Any) -> None:
        if len(args) != len(names):
            raise TypeError(f"expected the {len(names)} arguments ({', '.join(names)}), got {len(args)}")
        given = dict(zip(names, args, strict=True))
        numbers = {
            name: x
            for name, x in given.items()
            if name not in (*targets, "tmp") and isinstance(x, Tensor) and x.is_floating_point()
        }
        for name in targets:
            _check_target(name, given[name], list(numbers.values()))
        if any(given[name].dtype in _checks.WIDE for name in targets):
            given |= {name: _checks.wide(x) for name, x in numbers.items()}
        with torch.no_grad(), torch.autocast(given[targets[0]].device.type, enabled=False):
            results = list(zip(targets, compute(given), strict=True))
            for name, result in results:
                checks.shape(name, given[name], result.shape, "that of the result")
                checks.same_device(name, given[name], "the result", result)
            for name, result in results:
                given[name].copy_(result)

    function.__doc__ = f"Take `({', '.join(names)})`, and write to `{', '.join(targets)}`."
    return function


def _pair(
    sizes: str, inputs: str, backward: str, call: Callable[..., Tensor], rows: bool = False
) -> tuple[Raw, Raw]:
    """Make the forward and the backward function of `call(*inputs)`.

    With `rows`, `call` is told how many rows the output has. In `backward`, `g` is the output's gradient and
    `d_x` that of `x`. An input that it leaves out is one that `call` is linear in, so zeros stand in for it.
    """
    leaves = [name.removeprefix("d_") for name in backward.split("|")[1].split()]

    def run(given: dict[str, Any], out: str) -> Tensor:
        checks.tensor(out, given[out])
        return call(
            *[given[name] for name in inputs.split()], **({"num_queries": len(given[out])} if rows else {})
        )

    def gradients(given: dict[str, Any]) -> Sequence[Tensor]:
        for name in leaves:
            value = given[name] if name in given else torch.zeros_like(given[f"d_{name}"])
            given[name] = checks.floating(name, value).detach().requires_grad_()
        with torch.enable_grad():
            out = run(given, "g")
        checks.shape("g", given["g"], out.shape, "that of the output")
        return torch.autograd.grad(out, [given[name] for name in leaves], given["g"])

    return _raw(f"{sizes} {inputs} | out", lambda given: [run(given, "out")]), _raw(
        f"{sizes} {backward}", gradients
    )


furthestsampling_cuda = _raw(
    "b n_max xyz offset new_offset tmp | idx",
    lambda given: [points.furthestsampling(given["xyz"], given["offset"], given["new_offset"])],
)
knnquery_cuda = _raw(
    "m nsample xyz new_xyz offset new_offset | idx dist2",
    lambda given: _search.padded_knn(
        given["nsample"], given["xyz"], given["new_xyz"], given["offset"], given["new_offset"], check=True
    ),
)
grouping_forward_cuda, grouping_backward_cuda = _pair(
    "m nsample c", "input idx", "g idx | d_input", points.grouping
)
interpolation_forward_cuda, interpolation_backward_cuda = _pair(
    "n c k", "input idx weight", "g idx weight | d_input", points.weighted_sum
)
subtraction_forward_cuda, subtraction_backward_cuda = _pair(
    "n nsample c", "input1 input2 idx", "idx g | d_input1 d_input2", points.subtraction
)
aggregation_forward_cuda, aggregation_backward_cuda = _pair(
    "n nsample c w_c",
    "input position weight idx",
    "input position weight idx g | d_input d_position d_weight",
    points.aggregation,
)
attention_step1_forward_cuda, attention_step1_backward_cuda = _pair(
    "N M h C", "q k index0 index1", "g index0 index1 q k | d_q d_k", points.attention_step1
)
attention_step1_forward_cuda_v2, attention_step1_backward_cuda_v2 = _pair(
    "N M h C n_max",
    "q k offsets index1",
    "g offsets index1 q k | d_q d_k",
    lambda q, k, offsets, index1: points.attention_step1_v2(q, k, index1, offsets),
)
attention_step2_forward_cuda, attention_step2_backward_cuda = _pair(
    "N M h C",
    "attn v index0 index1",
    "g index0 index1 attn v | d_attn d_v",
    points.attention_step2,
    rows=True,
)
attention_step2_forward_cuda_v2 = attention_step2_forward_cuda
attention_step2_backward_cuda_v2 = attention_step2_backward_cuda
dot_prod_with_idx_forward_cuda, dot_prod_with_idx_backward_cuda = _pair(
    "N M h d", "q index table rel_idx", "g q index table rel_idx | d_q d_table", points.dot_prod_with_idx
)
dot_prod_with_idx_forward_cuda_v2, dot_prod_with_idx_backward_cuda_v2 = _pair(
    "N M h d n_max T",
    "q index_q k index_k table_q table_k rel_idx rel_offsets order",
    "g q index_q k index_k table_q table_k rel_idx rel_offsets order | d_q d_k d_table_q d_table_k",
    lambda *args: points.dot_prod_with_idx_v2(*args[:7]),
)
dot_prod_with_idx_forward_cuda_v3, dot_prod_with_idx_backward_cuda_v3 = _pair(
    "N M h d n_max",
    "q offsets k index_k table_q table_k rel_idx",
    "g q offsets k index_k table_q table_k rel_idx | d_q d_k d_table_q d_table_k",
    lambda q, offsets, *rest: points.dot_prod_with_idx_v3(q, offsets, None, *rest),
)
attention_step2_with_rel_pos_value_forward_cuda, attention_step2_with_rel_pos_value_backward_cuda = _pair(
    "N M h d",
    "attn v index0 index1 table rel_idx",
    "g index0 index1 attn v table rel_idx | d_attn d_v d_table",
    points.attention_step2_with_rel_pos_value,
    rows=True,
)
attention_step2_with_rel_pos_value_forward_cuda_v2, attention_step2_with_rel_pos_value_backward_cuda_v2 = (
    _pair(
        "N M h d n_max",
        "attn v offsets index1 table rel_idx",
        "g offsets index1 attn v table rel_idx | d_attn d_v d_table",
        lambda attn, v, offsets, *rest: points.attention_step2_with_rel_pos_value_v2(
            attn, v, offsets, None, *rest
        ),
    )
)

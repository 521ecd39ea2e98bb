"""Derivatives that follow from an operator's linearity, or from its composite form."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .torch_internals import set_forward_mode

Linear: TypeAlias = Sequence[int | tuple[int, ...]]


def any_tangent(tensors: Sequence[Tensor | None]) -> bool:
    """Tell whether forward mode has reached any of these."""
    return any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def linear_dual(
    function: Callable[..., Tensor], tangent_of: Callable[..., Tensor], linear: Linear, args: Sequence[Any]
) -> Tensor:
    """Apply the product rule to a function that is linear in each entry of `linear`."""
    duals = {i: forward_ad.unpack_dual(x) for i, x in enumerate(args) if isinstance(x, Tensor)}
    primals = [duals[i].primal if i in duals else x for i, x in enumerate(args)]
    terms = []
    for entry in linear:
        tangents = {i: duals[i].tangent for i in ([entry] if isinstance(entry, int) else entry) if i in duals}
        if any(tangent is not None for tangent in tangents.values()):
            moved = {i: torch.zeros_like(primals[i]) if t is None else t for i, t in tangents.items()}
            terms.append(tangent_of(*[moved.get(i, x) for i, x in enumerate(primals)]))
    with set_forward_mode(False):  # the backward pass must find the tangents on what it saved
        result = function(*args)
    return forward_ad.make_dual(result, sum(terms[1:], terms[0])) if terms else result


def pull_back(
    function: Callable[..., Any], args: Sequence[Any], needs: Sequence[bool], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Differentiate `function(*args)`, differentiably. The result has an entry for each of `needs`."""
    chosen = [i for i, need in enumerate(needs) if need]
    used = [i for i, grad in enumerate(grads) if grad is not None]

    def restricted(*values: Tensor) -> list[Tensor]:
        given = dict(zip(chosen, values, strict=True))
        results = function(*[given.get(i, x) for i, x in enumerate(args)])
        return [results[i] for i in used] if isinstance(results, tuple) else [results]

    if not chosen:
        return [None] * len(needs)
    with torch.autocast(args[chosen[0]].device.type, enabled=False):
        pull = torch.func.vjp(restricted, *[args[i] for i in chosen])[1]
        found = dict(zip(chosen, pull([grads[i] for i in used]), strict=True))
    return [found.get(i) for i in range(len(needs))]


def backward_composite(
    forward: Callable[..., Any], *, grads: int, inputs: int, outputs: int, needs: int
) -> Callable[..., tuple[Tensor, ...]]:
    """Make the composite form of a fused backward operator from that of its forward.

    The operator's arguments must be, in order: `grads` incoming gradients, the forward's `inputs` tensors,
    `outputs` of its results, its options, and `needs` flags that say which leading gradients are wanted.
    """

    def composite(*args: Any) -> tuple[Tensor, ...]:
        tensors = args[grads : grads + inputs]
        options = args[grads + inputs + outputs : -needs]
        results = pull_back(forward, (*tensors, *options), args[-needs:], args[:grads])
        return tuple(tensors[0].new_empty(0) if result is None else result for result in results)

    return composite

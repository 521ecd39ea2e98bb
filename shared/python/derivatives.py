"""Derivatives that follow from an operator's linearity, or from its composite form."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .torch_internals import set_forward_mode

Call: TypeAlias = Any
"""An operator's arguments, as a named tuple."""
Linear: TypeAlias = Sequence[str | tuple[str, ...]]


def any_tangent(tensors: Sequence[Tensor | None]) -> bool:
    """Tell whether forward mode has reached any of these."""
    return any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def linear_dual(
    function: Callable[..., Tensor], tangent_of: Callable[[Call], Tensor], linear: Linear, call: Call
) -> Tensor:
    """Apply the product rule to a function that is linear in each entry of `linear`."""
    duals = {name: forward_ad.unpack_dual(x) for name, x in call._asdict().items() if isinstance(x, Tensor)}
    primals = call._replace(**{name: dual.primal for name, dual in duals.items()})
    terms = []
    for entry in linear:
        together = {
            name: duals[name] for name in ([entry] if isinstance(entry, str) else entry) if name in duals
        }
        if any(dual.tangent is not None for dual in together.values()):
            moved = {name: torch.zeros_like(x) if t is None else t for name, (x, t) in together.items()}
            terms.append(tangent_of(primals._replace(**moved)))
    with set_forward_mode(False):  # the backward pass must find the tangents on what it saved
        result = function(*call)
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


def needs_of(call: Call) -> dict[str, bool]:
    """Give a backward operator's flags `need_x`, each under the name `x`."""
    return {name.removeprefix("need_"): x for name, x in call._asdict().items() if name.startswith("need_")}


def pull_back_call(
    function: Callable[[Call], Any], call: Call, needs: Mapping[str, bool], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Differentiate `function(call)` by the arguments that `needs` names."""

    def varied(*values: Tensor) -> Any:
        return function(call._replace(**dict(zip(needs, values, strict=True))))

    return pull_back(varied, [getattr(call, name) for name in needs], list(needs.values()), grads)


def backward_composite(forward: Callable[[Call], Any]) -> Callable[[Call], tuple[Tensor, ...]]:
    """Make the composite form of a fused backward operator from that of its forward.

    The operator must take the forward's arguments under their own names, the incoming gradients under names
    that begin with `grad`, and a flag `need_x` for each argument `x` whose gradient it gives.
    """

    def composite(call: Call) -> tuple[Tensor, ...]:
        grads = [x for name, x in call._asdict().items() if name.startswith("grad")]
        results = pull_back_call(forward, call, needs_of(call), grads)
        return tuple(grads[0].new_empty(0) if result is None else result for result in results)

    return composite

"""Makes a native kernel a full torch operator: schema, fake, derivatives of any order, and vmap.

`torch.library.register_autograd` gives silent zeros in forward mode and fails under `torch.func`, and an
`autograd.Function` that covers those is slow and stops `torch.compile(fullgraph=True)`. So an operator
gets an Autograd kernel of the kind that torch's own have: it handles one level of differentiation, and
the dispatcher calls it once per level.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from . import batching, derivatives
from .library import NAMESPACE

_LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")
_below_autograd = torch._C._AutoDispatchBelowAutograd
_is_compiling, _is_overridden = torch.compiler.is_compiling, torch._C._has_torch_function
transforms_active = torch._C._are_functorch_transforms_active


class Saved(NamedTuple):
    """What a backward formula gets beside the incoming gradients."""

    inputs: Sequence[Any]
    """The tensor arguments; None for those that the operator does not save."""
    options: Sequence[Any]
    """The other arguments."""
    outputs: Sequence[Any]
    """The results, if the operator saves them."""
    needs: Sequence[bool]
    """For each tensor argument, whether its gradient is wanted."""
    shapes: Sequence[Any]
    """The shapes of the arguments that are not saved."""


class Operator:
    """A registered operator. Its schema lists the tensors first.

    Args:
        schema: The name and signature, which the function in `ops.cpp` mirrors.
        fake: Makes empty results of the right shapes, strides and dtypes.
        backward: `backward(saved, *grads)` gives the gradients of the leading tensors, by differentiable
            operations. The gradient of an unused result is None. Without it, `composite` is differentiated.
        composite: The same function in differentiable operations, for forward mode.
        linear: Instead of `composite`, the arguments in each of which the one result is linear. A tuple
            stands for arguments in which it is linear together, such as two that it adds.
        tangent: For a `linear` operator that adds a constant, the same without the constant.
        unsaved: The tensor arguments that `backward` does not read.
        saves_outputs: Whether `backward` reads the results.
        batched: The tensor arguments whose first axis is a batch that all results share, or a function of
            the arguments that gives them. vmap folds its axis into that one, or else loops.
    """

    def __init__(
        self,
        schema: str,
        *,
        fake: Callable[..., Any],
        backward: Callable[..., Sequence[Tensor | None]] | None = None,
        composite: Callable[..., Any] | None = None,
        linear: derivatives.Linear = (),
        tangent: Callable[..., Tensor] | None = None,
        unsaved: Sequence[int] = (),
        saves_outputs: bool = False,
        batched: batching.Batched = (),
    ) -> None:
        name = _LIBRARY.define(schema, tags=torch.Tag.pt2_compliant_tag)
        self.op = getattr(getattr(torch.ops, NAMESPACE), name).default
        # Enters the dispatcher without asking each argument for a `__torch_function__`.
        self._dispatch = functools.partial(torch._C._dispatch_call_boxed, self.op._handle)
        self.composite = composite
        self._tensors = sum("Tensor" in str(argument.type) for argument in self.op._schema.arguments)
        self._linear = linear
        self._tangent = tangent or self.op
        self._differentiable = backward is not None or composite is not None
        torch.library.register_fake(self.op, fake, lib=_LIBRARY)
        torch.library.register_vmap(self.op, batching.rule(self.op, batched), lib=_LIBRARY)
        _LIBRARY.impl(name, self._autograd_kernel, "Autograd")
        self._function = self._make_function(
            name, backward or self._composite_backward, unsaved, saves_outputs
        )

    def __call__(self, *args: Any) -> Any:
        """Run the operator. Plain eager calls do the Autograd kernel's work here, to save host time."""
        if _is_compiling():
            return self.op(*args)
        if forward_ad._current_level >= 0:
            return (self.composite or self.op)(*args)
        if transforms_active() or _is_overridden(args):
            return self.op(*args)
        if self._differentiable and torch.is_grad_enabled():
            tensors = args[: self._tensors]
            for tensor in tensors:
                if tensor is not None and tensor.requires_grad:
                    return self._function.apply(*tensors, args[self._tensors :])
        guard = _below_autograd()  # acts for as long as it lives, which is quicker than a `with`
        try:
            return self._dispatch(*args)
        finally:
            del guard

    def _autograd_kernel(self, *args: Any) -> Any:
        if forward_ad._current_level >= 0 and derivatives.any_tangent(args[: self._tensors]):
            if self.composite is not None:
                return self.composite(*args)
            return derivatives.linear_dual(self._reverse_mode, self._tangent, self._linear, args)
        return self._reverse_mode(*args)

    def _reverse_mode(self, *args: Any) -> Any:
        tensors, options = args[: self._tensors], args[self._tensors :]
        if self._differentiable and torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
            if not transforms_active():
                return self._function.apply(*tensors, options)
            with enable_single_level_autograd_function():
                return self._function.apply(*tensors, options)
        with _below_autograd():
            if forward_ad._current_level < 0:
                return self.op(*args)
            with forward_ad._set_fwd_grad_enabled(True):  # outer levels must still see the call
                return self.op(*args)

    def _composite_backward(self, saved: Saved, *grads: Tensor | None) -> Sequence[Tensor | None]:
        assert self.composite is not None
        return derivatives.pull_back(self.composite, (*saved.inputs, *saved.options), saved.needs, grads)

    def _make_function(
        self,
        name: str,
        formula: Callable[..., Sequence[Tensor | None]],
        unsaved: Sequence[int],
        outputs: bool,
    ) -> Any:
        op, count = self._dispatch, self._tensors

        def forward(ctx: Any, *args: Any) -> Any:
            *tensors, ctx.options = args
            with _below_autograd():
                if transforms_active():  # the levels outside this one must still see the call
                    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
                        result = op(*tensors, *ctx.options)
                else:
                    result = op(*tensors, *ctx.options)
            ctx.set_materialize_grads(False)
            ctx.shapes = [None if tensors[i] is None else tensors[i].shape for i in unsaved]
            for i in unsaved:
                tensors[i] = None
            if outputs:
                tensors += result if isinstance(result, tuple) else (result,)
            ctx.save_for_backward(*tensors)
            return result

        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            if all(grad is None for grad in grads):
                return (None,) * (count + 1)
            kept, needs = ctx.saved_tensors, ctx.needs_input_grad[:count]
            results = formula(Saved(kept[:count], ctx.options, kept[count:], needs, ctx.shapes), *grads)
            wanted = [result if need else None for result, need in zip(results, needs, strict=False)]
            return (*wanted, *[None] * (count + 1 - len(wanted)))

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(f"{NAMESPACE}_{name}", (_SingleLevelFunction,), methods)


def empty_like_if(wanted: bool, like: Tensor | None, other: Tensor | None = None) -> Tensor:
    """Make a fake gradient: dense like its argument, or the empty stand-in for an unwanted one."""
    source = like if like is not None else other
    assert source is not None
    return source.new_empty(source.shape if wanted and like is not None else (0,))

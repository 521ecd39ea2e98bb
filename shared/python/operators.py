"""Makes a native kernel a full torch operator: fake, derivatives of any order, vmap, and export.

`torch.library.register_autograd` gives silent zeros in forward mode and fails under `torch.func`, and an
`autograd.Function` that covers those is slow and stops `torch.compile(fullgraph=True)`. So an operator
gets an Autograd kernel of the kind that torch's own have: it handles one level of differentiation, and
the dispatcher calls it once per level.
"""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from . import batching, compile_cache, derivatives, failures, recording, torch_internals
from . import flops as flop_counter
from .derivatives import Call
from .library import NAMESPACE, SCHEMAS
from .recording import is_tracing
from .torch_internals import below_autograd, in_forward_mode, set_forward_mode, transforms_active

_LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")


class Saved(NamedTuple):
    """What a backward formula gets beside the incoming gradients."""

    inputs: Any
    """The tensor arguments, as a named tuple; None for those that the operator does not save."""
    options: Any
    """The other arguments, as a named tuple."""
    outputs: Sequence[Any]
    """The results, if the operator saves them."""
    needs: Any
    """For each tensor argument, whether its gradient is wanted, as a named tuple."""
    shapes: Mapping[str, torch.Size]
    """The shapes of the arguments that are not saved."""


def _named_tuple(fields: Sequence[str]) -> Callable[..., Call]:
    return collections.namedtuple("Call", fields)


class Operator:
    """An operator that the native library has registered.

    The functions below get a call's arguments as one named tuple, with the schema's names.

    Args:
        name: Its name in `ops.cpp`, which has the schema.
        fake: Makes empty results of the right shapes, strides and dtypes.
        backward: `backward(saved, *grads)` gives the gradients of the leading tensors, by differentiable
            operations. The gradient of an unused result is None. Without it, `composite` is differentiated.
        composite: The same function in differentiable operations, for forward mode.
        linear: Instead of `composite`, the arguments in each of which the one result is linear. A tuple
            stands for arguments in which it is linear together, such as two that it adds.
        tangent: For a `linear` operator that adds a constant, the same without the constant.
        unsaved: The tensor arguments that `backward` does not read.
        saves_outputs: Whether `backward` reads the results, or which of them.
        editable: Whether the caller may still edit the first result in place, at the price of a second
            forward pass. The derivatives of `backward` must not pass through that result.
        batched: The tensor arguments whose first axis is a batch that all results share, or a function of
            the call that gives them. vmap folds its axis into that one, or else loops.
        portable: The same function for ONNX, by operations that have ONNX forms, and whose number does not
            depend on any size. It may give None for a result that only the backward pass reads.
        flops: Counts the operations of its products, two for each multiplication, as torch does.
    """

    def __init__(
        self,
        name: str,
        *,
        fake: Callable[[Call], Any],
        backward: Callable[..., Sequence[Tensor | None]] | None = None,
        composite: Callable[[Call], Any] | None = None,
        linear: derivatives.Linear = (),
        tangent: Callable[[Call], Tensor] | None = None,
        unsaved: Sequence[str] = (),
        saves_outputs: bool | slice = False,
        editable: bool = False,
        batched: batching.Batched = (),
        portable: Callable[[Call], Any] | None = None,
        flops: Callable[[Call], int] | None = None,
    ) -> None:
        schema = self._signature = SCHEMAS[name]
        overloads = getattr(getattr(torch.ops, NAMESPACE), name)
        self.op = overloads.default
        self._direct_call = torch_internals.direct_call(self.op)
        names = re.findall(r" (\w+)[,)]", schema.partition("->")[0])
        self._tensors = len(re.findall(r"Tensor\?? \w", schema))
        self._call_type, self._inputs_type, self._options_type = map(
            _named_tuple, (names, names[: self._tensors], names[self._tensors :])
        )
        self.composite = None if composite is None else self._positional(composite)
        self._portable = None if portable is None else self._positional(portable)
        self._linear = linear
        self._tangent = tangent or (lambda call: self.op(*call))
        self._differentiable = backward is not None or composite is not None
        self._formula = backward or self._composite_backward
        self._unsaved = {argument: names.index(argument) for argument in unsaved}
        self._saved_outputs = slice(None) if saves_outputs is True else saves_outputs
        self._editable = editable
        torch.library.register_fake(self.op, compile_cache.tagging(self._positional(fake)), lib=_LIBRARY)
        torch.library.register_vmap(self.op, batching.rule(self.op, self._call_type, batched), lib=_LIBRARY)
        if flops is not None:
            flop_counter.register(overloads, self._positional(flops))
        if torch_internals.HAS_AUTOGRAD_KERNELS:
            _LIBRARY.impl(name, self._autograd_kernel, "Autograd")
        methods = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        self._function: Any = type(f"{NAMESPACE}_{name}", (torch_internals.SingleLevelFunction,), methods)

    def __call__(self, *args: Any) -> Any:
        """Run the operator. Plain eager calls do the Autograd kernel's work here, to save host time."""
        if is_compiling() or is_tracing():
            return self._record(args)
        if in_forward_mode():
            return (self.composite or self.op)(*args)
        if transforms_active() or has_torch_function(args):
            return self.op(*args) if torch_internals.HAS_AUTOGRAD_KERNELS else self._reverse_mode(*args)
        if self._needs_graph(args):
            return self._function.apply(*args[: self._tensors], args[self._tensors :])
        return self._run(self._direct_call, args)

    def _record(self, args: Sequence[Any]) -> Any:
        if not recording.in_onnx_export():
            return self.op(*args) if is_compiling() else recording.traced_call(self.op, self._signature, args)
        if self._portable is None:
            raise NotImplementedError(f"{self.op.name()} gives a gradient, and cannot be exported to ONNX")
        return self._portable(*args)

    def _positional(self, function: Callable[[Call], Any]) -> Callable[..., Any]:
        return lambda *args: function(self._call_type(*args))

    def _needs_graph(self, args: Sequence[Any]) -> bool:
        if self._differentiable and torch.is_grad_enabled():
            for tensor in args[: self._tensors]:
                if tensor is not None and tensor.requires_grad:
                    return True
        # A Function refuses tangents, where the bare kernel would drop them in silence.
        return self._differentiable and not torch_internals.SEES_FORWARD_MODE

    @staticmethod
    def _run(call: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Run the operator below autograd."""
        guard = below_autograd()  # acts for as long as it lives, which is quicker than a `with`
        try:
            return call(*args)
        except RuntimeError as error:
            failures.reraise(error, args)
        finally:
            del guard

    def _autograd_kernel(self, *args: Any) -> Any:
        if in_forward_mode() and derivatives.any_tangent(args[: self._tensors]):
            if self.composite is not None:
                return self.composite(*args)
            return derivatives.linear_dual(
                self._reverse_mode, self._tangent, self._linear, self._call_type(*args)
            )
        return self._reverse_mode(*args)

    def _reverse_mode(self, *args: Any) -> Any:
        tensors, options = args[: self._tensors], args[self._tensors :]
        if self._needs_graph(args):
            if not transforms_active():
                return self._function.apply(*tensors, options)
            with torch_internals.allow_single_level_functions():
                return self._function.apply(*tensors, options)
        if not in_forward_mode():
            return self._run(self.op, args)
        with set_forward_mode(True):  # outer levels must still see the call
            return self._run(self.op, args)

    def _composite_backward(self, saved: Saved, *grads: Tensor | None) -> Sequence[Tensor | None]:
        assert self.composite is not None
        return derivatives.pull_back(self.composite, (*saved.inputs, *saved.options), saved.needs, grads)

    def _forward(self, ctx: Any, *args: Any) -> Any:
        *tensors, ctx.options = args
        transformed = transforms_active()
        if transformed:  # the levels outside this one must still see the call
            with torch.enable_grad(), set_forward_mode(True):
                result = self._run(self._direct_call, (*tensors, *ctx.options))
        else:
            result = self._run(self._direct_call, (*tensors, *ctx.options))
        ctx.set_materialize_grads(False)
        ctx.shapes = {}
        for argument, i in self._unsaved.items():
            if tensors[i] is not None:
                ctx.shapes[argument] = tensors[i].shape
            tensors[i] = None
        if self._saved_outputs:
            tensors += (result if isinstance(result, tuple) else (result,))[self._saved_outputs]
        ctx.was_edited = None
        if self._editable:
            out = tensors[self._tensors]
            if type(out) is Tensor and not (transformed or out.is_meta) and torch_internals.HAS_VERSIONS:
                # Autograd would refuse an edited result, but does not see edits through this alias.
                tensors[self._tensors], ctx.was_edited = out.data, torch_internals.watch_for_edits(out)
            else:
                tensors[self._tensors] = out.clone()  # which a compiler drops again
        ctx.save_for_backward(*tensors)
        return result

    def _backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        count = self._tensors
        if all(grad is None for grad in grads):
            return (None,) * (count + 1)
        kept, needs = ctx.saved_tensors, ctx.needs_input_grad[:count]
        if torch.is_grad_enabled():  # torch.func.vjp has ended by now, and its wrappers would hide the graph
            kept = [x if x is None else torch_internals.unwrap_if_dead(x) for x in kept]
        inputs, outputs = kept[:count], kept[count:]
        if ctx.was_edited is not None and ctx.was_edited():
            outputs = self._run(self._direct_call, (*inputs, *ctx.options))
        saved = Saved(
            self._inputs_type(*inputs),
            self._options_type(*ctx.options),
            outputs,
            self._inputs_type(*needs),
            ctx.shapes,
        )
        results = self._formula(saved, *grads)
        wanted = [result if need else None for result, need in zip(results, needs, strict=False)]
        return (*wanted, *[None] * (count + 1 - len(wanted)))


def may_be_differentiated(*tensors: Tensor) -> bool:
    """Tell whether a function of these could be asked for a derivative, now or in a recorded graph."""
    if recording.is_recording() or in_forward_mode() or transforms_active():
        return True
    return not torch_internals.SEES_FORWARD_MODE or (
        torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    )


def empty_like_if(wanted: bool, like: Tensor | None, other: Tensor | None = None) -> Tensor:
    """Make a fake gradient: dense like its argument, or the empty stand-in for an unwanted one."""
    source = like if like is not None else other
    assert source is not None
    return source.new_empty(source.shape if wanted and like is not None else (0,))


def fake_gradients(call: Call) -> tuple[Tensor, ...]:
    """Fake a backward operator that gives the gradient of each argument `x` for which it has a `need_x`."""
    needs = derivatives.needs_of(call)
    first = getattr(call, next(iter(needs)))
    return tuple(empty_like_if(need, getattr(call, name), first) for name, need in needs.items())

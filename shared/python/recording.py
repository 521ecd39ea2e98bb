"""Calls that are recorded, not run: by the compiler, the exporters, `torch.jit.trace` and `torch.fx`."""

import functools
import linecache
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .torch_internals import assume, in_fx_trace

_F = TypeVar("_F", bound=Callable[..., Any])
_jit: Any = torch.jit  # whose public names mypy cannot see
is_tracing: Callable[[], bool] = _jit.is_tracing

# The tracer warns of each test of a size. Ours only raise errors, or choose between ways to the same result.
warnings.filterwarnings(
    "ignore",
    category=_jit.TracerWarning,
    module=r"(nearops|natten|pointops|pointnet2_ops|knn_cuda|_nearops_pointops)\b",
)


def is_recording() -> bool:
    """Tell whether calls are being recorded as a graph, in which sizes are symbols and values are unknown."""
    return is_compiling() or is_tracing()


def in_onnx_export() -> bool:
    """Tell whether that graph is for ONNX."""
    return is_recording() and torch.onnx.is_in_onnx_export()


def is_symbolic(size: Any) -> bool:
    """Tell whether a size follows the inputs of the graph, so that reading it would freeze it."""
    return isinstance(size, torch.SymInt) or (isinstance(size, Tensor) and is_tracing())


def read_size(count: Tensor) -> int:
    """Wait for a size that depends on the data. In a graph, it stays a symbol."""
    if is_tracing():
        return cast(int, count)
    size = cast(int, count.item())
    assume(size >= 0)
    return size


def traced_call(op: Any, schema: str, args: Sequence[Any]) -> Any:
    """Call an operator under `torch.jit.trace`, whose sizes are tensors that only TorchScript can pass on."""
    kinds = re.findall(r"([\w?\[\]]+) \w+[,)]", schema.partition("->")[0])
    traced = {f"x{i}": x for i, x in enumerate(args) if isinstance(x, Tensor)}
    if not any(kind == "SymInt" and f"x{i}" in traced for i, kind in enumerate(kinds)):
        return op(*args)
    passed = [
        repr(x) if f"x{i}" not in traced else f"x{i}" if "Tensor" in kind else f"int(x{i})"
        for i, (kind, x) in enumerate(zip(kinds, args, strict=True))
    ]
    name = op.name().replace("::", ".")
    source = f"def call({', '.join(traced)}):\n    return torch.ops.{name}({', '.join(passed)})\n"
    return _scripted(source)(*traced.values())


@functools.cache
def _scripted(source: str) -> Any:
    """Compile for good, since a trace points to the functions that it calls and does not keep them alive."""
    file, scope = f"<nearops call {hash(source)}>", {"torch": torch, "__name__": "nearops"}
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # where it is read
    exec(compile(source, file, "exec"), scope)
    return _jit.script(scope["call"])


def leaf(function: _F) -> _F:
    """Make `torch.fx.symbolic_trace` record a function as one call, since it cannot run the checks inside."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and in_fx_trace() and (proxy := _find_proxy((args, kwargs))) is not None:
            return proxy.tracer.create_proxy("call_function", wrapper, args, kwargs)
        return function(*args, **kwargs)

    # The compiler counts recompilations by code object, so each function needs its own.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    return cast(_F, functools.update_wrapper(wrapper, function))


def _find_proxy(arguments: Any) -> torch.fx.Proxy | None:
    found: list[Any] = []
    torch.fx.node.map_aggregate(arguments, found.append)
    return next((x for x in found if isinstance(x, torch.fx.Proxy)), None)

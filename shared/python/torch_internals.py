"""Every private name of torch that nearops uses.

Each has a stand-in, for a torch that lacks it. With any of those, ordinary forward and backward passes still
run; forward mode, `torch.func` or `torch.compile` may not.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _find(module: str, name: str, stand_in: Any = None) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return stand_in


def _unsupported(*_: Any) -> Any:
    raise NotImplementedError(
        f"nearops does not support forward mode and torch.func on torch {torch.__version__}"
    )


_guard = _find("torch", "_C._AutoDispatchBelowAutograd")
_call_boxed = _find("torch", "_C._dispatch_call_boxed")
_interpreter_stack = _find("torch", "_C._functorch.get_interpreter_stack", list)
_VMAP = _find("torch", "_C._functorch.TransformType.Vmap")

HAS_AUTOGRAD_KERNELS = _guard is not None
"""Whether an Autograd kernel could pass a call on, rather than receive it again."""
SEES_FORWARD_MODE = hasattr(forward_ad, "_current_level")
HAS_VERSIONS = hasattr(Tensor, "_version")

below_autograd = _guard or contextlib.nullcontext
transforms_active = _find("torch", "_C._are_functorch_transforms_active", lambda: False)
unwrap_if_dead = _find("torch", "_C._functorch.unwrap_if_dead", lambda x: x)
any_autocast_enabled = _find("torch", "_C._is_any_autocast_enabled", lambda: True)
set_forward_mode = _find("torch.autograd.forward_ad", "_set_fwd_grad_enabled", _unsupported)
SingleLevelFunction = _find("torch.autograd.function", "_SingleLevelFunction", torch.autograd.Function)
allow_single_level_functions = _find(
    "torch._functorch.utils", "enable_single_level_autograd_function", _unsupported
)
register_pytree_node = _find("torch.utils._pytree", "register_pytree_node", lambda *args, **kwargs: None)
GetAttrKey = _find("torch.utils._pytree", "GetAttrKey")
in_fx_trace = _find("torch.fx._symbolic_trace", "is_fx_symbolic_tracing", lambda: False)
assume = _find("torch", "_check", lambda condition: None)


def scan_operator() -> Any:
    """Give the loop that the ONNX exporter knows."""
    return importlib.import_module("torch._higher_order_ops.scan").scan_op


def in_forward_mode() -> bool:
    """Tell whether a level of forward mode is open."""
    return SEES_FORWARD_MODE and forward_ad._current_level >= 0


def in_vmap() -> bool:
    """Tell whether any level of `torch.func` is a vmap."""
    return any(level.key() == _VMAP for level in _interpreter_stack() or ())


def direct_call(op: Any) -> Callable[..., Any]:
    """Give a function that enters the dispatcher without asking each argument for a `__torch_function__`."""
    return functools.partial(_call_boxed, op._handle) if _call_boxed and hasattr(op, "_handle") else op


def watch_for_edits(tensor: Tensor) -> Callable[[], bool]:
    """Give a function that tells whether a tensor has since been edited in place. It holds no memory."""
    witness, version = tensor.detach(), tensor._version
    witness.data = _NOTHING  # which leaves it the tensor's version counter
    return lambda: witness._version != version


_NOTHING = torch.empty(0, device="cpu")

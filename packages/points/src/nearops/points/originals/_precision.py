"""The precision of the original functions, whose kernels knew float32 alone."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from .._runtime import checks

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in checks.HALVES else value


def float32_under_autocast(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make a function take half precision as float32, and stay in that, wherever autocast is on."""

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if not tensors or not checks.under_autocast(tensors[0]):
            return function(*args, **kwargs)
        with torch.autocast(tensors[0].device.type, enabled=False):
            return function(*map(_widened, args), **{name: _widened(x) for name, x in kwargs.items()})

    return wrapper

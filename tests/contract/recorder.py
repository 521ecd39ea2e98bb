"""Finds the registered operators behind a case."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace.startswith("nearops"):
            self.calls.setdefault(func, [x.detach() if isinstance(x, torch.Tensor) else x for x in args])
        return func(*args, **(kwargs or {}))


def record_operators(case, device):
    """Gives each of our operators that the case calls, forward or backward, with its arguments."""
    with _Recorder() as recorder:
        case.run(case.make(device), **case.unchecked)
    assert recorder.calls
    return list(recorder.calls.items())

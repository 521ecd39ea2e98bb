"""Loads a package's native library, and reaches its switches."""

import contextlib
import ctypes
import dataclasses
from collections.abc import Iterator
from importlib import resources

import torch

if torch.__version__ < "2.10.0.dev":
    raise ImportError(f"nearops needs torch 2.10 or later, found {torch.__version__}")

PACKAGE = __name__.rsplit(".", 2)[0]
NAMESPACE = PACKAGE.replace(".", "_")

_native = ctypes.CDLL(str(resources.files(PACKAGE) / "_native.so"))
_native.nearops_build_info.restype = ctypes.c_char_p
_native.nearops_take_trace.restype = ctypes.c_char_p
_native.nearops_register()


@dataclasses.dataclass(frozen=True)
class BuildInfo:
    """How a package was built."""

    version: str
    """The package's version."""
    compiler: str
    """The C++ compiler's version."""
    cuda: str | None
    """The version of nvcc, or None in a build for the CPU only."""
    architectures: tuple[str, ...]
    """The GPUs compiled for, spelled as in `TORCH_CUDA_ARCH_LIST`."""


def build_info() -> BuildInfo:
    """Tell how this package was built, and for which GPUs."""
    facts = dict(line.split("=", 1) for line in _native.nearops_build_info().decode().splitlines())
    architectures = []
    for name in facts.get("architectures", "").split():
        number = name.removesuffix("-real")
        minor = len(number.rstrip("af")) - 1
        architectures.append(f"{number[:minor]}.{number[minor:]}{'+PTX' if number == name else ''}")
    return BuildInfo(facts["version"], facts["compiler"], facts.get("cuda"), tuple(architectures))


@contextlib.contextmanager
def general_kernels(enabled: bool = True) -> Iterator[None]:
    """Run only this package's general kernels, on every thread, while the block lasts."""
    previous = _native.nearops_set_general_only(enabled)
    try:
        yield
    finally:
        _native.nearops_set_general_only(previous)


_traces: list[list[str]] = []


def _collect() -> None:
    names = _native.nearops_take_trace().decode().split()
    for trace in _traces:
        trace.extend(names)


@contextlib.contextmanager
def trace_kernels() -> Iterator[list[str]]:
    """Record which of this package's kernels run, on every thread.

    Yields:
        A list that, once the block ends, holds a name per launch, such as `"attention/tensor_core"`.
    """
    _collect()
    _traces.append([])
    previous = _native.nearops_set_tracing(True)
    try:
        yield _traces[-1]
    finally:
        _native.nearops_set_tracing(previous)
        _collect()
        _traces.pop()

"""Loads a package's native library, and reaches its switches."""

import contextlib
import ctypes
import dataclasses
import threading
from collections.abc import Callable, Iterator
from importlib import resources
from typing import Generic, NamedTuple, TypeVar

import torch

from . import checks

if torch.__version__ < "2.10.0.dev":
    raise ImportError(f"nearops needs torch 2.10 or later, found {torch.__version__}")

PACKAGE = __name__.rsplit(".", 2)[0]
NAMESPACE = PACKAGE.replace(".", "_")


def library_path() -> str:
    """Give the path of this package's native library. A C++ program that loads it has the operators."""
    return str(resources.files(PACKAGE) / "_native.so")


_native = ctypes.CDLL(library_path())
_native.nearops_schemas.restype = ctypes.c_char_p
_native.nearops_build_info.restype = ctypes.c_char_p
_native.nearops_path_names.restype = ctypes.c_char_p
_native.nearops_take_trace.restype = ctypes.c_char_p

SCHEMAS: dict[str, str] = {
    line.partition("(")[0]: line for line in _native.nearops_schemas().decode().splitlines()
}
"""Each registered operator's, by its name."""
if not SCHEMAS:
    raise ImportError(f"torch refused the operators of {library_path()}. Is another copy of it loaded?")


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


_T = TypeVar("_T")


class _Blocks(Generic[_T]):
    """The open `with` blocks of a process-wide switch. In several threads, they may end in any order."""

    def __init__(self, apply: Callable[[list[_T]], object]) -> None:
        self._apply = apply
        self._values: dict[object, _T] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def open(self, value: _T) -> Iterator[None]:
        """Call `apply` with the open blocks' values, the latest last, as this one begins and as it ends."""
        block = object()
        try:
            with self._lock:
                self._values[block] = value
                self._apply(list(self._values.values()))
            yield
        finally:
            with self._lock:
                del self._values[block]
                self._apply(list(self._values.values()))


_forced = _Blocks[str](lambda names: _native.nearops_force_path(names[-1].encode() if names else b""))


@contextlib.contextmanager
def force_path(name: str) -> Iterator[None]:
    """Take the path of this name wherever an operator has one, on every thread, while the block lasts.

    Another path may have been quicker. A call that the path cannot serve raises an error, and an operator
    without such a path chooses as usual.

    Args:
        name: As `trace_kernels()` reports it after the slash, such as `"tensor_core"`.
    """
    names = _native.nearops_path_names().decode().split()
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {type(name).__name__}")
    if name not in names:
        raise ValueError(f"name must be one of this build's paths, {', '.join(names)}; got {name!r}")
    with _forced.open(name):
        yield


@contextlib.contextmanager
def general_kernels(enabled: bool = True) -> Iterator[None]:
    """Run only this package's general kernels, on every thread, while the block lasts."""
    with _forced.open("general" if checks.flag("enabled", enabled) else ""):
        yield


class Card(NamedTuple):
    """What paths and tile plans know of a GPU. It mirrors the Card of core/switches.h."""

    architecture: int
    multiprocessors: int
    shared_bytes: int
    l2_bytes: int


def _describe(cards: list[tuple[Card, bool]]) -> None:
    card, planning = cards[-1] if cards else (None, False)
    _native.nearops_describe_card(card and (ctypes.c_int * len(card))(*card), planning)


_cards = _Blocks[tuple[Card, bool]](_describe)


def describe_card(card: Card, *, planning: bool = False) -> contextlib.AbstractContextManager[None]:
    """For tests: take the GPU to be no more than `card`.

    With `planning` no GPU is needed. Calls on CPU tensors then compute nothing, and trace the launches that
    they would make on that card, as "name,blocks,threads,shared bytes,cluster,cooperative".
    """
    return _cards.open((card, planning))


_listeners: list[list[str]] = []


def _set_listeners(traces: list[list[str]]) -> None:
    """Hand what has run so far to the traces that were open, and go on with these."""
    _native.nearops_set_tracing(bool(traces))
    names = _native.nearops_take_trace().decode().split()
    for trace in _listeners:
        trace.extend(names)
    _listeners[:] = traces


_traces = _Blocks[list[str]](_set_listeners)


@contextlib.contextmanager
def trace_kernels() -> Iterator[list[str]]:
    """Record which of this package's kernels run, on every thread.

    Yields:
        A list that, once the block ends, holds a name per launch, such as `"attention/tensor_core"`.
    """
    trace: list[str] = []
    with _traces.open(trace):
        yield trace

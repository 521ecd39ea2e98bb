"""GPUs by their description, and what a call would launch on one."""

import contextlib
import importlib
from typing import NamedTuple

import torch

from .families import FAMILIES

LIBRARIES = [importlib.import_module(f"nearops.{family}._runtime.library") for family in FAMILIES]
Card = LIBRARIES[0].Card

CARDS = {
    "t4": Card(architecture=75, multiprocessors=40, shared_bytes=64 << 10, l2_bytes=4 << 20),
    "a100": Card(architecture=80, multiprocessors=108, shared_bytes=163 << 10, l2_bytes=40 << 20),
    "3090": Card(architecture=86, multiprocessors=82, shared_bytes=99 << 10, l2_bytes=6 << 20),
    "4090": Card(architecture=89, multiprocessors=128, shared_bytes=99 << 10, l2_bytes=72 << 20),
    "l4": Card(architecture=89, multiprocessors=58, shared_bytes=99 << 10, l2_bytes=48 << 20),
    "5090": Card(architecture=120, multiprocessors=170, shared_bytes=99 << 10, l2_bytes=96 << 20),
    "h100": Card(architecture=90, multiprocessors=132, shared_bytes=227 << 10, l2_bytes=50 << 20),
}


@contextlib.contextmanager
def described(card, planning=False):
    with contextlib.ExitStack() as stack:
        for library in LIBRARIES:
            stack.enter_context(library.describe_card(card, planning=planning))
        yield


def is_built_for_cuda():
    return all(library.build_info().cuda for library in LIBRARIES)


def running_card(limit=None):
    """The GPU as the kernels see it: its code may be for an older one, and `limit` may describe a lesser."""
    gpu = torch.cuda.get_device_properties()
    built = [round(10 * float(x.rstrip("+PTXaf"))) for x in LIBRARIES[0].build_info().architectures]
    architecture = max(x for x in built if x <= 10 * gpu.major + gpu.minor)
    card = Card(architecture, gpu.multi_processor_count, gpu.shared_memory_per_block_optin, gpu.L2_cache_size)
    return Card(*map(min, card, limit or card))


class Launch(NamedTuple):
    name: str
    blocks: int
    threads: int
    shared_bytes: int
    cluster: int
    cooperative: int


def launches(card, package, run):
    """Gives what `run()` would launch on the card. It takes CPU tensors, and its results are meaningless."""
    with described(card, planning=True), package.trace_kernels() as lines:
        run()
    return [Launch(name, *map(int, numbers)) for name, *numbers in (line.split(",") for line in lines)]


def paths_in(kernels):
    """The tuned paths among these kernel names, or else the general one.

    "gathered" counts as "tensor_core": the card's memory decides between them, kernel by kernel, and
    plans.json records how.
    """
    ran = {name.partition("/")[2].replace("gathered", "tensor_core") for name in kernels} - {""}
    return ran - {"general"} or ran


def expected_paths(case, dtype, card):
    """A case names its paths for compute capability 8.0 and later. Older cards have only the general one."""
    if case.on_hopper and card.architecture == 90 and dtype.itemsize == 2:
        return {"hopper", "streamed"} if "bias" in case.inputs else {"hopper"}  # which borrows a kernel
    return set(case.paths.get(dtype, "general").split()) if card.architecture >= 80 else {"general"}

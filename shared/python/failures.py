"""Turns a native library's report that memory ran out into torch's own kind of error."""

import re
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

_OUT_OF_MEMORY = re.compile(r"nearops: (CPU|CUDA) out of memory.*?(?:allocate (\d+) bytes\.)?$", re.MULTILINE)


def reraise(error: RuntimeError, args: Sequence[Any]) -> NoReturn:
    """Raise what an operator's `error` stands for, given the operator's arguments.

    Torch's C interface gives a status in place of its exception. Asking for the memory again from Python
    brings the allocator's own report, unless what the operator has freed meanwhile makes room.
    """
    found = _OUT_OF_MEMORY.match(str(error))
    if found is None:
        raise error
    if found[1] == "CUDA" and found[2]:
        try:
            torch.empty(int(found[2]), dtype=torch.uint8, device=args[0].device)
        except torch.OutOfMemoryError as own:
            raise own from None
    raise torch.OutOfMemoryError(found[0]) from None

"""What a family hands to the benchmark command, in its benchmarks.py."""

import dataclasses
from collections.abc import Callable

import torch


@dataclasses.dataclass
class Workload:
    inputs: list
    ours: Callable
    # The definition, which results are checked against. It is also timed, as the peer "plain".
    plain: Callable
    # More peers by name. Each is made only when it is wanted, and may raise ImportError. Making one gives
    # a function of `inputs`, or a function and inputs of its own.
    peers: dict = dataclasses.field(default_factory=dict)
    # The inputs with a batch axis. The check then covers the first and the last of the batch.
    batched: tuple = ()
    batch_axis: int = 0
    # What "forward + backward" differentiates beside the floating-point inputs.
    parameters: list | None = None
    time_plain: bool = True
    # The relative error that the check allows, where the first input's dtype does not tell it.
    limit: float | None = None
    # Whether the check turns off TF32 in cuDNN, whose rounding would hide ours.
    has_convolutions: bool = False


@dataclasses.dataclass
class Row:
    name: str
    description: str
    # Takes the device. The CPU gets the same workload at batch 1 or 2, in float32.
    make: Callable[[str], Workload]
    # In milliseconds on an H100, as (forward, forward + backward) or (forward,). A row of the sweep has none.
    target: tuple = ()
    floor: float | None = None
    # Peers that were measured in a separate run on the same model of card.
    recorded: dict = dataclasses.field(default_factory=dict)
    on_cpu: bool = True


def randn(device, dtype, *shapes, cpu_batch=1):
    """Random inputs whose first axis is a batch."""
    if device == "cpu":
        return [torch.randn(cpu_batch, *shape[1:]) for shape in shapes]
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def compiled(function):
    return lambda: torch.compile(function, fullgraph=True, dynamic=False)

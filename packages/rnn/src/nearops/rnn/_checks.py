"""The checks that the cell and sequence modules share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._runtime import checks


def features(input: Tensor, ranks: tuple[int, ...], size: int, weight: Tensor) -> Tensor:
    """Take a module's input, which autocast leaves as it is until its product."""
    checks.floating("input", input, autocast=False)
    if checks.under_autocast(input) and torch.float64 not in (input.dtype, weight.dtype):
        checks.same_device("input", input, "the module", weight)
    else:
        checks.floating("input", input, like=("the module", weight), autocast=False)
    if input.dim() not in ranks or input.shape[-1] != size:
        raise ValueError(
            f"input must have {' or '.join(map(str, ranks))} dimensions,"
            f" the last of input_size = {size}, got {tuple(input.shape)}"
        )
    return input


def carried(
    name: str, state: Tensor, like: tuple[str, Tensor], axes: tuple[str, ...] | None = None
) -> Tensor:
    """Take a state. Under autocast it stays float32, since rounding at each step loses small changes."""
    checks.floating(name, state, axes, autocast=False)
    if state.dtype == torch.float32 and like[1].dtype != torch.float64 and checks.under_autocast(state):
        checks.same_device(name, state, *like)
        return state
    return checks.floating(name, state, like=(like[0], checks.floating(*like)))


def states(hx: Any, shapes: Sequence[tuple[int, ...]], input: Tensor) -> list[Tensor]:
    """Take the GRU's state or the LSTM's pair of them, or make zeros."""
    if hx is None:
        return [input.new_zeros(shape) for shape in shapes]
    if len(shapes) == 2 and not (isinstance(hx, (tuple, list)) and len(hx) == 2):
        raise TypeError(f"hx must be a pair (h, c), got {type(hx).__name__}")
    named = [("hx", hx)] if len(shapes) == 1 else [("hx[0]", hx[0]), ("hx[1]", hx[1])]
    taken = []
    for (name, state), shape in zip(named, shapes, strict=True):
        taken.append(carried(name, state, ("input", input)))
        checks.shape(name, state, shape, "by the module's sizes and input's batch")
    return taken


def constructor_flags(
    names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Give the arguments of torch.nn's constructor, which begin with `names`, with its flags as bools."""

    def take(name: str, value: Any) -> Any:
        return checks.flag(name, value) if name in ("bias", "batch_first", "bidirectional") else value

    return [*map(take, names, args), *args[len(names) :]], {name: take(name, x) for name, x in kwargs.items()}


def _readable(x: Tensor) -> bool:
    """Tell whether a tensor's values can be checked without waiting for a device."""
    return x.is_cpu and checks.can_read_values(x)


def lengths(given: Any, steps: int, batch: int) -> Tensor:
    """Take each sequence's length, as whole numbers of any type, on any device."""
    value = checks.as_tensor("lengths", given)
    if value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"lengths must hold whole numbers, got {value.dtype}")
    value = value.detach().reshape(1) if value.dim() == 0 else value.detach()
    checks.shape("lengths", value, (batch,), "one for each sequence")
    whole = value.long()
    if _readable(value):
        if value.is_floating_point() and (wrong := value[whole != value]).numel():
            raise ValueError(f"lengths must hold whole numbers, got {wrong[0].item()}")
        if ((whole < 0) | (whole > steps)).any():
            raise ValueError(f"lengths must be in [0, {steps}], got {int(whole.min())} to {int(whole.max())}")
    return whole


def reset(given: Any, input: Tensor) -> Tensor:
    """Take a flag for each step of `input`: bools, or zeros and ones of any type."""
    value = checks.as_tensor("reset", given)
    if value.is_complex():
        raise TypeError(f"reset must hold bools, or zeros and ones, got {value.dtype}")
    if isinstance(given, Tensor):
        checks.same_device("reset", value, "input", input)
    checks.shape("reset", value, input.shape[:-1], "one flag for each step of input")
    flags = value.bool()
    if value.dtype != torch.bool and _readable(value) and (wrong := value[flags != value]).numel():
        raise ValueError(f"reset must hold bools, or zeros and ones, got {wrong[0].item()}")
    return flags.to(input.device)

"""Brings the original's arguments into the form that the operator and its definition take."""

import torch
from torch import Tensor

from ._runtime import checks

METHODS = {"none": -1, "dot": 0, "key": 1, "l1": 2, "relative_l1": 3, "relative_l2": 4, "l2": 5}


def method_number(name: str, method: checks.Int | str) -> int:
    """Take a similarity by its name or its number."""
    if type(method) is int and -1 <= method <= 5:
        return method
    number = METHODS.get(method) if isinstance(method, str) else checks.integer(name, method, least=-1)
    if number is None or number > 5:
        raise ValueError(f"{name} must be a name or a number from {METHODS}, got {method!r}")
    return number


def check_groups(name: str, channels: int, groups: int) -> None:
    """Check that a tensor's channels can be split into the groups."""
    if channels == 0 or channels % groups != 0:
        raise ValueError(f"{name}'s channels must be a positive multiple of groups, {groups}, got {channels}")


def prior_table(pos_weight: Tensor, kernel_size: checks.IntOrPair, groups: int) -> Tensor:
    """Give `pos_weight` the shape (groups, kH, kW). Of a rectangle, it decides which side is which."""
    a, b = checks.pair("kernel_size", kernel_size)
    if pos_weight.shape == (groups, a, b):
        return pos_weight
    if a != b and pos_weight.dim() >= 2 and pos_weight.shape[-2] == b:
        a, b = b, a
    if pos_weight.numel() != groups * a * b or (a != b and pos_weight.shape[-2:] != (a, b)):
        raise ValueError(
            f"pos_weight must have shape {(groups, a, b)} (groups, kH, kW), got {tuple(pos_weight.shape)}"
        )
    return pos_weight.reshape(groups, a, b)


def prior(pos_weight: Tensor, kernel_size: checks.IntOrPair, groups: int, query: Tensor) -> Tensor:
    """Take `pos_weight`, and give its table in the dtype that the query's sums are kept in."""
    dtype = checks.accumulator(query.dtype)
    (a, b) = checks.pair("kernel_size", kernel_size)
    if checks.is_like(pos_weight, dtype, query.device, (groups, a, b)):
        return pos_weight
    checks.floating("pos_weight", pos_weight, autocast=False)
    checks.same_device("pos_weight", pos_weight, "query", query)
    return checks.cast_to(prior_table(pos_weight, kernel_size, groups), dtype)


def split_saliency(key: Tensor, channels: int, groups: int, method: int) -> tuple[Tensor, Tensor | None]:
    """Part the key's first `channels` from the rest, of which each group gets one."""
    extra = key.shape[1] - channels
    if extra == 0:
        return key, None
    key, saliency = key.split([channels, extra], 1)
    if method < 0:
        return key, None
    return key, saliency.index_select(1, torch.arange(groups, device=key.device) * extra // groups)

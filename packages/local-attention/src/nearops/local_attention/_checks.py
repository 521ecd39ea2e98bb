"""The checks that several of this package's functions share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._runtime import checks
from ._window import Window

NCHW = ("B", "C", "H", "W")
TAPS = ("B", "H", "W", "taps")


def window(
    kH: checks.Int, kW: checks.Int, causal: bool | None, name: str = "casual_mask"
) -> tuple[int, int, bool]:
    """Take a window's size, and whether it is causal."""
    kh, kw = (
        checks.integer("kH", kH, most=checks.LARGEST_WINDOW),
        checks.integer("kW", kW, most=checks.LARGEST_WINDOW),
    )
    causal = checks.flag(name, causal)
    if causal and not (kh % 2 and kw % 2):
        raise ValueError(f"{name} needs a window of odd sizes, got {kh}x{kw}")
    return kh, kw, causal


def coarser(name: str, keys: Sequence[int], query_name: str, queries: Sequence[int]) -> None:
    """Check that the keys' batch and axes divide the queries'."""
    if keys == queries:
        return
    axes = ("length",) if len(keys) == 2 else ("depth", "height", "width")[1 - len(keys) :]
    for i, (axis, key, query) in enumerate(zip(("batch", *axes), keys, queries, strict=True)):
        if key != query and (key == 0 or query % key != 0 or (query == 0 and i > 0)):
            where = f" on axis {i - 1}" if i else ""
            raise ValueError(f"{name}'s {axis} must divide {query_name}'s, {query}, got {key}{where}")


def first_map(name: str, value: Tensor, last: str = "D") -> Tensor:
    """Take the tensor that says how many axes a call has."""
    value = checks.floating(name, value)
    if not 4 <= value.ndim <= 6:
        raise ValueError(
            f"{name} must have shape (B, *S, heads, {last}) with one to three axes in S,"
            f" got {tuple(value.shape)}"
        )
    return value


def key_map(name: str, value: Tensor, query_name: str, query: Tensor) -> Tensor:
    """Take keys or values for these queries, with any positive number of channels."""
    value = checks.floating(name, value, like=(query_name, query))
    if value.ndim != query.ndim:
        raise ValueError(
            f"{name} must have shape (Bk, *Sk, kv_heads, channels) with the {query.ndim - 3} axes of"
            f" {query_name}, got {tuple(value.shape)}"
        )
    (*queries, heads, _), (*keys, key_heads, channels) = query.shape, value.shape
    coarser(name, keys, query_name, queries)
    if key_heads == 0 or heads == 0 or heads % key_heads != 0:
        raise ValueError(f"{name}'s heads must divide {query_name}'s, {heads}, got {key_heads}")
    if channels == 0:
        raise ValueError(f"{name} must have at least one channel, got shape {tuple(value.shape)}")
    return value


def keys(query: Tensor, key: Tensor) -> Tensor:
    """Take the keys for these queries."""
    key = key_map("key", key, "query", query)
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(
            f"key and query must have the same positive D, got {key.shape[-1]} and {query.shape[-1]}"
        )
    return key


def keys_and_values(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Take the other two maps of fused attention."""
    key = keys(query, key)
    value = checks.floating("value", value, like=("query", query))
    checks.shape("value", value, (*key.shape[:-1], *value.shape[-1:]), "key's, but for the last size")
    return key, key_map("value", value, "query", query)


def bias(table: Tensor, query: Tensor, window: Window) -> Tensor:
    """Take a bias, in the dtype that logits are kept in."""
    table = checks.cast_to(checks.floating("bias", table, autocast=False), checks.accumulator(query.dtype))
    checks.same_device("bias", table, "query", query)
    checks.shape("bias", table, (query.shape[-2], *window.bias_sizes()), "an entry per head and offset")
    return table


def key_mask(mask: checks.TensorLike, key: Tensor) -> Tensor:
    """Take the flags of the keys that count. Integers are true where they are not 0."""
    flags = checks.as_tensor("key_mask", mask, key.device)
    if flags.is_floating_point() or flags.is_complex():
        raise TypeError(f"key_mask must be bool, True for a key that counts, got {flags.dtype}")
    checks.same_device("key_mask", flags, "key", key)
    checks.shape("key_mask", flags, key.shape[:-2], "an entry per key")
    return checks.cast_to(flags, torch.bool)


def extra_tokens(
    extra_key: Tensor | None, extra_value: Tensor | None, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor]:
    """Take the tokens that every query sees."""
    if extra_key is None or extra_value is None:
        given = "extra_value" if extra_key is None else "extra_key"
        raise ValueError(f"extra_key and extra_value must come together, got only {given}")
    extra_key = checks.floating("extra_key", extra_key, ("Bk", "X", "kv_heads", "D"), ("key", key))
    extra_value = checks.floating("extra_value", extra_value, ("Bk", "X", "kv_heads", "Dv"), ("key", key))
    tokens = (key.shape[0], extra_key.shape[1])
    checks.shape("extra_key", extra_key, (*tokens, *key.shape[-2:]), "key's batch, heads and channels")
    checks.shape(
        "extra_value", extra_value, (*tokens, *value.shape[-2:]), "extra_key's, with value's channels"
    )
    return extra_key, extra_value

"""The checks that several of this package's functions share."""

from collections.abc import Sequence

from torch import Tensor

from ._ops import BORDERS
from ._runtime import checks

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
    """Check that the keys' (batch, height, width) divide the queries'."""
    if keys == queries:
        return
    for axis, key, query in zip(("batch", "height", "width"), keys, queries, strict=True):
        if key != query and (key == 0 or query % key != 0 or (query == 0 and axis != "batch")):
            raise ValueError(f"{name}'s {axis} must divide {query_name}'s, {query}, got {key}")


def keys_and_values(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Take the other two maps of fused attention."""
    key = checks.floating("key", key, ("Bk", "Hk", "Wk", "kv_heads", "D"), ("query", query))
    value = checks.floating("value", value, ("Bk", "Hk", "Wk", "kv_heads", "Dv"), ("query", query))
    (*queries, heads, depth), (*keys, key_heads, key_depth) = query.shape, key.shape
    coarser("key", keys, "query", queries)
    if key_depth != depth or depth == 0:
        raise ValueError(f"key and query must have the same positive D, got {key_depth} and {depth}")
    if key_heads == 0 or heads % key_heads != 0:
        raise ValueError(f"key's heads must divide query's, {heads}, got {key_heads}")
    checks.shape("value", value, (*keys, key_heads, value.shape[4]), "key's, but for the last size")
    return key, value


def border(name: str) -> str:
    """Take the name of a border."""
    if name not in BORDERS:
        raise ValueError(f"border must be one of {BORDERS}, got {name!r}")
    return name

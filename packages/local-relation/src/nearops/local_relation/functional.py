"""The public function."""

from torch import Tensor

from . import _arguments, _ops
from ._runtime import checks
from ._runtime.checks import Int, IntOrPair
from ._runtime.recording import leaf


@leaf
def local_relation(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pos_weight: Tensor,
    kernel_size: IntOrPair,
    groups: Int,
    stride: IntOrPair = 1,
    dilation: IntOrPair = 1,
    scale: float = 1.0,
    no_define_value: float = -100.0,
    norm_method: Int = 0,
    sim_method: Int | str = 0,
    batch_step: Int = 32,
) -> Tensor:
    """Sum each window of values by a softmax of query-key similarities and a learned prior.

    Args:
        query: `(B, Cq, H, W)`.
        key: `(B, Cq + S, Hi, Wi)`. The last `S` channels, if any, are saliency.
        value: `(B, Cv, Hi, Wi)`.
        pos_weight: The prior, `(groups, kH, kW)`. For a square window, any shape with those elements.
        kernel_size: The window's size, or its two sides in either order.
        groups: The number of contiguous channel blocks, each with its own softmax.
        stride: The distance between the windows of neighbouring queries; a pair is (height, width).
        dilation: The distance between taps; a pair is (height, width).
        scale: Multiplies the sum of a group's similarities.
        no_define_value: The logit of a tap outside the image, before the prior. Its value is 0.
        norm_method: Must be 0, softmax.
        sim_method: `"none"`, `"dot"`, `"key"`, `"l1"`, `"relative_l1"`, `"relative_l2"` or `"l2"`, or their
            numbers, -1 to 5.
        batch_step: Has no effect.

    Returns:
        The sums, `(B, Cv, H, W)`.
    """
    groups, method = checks.integer("groups", groups), _arguments.method_number("sim_method", sim_method)
    if checks.integer("norm_method", norm_method, 0) != 0:
        raise ValueError(f"norm_method must be 0 (softmax), got {norm_method}")
    query = checks.floating("query", query, ("B", "Cq", "H", "W"))
    like = "query", query
    key = checks.floating("key", key, ("B", "Cq + S", "Hi", "Wi"), like)
    value = checks.floating("value", value, ("B", "Cv", "Hi", "Wi"), like)
    batch, channels, _, _ = query.shape
    key_batch, key_channels, height, width = key.shape
    value_shape = value.shape
    value_channels = value_shape[1]
    if channels % groups or value_channels % groups or channels == 0 or value_channels == 0:
        _arguments.check_groups("query", channels, groups)
        _arguments.check_groups("value", value_channels, groups)
    if key_batch != batch or key_channels < channels:
        raise ValueError(
            f"key must have query's batch, {batch}, and {channels} or more channels, got {tuple(key.shape)}"
        )
    if value_shape != (expected := (batch, value_channels, height, width)):
        checks.shape("value", value, expected, "key's batch, height and width")

    prior = _arguments.prior(pos_weight, kernel_size, groups, query)
    saliency = None
    if key_channels > channels:
        key, saliency = _arguments.split_saliency(key, channels, groups, method)
    (sy, sx), (dy, dx) = checks.pair("stride", stride), checks.pair("dilation", dilation)
    scale, pad = checks.number("scale", scale), checks.number("no_define_value", no_define_value)
    out: Tensor = _ops.relation(query, key, value, prior, saliency, sy, sx, dy, dx, scale, pad, method)[0]
    return out

"""The local relation layer."""

import torch
from torch import Tensor, nn

from . import _arguments
from ._runtime import checks
from ._runtime.checks import Int, IntOrPair
from ._runtime.recording import leaf
from .functional import local_relation


@leaf
def _tap_offsets(kernel_size: tuple[int, int], like: Tensor) -> Tensor:
    axes = [torch.arange(k, dtype=like.dtype, device=like.device) - k // 2 for k in kernel_size]
    return torch.stack(torch.meshgrid(axes, indexing="ij"))[None]


class LocalRelation(nn.Module):
    """The layer of Hu et al. 2019 (arXiv 1904.11491), a replacement for a spatial convolution.

    Args:
        channels: The input's channels.
        kernel_size: The window's size, or its height and width.
        stride: The step between windows.
        channels_per_group: How many channels share one softmax, and so one query and key channel.
        out_channels: The output's channels. The default is `channels`.
        dilation: The distance between taps.
        similarity: As `sim_method` in `local_relation`.
        prior_channels: The width of the network that turns tap offsets into the prior.
    """

    def __init__(
        self,
        channels: Int,
        kernel_size: IntOrPair = 7,
        stride: IntOrPair = 1,
        channels_per_group: Int = 8,
        *,
        out_channels: Int | None = None,
        dilation: IntOrPair = 1,
        similarity: Int | str = "l2",
        prior_channels: Int = 32,
    ) -> None:
        super().__init__()
        self.channels = checks.integer("channels", channels)
        self.groups, rest = divmod(self.channels, checks.integer("channels_per_group", channels_per_group))
        if rest:
            raise ValueError(f"channels_per_group must divide channels, {channels}, got {channels_per_group}")
        self.kernel_size = checks.pair("kernel_size", kernel_size, most=checks.LARGEST_WINDOW)
        self.stride = checks.pair("stride", stride)
        self.dilation = checks.pair("dilation", dilation)
        self.similarity = _arguments.method_number("similarity", similarity)
        hidden = checks.integer("prior_channels", prior_channels)
        outputs = self.channels if out_channels is None else checks.integer("out_channels", out_channels)

        self.query = nn.Conv2d(self.channels, self.groups, 1, self.stride)
        self.key = nn.Conv2d(self.channels, self.groups, 1)
        # A last bias would add the same to every tap, which a softmax ignores.
        self.prior = nn.Sequential(
            nn.Conv2d(2, hidden, 1), nn.ReLU(), nn.Conv2d(hidden, self.groups, 1, bias=False)
        )
        self.proj = nn.Conv2d(self.channels, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Map `(B, channels, H, W)` to `(B, out_channels, ceil(H / stride), ceil(W / stride))`."""
        x = checks.image("x", x, self.channels)
        prior = self.prior(_tap_offsets(self.kernel_size, self.proj.weight))
        window = (self.kernel_size, self.groups, self.stride, self.dilation)
        out: Tensor = self.proj(
            local_relation(self.query(x), self.key(x), x, prior, *window, sim_method=self.similarity)
        )
        return out

    def extra_repr(self) -> str:
        """Describe the window."""
        return f"kernel_size={self.kernel_size}, stride={self.stride}, dilation={self.dilation}"

"""The attention layers."""

from torch import Tensor, nn

from . import _checks, reference
from ._runtime import checks
from ._runtime.checks import Int
from .functional import local_attention


class _Projections(nn.Module):
    """The parameters that both layers have."""

    def __init__(self, inp_channels: Int, out_channels: Int, kH: Int, kW: Int) -> None:
        super().__init__()
        self.inp_channels = checks.integer("inp_channels", inp_channels)
        self.out_channels = checks.integer("out_channels", out_channels)
        self.kH, self.kW, _ = _checks.window(kH, kW, causal=False)
        self.conv1 = nn.Conv2d(self.inp_channels, self.out_channels, 1, bias=False)
        self.conv2 = nn.Conv2d(self.inp_channels, self.out_channels, 1, bias=False)
        self.conv3 = nn.Conv2d(self.inp_channels, self.out_channels, 1, bias=False)

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        checks.tensor("x", x, _checks.NCHW)
        if x.shape[1] != self.inp_channels:
            raise ValueError(f"x must have {self.inp_channels} channels, got {x.shape[1]}")
        return self.conv1(x), self.conv2(x), self.conv3(x)

    def extra_repr(self) -> str:
        return f"kH={self.kH}, kW={self.kW}"


class LocalAttention(_Projections):
    """One head of unscaled local attention between three 1x1 convolutions of the input.

    Args:
        inp_channels: The input's channels.
        out_channels: The channels of the queries, keys, values and output.
        kH: The window's height.
        kW: The window's width.
        border: As in `local_attention`. Models trained on the earlier `localAttention` need `"zero"`.
    """

    def __init__(
        self, inp_channels: Int, out_channels: Int, kH: Int, kW: Int, *, border: str = "mask"
    ) -> None:
        super().__init__(inp_channels, out_channels, kH, kW)
        self.border = _checks.border(border)

    def forward(self, x: Tensor) -> Tensor:
        """Map `(B, inp_channels, H, W)` to `(B, out_channels, H, W)`."""
        query, key, value = (y.permute(0, 2, 3, 1).unsqueeze(3) for y in self._project(x))
        out = local_attention(query, key, value, (self.kH, self.kW), border=self.border, scale=1.0)
        return out.squeeze(3).permute(0, 3, 1, 2)


class TorchLocalAttention(_Projections):
    """`LocalAttention` with `border="zero"`, in plain PyTorch. It has the same parameters."""

    @staticmethod
    def f_similar(a: Tensor, b: Tensor, kh: Int, kw: Int, casual_mask: bool = False) -> Tensor:
        """Do what `f_similar` does, with scores of 0 outside the image."""
        return reference.f_similar(a, b, *_checks.window(kh, kw, casual_mask), fill=0.0)

    @staticmethod
    def f_weighting(a: Tensor, b: Tensor, kh: Int, kw: Int, casual_mask: bool = False) -> Tensor:
        """Do what `f_weighting` does."""
        return reference.f_weighting(a, b, *_checks.window(kh, kw, casual_mask))

    def forward(self, x: Tensor) -> Tensor:
        """Map `(B, inp_channels, H, W)` to `(B, out_channels, H, W)`."""
        query, key, value = self._project(x)
        return self.f_weighting(
            value, self.f_similar(query, key, self.kH, self.kW).softmax(-1), self.kH, self.kW
        )

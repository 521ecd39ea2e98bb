"""The attention layers."""

from collections.abc import Sized

import torch
from torch import Tensor, nn

from . import _checks, _portable, _window, reference
from ._runtime import checks
from ._runtime.checks import Int, TensorLike
from ._runtime.recording import is_recording, leaf
from ._window import Borders, Ints
from .functional import local_attention


def _check_channels(name: str, x: Tensor, axes: tuple[str, ...], channels: int) -> None:
    checks.tensor(name, x, axes)
    if x.shape[-1] != channels:
        raise ValueError(f"{name} must have {channels} channels, last, got shape {tuple(x.shape)}")


@leaf
def _without_padding(
    x: Tensor, key_mask: TensorLike | None, axes: int, dim: int
) -> tuple[Tensor, Tensor | None]:
    _check_channels("x", x, ("B", *"DHW"[-axes:], "dim"), dim)
    if key_mask is None:
        return x, None
    flags = _checks.key_mask(key_mask, x.unsqueeze(-1))
    return x.masked_fill(~flags.unsqueeze(-1), 0), flags


@leaf
def _seen_by_all(x: Tensor, registers: Tensor | None, tokens: Tensor | None) -> Tensor:
    parts = [] if registers is None else [registers.expand(x.shape[0], -1, -1)]
    if tokens is not None:
        _check_channels("tokens", tokens, ("B", "X", "dim"), x.shape[-1])
        checks.shape("tokens", tokens, (x.shape[0], *tokens.shape[1:]), "x's batch")
        parts.append(tokens)
    return torch.cat(parts, 1) if parts else x.new_empty(x.shape[0], 0, x.shape[-1])


class WindowAttention(nn.Module):
    """Multi-head self-attention over a window of a line, an image or a volume, with channels last.

    Args:
        dim: The channels of the input and of the output.
        num_heads: It must divide `dim`.
        kernel_size: The window's size: one integer, or one for each axis.
        axes: The number of axes. The default is the length of `kernel_size`, or 2 for one integer.
        stride: As in `local_attention`.
        dilation: As in `local_attention`.
        border: As in `local_attention`.
        position_bias: Learn a bias for each head and offset, as the parameter `position_bias`.
        num_registers: Learn so many tokens, as the parameter `registers`, that every position also sees.
        bias: Give the projections `qkv` and `proj` a bias.
    """

    def __init__(
        self,
        dim: Int,
        num_heads: Int,
        kernel_size: Ints,
        *,
        axes: Int | None = None,
        stride: Ints = 1,
        dilation: Ints = 1,
        border: Borders = "mask",
        position_bias: bool = False,
        num_registers: Int = 0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.dim, self.num_heads = checks.integer("dim", dim), checks.integer("num_heads", num_heads)
        if self.dim % self.num_heads:
            raise ValueError(f"num_heads must divide dim, {self.dim}, got {self.num_heads}")
        if axes is None:
            axes = (
                len(kernel_size)
                if isinstance(kernel_size, Sized) and getattr(kernel_size, "ndim", None) != 0
                else 2
            )
        self.axes = checks.integer("axes", axes, most=3)
        window = _window.take(self.axes, kernel_size, stride, dilation, border)
        self.kernel_size, self.stride, self.dilation, _ = window
        self.border = tuple(_window.BORDERS[number] for number in window.border)
        checks.integer("kernel_size", max(window.size), most=checks.LARGEST_WINDOW)

        def learned(*shape: int) -> nn.Parameter:
            return nn.Parameter(nn.init.trunc_normal_(torch.empty(shape), std=0.02))

        self.qkv = nn.Linear(self.dim, 3 * self.dim, checks.flag("bias", bias))
        self.proj = nn.Linear(self.dim, self.dim, checks.flag("bias", bias))
        has_table, count = (
            checks.flag("position_bias", position_bias),
            checks.integer("num_registers", num_registers, 0),
        )
        self.position_bias = learned(self.num_heads, *window.bias_sizes()) if has_table else None
        self.registers = learned(count, self.dim) if count else None

    def forward(self, x: Tensor, key_mask: TensorLike | None = None, tokens: Tensor | None = None) -> Tensor:
        """Map `(B, *S, dim)` to the same shape.

        Args:
            x: The input.
            key_mask: `(B, *S)`, False at padding. No position sees that, and its content changes no result.
            tokens: `(B, X, dim)`, such as class or text tokens, that every position also sees.
        """
        x, key_mask = _without_padding(x, key_mask, self.axes, self.dim)
        extra_key = extra_value = None
        if self.registers is not None or tokens is not None:
            _, extra_key, extra_value = self._split(self.qkv(_seen_by_all(x, self.registers, tokens)))
        query, key, value = self._split(self.qkv(x))
        out = local_attention(
            query,
            key,
            value,
            self.kernel_size,
            stride=self.stride,
            dilation=self.dilation,
            border=self.border,
            bias=self.position_bias,
            key_mask=key_mask,
            extra_key=extra_key,
            extra_value=extra_value,
        )
        result: Tensor = self.proj(out.flatten(-2))
        return result

    def _split(self, projected: Tensor) -> tuple[Tensor, ...]:
        heads = 3, self.num_heads, self.qkv.in_features // self.num_heads
        # The ONNX exporter that traces would freeze the sizes of an `unflatten`.
        parts: tuple[Tensor, ...] = projected.reshape(projected.shape[:-1] + heads).unbind(-3)
        return parts

    def extra_repr(self) -> str:
        """Describe the window."""
        names = "num_heads", "kernel_size", "stride", "dilation", "border"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class _Projections(nn.Module):
    """The parameters that the two layers below have."""

    def __init__(self, inp_channels: Int, out_channels: Int, kH: Int, kW: Int) -> None:
        super().__init__()
        self.inp_channels = checks.integer("inp_channels", inp_channels)
        self.out_channels = checks.integer("out_channels", out_channels)
        self.kH, self.kW, _ = _checks.window(kH, kW, causal=False)
        self.conv1 = nn.Conv2d(self.inp_channels, self.out_channels, 1, bias=False)
        self.conv2 = nn.Conv2d(self.inp_channels, self.out_channels, 1, bias=False)
        self.conv3 = nn.Conv2d(self.inp_channels, self.out_channels, 1, bias=False)

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = checks.image("x", x, self.inp_channels)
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
        _window.borders(border, 2)
        self.border = border

    def forward(self, x: Tensor) -> Tensor:
        """Map `(B, inp_channels, H, W)` to `(B, out_channels, H, W)`."""
        query, key, value = (y.permute(0, 2, 3, 1).unsqueeze(3) for y in self._project(x))
        out = local_attention(query, key, value, (self.kH, self.kW), border=self.border, scale=1.0)
        return out.squeeze(3).permute(0, 3, 1, 2)


# The definitions take a step for each tap, and slice by the image's size, neither of which suits a graph.


@leaf
def _plain_similar(a: Tensor, b: Tensor, kh: int, kw: int, halved: bool) -> Tensor:
    if is_recording():
        return _portable.similar(a, b, _window.take(2, (kh, kw), 1, 1, "mask"), halved, 0.0)
    return reference.f_similar(a, b, kh, kw, halved, fill=0.0)


@leaf
def _plain_weighting(a: Tensor, b: Tensor, kh: int, kw: int, halved: bool) -> Tensor:
    if is_recording():
        return _portable.weighting(b, a, _window.take(2, (kh, kw), 1, 1, "mask"), halved)
    return reference.f_weighting(a, b, kh, kw, halved)


class TorchLocalAttention(_Projections):
    """`LocalAttention` with `border="zero"`, in plain PyTorch. It has the same parameters."""

    @staticmethod
    def f_similar(a: Tensor, b: Tensor, kh: Int, kw: Int, casual_mask: bool = False) -> Tensor:
        """Do what `f_similar` does, with scores of 0 outside the image."""
        return _plain_similar(a, b, *_checks.window(kh, kw, casual_mask))

    @staticmethod
    def f_weighting(a: Tensor, b: Tensor, kh: Int, kw: Int, casual_mask: bool = False) -> Tensor:
        """Do what `f_weighting` does."""
        return _plain_weighting(a, b, *_checks.window(kh, kw, casual_mask))

    def forward(self, x: Tensor) -> Tensor:
        """Map `(B, inp_channels, H, W)` to `(B, out_channels, H, W)`."""
        query, key, value = self._project(x)
        return self.f_weighting(
            value, self.f_similar(query, key, self.kH, self.kW).softmax(-1), self.kH, self.kW
        )

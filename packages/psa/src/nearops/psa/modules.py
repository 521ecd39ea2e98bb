"""The mask as a module, and PSANet's block."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from . import _checks, _ops, functional
from ._runtime import checks
from ._runtime.checks import Int, IntOrPair
from ._runtime.recording import in_onnx_export, is_recording, leaf
from ._runtime.torch_internals import in_forward_mode, transforms_active


class PSAMask(nn.Module):
    """`psa_mask` as a module: `PSAMask(psa_type, mask_H_, mask_W_)` or `PSAMask(psa_type, mask_size)`."""

    def __init__(
        self,
        psa_type: Int | str = 0,
        mask_H_: IntOrPair | None = None,
        mask_W_: Int | None = None,
        *,
        mask_size: IntOrPair | None = None,
    ) -> None:
        super().__init__()
        self.psa_type = _checks.psa_type(psa_type)
        if mask_size is not None and (mask_H_ is not None or mask_W_ is not None):
            raise ValueError("give either mask_size, or mask_H_ and mask_W_")
        if isinstance(mask_H_, (tuple, list)) and mask_W_ is None:
            mask_size = mask_H_
        self.mask_size: tuple[int, int] | None
        if mask_size is not None:
            self.mask_size = checks.pair("mask_size", mask_size, most=_checks.LARGEST_SIDE)
        else:
            self.mask_size = _checks.mask_size(mask_H_, mask_W_)  # type: ignore[arg-type]

    def forward(self, input: Tensor) -> Tensor:
        """Map `(N, mask_H_ * mask_W_, H, W)` to `(N, H * W, H, W)`."""
        return functional.psa_mask(input, self.psa_type, *(self.mask_size or ()))

    def extra_repr(self) -> str:
        """Describe the mask."""
        return f"psa_type={_checks.TYPES[self.psa_type]!r}, mask_size={self.mask_size}"


def _conv_norm_relu(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


def _resize(x: Tensor, size: Sequence[int]) -> Tensor:
    """Interpolate with channels last, or torch's CUDA kernel gives a thread all of a pixel's channels."""
    x = x if in_onnx_export() else x.contiguous(memory_format=torch.channels_last)
    out: Tensor = F.interpolate(x, size, mode="bilinear", align_corners=True)
    return out


def _channels_last(x: Tensor) -> Tensor:
    pixels: Tensor = _ops.transposed(x.flatten(2), None, None)
    return pixels.view(x.shape[0], *x.shape[2:], x.shape[1]).permute(0, 3, 1, 2)


class _Fork(torch.autograd.Function):
    """Gives `x`, and twice its copy with the channels last. One pass then adds up the three gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        pixels = _channels_last(x)
        return x.view_as(x), pixels, pixels.view_as(pixels)

    @staticmethod
    def backward(ctx: Any, direct: Tensor | None, *branches: Tensor | None) -> Tensor | None:
        given = [grad for grad in branches if grad is not None]
        if not given:
            return direct
        first, second, *_ = *(grad.movedim(1, 3).flatten(1, 2) for grad in given), None
        planes: Tensor = _ops.transposed(first, second, None if direct is None else direct.flatten(2))
        return planes.view(given[0].shape)


@leaf
def _forked(x: Tensor) -> Sequence[Tensor]:
    """Give the input for the output, and for each branch.

    The branches get the channels last where cuDNN would copy them so for each convolution: if the planes are
    not aligned.
    """
    if not x.is_cuda or is_recording() or x.stride(1) == 1 or x.stride(1) * x.element_size() % 16 == 0:
        return x, x, x
    if transforms_active() or in_forward_mode():
        return x, *[_channels_last(x)] * 2
    return cast(Sequence[Tensor], _Fork.apply(x))


@leaf
def _shrunk(x: Tensor, factor: int, like: Tensor) -> Tensor:
    height, width = x.shape[2:]
    if factor == 1:
        out = x
    elif not is_recording() and (height - 1) % factor == 0 and (width - 1) % factor == 0:
        # Every sample falls on a pixel. A slice's gradient is dense in the order of its axes.
        is_last = x.stride(1) == 1
        out = x.movedim(1, 3)[:, ::factor, ::factor].movedim(3, 1) if is_last else x[..., ::factor, ::factor]
    else:
        out = _resize(x, [(height - 1) // factor + 1, (width - 1) // factor + 1])
    return out.contiguous(
        memory_format=torch.channels_last if like.stride(1) == 1 else torch.contiguous_format
    )


@leaf
def _compact_attention(x: Tensor, logits: Tensor, psa_type: int, softmax: bool, factor: float) -> Tensor:
    if logits.shape[1] != x.shape[2] * x.shape[3]:
        raise ValueError(
            f"compact needs mask_h * mask_w to be the area of the shrunk map, {x.shape[2]}x{x.shape[3]},"
            f" got {logits.shape[1]}"
        )
    weights = logits.flatten(2).transpose(1, 2) if psa_type == 1 else logits.flatten(2)
    return functional.mix(x, weights.softmax(1) if softmax else weights, factor)


@leaf
def _beside(x: Tensor, result: Tensor, factor: int) -> Tensor:
    if factor == 1 or x.stride(1) == 1 or in_onnx_export():
        return torch.cat([x, result if factor == 1 else _resize(result, x.shape[2:])], 1)
    dtype = torch.promote_types(x.dtype, result.dtype)
    dtype = checks.accumulator(dtype) if x.is_cuda and checks.under_autocast(x) else dtype  # as torch resizes
    out: Tensor = _ops.beside(x.to(dtype), result.to(dtype))
    return out


class PSA(nn.Module):
    """PSANet's block. It loads the checkpoints of semseg's.

    Args:
        in_channels: The input's channels. The output has twice as many: the input, then the result.
        mid_channels: The channels that are attended over.
        psa_type: 0 collects, 1 distributes, and 2 does both.
        compact: Use the attention map as the `(HW, HW)` matrix itself.
        shrink_factor: Attend on a map of `(size - 1) // shrink_factor + 1`.
        mask_h: The mask's height.
        mask_w: The mask's width.
        normalization_factor: Divides the attention's result. None means the mask's area.
        psa_softmax: Whether the weights go through a softmax.
    """

    def __init__(
        self,
        in_channels: Int = 2048,
        mid_channels: Int = 512,
        psa_type: Int | str = 2,
        compact: bool = False,
        shrink_factor: Int = 2,
        mask_h: Int = 59,
        mask_w: Int = 59,
        normalization_factor: float | None = 1.0,
        psa_softmax: bool = True,
    ) -> None:
        super().__init__()
        outer, inner = (
            checks.integer("in_channels", in_channels),
            checks.integer("mid_channels", mid_channels),
        )
        self.psa_type = _checks.psa_type(psa_type, (*_checks.TYPES, "bi-direction"))
        self.compact, self.psa_softmax = (
            checks.flag("compact", compact),
            checks.flag("psa_softmax", psa_softmax),
        )
        self.shrink_factor = checks.integer("shrink_factor", shrink_factor)
        self.mask_h = checks.integer("mask_h", mask_h, most=_checks.LARGEST_SIDE)
        self.mask_w = checks.integer("mask_w", mask_w, most=_checks.LARGEST_SIDE)
        area = self.mask_h * self.mask_w
        self.normalization_factor = area if normalization_factor is None else normalization_factor

        def branch() -> tuple[nn.Module, nn.Module]:
            reduce = nn.Sequential(*_conv_norm_relu(outer, inner))
            return reduce, nn.Sequential(
                *_conv_norm_relu(inner, inner), nn.Conv2d(inner, area, 1, bias=False)
            )

        self.reduce, self.attention = branch()
        if self.psa_type == 2:
            self.reduce_p, self.attention_p = branch()
        self.proj = nn.Sequential(*_conv_norm_relu(inner * (2 if self.psa_type == 2 else 1), outer))

    def _attend(self, x: Tensor, reduced: Tensor, attention: nn.Module, psa_type: int) -> Tensor:
        x = _shrunk(reduced, self.shrink_factor, x)
        logits, factor, mask = attention(x), self.normalization_factor, (self.mask_h, self.mask_w)
        if self.compact:
            return _compact_attention(x, logits, psa_type, self.psa_softmax, factor)
        return functional.psa_attention(
            x, logits, psa_type, *mask, softmax=self.psa_softmax, normalization_factor=factor
        )

    def forward(self, x: Tensor) -> Tensor:
        """Map `(N, in_channels, H, W)` to `(N, 2 * in_channels, H, W)`."""
        forks = _forked(checks.image("x", x))
        x = forks[0]
        result = self._attend(x, self.reduce(forks[1]), self.attention, self.psa_type % 2)
        if self.psa_type == 2:
            result = torch.cat([result, self._attend(x, self.reduce_p(forks[2]), self.attention_p, 1)], 1)
        return _beside(x, self.proj(result), self.shrink_factor)

"""The mask as a module, and PSANet's block."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from . import _checks, functional
from ._runtime import checks
from ._runtime.checks import Int, IntOrPair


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


def _resize(x: Tensor, size: list[int]) -> Tensor:
    return x if list(x.shape[2:]) == size else F.interpolate(x, size, mode="bilinear", align_corners=True)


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

    def _attend(self, x: Tensor, reduce: nn.Module, attention: nn.Module, psa_type: int) -> Tensor:
        x = _resize(reduce(x), [(side - 1) // self.shrink_factor + 1 for side in x.shape[2:]])
        logits, factor = attention(x), self.normalization_factor
        if not self.compact:
            mask = self.mask_h, self.mask_w
            return functional.psa_attention(
                x, logits, psa_type, *mask, softmax=self.psa_softmax, normalization_factor=factor
            )
        if logits.shape[1] != x.shape[2] * x.shape[3]:
            raise ValueError(
                f"compact needs mask_h * mask_w to be the area of the shrunk map, {x.shape[2]}x{x.shape[3]},"
                f" got {self.mask_h}x{self.mask_w}"
            )
        weights = logits.flatten(2).mT if psa_type == 1 else logits.flatten(2)
        return functional.mix(x, weights.softmax(1) if self.psa_softmax else weights, factor)

    def forward(self, x: Tensor) -> Tensor:
        """Map `(N, in_channels, H, W)` to `(N, 2 * in_channels, H, W)`."""
        checks.tensor("x", x, ("N", "C", "H", "W"))
        result = self._attend(x, self.reduce, self.attention, self.psa_type % 2)
        if self.psa_type == 2:
            result = torch.cat([result, self._attend(x, self.reduce_p, self.attention_p, 1)], 1)
        return torch.cat([x, _resize(self.proj(result), list(x.shape[2:]))], 1)

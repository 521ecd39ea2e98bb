"""The attention layers, with the constructors of every generation."""

from typing import Any

from torch import Tensor, fx, nn
from torch.nn import functional as F

from ._nearops import window_scores, window_sum
from ._neighborhood import Neighborhood, fused, refuse_ambiguous, take
from .utils import flag, integers

fx.wrap("fused")


@fx.wrap
def _padded(x: Tensor, neighborhood: Neighborhood, channels: int) -> Tensor:
    rank = len(neighborhood.kernel_size)
    if x.ndim != rank + 2 or x.shape[-1] != channels:
        raise ValueError(f"x must have shape (B, *S, {channels}) with {rank} axes in S, got {tuple(x.shape)}")
    for axis, (size, step) in enumerate(zip(neighborhood.kernel_size, neighborhood.dilation, strict=True)):
        if size * step > x.shape[1 + axis]:
            x = F.pad(x, (0, 0) * (rank - axis) + (0, size * step - x.shape[1 + axis]))
    return x


@fx.wrap
def _cropped(out: Tensor, like: Tensor) -> Tensor:
    for axis in range(1, like.ndim - 1):
        if out.shape[axis] != like.shape[axis]:
            out = out.narrow(axis, 0, like.shape[axis])
    return out


class _NeighborhoodAttention(nn.Module):
    """Multi-head self-attention over a neighbourhood, on `(B, *S, dim)`.

    `bias` or `rel_pos_bias` says whether the layer learns a position bias, `rpb`. With neither, it has one
    if `attn_drop` is given without `is_causal`, as in programs written for 0.15 and earlier; and loading a
    `state_dict` then adds or drops it. An input shorter than `kernel_size * dilation` is padded with zeros.
    """

    na_dim: int
    rpb: nn.Parameter | None

    def __init__(
        self,
        dim: int | None = None,
        num_heads: int | None = None,
        kernel_size: Any = None,
        *ambiguous: Any,
        embed_dim: int | None = None,
        stride: Any = 1,
        dilation: Any = 1,
        is_causal: Any = None,
        bias: bool | None = None,
        rel_pos_bias: bool | None = None,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        attn_drop: float | None = None,
        proj_drop: float = 0.0,
        use_experimental_ops: bool = False,
        kernel_size_d: int | None = None,
        dilation_d: int | None = None,
    ) -> None:
        super().__init__()
        refuse_ambiguous(ambiguous, self.na_dim)
        if (dim is None) == (embed_dim is None):
            raise TypeError(f"give either dim or embed_dim, got {dim} and {embed_dim}")
        (self.embed_dim,) = integers("dim", embed_dim if dim is None else dim, 1)
        (self.num_heads,) = integers("num_heads", num_heads, 1)
        if self.embed_dim % self.num_heads:
            raise ValueError(f"num_heads must divide dim, {self.embed_dim}, got {self.num_heads}")
        self.head_dim = self.embed_dim // self.num_heads
        self.scale = qk_scale or self.head_dim**-0.5

        if self.na_dim != 3 and (kernel_size_d, dilation_d) != (None, None):
            raise TypeError("kernel_size_d and dilation_d are for NeighborhoodAttention3D")
        kernel_size = kernel_size if kernel_size_d is None else (kernel_size_d, kernel_size, kernel_size)
        dilation = dilation if dilation_d is None else (dilation_d, dilation or 1, dilation or 1)
        self.kernel_size, self.dilation, self.is_causal, self.stride = take(
            self.na_dim, kernel_size, dilation, is_causal, stride
        )

        asked = {
            flag(name, x) for name, x in (("bias", bias), ("rel_pos_bias", rel_pos_bias)) if x is not None
        }
        if len(asked) > 1:
            raise ValueError(f"bias and rel_pos_bias must agree, got {bias} and {rel_pos_bias}")
        self._rpb_follows_checkpoints = not asked and not any(self.is_causal)
        has_rpb = asked.pop() if asked else attn_drop is not None and is_causal is None
        self._neighborhood().check_bias(has_rpb)

        self.qkv = nn.Linear(self.embed_dim, 3 * self.embed_dim, flag("qkv_bias", qkv_bias))
        self.register_parameter("rpb", self._new_rpb() if has_rpb else None)
        self.attn_drop_rate = attn_drop or 0.0
        self.attn_drop = nn.Dropout(self.attn_drop_rate)
        self.proj = nn.Linear(self.embed_dim, self.embed_dim)
        self.proj_drop = nn.Dropout(proj_drop)

    def forward(self, x: Tensor) -> Tensor:
        """Map `(B, *S, dim)` to the same shape."""
        neighborhood = self._neighborhood()
        padded = _padded(x, neighborhood, self.embed_dim)
        heads = 3, self.num_heads, self.head_dim
        query, key, value = self.qkv(padded).reshape(padded.shape[:-1] + heads).unbind(-3)
        if self.training and self.attn_drop.p > 0:
            scores = window_scores(query, key, **neighborhood.window(), bias=self.rpb, scale=self.scale)
            out = window_sum(self.attn_drop(scores.softmax(-1)), value, **neighborhood.window())
        else:
            out = fused(neighborhood, query, key, value, self.rpb, self.scale)[0]
        out = _cropped(out, x)
        result: Tensor = self.proj_drop(self.proj(out.flatten(-2)))
        return result

    def extra_repr(self) -> str:
        """Describe the neighbourhood."""
        names = "head_dim", "num_heads", "kernel_size", "stride", "dilation", "is_causal"
        return ", ".join(
            [*(f"{name}={getattr(self, name)}" for name in names), f"has_bias={self.rpb is not None}"]
        )

    def _neighborhood(self) -> Neighborhood:
        return take(self.na_dim, self.kernel_size, self.dilation, self.is_causal, self.stride)

    def _new_rpb(self) -> nn.Parameter:
        shape = (self.num_heads, *(2 * size - 1 for size in self.kernel_size))
        return nn.Parameter(nn.init.trunc_normal_(self.qkv.weight.new_empty(shape), std=0.02))

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **keywords: Any
    ) -> None:
        if self._rpb_follows_checkpoints and f"{prefix}qkv.weight" in state_dict:
            if f"{prefix}rpb" not in state_dict:
                self.rpb = None
            elif self.rpb is None:
                self.rpb = self._new_rpb()
        super()._load_from_state_dict(state_dict, prefix, *args, **keywords)


class NeighborhoodAttention1D(_NeighborhoodAttention):
    """Neighbourhood attention on `(B, L, dim)`."""

    na_dim = 1


class NeighborhoodAttention2D(_NeighborhoodAttention):
    """Neighbourhood attention on `(B, H, W, dim)`."""

    na_dim = 2


class NeighborhoodAttention3D(_NeighborhoodAttention):
    """Neighbourhood attention on `(B, D, H, W, dim)`."""

    na_dim = 3

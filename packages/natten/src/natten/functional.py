"""The functions of every generation. Arguments that only tune NATTEN's speed are accepted and ignored.

Fused functions take `(B, *S, heads, D)`, and the two steps `(B, heads, *S, D)`.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from . import _dense
from ._nearops import merge_attention
from ._neighborhood import av, fused, qk, refuse_ambiguous, take
from .utils import flag

_F = TypeVar("_F", bound=Callable[..., Any])
_TUNING = frozenset(
    [
        f"{prefix}{side}_tile_{kind}"
        for prefix in ("", "backward_")
        for side in ("q", "kv")
        for kind in ("shape", "size")
    ]
    + [
        "backend",
        "backward_kv_splits",
        "backward_use_pt_reduction",
        "run_persistent_kernel",
        "kernel_schedule",
    ]
    + ["torch_compile", "attention_kwargs", "xformers_kwargs"]
)


def _named(name: str) -> Callable[[_F], _F]:
    """Give a function that is made for one rank the name under which it is found, and pickled."""

    def rename(function: _F) -> _F:
        function.__name__ = function.__qualname__ = name
        return function

    return rename


# Fused attention


def neighborhood_attention_generic(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: Any,
    stride: Any = 1,
    dilation: Any = 1,
    is_causal: Any = False,
    scale: float | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
    attention_kwargs: Any = None,
    backend: str | None = None,
    q_tile_shape: Any = None,
    kv_tile_shape: Any = None,
    backward_q_tile_shape: Any = None,
    backward_kv_tile_shape: Any = None,
    backward_kv_splits: Any = None,
    backward_use_pt_reduction: bool = False,
    run_persistent_kernel: bool = True,
    kernel_schedule: Any = None,
    torch_compile: bool = False,
    return_lse: bool = False,
) -> Any:
    """Attend over a neighbourhood on as many axes as the query has."""
    if not isinstance(query, Tensor):
        raise TypeError(f"query must be a tensor, got {type(query).__name__}")
    if not 4 <= query.ndim <= 6:
        raise ValueError(
            f"query must have shape (B, *S, heads, D) with one to three axes in S, got {tuple(query.shape)}"
        )
    neighborhood = take(query.ndim - 3, kernel_size, dilation, is_causal, stride)
    result = fused(neighborhood, query, key, value, None, scale, additional_keys, additional_values)
    return result if flag("return_lse", return_lse) else result[0]


def _fused_function(rank: int) -> Callable[..., Any]:
    @_named(f"na{rank}d")
    def function(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kernel_size: Any,
        *ambiguous: Any,
        stride: Any = 1,
        dilation: Any = 1,
        is_causal: Any = False,
        rpb: Tensor | None = None,
        scale: float | None = None,
        additional_keys: Tensor | None = None,
        additional_values: Tensor | None = None,
        return_lse: bool = False,
        **tuning: Any,
    ) -> Any:
        """Attend over a neighbourhood. Give the arguments after `kernel_size` by keyword."""
        refuse_ambiguous(ambiguous, rank)
        for name in tuning:
            if name not in _TUNING:
                raise TypeError(f"na{rank}d() got an unexpected keyword argument {name!r}")
        neighborhood = take(rank, kernel_size, dilation, is_causal, stride)
        result = fused(neighborhood, query, key, value, rpb, scale, additional_keys, additional_values)
        return result if flag("return_lse", return_lse) else result[0]

    return function


na1d, na2d, na3d = map(_fused_function, (1, 2, 3))


class _Fused:
    """Stands for an autograd function of 0.17, which programs call to choose its tiles."""

    rank: int

    @classmethod
    def apply(
        cls,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        kernel_size: Any,
        dilation: Any,
        is_causal: Any,
        scale: float | None,
        tiling: Any = None,
        backward_tiling: Any = None,
    ) -> Tensor:
        """Give the output."""
        return fused(take(cls.rank, kernel_size, dilation, is_causal), query, key, value, bias, scale)[0]


class FusedNeighborhoodAttention1D(_Fused):
    """Fused attention on a line."""

    rank = 1


class FusedNeighborhoodAttention2D(_Fused):
    """Fused attention on an image."""

    rank = 2


class FusedNeighborhoodAttention3D(_Fused):
    """Fused attention on a volume."""

    rank = 3


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    scale: float | None = None,
    seqlens_Q: Tensor | None = None,
    seqlens_KV: Tensor | None = None,
    cumulative_seqlen_Q: Tensor | None = None,
    cumulative_seqlen_KV: Tensor | None = None,
    max_seqlen_Q: int | None = None,
    max_seqlen_KV: int | None = None,
    backend: str | None = None,
    q_tile_size: int | None = None,
    kv_tile_size: int | None = None,
    backward_q_tile_size: int | None = None,
    backward_kv_tile_size: int | None = None,
    backward_kv_splits: int | None = None,
    backward_use_pt_reduction: bool = False,
    run_persistent_kernel: bool = True,
    kernel_schedule: Any = None,
    torch_compile: bool = False,
    return_lse: bool = False,
) -> Any:
    """Attend from each query of `(B, L, heads, D)` to every key, or to those of its own packed sequence."""
    if isinstance(is_causal, float):
        raise TypeError(f"the fourth argument is is_causal in NATTEN 0.21.7, got {is_causal}: pass scale=...")
    causal, with_lse = flag("is_causal", is_causal), flag("return_lse", return_lse)
    _dense.check(query, key, value)
    run = _dense.output_and_lse if with_lse else _dense.output
    if all(x is None for x in (seqlens_Q, seqlens_KV, cumulative_seqlen_Q, cumulative_seqlen_KV)):
        result = run(query, key, value, causal, scale or None)
    else:
        queries = _dense.sequences("Q", query, seqlens_Q, cumulative_seqlen_Q)
        keys, values = (_dense.sequences("KV", x, seqlens_KV, cumulative_seqlen_KV) for x in (key, value))
        if len(queries) != len(keys):
            raise ValueError(
                f"Q and KV must have equally many sequences, got {len(queries) - 1} and {len(keys) - 1}"
            )
        keys[-1], values[-1] = key[:, :0], value[:, :0]  # what is left over sees nothing
        result = _dense.joined(
            [run(*maps, causal, scale or None) for maps in zip(queries, keys, values, strict=True)]
        )
    return result if with_lse else result[0]


def merge_attentions(
    outputs: Sequence[Tensor],
    lse_tensors: Sequence[Tensor],
    torch_compile: bool = True,
    use_autograd_fix: bool = True,
) -> tuple[Tensor, Tensor]:
    """Join attentions of the same queries into one output and one log-sum-exp."""
    return merge_attention(outputs, lse_tensors, return_lse=True)


# The two steps


def _steps(rank: int) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    @_named(f"na{rank}d_qk")
    def scores(
        query: Tensor,
        key: Tensor,
        kernel_size: Any,
        dilation: Any = 1,
        additional_keys: Tensor | None = None,
        is_causal: Any = False,
        rpb: Tensor | None = None,
    ) -> Tensor:
        """Give the unscaled scores of each query's neighbourhood, and then those of the additional keys."""
        return qk(take(rank, kernel_size, dilation, is_causal), query, key, rpb, additional_keys)

    @_named(f"na{rank}d_av")
    def sums(
        attn: Tensor,
        value: Tensor,
        kernel_size: Any,
        dilation: Any = 1,
        additional_values: Tensor | None = None,
        is_causal: Any = False,
    ) -> Tensor:
        """Sum each query's neighbourhood, and the additional values, by the given weights."""
        return av(take(rank, kernel_size, dilation, is_causal), attn, value, additional_values)

    return scores, sums


(na1d_qk, na1d_av), (na2d_qk, na2d_av), (na3d_qk, na3d_av) = map(_steps, (1, 2, 3))


def _older_steps(rank: int) -> tuple[Callable[..., Tensor], ...]:
    @_named(f"na{rank}d_qk_with_bias")
    def with_bias(
        query: Tensor,
        key: Tensor,
        bias: Tensor | None,
        kernel_size: Any,
        dilation: Any = 1,
        additional_keys: Tensor | None = None,
    ) -> Tensor:
        """Give the scores with a bias, as in 0.15."""
        return qk(take(rank, kernel_size, dilation), query, key, bias, additional_keys)

    @_named(f"natten{rank}dqkrpb")
    def with_rpb(
        query: Tensor, key: Tensor, rpb: Tensor | None, kernel_size: Any, dilation: Any = 1
    ) -> Tensor:
        """Give the scores with a bias, as in 0.14."""
        return qk(take(rank, kernel_size, dilation), query, key, rpb)

    return with_bias, with_rpb


(na1d_qk_with_bias, natten1dqkrpb), (na2d_qk_with_bias, natten2dqkrpb) = map(_older_steps, (1, 2))
natten1dqk, natten1dav, natten2dqk, natten2dav = na1d_qk, na1d_av, na2d_qk, na2d_av


# The oldest names for volumes take the first axis apart from the other two.


def na3d_qk_with_bias(
    query: Tensor,
    key: Tensor,
    bias: Tensor | None,
    kernel_size_d: int,
    kernel_size: int,
    dilation_d: int = 1,
    dilation: int = 1,
    additional_keys: Tensor | None = None,
) -> Tensor:
    """Give the scores with a bias, as in 0.15."""
    sizes, dilations = (kernel_size_d, kernel_size, kernel_size), (dilation_d, dilation, dilation)
    return na3d_qk(query, key, sizes, dilations, additional_keys, rpb=bias)


def natten3dqkrpb(
    query: Tensor,
    key: Tensor,
    rpb: Tensor | None,
    kernel_size_d: int,
    kernel_size: int,
    dilation_d: int = 1,
    dilation: int = 1,
) -> Tensor:
    """Give the scores with a bias."""
    return na3d_qk_with_bias(query, key, rpb, kernel_size_d, kernel_size, dilation_d, dilation)


def natten3dqk(
    query: Tensor, key: Tensor, kernel_size_d: int, kernel_size: int, dilation_d: int = 1, dilation: int = 1
) -> Tensor:
    """Give the scores."""
    return na3d_qk_with_bias(query, key, None, kernel_size_d, kernel_size, dilation_d, dilation)


def natten3dav(
    attn: Tensor, value: Tensor, kernel_size_d: int, kernel_size: int, dilation_d: int = 1, dilation: int = 1
) -> Tensor:
    """Give the weighted sums."""
    return na3d_av(attn, value, (kernel_size_d, kernel_size, kernel_size), (dilation_d, dilation, dilation))

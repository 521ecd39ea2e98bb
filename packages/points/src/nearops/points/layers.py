"""The attention layers of three point transformers, each with its original's arguments and `state_dict`."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import _checks, stratified
from ._runtime import checks
from ._runtime.checks import Int, TensorLike
from ._runtime.recording import leaf
from ._vector_attention import Linear, Norm, grouped_vector, linear_of, point_transformer
from .clouds import knn
from .edges import Edges
from .functional import edge_attention


def _groups(name: str, value: Int, channels: int) -> int:
    groups = checks.integer(name, value)
    if channels % groups:
        raise ValueError(f"{name} must divide the {channels} channels, got {groups}")
    return groups


@leaf
def _per_point(name: str, features: Tensor, channels: int, xyz: Tensor | None) -> Tensor:
    checks.floating(name, features, ("N", "C"), autocast=False)
    if xyz is not None:
        _checks.in_space("the coordinates", xyz)
        checks.same_device(name, features, "the coordinates", xyz)
    rows = (features if xyz is None else xyz).shape[0]
    checks.shape(name, features, (rows, channels), "the layer's channels for each point")
    return features


@leaf
def _neighbors(xyz: Tensor, index: TensorLike) -> Tensor:
    given = _checks.Inspection("coord", xyz, True)
    index = given.index("reference_index", index, ("N", "k"), xyz.shape[0], xyz.shape[0], least=-1)
    given.finish()
    return index


@leaf
def _into_norm(rows: Tensor) -> Tensor:
    """On the CPU, torch's batch norm loses digits when it sums rows, but not when it sums planes."""
    return rows.T.contiguous()[None] if rows.is_cpu else rows


@leaf
def _out_of_norm(x: Tensor) -> Tensor:
    return x[0].T if x.dim() == 3 else x


def _through(layers: Iterable[nn.Module], rows: Tensor) -> Tensor:
    for layer in layers:
        takes_statistics = layer.training and isinstance(layer, _PointBatchNorm)
        rows = _out_of_norm(layer(_into_norm(rows))) if takes_statistics else layer(rows)
    return rows


class PointTransformerLayer(nn.Module):
    """The vector attention of Point Transformer, over each point's `nsample` nearest.

    Args:
        in_planes: The input's channels.
        out_planes: The output's channels.
        share_planes: How many channels share a weight.
        nsample: The number of neighbours. In a smaller cloud, those missing have a zero key, value and
            relative position.
    """

    def __init__(self, in_planes: Int, out_planes: Int, share_planes: Int = 8, nsample: Int = 16) -> None:
        super().__init__()
        self.in_planes = checks.integer("in_planes", in_planes)
        self.mid_planes = self.out_planes = width = checks.integer("out_planes", out_planes)
        self.share_planes = _groups("share_planes", share_planes, width)
        self.nsample = checks.integer("nsample", nsample)
        groups = width // self.share_planes
        self.linear_q = nn.Linear(self.in_planes, width)
        self.linear_k = nn.Linear(self.in_planes, width)
        self.linear_v = nn.Linear(self.in_planes, width)
        self.linear_p = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU(), nn.Linear(3, width))
        self.linear_w = nn.Sequential(
            nn.BatchNorm1d(width),
            nn.ReLU(),
            nn.Linear(width, groups),
            nn.BatchNorm1d(groups),
            nn.ReLU(),
            nn.Linear(groups, groups),
        )

    def forward(self, pxo: Sequence[Any]) -> Tensor:
        """Take `[xyz, features, offset]`, and give the `(N, out_planes)` features."""
        xyz, offset = pxo[0], pxo[2]
        x = _per_point("features", pxo[1], self.in_planes, xyz)
        index = knn(xyz, xyz, self.nsample, offset, offset)[0]
        qkv = self.linear_q(x), self.linear_k(x), self.linear_v(x)
        linears = [
            linear_of(x) for x in (self.linear_p[0], self.linear_p[3], self.linear_w[2], self.linear_w[5])
        ]
        norms = [Norm.of(x) for x in (self.linear_p[1], self.linear_w[0], self.linear_w[3])]
        return point_transformer(xyz, index, qkv, linears, norms)


class _PointBatchNorm(nn.Module):
    """It gives the batch norm the key that Point Transformer V2 has for it."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(channels)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.norm(x)
        return out


def _normalised_linear(inputs: int, outputs: int, *more: nn.Module, bias: bool = True) -> nn.Sequential:
    layers = nn.Linear(inputs, outputs, bias), _PointBatchNorm(outputs), nn.ReLU()
    return nn.Sequential(*layers, *more)


def _parts(encoding: Any) -> tuple[Linear, Norm, Linear]:
    return linear_of(encoding[0]), Norm.of(encoding[1].norm), linear_of(encoding[3])


class GroupedVectorAttention(nn.Module):
    """The grouped vector attention of Point Transformer V2, mode 2.

    Args:
        embed_channels: The channels of the input and of the output.
        groups: The number of weights for each neighbour. Consecutive channels share one.
        attn_drop_rate: The dropout of the weights.
        qkv_bias: Whether the three projections have a bias.
        pe_multiplier: Whether an encoding of the relative position multiplies `key - query`.
        pe_bias: Whether one is added to that, and to the values.
    """

    def __init__(
        self,
        embed_channels: Int,
        groups: Int,
        attn_drop_rate: float = 0.0,
        qkv_bias: bool = True,
        pe_multiplier: bool = False,
        pe_bias: bool = True,
    ) -> None:
        super().__init__()
        self.embed_channels = width = checks.integer("embed_channels", embed_channels)
        self.groups = _groups("groups", groups, width)
        self.attn_drop_rate = checks.number("attn_drop_rate", attn_drop_rate)
        self.qkv_bias = checks.flag("qkv_bias", qkv_bias)
        self.pe_multiplier = checks.flag("pe_multiplier", pe_multiplier)
        self.pe_bias = checks.flag("pe_bias", pe_bias)
        self.linear_q = _normalised_linear(width, width, bias=self.qkv_bias)
        self.linear_k = _normalised_linear(width, width, bias=self.qkv_bias)
        self.linear_v = nn.Linear(width, width, self.qkv_bias)
        if self.pe_multiplier:
            self.linear_p_multiplier = _normalised_linear(3, width, nn.Linear(width, width))
        if self.pe_bias:
            self.linear_p_bias = _normalised_linear(3, width, nn.Linear(width, width))
        self.weight_encoding = _normalised_linear(width, self.groups, nn.Linear(self.groups, self.groups))
        self.attn_drop = nn.Dropout(self.attn_drop_rate)

    def forward(self, feat: Tensor, coord: Tensor, reference_index: TensorLike) -> Tensor:
        """Take `(N, C)` features, `(N, 3)` points and `(N, k)` neighbours, in which -1 is none."""
        feat = _per_point("feat", feat, self.embed_channels, coord)
        index = _neighbors(coord, reference_index)
        return grouped_vector(
            coord,
            index,
            (_through(self.linear_q, feat), _through(self.linear_k, feat), self.linear_v(feat)),
            _parts(self.weight_encoding),
            _parts(self.linear_p_bias) if self.pe_bias else None,
            _parts(self.linear_p_multiplier) if self.pe_multiplier else None,
            self.attn_drop.p if self.attn_drop.training else 0.0,
        )


@leaf
def _window_pairs(
    feats: Tensor, xyz: Any, index_1: Any, offsets: Any, edges: Any, table_index: Any, steps: Any
) -> tuple[Edges, Any]:
    """Take either form of `StratifiedAttention`'s call. `steps` is the window and the quantum, for tables."""
    if edges is None:
        if xyz is None or index_1 is None or offsets is None:
            raise ValueError("either edges must be given, or xyz, index_1 and index_0_offsets")
        edges = Edges.from_offsets(offsets, index_1, feats.shape[0])
    if steps is not None and table_index is None and xyz is not None:
        table_index = stratified.table_index_of(xyz, edges, *steps)
    return edges, table_index


class StratifiedAttention(nn.Module):
    """The `WindowAttention` of Stratified Transformer.

    Args:
        dim: The channels of the input and of the output.
        window_size: The side of a window.
        num_heads: The number of heads.
        quant_size: The step of the position tables.
        rel_query: Whether the queries have a table.
        rel_key: Whether the keys have one.
        rel_value: Whether the values have one.
        qkv_bias: Whether the projection has a bias.
        qk_scale: The default is the head's size to the power -0.5.
        attn_drop: It has no effect, as in the original.
        proj_drop: The dropout of the output.
    """

    def __init__(
        self,
        dim: Int,
        window_size: float,
        num_heads: Int,
        quant_size: float,
        rel_query: bool = True,
        rel_key: bool = False,
        rel_value: bool = False,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
    ) -> None:
        super().__init__()
        self.dim = checks.integer("dim", dim)
        self.num_heads = _groups("num_heads", num_heads, self.dim)
        self.window_size = _checks.length("window_size", window_size)
        self.quant_size = _checks.length("quant_size", quant_size)
        self.rel_query = checks.flag("rel_query", rel_query)
        self.rel_key = checks.flag("rel_key", rel_key)
        self.rel_value = checks.flag("rel_value", rel_value)
        head_dim = self.dim // self.num_heads
        self.scale = checks.number("qk_scale", qk_scale or head_dim**-0.5)
        shape = stratified.table_length(self.window_size, self.quant_size), self.num_heads, head_dim, 3
        for name, wanted in (("query", self.rel_query), ("key", self.rel_key), ("value", self.rel_value)):
            table = nn.Parameter(nn.init.trunc_normal_(torch.empty(shape), std=0.02)) if wanted else None
            self.register_parameter(f"relative_pos_{name}_table", table)
        self.qkv = nn.Linear(self.dim, 3 * self.dim, checks.flag("qkv_bias", qkv_bias))
        self.proj = nn.Linear(self.dim, self.dim)
        self.proj_drop = nn.Dropout(proj_drop)

    def forward(
        self,
        feats: Tensor,
        xyz: Tensor | None = None,
        index_0: TensorLike | None = None,
        index_1: TensorLike | None = None,
        index_0_offsets: TensorLike | None = None,
        n_max: Int | None = None,
        *,
        edges: Edges | None = None,
        table_index: Tensor | None = None,
    ) -> Tensor:
        """Attend over the original's pairs, or over what `stratified_edges` gives, which blocks can share.

        `index_0` and `n_max` follow from the offsets, and are not read.
        """
        feats = _per_point("feats", feats, self.dim, xyz)
        tables = {
            f"{name}_table": getattr(self, f"relative_pos_{name}_table") for name in ("query", "key", "value")
        }
        has_tables = self.rel_query or self.rel_key or self.rel_value
        steps = (self.window_size, self.quant_size) if has_tables else None
        pairs = _window_pairs(feats, xyz, index_1, index_0_offsets, edges, table_index, steps)
        qkv = self.qkv(feats).reshape(-1, 3, self.num_heads, self.dim // self.num_heads)
        out = edge_attention(
            qkv[:, 0], qkv[:, 1], qkv[:, 2], pairs[0], scale=self.scale, table_index=pairs[1], **tables
        )
        result: Tensor = self.proj_drop(self.proj(out.flatten(1)))
        return result

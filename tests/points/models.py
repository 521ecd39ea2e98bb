"""Three segmentation networks, written from their papers. Each takes (xyz, features, offset)."""

import itertools

import torch
from torch import nn

from nearops import points

from . import usual_layers

CHANNELS, CLASSES = 6, 13


def dense(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)
    )


def sample(xyz, offset, every):
    new_offset = (offset.diff(prepend=offset.new_zeros(1)) // every + 1).cumsum(0)
    return points.farthest_point_sample(xyz, offset, new_offset), new_offset


class Bottleneck(nn.Module):
    def __init__(self, width, attention):
        super().__init__()
        self.before, self.attention = dense(width, width), attention
        self.after = nn.Sequential(nn.BatchNorm1d(width), nn.ReLU(inplace=True), *dense(width, width)[:2])

    def forward(self, x, attend):
        return (x + self.after(attend(self.attention, self.before(x)))).relu()


class PointTransformerStage(nn.ModuleList):
    def __init__(self, width, depth):
        layers = (
            points.PointTransformerLayer(width, width, 8, 8 if width == 32 else 16) for _ in range(depth)
        )
        super().__init__(Bottleneck(width, layer) for layer in layers)

    def forward(self, xyz, x, offset):
        for block in self:
            x = block(x, lambda layer, x: layer([xyz, x, offset]))
        return x


class GroupedStage(nn.ModuleList):
    def __init__(self, width, depth):
        super().__init__(
            Bottleneck(width, points.GroupedVectorAttention(width, width // 8)) for _ in range(depth)
        )

    def forward(self, xyz, x, offset):
        index = points.knn(xyz, xyz, 16, offset, offset)[0]
        for block in self:
            x = block(x, lambda layer, x: layer(x, xyz, index))
        return x


class StratifiedStage(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.steps = window, quantum = 0.16 * width / 48, 0.01 * width / 48
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(depth))
        self.layers = nn.ModuleList(
            points.StratifiedAttention(width, window, width // 16, quantum, True, True, True)
            for _ in range(depth)
        )
        self.mlps = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            )
            for _ in range(depth)
        )
        self.shares_pairs = True

    def forward(self, xyz, x, offset):
        if not self.layers:
            return x
        sparse, pairs = sample(xyz, offset, 8)[0], {}
        for i, (norm, layer, mlp) in enumerate(zip(self.norms, self.layers, self.mlps, strict=True)):
            if i < 2 or not self.shares_pairs:
                pairs[i % 2] = points.stratified_edges(xyz, offset, sparse, *self.steps, shifted=i % 2)
            edges, table_index = pairs[i % 2]
            x = x + layer(norm(x), edges=edges, table_index=table_index)
            x = x + mlp(x)
        return x


class KernelPointStem(nn.Module):
    """A rigid KPConv of 15 kernel points."""

    def __init__(self, width, radius=0.1):
        super().__init__()
        self.register_buffer("kernel", nn.functional.normalize(torch.randn(15, 3)) * radius * 2 / 3)
        self.radius, self.mix = radius, dense(15 * CHANNELS, width)

    def forward(self, xyz, x, offset):
        index = points.ball_query(xyz, xyz, self.radius, 32, offset, offset)[0]
        gaps = points.subtraction(xyz, xyz, index)[:, None] + self.kernel[:, None]
        influence = (1 - gaps.norm(dim=3) / (0.4 * self.radius)).relu()
        return self.mix((influence @ points.grouping(x, index)).flatten(1))


class SampledDown(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.mix = dense(3 + inputs, outputs)

    def forward(self, xyz, x, offset):
        """Gives the coarser cloud, and the way back from it."""
        index, new_offset = sample(xyz, offset, 4)
        centres = xyz[index]
        grouped = points.queryandgroup(16, xyz, centres, x, None, offset, new_offset)
        x = self.mix(grouped.flatten(0, 1)).unflatten(0, (-1, 16)).max(1)[0]
        return centres, x, new_offset, lambda x: points.interpolation(centres, xyz, x, new_offset, offset)


class PooledDown(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.mix, self.size = dense(inputs, outputs), 0.1 * inputs / 48

    def forward(self, xyz, x, offset):
        cell, ends = points.voxelize(xyz, self.size, offset)
        count = int(ends[-1])
        return (
            points.pool(xyz, cell, count, "mean"),
            points.pool(self.mix(x), cell, count),
            ends,
            lambda x: x[cell],
        )


class UNet(nn.Module):
    def __init__(self, stage, down, widths, depths, depth_up, stem=None):
        super().__init__()
        steps = list(itertools.pairwise(widths))
        self.stem, self.embed = stem, None if stem else dense(CHANNELS, widths[0])
        self.encoders = nn.ModuleList(map(stage, widths, depths))
        self.downs = nn.ModuleList(down(*step) for step in steps)
        self.ups = nn.ModuleList(dense(coarse, fine) for fine, coarse in steps)
        self.skips = nn.ModuleList(dense(fine, fine) for fine, _ in steps)
        self.decoders = nn.ModuleList(stage(fine, depth_up) for fine, _ in steps)
        self.head = nn.Sequential(dense(widths[0], widths[0]), nn.Linear(widths[0], CLASSES))

    def level(self, i, xyz, x, offset):
        x = self.encoders[i](xyz, x, offset)
        if i == len(self.downs):
            return x
        *coarse, back = self.downs[i](xyz, x, offset)
        return self.decoders[i](xyz, self.skips[i](x) + back(self.ups[i](self.level(i + 1, *coarse))), offset)

    def forward(self, xyz, x, offset):
        x = self.stem(xyz, x, offset) if self.stem else self.embed(x)
        return self.head(self.level(0, xyz, x, offset))


MODELS = {
    "Point Transformer": lambda: UNet(
        PointTransformerStage, SampledDown, [32, 64, 128, 256, 512], [1, 2, 3, 5, 3], 1
    ),
    "Point Transformer V2": lambda: UNet(GroupedStage, PooledDown, [48, 96, 192, 384], [2, 2, 6, 2], 1),
    "Stratified Transformer": lambda: UNet(
        StratifiedStage, SampledDown, [48, 96, 192, 384], [2, 2, 6, 2], 0, KernelPointStem(48)
    ),
}


def as_usual(model):
    """Gives each layer its usual formulation, in place. Each stratified block then finds its own pairs."""
    for part in model.modules():
        if type(part) in usual_layers.FORMS:
            part.forward = usual_layers.of(part)
        elif isinstance(part, StratifiedStage):
            part.shares_pairs = False
    return model

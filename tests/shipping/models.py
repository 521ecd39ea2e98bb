"""Every layer, each with two sets of inputs that differ in every size that may change."""

import torch
from torch import nn

import natten
import pointops
from nearops import local_attention, local_relation, points, psa, rnn
from pointnet2_ops import pointnet2_modules
from tests.contract.shipping import Model


def normal(*shape):
    return torch.randn(shape)


def flags(*shape):
    return torch.rand(shape) < 0.3


def plain(module, *shapes):
    return Model(call, module), *((normal(*shape),) for shape in shapes)


def call(module, *args):
    return module(*args)


def images(module):
    return plain(module, (2, 4, 7, 9), (3, 4, 10, 6))


def with_lengths(module, x, lengths, *hx):
    return module(x, hx if len(hx) == 2 else hx[0], lengths=lengths)


def with_resets(module, x, reset, lengths):
    return module(x, reset=reset, lengths=lengths)


def stateful(module, *widths):
    def inputs(steps, lengths):
        count = module.num_layers * (1 + module.bidirectional)
        return (
            normal(steps, len(lengths), 4),
            torch.tensor(lengths),
            *(normal(count, len(lengths), x) for x in widths),
        )

    return Model(with_lengths, module), inputs(5, [5, 2, 3]), inputs(7, [1, 0, 7, 4])


def resetting(module):
    sizes = [(5, [5, 2, 3]), (7, [6, 0, 7, 4])]
    return Model(with_resets, module), *(
        (normal(t, len(n), 4), flags(t, len(n)), torch.tensor(n)) for t, n in sizes
    )


def attend_to_neighbors(xyz, x):
    edges = points.Edges.from_neighbors(points.knn(xyz, xyz, 6)[0], xyz.shape[0])
    return points.edge_attention(x, x, x, edges)


def attend_with_known_count(xyz, x):
    count = xyz.shape[0]
    edges = points.Edges.from_neighbors(points.knn(xyz, xyz, 3)[0], count, num_edges=3 * count)
    return points.edge_sum(points.edge_softmax(points.edge_dot(x, x, edges), edges), x, edges)


def down_and_up(xyz, x, offset, new_offset):
    samples = points.farthest_point_sample(xyz, offset, new_offset).long()
    grouped = points.queryandgroup(4, xyz, xyz[samples], x, None, offset, new_offset)
    return samples, points.interpolation(xyz[samples], xyz, grouped.amax(1), new_offset, offset)


def point_transformer(layer, xyz, x, offset):
    return layer([xyz, x, offset])


def grouped_vector(layer, xyz, x, offset):
    return layer(x, xyz, points.ball_query(xyz, xyz, 1.0, 5, offset, offset)[0])


def stratified(layer, xyz, x, offset, sparse):
    edges, table_index = points.stratified_edges(xyz, offset, sparse, 1.0, 0.25, shifted=True)
    return layer(x, edges=edges, table_index=table_index)


def pool_and_unpool(xyz, x, offset):
    cell, ends = points.voxelize(xyz, 1.5, offset)
    return ends, points.pool(x, cell, ends[-1])[cell], points.pool(xyz, cell, ends[-1], "mean")


def attend_within_radius(xyz, x):
    return points.edge_attention(x, x, x, points.Edges.from_radius(xyz, xyz, 1.0))


def on_a_batch(xyz):
    samples = points.farthest_point_sample(xyz, num_samples=3, start=1)
    centres = points.gather_columns(xyz.transpose(1, 2), samples).transpose(1, 2)
    index = points.ball_query(xyz, centres, 1.0, 4, order="index")[0]
    return samples, index, points.chamfer_distance(xyz, centres)[0]


def from_itself(xyz, x, offset):
    """Each point lies on its nearest neighbour, where the weights depend on their small constants."""
    ways = points.interpolation, points.interpolation_v2, pointops.interpolation
    return [interpolate(xyz, xyz, x, offset, offset) for interpolate in ways]


def cloud(*shape):
    return [(normal(count, 3), normal(count, *shape)) for count in (9, 5, 150)][::2]


def clouds(*more):
    """Coordinates, features and offsets, and then the given ends."""
    ends = [[7, 20], [70, 72, 150]]
    return [
        (normal(own[-1], 3), normal(own[-1], 8), torch.tensor(own), *(torch.tensor(x[i]) for x in more))
        for i, own in enumerate(ends)
    ]


def masked_windows(*sizes):
    return normal(*sizes, 6), ~flags(*sizes), normal(sizes[0], sizes[1] - 2, 6)


MODELS = {
    "LocalAttention": lambda: images(local_attention.LocalAttention(4, 6, 3, 5, border="zero")),
    "TorchLocalAttention": lambda: images(local_attention.TorchLocalAttention(4, 6, 3, 5)),
    "WindowAttention": lambda: (
        Model(
            call,
            local_attention.WindowAttention(
                6,
                2,
                (3, 2),
                stride=(2, 1),
                dilation=(1, 2),
                border=("shift", "wrap"),
                position_bias=True,
                num_registers=2,
            ),
        ),
        masked_windows(2, 5, 7),
        masked_windows(3, 8, 4),
    ),
    "NeighborhoodAttention1D": lambda: plain(
        natten.NeighborhoodAttention1D(6, 2, 3, is_causal=True), (2, 9, 6), (3, 5, 6)
    ),
    "NeighborhoodAttention2D": lambda: plain(
        natten.NeighborhoodAttention2D(6, 2, 3, dilation=2, rel_pos_bias=True), (2, 9, 7, 6), (3, 6, 11, 6)
    ),
    "NeighborhoodAttention3D": lambda: plain(
        natten.NeighborhoodAttention3D(6, 2, 3), (2, 4, 5, 7, 6), (3, 5, 4, 3, 6)
    ),
    "LocalRelation": lambda: images(local_relation.LocalRelation(4, (3, 5), 2, 2)),
    "PSA": lambda: images(psa.PSA(4, 3, mask_h=5, mask_w=7)),
    "PSAMask": lambda: images(psa.PSAMask(1, 2, 2)),
    "LSTM": lambda: stateful(rnn.LSTM(4, 6, 2, bidirectional=True), 6, 6),
    "LSTM-batch-first": lambda: plain(rnn.LSTM(4, 6, bias=False, batch_first=True), (2, 5, 4), (3, 8, 4)),
    "LSTM-projected": lambda: stateful(rnn.LSTM(4, 6, bidirectional=True, proj_size=2), 2, 6),
    "LSTM-resets": lambda: resetting(rnn.LSTM(4, 6, 2)),
    "GRU": lambda: stateful(rnn.GRU(4, 6, 2, bidirectional=True), 6),
    "GRU-resets": lambda: resetting(rnn.GRU(4, 6, bias=False)),
    "GRU-accelerated": lambda: stateful(rnn.accelerate(nn.GRU(4, 6)), 6),
    "LSTMCell": lambda: plain(rnn.LSTMCell(4, 6), (2, 4), (3, 4)),
    "LayerNormLSTMCell": lambda: plain(rnn.LayerNormLSTMCell(4, 6), (2, 4), (3, 4)),
    "LayerNormGRUCell": lambda: plain(rnn.LayerNormGRUCell(4, 6), (2, 4), (3, 4)),
    "GRUCell": lambda: plain(rnn.GRUCell(4, 6), (2, 4), (3, 4)),
    "edges": lambda: (Model(attend_to_neighbors), *cloud(2, 4)),
    "edges-counted": lambda: (Model(attend_with_known_count), *cloud(2, 4)),
    "sampling": lambda: (Model(down_and_up), *clouds([[3, 8], [9, 10, 30]])),
    "edges-by-radius": lambda: (Model(attend_within_radius), *cloud(2, 4)),
    "interpolation": lambda: (Model(from_itself), *clouds()),
    "pooling": lambda: (Model(pool_and_unpool), *clouds()),
    "batches": lambda: (Model(on_a_batch), (normal(2, 9, 3),), (normal(3, 70, 3),)),
    "PointTransformerLayer": lambda: (
        Model(point_transformer, points.PointTransformerLayer(8, 8, 4, 9)),
        *clouds(),
    ),
    "GroupedVectorAttention": lambda: (Model(grouped_vector, points.GroupedVectorAttention(8, 2)), *clouds()),
    "StratifiedAttention": lambda: (
        Model(stratified, points.StratifiedAttention(8, 1.0, 2, 0.25, True, True, True)),
        *clouds([[3, 8, 11], [9, 10, 30, 71, 100]]),
    ),
    "PointnetSAModule": lambda: (
        Model(call, pointnet2_modules.PointnetSAModule([2, 4], 5, 1.0, 3)),
        *((normal(batch, count, 3), normal(batch, 2, count)) for batch, count in ((2, 9), (3, 70))),
    ),
}
WITH_LOOPS = ["LSTM-projected", "LSTM-resets", "GRU-resets", "sampling", "batches", "PointnetSAModule"]

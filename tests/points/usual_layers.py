"""The three layers as their papers state them, over the drop-in names, on the parameters of one of ours."""

import functools

import torch
from torch import nn

import pointops
from nearops import points
from nearops.points.stratified import table_index_of


def over_neighbors(layers, x):
    """Batch norms get (points, channels, neighbours), as the models give it to them."""
    for layer in layers:
        is_norm = any(isinstance(part, nn.BatchNorm1d) for part in layer.modules())
        x = layer(x.transpose(1, 2).contiguous()).transpose(1, 2).contiguous() if is_norm else layer(x)
    return x


def point_transformer(layer, pxo):
    xyz, x, offset = pxo
    key, index = pointops.knn_query_and_group(
        layer.linear_k(x), xyz, offset, nsample=layer.nsample, with_xyz=True
    )
    position = over_neighbors(layer.linear_p, key[..., :3])
    weights = over_neighbors(layer.linear_w, key[..., 3:] - layer.linear_q(x)[:, None] + position).softmax(1)
    value = pointops.grouping(index, layer.linear_v(x), xyz) + position
    return torch.einsum("nksg,nkg->nsg", value.unflatten(2, (layer.share_planes, -1)), weights).flatten(1)


def grouped_vector(layer, x, xyz, index):
    key = pointops.grouping(index, layer.linear_k(x), xyz, with_xyz=True)
    value = pointops.grouping(index, layer.linear_v(x), xyz)
    relative, relation = key[..., :3], key[..., 3:] - layer.linear_q(x)[:, None]
    if layer.pe_multiplier:
        relation = relation * over_neighbors(layer.linear_p_multiplier, relative)
    if layer.pe_bias:
        position = over_neighbors(layer.linear_p_bias, relative)
        relation, value = relation + position, value + position
    weights = over_neighbors(layer.weight_encoding, relation).softmax(1) * (index >= 0)[..., None]
    return torch.einsum("nkgs,nkg->ngs", value.unflatten(2, (layer.groups, -1)), weights).flatten(1)


def stratified(layer, x, xyz=None, index_0=None, index_1=None, offsets=None, n_max=None, **pairs):
    """With all three tables."""
    edges = pairs["edges"] if pairs else points.Edges.from_offsets(offsets, index_1, len(x))
    rows = pairs["table_index"] if pairs else table_index_of(xyz, edges, layer.window_size, layer.quant_size)
    offsets, index_1 = edges.offsets, edges.key_index
    query, key, value = layer.qkv(x).unflatten(1, (3, layer.num_heads, -1)).float().unbind(1)
    query, tables = query * layer.scale, (layer.relative_pos_query_table, layer.relative_pos_key_table)
    logits = points.attention_step1_v2(query, key, index_1, offsets)
    logits = logits + points.dot_prod_with_idx_v3(query, offsets, n_max, key, index_1, *tables, rows)
    weights = points.edge_softmax(logits, edges)
    out = points.attention_step2_with_rel_pos_value_v2(
        weights, value, offsets, n_max, index_1, layer.relative_pos_value_table, rows
    )
    return layer.proj(out.flatten(1))


FORMS = {
    points.PointTransformerLayer: point_transformer,
    points.GroupedVectorAttention: grouped_vector,
    points.StratifiedAttention: stratified,
}


def of(layer):
    return functools.partial(FORMS[type(layer)], layer)

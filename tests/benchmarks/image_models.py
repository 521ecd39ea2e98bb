"""Three image networks, written from their papers, and other ways to run their operators."""

import contextlib
import functools
import itertools
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

from nearops import local_attention, local_relation, psa
from nearops.local_relation.reference import SIMILARITIES
from nearops.psa import reference as psa_reference

WINDOW, HEAD_DIM = 7, 32


def fused(q, k, v, bias, dilation):
    return local_attention.local_attention(q, k, v, WINDOW, dilation=dilation, border="shift", bias=bias)


def left_out(q, k, v, bias, dilation):
    """For the share of the step that attention takes."""
    return v


def undilated(attend):
    """Gives each residue of the dilation an image of its own. The dilation must divide the side."""

    def call(q, k, v, bias, dilation):
        split = [x.unflatten(2, (-1, dilation)).unflatten(1, (-1, dilation)) for x in (q, k, v)]
        out = attend(*(x.permute(0, 2, 4, 1, 3, 5, 6).flatten(0, 2) for x in split), bias)
        return out.unflatten(0, (-1, dilation, dilation)).permute(0, 3, 1, 4, 2, 5, 6).reshape(q.shape)

    return call


def first_key(query, side):
    return (query - WINDOW // 2).clamp(0, side - WINDOW)


@undilated
def unfolded(q, k, v, bias):
    place = torch.arange(q.shape[1], device=q.device)
    first = first_key(place, q.shape[1])
    k, v = (x.unfold(1, WINDOW, 1).unfold(2, WINDOW, 1)[:, first][:, :, first].flatten(5) for x in (k, v))
    row = (first - place)[:, None] + torch.arange(WINDOW, device=q.device) + WINDOW - 1
    terms = bias[:, row[:, None, :, None], row[None, :, None, :]].flatten(3).movedim(0, 2)
    weights = ((q[..., None, :] @ k)[..., 0, :] * HEAD_DIM**-0.5 + terms).softmax(-1)
    return (v @ weights[..., None].to(v.dtype))[..., 0]


@functools.cache
def flex_parts(side, device):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def near(batch, head, query, key):
        y, x = key // side - first_key(query // side, side), key % side - first_key(query % side, side)
        return (y >= 0) & (y < WINDOW) & (x >= 0) & (x < WINDOW)

    return torch.compile(flex_attention, dynamic=False), create_block_mask(
        near, 1, 1, side**2, side**2, device
    )


@undilated
def flex(q, k, v, bias):
    side = q.shape[1]

    def biased(score, batch, head, query, key):
        y, x = key // side - query // side, key % side - query % side
        return score + bias[head, (y + WINDOW - 1) % bias.shape[1], (x + WINDOW - 1) % bias.shape[2]]

    attend, mask = flex_parts(side, q.device)
    return (
        attend(*(x.flatten(1, 2).transpose(1, 2) for x in (q, k, v)), biased, mask)
        .transpose(1, 2)
        .reshape(q.shape)
    )


class DinatBlock(nn.Module):
    def __init__(self, width, dilation):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.bias = nn.Parameter(0.02 * torch.randn(width // HEAD_DIM, 2 * WINDOW - 1, 2 * WINDOW - 1))
        self.proj = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width)
        )
        self.dilation, self.attend = dilation, fused

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(3, (3, -1, HEAD_DIM)).unbind(3)
        x = x + self.proj(self.attend(q, k, v, self.bias, self.dilation).flatten(3))
        return x + self.mlp(x)


class Halving(nn.Sequential):
    """Convolutions of stride 2 and a layer norm, from channels last to channels last."""

    def __init__(self, *widths):
        super().__init__(
            *(nn.Conv2d(*pair, 3, 2, 1) for pair in itertools.pairwise(widths)), nn.LayerNorm(widths[-1])
        )

    def forward(self, x):
        *convolutions, norm = self
        return norm(functools.reduce(lambda x, f: f(x), convolutions, x.movedim(3, 1)).movedim(1, 3))


class DinatMini(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(Halving(3, 32, 64))
        for level, depth in enumerate([3, 4, 6, 5]):
            width = 64 << level
            self.body.extend([Halving(width // 2, width)] if level else [])
            self.body.extend(DinatBlock(width, 8 >> level if i % 2 else 1) for i in range(depth))
        self.norm, self.head = nn.LayerNorm(512), nn.Linear(512, 1000)

    def forward(self, image):
        return self.head(self.norm(self.body(image.movedim(1, 3))).mean((1, 2)))


def attending(attend):
    def change(model):
        for block in model.modules():
            if isinstance(block, DinatBlock):
                block.attend = attend
        return model

    return change


def convolution(inputs, outputs, size=1, stride=1):
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    ]


class RelationBlock(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        relation = [local_relation.LocalRelation(width, 7, stride), nn.BatchNorm2d(width), nn.ReLU()]
        self.path = nn.Sequential(*convolution(inputs, width), *relation, *convolution(width, 4 * width)[:2])
        self.shortcut = nn.Sequential(*convolution(inputs, 4 * width, 1, stride)[:2] * (inputs != 4 * width))

    def forward(self, x):
        return (self.path(x) + self.shortcut(x)).relu()


def lr_net_26():
    layers = [nn.Conv2d(3, 64, 1), local_relation.LocalRelation(64, 7, 2), nn.BatchNorm2d(64), nn.ReLU()]
    layers, inputs = [*layers, nn.MaxPool2d(3, 2, 1)], 64
    for width in (64, 128, 256, 512):
        layers += [RelationBlock(inputs, width, 1 if width == 64 else 2), RelationBlock(4 * width, width, 1)]
        inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000))


def psa_head():
    return nn.Sequential(psa.PSA(), *convolution(4096, 512, 3), nn.Conv2d(512, 150, 1))


def plain_relation(query, key, value, prior, size, groups, stride, dilation, sim_method):
    """By im2col. The definition compiles slowly, and `Tensor.unfold` compiled corrupts memory."""

    def windows(x, groups=groups):
        columns = F.unfold(
            x, size, dilation, [d * (s // 2) for s, d in zip(size, dilation, strict=True)], stride
        )
        return columns.view(len(x), groups, -1, size[0] * size[1], columns.shape[2])

    queries = query.reshape(len(query), groups, query.shape[1] // groups, 1, -1)
    logits = SIMILARITIES[sim_method](queries, windows(key)).sum(2)
    outside = windows(torch.ones_like(key[:1, :1]), 1)[0] == 0
    weights = (logits.masked_fill(outside, -100) + prior.view(groups, -1, 1)).softmax(2)
    return (weights[:, :, None] * windows(value)).sum(3).view(*value.shape[:2], *query.shape[2:])


def compiled_plain(model):
    """Compiles the model over plain forms of the operators."""
    compiled = torch.compile(model.forward)
    replacements = {
        "nearops.local_relation.modules.local_relation": plain_relation,
        "nearops.psa.functional.psa_attention": psa_reference.psa_attention,
    }

    def forward(*inputs):
        with contextlib.ExitStack() as stack:
            for name, function in replacements.items():
                stack.enter_context(mock.patch(name, function))
            return compiled(*inputs)

    model.forward = forward
    return model

"""NATTEN's mathematics on a full matrix of scores, with nothing from nearops."""

import functools

import torch

from tests.contract.case import output_grad
from tests.local_attention.cases import per_axis


def along(length, size, dilation, stride, causal):
    """Gives, for each query and key of one axis, whether they meet, and their index in `rpb`."""
    meets = torch.zeros(length, length, dtype=torch.bool)
    for query in range(length):
        group = range(query % dilation, length, dilation)
        place = query // dilation
        lead = min(place - place % stride + (stride - 1 if causal else stride // 2), len(group) - 1)
        first = max(lead - size + 1, 0) if causal else min(max(lead - size // 2, 0), len(group) - size)
        meets[query, list(group[first : place + 1 if causal else first + size])] = True
    offset = (torch.arange(length) - torch.arange(length)[:, None]) // dilation
    return meets, (offset + size - 1).clamp(0, 2 * size - 2)


def pairs(sides, kernel_size, dilation=1, stride=1, is_causal=False):
    """The same for all axes, with the positions in reading order: a mask, and an index for each axis."""
    options = (per_axis(option, len(sides)) for option in (kernel_size, dilation, stride, is_causal))
    places = torch.unravel_index(torch.arange(torch.Size(sides).numel()), tuple(sides))
    tables = [
        [table[place][:, place] for table in along(*axis)]
        for place, *axis in zip(places, sides, *options, strict=True)
    ]
    return functools.reduce(torch.logical_and, [meets for meets, _ in tables]), [index for _, index in tables]


def logits(query, key, kernel_size, rpb=None, **window):
    """Takes `(B, heads, *S, D)`, and gives `(B, heads, N, N)` with -inf outside the neighbourhoods."""
    meets, index = pairs(query.shape[2:-1], kernel_size, **window)
    scores = query.flatten(2, -2) @ key.flatten(2, -2).mT
    scores = scores if rpb is None else scores + rpb[(slice(None), *index)]
    return scores.masked_fill(~meets.to(query.device), -torch.inf)


def qk(query, key, kernel_size, dilation=1, rpb=None):
    """With no causal axis, each row has all its slots, and its keys are in their order."""
    meets, _ = pairs(query.shape[2:-1], kernel_size, dilation)
    scores = logits(query, key, kernel_size, rpb, dilation=dilation)[:, :, meets.to(query.device)]
    return scores.view(*query.shape[:-1], -1)


def av(attn, value, kernel_size, dilation=1):
    meets = pairs(value.shape[2:-1], kernel_size, dilation)[0].to(attn.device)
    weights = attn.new_zeros(*attn.shape[:2], *meets.shape).masked_scatter(meets, attn)
    return (weights @ value.flatten(2, -2)).view(value.shape)


def attention(query, key, value, kernel_size, scale=None, **keywords):
    """Takes and gives `(B, *S, heads, D)`."""
    query, key, value = (x.movedim(-2, 1) for x in (query, key, value))
    weights = logits(query * (scale or query.shape[-1] ** -0.5), key, kernel_size, **keywords).softmax(-1)
    return (weights @ value.flatten(2, -2)).view(*query.shape[:-1], -1).movedim(1, -2)


def layer(x, state, heads, kernel_size, scale=None, **window):
    """A module's result from its `state_dict`, on an input that needs no padding."""
    projected = torch.nn.functional.linear(x, state["qkv.weight"], state.get("qkv.bias"))
    maps = projected.unflatten(-1, (3, heads, -1)).unbind(-3)
    out = attention(*maps, kernel_size, scale, rpb=state.get("rpb"), **window)
    return torch.nn.functional.linear(out.flatten(-2), state["proj.weight"], state["proj.bias"])


def assert_same(ours, dense, *inputs, limit=None):
    """Compares two functions' results and gradients. The dense one runs on the CPU, in float64."""

    def run(function, given):
        leaves = [x.detach().requires_grad_() for x in given]
        out = function(*leaves)
        return [out, *torch.autograd.grad(out, leaves, output_grad(out, 0))]

    limit = limit or {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[inputs[0].dtype]
    expected = run(dense, [x.cpu().double() for x in inputs])
    for i, (actual, right) in enumerate(zip(run(ours, inputs), expected, strict=True)):
        assert actual.shape == right.shape
        assert (actual.cpu() - right).norm() <= limit * right.norm(), f"result {i}"


def assert_same_layer(module, x, *options, limit=None, **keywords):
    names = [name for name, _ in module.named_parameters()]

    def ours(x, *parameters):
        return torch.func.functional_call(module, dict(zip(names, parameters, strict=True)), x)

    def dense(x, *parameters):
        return layer(x, dict(zip(names, parameters, strict=True)), *options, **keywords)

    assert_same(ours, dense, x, *module.parameters(), limit=limit)

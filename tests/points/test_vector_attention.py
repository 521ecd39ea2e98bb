"""The two fused layers against their usual formulation, at sizes that fit no tile."""

import copy

import pytest
import torch
from torch import func, nn

from nearops import points
from tests.contract.compare import assert_all_close, assert_close

from . import usual_layers

LAYERS = {
    "v1": lambda: points.PointTransformerLayer(5, 6, 2, 3),
    "v1-one-group": lambda: points.PointTransformerLayer(5, 8, 8, 1),
    "v1-wide": lambda: points.PointTransformerLayer(5, 532, 28, 9),
    "v2": lambda: points.GroupedVectorAttention(6, 2),
    "v2-wide": lambda: points.GroupedVectorAttention(261, 9),
    # With 12 channels, the spare threads of torch's own sum read its scratch, which initcheck reports.
    "v2-multiplier": lambda: points.GroupedVectorAttention(16, 4, pe_multiplier=True),
    "v2-multiplier-alone": lambda: points.GroupedVectorAttention(16, 4, pe_multiplier=True, pe_bias=False),
    "v2-bare": lambda: points.GroupedVectorAttention(12, 12, qkv_bias=False, pe_bias=False),
}
every_layer = pytest.mark.parametrize("name", LAYERS)
tiny_layers = pytest.mark.parametrize("name", ["v1", "v2"])


def make(name, device, count=41, dtype=torch.float64):
    """Gives a layer, its points and features, and what calls it on them. One cloud lacks neighbours."""
    torch.manual_seed(0)
    layer = LAYERS[name]()
    for part in layer.modules():
        if isinstance(part, nn.BatchNorm1d):
            nn.init.normal_(part.weight, 1, 0.5)
            nn.init.normal_(part.bias, 0, 0.5)
    is_first = name.startswith("v1")
    xyz, x = torch.rand(count, 3), torch.randn(count, layer.in_planes if is_first else layer.embed_channels)
    offset = torch.tensor([min(count, 2), count])
    index, offset = points.knn(xyz, xyz, 7, offset, offset)[0].to(device), offset.to(device)

    def arguments(xyz, x):
        return ([xyz, x, offset],) if is_first else (x, xyz, index)

    return layer.to(device, dtype), [xyz.to(device, dtype), x.to(device, dtype)], arguments


def results(layer, run, inputs, arguments):
    leaves = [x.clone().requires_grad_() for x in inputs]
    out = run(*arguments(*leaves))
    wanted = [*leaves, *layer.parameters()]
    grads = torch.autograd.grad(out.sin().sum(), wanted, materialize_grads=True)
    return [out, torch.cat([x.flatten() for x in grads]), *layer.buffers()]


@pytest.mark.parametrize("mode", ["train", "eval", "cumulative", "untracked"])
@every_layer
def test_against_the_usual_formulation(name, device, mode):
    layer, inputs, arguments = make(name, device)
    for part in layer.train(mode != "eval").modules():
        if isinstance(part, nn.BatchNorm1d):
            part.momentum = None if mode == "cumulative" else 0.3
            part.track_running_stats = mode != "untracked"
    usual = copy.deepcopy(layer)
    for _ in range(2):
        expected = results(usual, usual_layers.of(usual), inputs, arguments)
        assert_all_close(results(layer, layer, inputs, arguments), expected)


@pytest.mark.kernels
@every_layer
def test_float32_on_many_points(name, device):
    """With the ReLUs open, since a rounding that shuts one changes a gradient by much."""
    layer, inputs, arguments = make(name, device, 150 if "wide" in name else 3000, torch.float32)
    for part in layer.modules():
        if isinstance(part, nn.BatchNorm1d):
            nn.init.constant_(part.bias, 1)
            nn.init.constant_(part.weight, 0.05)
    wide = copy.deepcopy(layer).double()
    expected = results(wide, wide, [x.double() for x in inputs], arguments)
    assert_all_close(results(layer, layer, inputs, arguments), expected)


@every_layer
def test_repeatable(name, device):
    layer, inputs, arguments = make(name, device, 150, torch.float32)
    expected = results(layer, layer, inputs, arguments)[:2]
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        first, second = (results(layer, layer, inputs, arguments)[:2] for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
    assert_all_close(first, expected)


def as_function(name, device):
    layer, (xyz, x), arguments = make(name, device, 9)
    func.replace_all_batch_norm_modules_(layer)
    names, values = zip(*layer.named_parameters(), strict=True)

    def call(xyz, x, *parameters):
        return func.functional_call(layer, dict(zip(names, parameters, strict=True)), arguments(xyz, x))

    return call, tuple(x.detach().requires_grad_() for x in (xyz, x, *values))


@tiny_layers
def test_higher_derivatives(name, device):
    options = {"fast_mode": True, "nondet_tol": 1e-12}
    assert torch.autograd.gradcheck(*as_function(name, device), check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(*as_function(name, device), check_fwd_over_rev=True, **options)


@tiny_layers
def test_vmap_of_grad(name, device):
    call, (xyz, x, *parameters) = as_function(name, device)
    grad, batch = func.grad(lambda x: call(xyz, x, *parameters).sin().sum()), torch.stack([x, 2 * x])
    assert_close(func.vmap(grad)(batch), torch.stack([grad(x) for x in batch]))


@tiny_layers
def test_no_points(name, device):
    layer, inputs, arguments = make(name, device, 0)
    out, grads, *buffers = results(layer, layer, inputs, arguments)
    assert len(out) == 0 and not grads.any() and all(x.isfinite().all() for x in buffers)


def test_dropout_is_of_the_weights(device):
    layer, inputs, arguments = make("v2", device)
    layer.attn_drop.p = 1.0
    assert not layer(*arguments(*inputs)).any() and layer.eval()(*arguments(*inputs)).all()


@pytest.mark.cuda
@pytest.mark.parametrize(("width", "neighbors", "megabytes"), [(32, 8, 500), (48, 16, 1200)])
def test_memory(width, neighbors, megabytes):
    xyz, x = (
        torch.rand(140000, 3, device="cuda"),
        torch.randn(140000, width, device="cuda", requires_grad=True),
    )
    index = points.knn(xyz, xyz, neighbors)[0]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    if width == 32:
        points.PointTransformerLayer(32, 32, 8, 8).cuda()([xyz, x, None]).sum().backward()
    else:
        points.GroupedVectorAttention(48, 6).cuda()(x, xyz, index).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < megabytes * 1e6

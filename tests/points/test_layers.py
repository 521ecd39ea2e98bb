import copy

import pytest
import torch
from torch import nn

from nearops import points
from tests.contract.compare import assert_all_close, assert_close
from tests.contract.vectors import Vectors

from . import usual_layers

VECTORS = Vectors("point_layers")
every_layer = pytest.mark.parametrize("name", VECTORS.records)


def positional(layer, runner=None):
    """Point Transformer's layer takes its arguments as one list."""
    runner = layer if runner is None else runner
    return (lambda *args: runner(list(args))) if isinstance(layer, points.PointTransformerLayer) else runner


def compiled(layer):
    torch.compiler.reset()
    return positional(layer, torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager"))


eager_and_compiled = pytest.mark.parametrize(
    "wrap", [pytest.param(positional, marks=pytest.mark.kernels), compiled]
)


def as_recorded(name, layer):
    """One ReLU input of layer1 is -1.5e-7, and the recording rounded it to above 0. This puts it there."""
    if name == "layer1":
        layer.linear_w[0].bias.data[13] += 2e-6
    return layer


@eager_and_compiled
@every_layer
def test_recorded_vectors(name, wrap):
    VECTORS.replay(name, "cpu", lambda layer: wrap(as_recorded(name, layer)))


def gradients(name, device, dtype, wrap):
    layer, given = VECTORS.make(name, device)
    args = [x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in given.values()]
    leaves = [args[i].requires_grad_() for i in VECTORS.records[name]["differentiable"]]
    out = wrap(as_recorded(name, layer).to(dtype))(*args)
    assert_close(out, VECTORS.load(name, "out0", device))
    for key, buffer in layer.named_buffers():
        assert_close(buffer, VECTORS.load(name, f"after/{key}", device), key)
    out.backward(VECTORS.load(name, "grad_out0", device).to(dtype))
    return [x.grad.cpu() for x in leaves], [x.grad.cpu().flatten() for x in layer.parameters()]


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@eager_and_compiled
@every_layer
def test_recorded_vectors_on_cuda(name, wrap, dtype):
    """A bias before one of torch's batch norms has a gradient of 0, which only float64 can show on CUDA."""
    of_inputs, of_parameters = gradients(name, "cuda", dtype, wrap)
    right_of_inputs, right = gradients(name, "cpu", torch.float64, positional)
    assert_all_close(of_inputs, right_of_inputs)
    shown = [i for i, grad in enumerate(right) if dtype == torch.float64 or grad.abs().max() > 1e-9]
    assert_close(*(torch.cat([grads[i] for i in shown]) for grads in (of_parameters, right)))


@every_layer
def test_evaluation_mode(name, device):
    layer, given = VECTORS.make(name, device)
    positional(layer)(*given.values())  # so that the running statistics are not the first ones
    before = copy.deepcopy(layer.eval().state_dict())
    assert_close(
        positional(layer)(*given.values()), positional(layer, usual_layers.of(layer))(*given.values())
    )
    assert_all_close(layer.state_dict().values(), before.values())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@every_layer
def test_autocast_is_as_good_as_the_usual_formulation(name, device, dtype):
    layer, given = VECTORS.make(name, device)
    expected = VECTORS.load(name, "out0", device)
    with torch.autocast(device, dtype):
        ours, usual = (positional(layer, run)(*given.values()) for run in (layer, usual_layers.of(layer)))
    assert (ours - expected).norm() < 2 * (usual - expected).norm()
    ours.float().square().mean().backward()
    assert all(x.grad.dtype == torch.float32 and x.grad.isfinite().all() for x in layer.parameters())


@every_layer
def test_sync_batch_norm_loads_and_evaluates(name):
    """tests/packaging/two_ranks.py trains it."""
    layer, given = VECTORS.make(name)
    expected = positional(layer.eval())(*given.values())
    assert_close(positional(nn.SyncBatchNorm.convert_sync_batchnorm(layer).eval())(*given.values()), expected)


def test_stratified_attention_on_shared_edges(device):
    xyz, x = torch.rand(200, 3, device=device), torch.randn(200, 16, device=device)
    layer = points.StratifiedAttention(16, 0.2, 2, 0.05, True, True, True).to(device)
    edges, table_index = points.stratified_edges(xyz, [120, 200], range(0, 200, 8), 0.2, 0.05)
    expected = layer(x, xyz, edges.query_index, edges.key_index, edges.offsets, 0)
    assert_close(layer(x, edges=edges, table_index=table_index), expected)


XYZ, X = torch.rand(5, 3), torch.rand(5, 8)


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: points.PointTransformerLayer(8, 12), ValueError, "share_planes must divide"),
        (lambda: points.PointTransformerLayer(8, 8)([XYZ, X[:4], [5]]), ValueError, "features must have"),
        (lambda: points.PointTransformerLayer(8, 8)([XYZ, X, [4]]), ValueError, "offset must hold"),
        (lambda: points.GroupedVectorAttention(8, 3), ValueError, "groups must divide"),
        (lambda: points.GroupedVectorAttention(8, 2)(X, XYZ, [[5]] * 5), IndexError, "reference_index must"),
        (lambda: points.StratifiedAttention(8, 0.1, 2, 0.5), ValueError, "quantum must be at most"),
        (lambda: points.StratifiedAttention(8, 0.1, 2, 0.05)(X, XYZ), ValueError, "either edges"),
    ],
)
def test_bad_input(call, error, match):
    with pytest.raises(error, match=match):
        call()


@pytest.mark.parametrize("name", [name for name in VECTORS.records if "grouped" in name])
def test_batch_norms_on_rows(name, monkeypatch):
    """The layout that CUDA gets. In float64, the CPU's way of summing rows does no harm."""
    layer, given = VECTORS.make(name)
    run, args = (
        positional(layer.double()),
        [x.double() if x.is_floating_point() else x for x in given.values()],
    )
    expected = run(*args)
    monkeypatch.setattr("nearops.points.layers._into_norm", lambda rows: rows)
    assert_close(run(*args), expected)

import copy
import itertools
import os
import subprocess
import sys

import pytest
import torch

import knn_cuda
import pointops
import pointops2_cuda
import pointops_cuda
from nearops.points import reference
from pointnet2_ops import pointnet2_modules, pointnet2_utils
from tests.contract import shipping
from tests.contract.compare import assert_all_close, assert_close
from tests.contract.layouts import reversed_axes, sliced
from tests.contract.vectors import Vectors

VECTORS = Vectors("pointops", fill=1e5)
every_record = pytest.mark.parametrize("name", VECTORS.records)


def tensors_changed(given, change):
    return {key: change(x) if torch.is_tensor(x) else x for key, x in given.items()}


@pytest.mark.kernels
@every_record
def test_recorded_vectors(name, device):
    VECTORS.replay(name, device)


@pytest.mark.parametrize("form", [sliced, reversed_axes, lambda x: x if x.is_floating_point() else x.long()])
@every_record
def test_tensor_forms(name, device, form):
    function, given = VECTORS.make(name, device)
    assert_all_close(VECTORS.call(function, tensors_changed(given, form)), VECTORS.call(function, given), 1e5)


@pytest.mark.parametrize("name", [name for name, x in VECTORS.records.items() if x["differentiable"]])
def test_autocast_and_edits_in_place(name, device):
    """Features come in half precision, as from a layer before. A function still gives float32."""
    function, given = VECTORS.make(name, device)
    is_layer = bool(list(function.parameters())) if "init" in VECTORS.records[name] else False
    leaves = [given[key].requires_grad_() for key in VECTORS.records[name]["differentiable"]]
    with torch.autocast(device, torch.bfloat16):
        low = tensors_changed(given, lambda x: x.bfloat16() if x.requires_grad and x.shape[-1] != 3 else x)
        out = [x for x in VECTORS.call(function, low) if x.requires_grad][-1]
    if not is_layer and "GroupAll" not in name:
        assert out.dtype == torch.float32
        out -= 1
    grads = torch.autograd.grad(out.sum(), leaves)
    assert all(grad.dtype == torch.float32 and grad.isfinite().all() for grad in grads)


SHIPPED = [
    *("knn_query_short", "ball_query_overfull", "farthest_point_sampling", "interpolation_short"),
    *("attention_relation_step", "attention_fusion_step", "query_and_group_dilated", "offset2batch"),
    *("batch2offset", "pn2_SAModuleMSG", "pn2_SAModule_all", "pn2_FPModule", "KNN_channels_first"),
]


@pytest.mark.parametrize("way", ["onnx", "export", "trace"])
@pytest.mark.parametrize("name", SHIPPED)
def test_shipping(name, way):
    function, given = VECTORS.make(name)
    tensors = {key: x for key, x in given.items() if torch.is_tensor(x)}

    def call(function, *values):
        return VECTORS.call(function, given | dict(zip(tensors, values, strict=True)))

    is_module = isinstance(function, torch.nn.Module)
    model = shipping.Model(call, function) if is_module else shipping.Model(lambda *x: call(function, *x))
    inputs = tuple(tensors.values())
    assert_all_close(getattr(shipping, f"through_{way}")(model, inputs)(*inputs), model(*inputs), 1e5)


@pytest.mark.parametrize("name", [name for name, x in VECTORS.records.items() if "init" in x])
def test_layers_under_fx(name):
    layer, given = VECTORS.make(name)
    assert_all_close(VECTORS.call(torch.fx.symbolic_trace(layer), given), VECTORS.call(layer, given))


def hits_of(xyz, query, begin, end, inner, outer):
    squared = reference.squared_distances(xyz[begin:end], query)
    is_hit = (squared <= 1e-5) | ((squared >= inner * inner) & (squared < outer * outer))
    return begin + is_hit.nonzero()[:, 0], squared[is_hit]


def test_ball_query_past_2048_hits(device):
    xyz, offset = torch.rand(6000, 3), torch.tensor([6000])
    on_device = (x.to(device) for x in (xyz, offset, xyz[:3], torch.tensor([3])))
    index, distance = pointops.ball_query(7, 2.0, 0.25, *on_device)
    for i in range(3):
        hits, squared = hits_of(xyz, xyz[i], 0, 6000, 0.25, 2.0)
        chosen = squared.argsort(stable=True)[(torch.tensor(len(hits) / 7) * torch.arange(7)).long()]
        assert len(hits) > 2048
        assert_all_close([index[i].cpu(), distance[i].cpu()], [hits[chosen], squared[chosen].sqrt()])


def test_random_ball_query_follows_one_permutation_of_each_cloud(device):
    xyz, offset = torch.rand(90, 3, device=device), torch.tensor([40, 40, 90], device=device)
    torch.manual_seed(1)
    index = pointops.random_ball_query(5, 0.5, 0.125, xyz, offset)[0].tolist()
    torch.manual_seed(1)
    for begin, end in itertools.pairwise([0, *offset.tolist()]):
        order = (begin + torch.randperm(end - begin, dtype=torch.int32, device=device)).tolist()
        for i in range(begin, end):
            hits = hits_of(xyz, xyz[i], begin, end, 0.125, 0.5)[0].tolist()
            assert index[i] == ([j for j in order if j in hits] + [-1] * 5)[:5]


def test_sampling_repeats_the_first_point_that_is_not_padding(device):
    xyz = torch.tensor([[[0, 0, 0], [0, 0.01, 0], [1, 0, 0], [3.0, 0, 0]]], device=device)
    assert pointnet2_utils.furthest_point_sample(xyz, 5).tolist() == [[0, 3, 2, 2, 2]]


def test_empty_clouds_give_zeros(device):
    xyz, feat = torch.rand(5, 3, device=device), torch.ones(2, 4, device=device)
    out = pointops.interpolation(xyz[:2], xyz, feat, [0, 2], [3, 5])
    assert_close(out.cpu(), torch.tensor([0.0, 0, 0, 1, 1])[:, None].expand(5, 4))
    grouped, index = pointops.query_and_group(2, xyz[:2], xyz, feat, None, [0, 2], [3, 5], dilation=1)
    assert (index[:3] == -1).all() and not grouped[:3].any() and grouped[3:, :, 3:].all()


def test_a_layer_leaves_its_widths_alone():
    widths = [[4, 5], [4, 6]]
    before = copy.deepcopy(widths)
    layer = pointnet2_modules.PointnetSAModuleMSG(2, [0.1, 0.2], [2, 2], widths)
    assert widths == before and layer.mlps[0][0].in_channels == 7


def test_the_raw_functions_are_those_of_pointops2():
    assert len(pointops_cuda.__all__) == 10
    assert all(
        getattr(pointops_cuda, name) is getattr(pointops2_cuda, name) for name in pointops_cuda.__all__
    )


XYZ, BATCH, ENDS = torch.rand(4, 3), torch.rand(2, 4, 3), torch.tensor([4])


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: pointops.ball_query(2, 0.1, 0.2, XYZ, ENDS), ValueError, "min_radius must be less"),
        (lambda: pointops.ball_query(2, torch.inf, 0, XYZ, ENDS), ValueError, "radius must be positive"),
        (lambda: pointops.ball_query_and_group(XYZ, XYZ, ENDS), ValueError, "nsample and max_radio"),
        (lambda: pointops.grouping(torch.tensor([[4]]), XYZ, XYZ), IndexError, r"idx must be in \[-1, 4\)"),
        (lambda: pointops.grouping(torch.tensor([[0]]), XYZ[:3], XYZ), ValueError, "feat must have shape"),
        (lambda: pointops.batch2offset(torch.tensor([1, 0])), ValueError, "batch must ascend"),
        (lambda: pointnet2_utils.furthest_point_sample(BATCH.mT, 2), ValueError, r"\(B, N, 3\), got \(2, 3"),
        (lambda: pointnet2_utils.gather_operation(BATCH, [[3], [0]]), IndexError, "idx must be in"),
        (lambda: pointnet2_utils.three_nn(BATCH, BATCH[:1]), ValueError, "unknown must have shape"),
        (lambda: pointnet2_utils.QueryAndGroup(1, 2)(BATCH, BATCH, BATCH), ValueError, "features must have"),
        (lambda: pointnet2_utils.QueryAndGroup(1, 2, False)(BATCH, BATCH), ValueError, "features must be"),
        (lambda: knn_cuda.KNN(5, True)(BATCH, BATCH), ValueError, "k must be at most"),
    ],
)
def test_bad_input(call, error, match):
    with pytest.raises(error, match=match):
        call()


def test_checks_can_be_turned_off_for_a_whole_program():
    code = "import torch, pointops; x = torch.ones(4, 3); print(int(pointops.grouping([[3, 9]], x, x).sum()))"
    env = os.environ | {"NEAROPS_CHECK": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "3\n"


def test_a_missing_family_says_what_to_install():
    code = "import sys; sys.modules['nearops'] = None; import pointops_cuda"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install ./packages/points" in done.stderr

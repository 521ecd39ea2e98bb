"""pointops2_cuda, against the recorded vectors."""

import pickle

import pytest
import torch

import pointops2_cuda as raw
from nearops import points
from pointops2 import pointops
from tests.contract.compare import assert_close
from tests.contract.test_values import VECTORS

# By case: the function, how many sizes lead, and the forward's and the backward's arguments as positions in
# the record. "g" is the output's gradient, "-" an unused argument, and the gradients follow the bar.
CALLS = {
    "grouping": ("grouping{}", 3, "01", "g1|0"),
    "subtraction": ("subtraction{}", 3, "012", "2g|01"),
    "aggregation": ("aggregation{}", 4, "0123", "0123g|012"),
    "attention_step1": ("attention_step1{}", 4, "0123", "g2301|01"),
    "attention_step1_v2": ("attention_step1{}_v2", 5, "0132", "g3201|01"),
    "attention_step2": ("attention_step2{}", 4, "0123", "g2301|01"),
    "attention_step2_v2": ("attention_step2{}_v2", 4, "0123", "g2301|01"),
    "dot_prod_with_idx": ("dot_prod_with_idx{}", 4, "0123", "g0123|02"),
    "dot_prod_with_idx_v2": ("dot_prod_with_idx{}_v2", 6, "0123456--", "g0123456--|0245"),
    "dot_prod_with_idx_v3": ("dot_prod_with_idx{}_v3", 5, "0134567", "g0134567|0356"),
    "attention_step2_with_rel_pos_value": (
        "attention_step2_with_rel_pos_value{}",
        4,
        "012345",
        "g230145|014",
    ),
    "attention_step2_with_rel_pos_value_v2": (
        "attention_step2_with_rel_pos_value{}_v2",
        5,
        "012456",
        "g240156|015",
    ),
}


def loader(case, device):
    return lambda part: torch.from_numpy(VECTORS["points"][f"{case}/{part}"]).to(device)


@pytest.mark.parametrize("case", CALLS)
def test_forward_and_backward(device, case):
    (name, sizes, forward, backward), load = CALLS[case], loader(case, device)
    backward, grads = backward.split("|")
    for direction, codes, results in [
        ("forward", forward, ["out0"]),
        ("backward", backward, [f"grad{i}" for i in grads]),
    ]:
        args = [None if code == "-" else load("grad_out0" if code == "g" else f"arg{code}") for code in codes]
        targets = [torch.full_like(load(result), 7).mT.contiguous().mT for result in results]
        getattr(raw, name.format(f"_{direction}_cuda"))(*[0] * sizes, *args, *targets)
        for target, result in zip(targets, results, strict=True):
            assert_close(target, load(result), result)


def test_sampling_search_and_interpolation(device):
    load = loader("furthestsampling", device)
    index = torch.zeros_like(load("out0"))
    raw.furthestsampling_cuda(0, 0, load("arg0"), load("arg1"), load("arg2"), None, index)
    assert torch.equal(index, load("out0"))

    load = loader("knnquery_short_cloud", device)
    index, squared = torch.zeros_like(load("out0")), torch.zeros_like(load("out1"))
    raw.knnquery_cuda(0, 6, *(load(f"arg{i}") for i in range(1, 5)), index, squared)
    assert torch.equal(index, load("out0"))
    torch.testing.assert_close(squared.sqrt(), load("out1"))

    feat, weight = torch.randn(100, 4, device=device, requires_grad=True), torch.rand_like(squared)
    expected, out, grad = (
        (feat[index] * weight[..., None]).sum(1),
        feat.new_zeros(25, 4),
        torch.zeros_like(feat),
    )
    raw.interpolation_forward_cuda(0, 0, 0, feat, index, weight, out)
    raw.interpolation_backward_cuda(0, 0, 0, out, index, weight, grad)
    assert_close(out, expected)
    assert_close(grad, torch.autograd.grad(expected, feat, out)[0])


def test_names():
    assert len([name for name in dir(raw) if "_cuda" in name]) == 28
    classes = [name for name in pointops.__all__ if isinstance(getattr(pointops, name), type)]
    functions = {name: getattr(pointops, name) for name in pointops.__all__ if name not in classes}
    assert len(classes) == 15 and all(getattr(pointops, name).apply in functions.values() for name in classes)
    assert all(
        function in (getattr(points, name), pointops.grouping, pointops.subtraction)
        for name, function in functions.items()
    )
    assert pickle.loads(pickle.dumps(functions)) == functions


def test_the_original_names_give_float32_under_autocast(device):
    q, index = torch.full((1, 1, 16), 70.0, device=device).half(), torch.zeros(1, device=device).int()
    out = torch.zeros(1, 1, device=device)
    with torch.autocast(device, torch.float16):
        raw.attention_step1_forward_cuda(1, 1, 1, 16, q, q, index, index, out)
        assert pointops.AttentionStep1.apply(q, q, index, index).item() == out.item() == 78_400
        assert pointops.grouping(q[0], index[None]).dtype == torch.float32
        assert pointops.subtraction(q[0], -1000 * q[0].float() / 2, index[None]).unique().item() == 35_070


@pytest.mark.parametrize(
    ("dtypes", "name"),
    [
        ((torch.int32, torch.int32), "dist2"),
        ((torch.int32, torch.float16), "dist2"),
        ((torch.int8, torch.float32), "idx"),
        ((torch.float32, torch.float32), "idx"),
    ],
)
def test_buffers_that_cannot_hold_the_result(device, dtypes, name):
    xyz, offset = torch.rand(300, 3, device=device), torch.tensor([300], device=device)
    buffers = [torch.full((300, 2), 7, device=device, dtype=dtype) for dtype in dtypes]
    with pytest.raises(TypeError, match=f"{name} must be"):
        raw.knnquery_cuda(300, 2, xyz, xyz, offset, offset, *buffers)
    assert all((buffer == 7).all() for buffer in buffers)


def test_bad_input_leaves_the_output_alone(device):
    rows, out = torch.ones(3, 2, device=device), torch.full((1, 1, 2), 7.0, device=device)
    index = torch.tensor([[3]], device=device)
    with pytest.raises(IndexError, match="idx must be in"):
        raw.grouping_forward_cuda(1, 1, 2, rows, index, out)
    with pytest.raises(ValueError, match="out must have shape"):
        raw.grouping_forward_cuda(1, 1, 2, rows, (index - 1).expand(2, 1), out)
    with pytest.raises(TypeError, match="expected the 6 arguments"):
        raw.grouping_forward_cuda(rows, index, out)
    assert (out == 7).all()

import pytest
import torch

from nearops.psa import PSA, PSAMask, _ops, psa_mask, psa_softmax
from nearops.psa.modules import _Fork
from tests.contract.case import DTYPES, output_grad
from tests.contract.compare import assert_all_close, assert_close, assert_correct

from .cases import plain_block, psa


@pytest.mark.parametrize("psa_type", [0, 1])
@pytest.mark.parametrize("function", ["psa_mask", "psa_softmax"])
@pytest.mark.parametrize(
    ("image", "mask"),
    [((30, 30), 59), ((45, 45), 89), ((32, 32), 66), ((32, 64), 97), ((64, 128), 97), ((1, 2000), 3)],
)
def test_real_sizes(device, function, psa_type, image, mask):
    case = psa(function, "real", psa_type, image, (mask, mask), batch=1)
    inputs = case.make(device)
    actual = case.run(inputs)
    if device == "cuda" or image[0] < 64:
        assert_correct(case, inputs, actual)
    else:  # the whole reference takes a minute here, so check one column of each image row
        x, columns = inputs["input"][0].view(mask, mask, *image), actual["out0"][0]
        rows, others = torch.meshgrid(torch.arange(image[0]), torch.arange(image[1]), indexing="ij")
        for y in range(image[0]):
            sign, pixel = (-1, (rows, others)) if psa_type else (1, (y, 2 * y))
            i, j = sign * (rows - y) + mask // 2, sign * (others - 2 * y) + mask // 2
            covered = (i >= 0) & (i < mask) & (j >= 0) & (j < mask)
            logits = (x[i * covered, j * covered, pixel[0], pixel[1]] * covered).flatten()
            assert_close(columns[:, y, 2 * y], logits.softmax(0) if function == "psa_softmax" else logits)


def test_column_of_minus_infinity(device):
    x = torch.randn(1, 15, 2, 3, device=device)
    x[0, :, 1, 2] = -torch.inf
    out = psa_softmax(x.requires_grad_())
    assert not out[0, :, 1, 2].any() and torch.autograd.grad(out.square().sum(), x)[0].isfinite().all()


def test_module_forms(device):
    x = torch.randn(1, 12, 4, 5, device=device)
    for module in [
        PSAMask(1, 3, 4),
        PSAMask("distribute", (3, 4)),
        PSAMask(psa_type="distribute", mask_size=[3, 4]),
    ]:
        assert torch.equal(module(x), psa_mask(x, 1, 3, 4))
    with pytest.raises(ValueError, match="mask_H_ and mask_W_"):
        PSAMask(0, 3)


def test_block_has_the_checkpoint_names():
    names = {name for name in PSA(4, 2).state_dict() if name.endswith("weight")}
    layers = ["reduce.0", "reduce.1", "attention.0", "attention.1", "attention.3"]
    twins = [layer.replace(".", "_p.") for layer in layers]
    assert names == {f"{layer}.weight" for layer in [*layers, *twins, "proj.0", "proj.1"]}


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("psa_type", [0, 1, 2])
@pytest.mark.parametrize("size", [(8, 9), (7, 9)], ids=["between pixels", "on pixels"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_block(device, psa_type, compact, size, layout):
    block = PSA(6, 4, psa_type, compact, 2, 4, 5, normalization_factor=None).to(device).double()
    x = torch.randn(2, 6, *size, device=device).double().contiguous(memory_format=layout).requires_grad_()
    outputs = block(x), plain_block(block, x)
    assert outputs[0].is_contiguous(memory_format=layout)
    assert_all_close(
        *([out, *torch.autograd.grad(out.sin().sum(), [x, *block.parameters()])] for out in outputs)
    )


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("small", "large"), [((4, 5), (7, 9)), ((1, 3), (2, 13)), ((3, 1), (3, 1))])
def test_the_result_is_enlarged_as_by_torch(device, dtype, small, large):
    def plain(x, result):
        return torch.cat(
            [x, torch.nn.functional.interpolate(result, large, mode="bilinear", align_corners=True)], 1
        )

    inputs = [torch.randn(2, 11, *size).to(device, dtype).requires_grad_() for size in (large, small)]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    for actual, expected in zip(
        *(
            [out, *torch.autograd.grad(out, given, output_grad(out, 0))]
            for out, given in ((_ops.beside(*inputs), inputs), (plain(*wide), wide))
        ),
        strict=True,
    ):
        assert (actual - expected).abs().max() <= 8 * torch.finfo(dtype).eps * expected.abs().max()


def test_block_to_second_order(device):
    block, x = (
        PSA(3, 2, mask_h=3, mask_w=3).to(device).double().eval(),
        torch.randn(1, 3, 4, 5, device=device),
    )
    leaves, options = [x.double().requires_grad_()], {"fast_mode": True, "nondet_tol": 1e-12}
    assert torch.autograd.gradcheck(block, leaves, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(block, leaves, **options)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(2, 70, 131), (3, 1, 64), (1, 0, 5)], ids=str)
def test_transposed(device, dtype, shape):
    x = torch.randn(shape, device=device).to(dtype).requires_grad_()
    out = _ops.transposed(x, None, None)
    assert out.is_contiguous() and torch.equal(out, x.mT)
    assert torch.equal(torch.autograd.grad(out, x, out)[0], x)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("used", [(0, 1, 2), (0, 1), (1, 2), (2,), (0,)], ids=str)
def test_the_gradients_of_the_forked_input_are_added(device, dtype, used):
    x = torch.randn(2, 70, 9, 15).to(device, dtype).requires_grad_()
    forks = _Fork.apply(x)
    assert all(torch.equal(fork, x) for fork in forks) and forks[1].stride(1) == 1
    grads = torch.randint(-9, 9, (2, 3, 70, 9, 15)).to(device, dtype).unbind(1)
    (actual,) = torch.autograd.grad([forks[i] for i in used], x, [grads[i] for i in used])
    assert torch.equal(actual, sum(grads[i] for i in used))


def test_the_forked_input_to_second_order(device):
    x = torch.randn(2, 3, 2, 5, device=device).double().requires_grad_()
    assert torch.autograd.gradgradcheck(_Fork.apply, [x])

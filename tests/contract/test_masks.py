"""Rows that are masked by a huge finite number, as most model code masks them."""

import dataclasses

import pytest
import torch

from .case import output_grad
from .compare import assert_as_good, assert_close
from .families import for_cases, for_dtypes

masked_cases = for_cases(lambda case: case.logit_terms)
both_paths = pytest.mark.parametrize("general", [False, True], ids=["tuned", "general"])


def masked(case, device, dtype, mask, share):
    """The case's inputs, with the first `share` of each term of the logits replaced."""
    inputs = case.make(device, dtype)
    for name in case.logit_terms:
        if case.summed:  # a bias beside those may be wider than they are
            inputs[name] = inputs[name].to(torch.promote_types(dtype, torch.float32))
        inputs[name][: max(int(len(inputs[name]) * share), 1)] = mask
    return inputs


@pytest.mark.kernels
@both_paths
@for_dtypes(torch.float32, torch.bfloat16)
@pytest.mark.parametrize(("mask", "share"), [(-1e30, 1), (torch.finfo(torch.bfloat16).min, 0.5)])
@masked_cases
def test_masks_that_absorb_the_logits(case, device, dtype, general, mask, share):
    """These are so large that the definition in float64 rounds the rest of a logit away too."""
    with case.package.general_kernels(general):
        actual = case.run(masked(case, device, dtype, mask, share))
    inputs = masked(case, "cpu", dtype, mask, share)
    expected, rival = case.expected(inputs), case.run(inputs, case.reference)
    for name, result in actual.items():
        if dtype == torch.float32:
            assert_close(result.cpu(), expected[name], name)
        else:
            assert_as_good(result.cpu(), expected[name], rival[name], name, eps=torch.finfo(dtype).eps)


@both_paths
@for_dtypes(torch.float32, torch.float16)
@pytest.mark.parametrize("mask", [-1e4, -1e7, -1e9, 1e9, torch.finfo(torch.float32).min])
@for_cases(lambda case: case.summed)
def test_gradients_are_those_of_the_output(case, device, dtype, general, mask):
    """The output is linear in what it sums. So those, times their gradients, add up to it."""
    inputs = masked(case, device, dtype, mask, 1)
    inputs |= {name: inputs[name].abs() + 1 for name in case.summed}
    first_output = dataclasses.replace(case, function=lambda **given: case.call(given)[0], options={})
    with case.package.general_kernels(general):
        results = first_output.run(inputs, grad_form=torch.abs)
    out = results["out0"].double()
    by_output = (out * output_grad(out, 0).abs()).sum()
    by_gradients = sum((results[f"grad_{name}"].double() * inputs[name]).sum() for name in case.summed)
    assert by_output > 0
    assert by_gradients.item() == pytest.approx(
        by_output.item(), rel=1e-5 if dtype == torch.float32 else 1e-3
    )


@for_cases(lambda case: case.logit_terms and case.thorough)
def test_second_derivatives(case, device):
    def second(function, inputs):
        call, args = case.positional(inputs, function)
        args = [x.requires_grad_() for x in args]
        first = torch.autograd.grad(call(*args)[0].square().sum(), args, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), args, materialize_grads=True)

    inputs = masked(case, device, torch.float64, -1e300, 1)
    torch.testing.assert_close(second(case.function, inputs), second(case.reference, inputs))

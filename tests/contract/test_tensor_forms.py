"""Tensors as people have them, and sizes that overflow."""

import numpy as np
import pytest
import torch

from .compare import assert_correct
from .families import every_case, for_cases, for_dtypes, thorough_cases
from .layouts import (
    channels_first,
    channels_last,
    expanded,
    far_apart,
    odd_offset,
    one_number,
    reversed_axes,
    sliced,
)


@pytest.mark.parametrize("form", [sliced, reversed_axes, channels_last, channels_first, odd_offset, expanded])
@for_dtypes(torch.float32, torch.float16)
@every_case
def test_layouts(case, device, dtype, form):
    inputs = {name: form(x) for name, x in case.make(device, dtype).items()}
    assert_correct(case, inputs, case.run(inputs, grad_form=form), grad_form=form)


@thorough_cases
def test_gradient_of_a_sum(case, device):
    inputs = case.make(device)
    actual, clean = (
        case.run(inputs, grad_form=form) for form in (one_number, lambda x: one_number(x).clone())
    )
    torch.testing.assert_close(actual, clean)


@pytest.mark.parametrize("convert", [np.int32, np.int64, torch.tensor])
@thorough_cases
def test_integers_of_other_types(case, device, convert):
    def other(value):
        if isinstance(value, tuple):
            return [other(item) for item in value]
        return convert(value) if type(value) is int else value

    inputs = case.make(device)
    assert_correct(
        case, inputs, case.run(inputs, **{name: other(value) for name, value in case.options.items()})
    )


@for_cases(lambda case: any(x.dtype == torch.int64 for x in case.make("cpu").values()))
def test_int32_indices(case, device):
    inputs = case.make(device)
    narrow = {name: x.int() if x.dtype == torch.int64 else x for name, x in inputs.items()}
    assert_correct(case, inputs, case.run(narrow))


def reversed_array(x):
    return x.flip(0).cpu().numpy()[::-1]


@pytest.mark.parametrize("convert", [torch.Tensor.tolist, reversed_array])
@for_cases(lambda case: case.thorough and any(not x.is_floating_point() for x in case.make("cpu").values()))
def test_integers_and_flags_as_lists_and_arrays(case, device, convert):
    inputs = case.make(device)
    whole = [name for name, x in inputs.items() if not x.is_floating_point()]
    # Edges lie on the device of their indices, so one of those stays a tensor.
    converted = {name: convert(inputs[name]) for name in whole if name != "key_index"}
    assert_correct(case, inputs, case.run(inputs, lambda **given: case.function(**{**given, **converted})))


@for_dtypes(torch.float32, torch.float16)
@for_cases(lambda case: case.batched)
def test_empty_batch(case, device, dtype):
    full = case.make(device, dtype)
    inputs = {name: x[:0] if name in case.batched else x for name, x in full.items()}
    shapes = {name: x.shape for name, x in case.run(full).items()}
    for name, result in case.run(inputs).items():
        if name.startswith("out") or name.removeprefix("grad_") in case.batched:
            assert result.shape == (0, *shapes[name][1:])
        else:
            assert result.shape == shapes[name] and not result.any(), name


@pytest.mark.parametrize(
    "dtype",
    [torch.float16, pytest.param(torch.float32, marks=[pytest.mark.cuda, pytest.mark.large])],
    ids=str,
)
@for_cases(lambda case: case.large and case.batched)
def test_offsets_past_2_to_the_31(case, device, dtype):
    inputs = case.make(device, dtype)
    for name in case.batched:
        assert_correct(case, inputs, case.run({**inputs, name: far_apart(inputs[name])}))


def assert_copies_agree(case, device, dtype, copies):
    """Repeats a case along its batch; the first and the last copy must give the results of the case alone."""
    inputs = case.make(device, dtype)
    many = {
        name: x.repeat(copies, *[1] * (x.dim() - 1)).requires_grad_(name in case.differentiable(inputs))
        if name in case.batched
        else x
        for name, x in inputs.items()
    }
    wanted = [name for name in case.batched if many[name].requires_grad]
    grads = []
    alone = case.run(inputs, wanted=wanted, grad_form=lambda grad: grads.append(grad) or grad)
    outputs = case.call(many)
    grads = [grad.repeat(copies, *[1] * (grad.dim() - 1)) for grad in grads]
    results = [
        *outputs,
        *torch.autograd.grad(outputs, [many[name] for name in wanted], grads, materialize_grads=True),
    ]
    for end in (0, -1):
        copy = {
            name: x.detach().unflatten(0, (copies, -1))[end] for name, x in zip(alone, results, strict=True)
        }
        assert_correct(case, inputs, copy, wanted=wanted)


@for_dtypes(torch.float32, torch.float16)
@for_cases(lambda case: case.batched and case.thorough)
def test_batch_past_the_grid_limit(case, device, dtype):
    batch = min(len(case.make("cpu")[name]) for name in case.batched)
    assert_copies_agree(case, device, dtype, 66000 // batch + 1 if device == "cuda" else 100)


@pytest.mark.cuda
@pytest.mark.large
@pytest.mark.parametrize("general", [False, True], ids=["tuned", "general"])
@for_cases(lambda case: case.large and case.batched)
def test_more_than_2_to_the_31_elements(case, general):
    inputs = case.make("cuda", torch.float16)
    largest = max(x.numel() for x in [*(inputs[name] for name in case.batched), *case.call(inputs)])
    with case.package.general_kernels(general):
        assert_copies_agree(case, "cuda", torch.float16, 2**31 // largest + 2)
    torch.cuda.empty_cache()

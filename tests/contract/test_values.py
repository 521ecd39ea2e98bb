"""Values, dtypes, paths and non-finite inputs."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from .cards import expected_paths, paths_in
from .case import DTYPES, as_tuple
from .compare import assert_close, assert_correct, magnitude
from .families import FAMILIES, every_case, for_cases, for_dtypes
from .layouts import channels_first, channels_last

VECTORS = {
    family: dict(np.load(Path(__file__).parents[1] / "vectors" / f"{family}.npz")) for family in FAMILIES
}
CPU_PATHS = {"AVX2": {"avx2"}, "AVX512": {"avx2", "avx512"}}


@pytest.mark.kernels
@pytest.mark.parametrize("general", [False, True], ids=["tuned", "general"])
@pytest.mark.parametrize(
    ("family", "name"),
    [(family, name) for family, data in VECTORS.items() for name in json.loads(str(data["cases"]))],
)
def test_recorded_vectors(family, name, device, general):
    data, package = VECTORS[family], FAMILIES[family].package
    record = json.loads(str(data["cases"]))[name]

    def load(part):
        return torch.from_numpy(data[f"{name}/{part}"]).to(device)

    args = [load(f"arg{i}") if arg == "tensor" else arg for i, arg in enumerate(record["args"])]
    leaves = [args[i].requires_grad_() for i in record["differentiable"]]
    function = getattr(package, record["function"])
    with package.general_kernels(general):
        outputs = as_tuple(getattr(function, "apply", function)(*args))
        assert len(outputs) == record["outputs"]
        for j, out in enumerate(outputs):
            assert out.dtype == load(f"out{j}").dtype
            assert_close(out, load(f"out{j}"), f"out{j}", getattr(FAMILIES[family], "FILL", None))
        if leaves:
            grads = [load(f"grad_out{j}") for j in range(len(outputs))]
            found = torch.autograd.grad(outputs, leaves, grads, materialize_grads=True)
            for i, grad in zip(record["differentiable"], found, strict=True):
                assert_close(grad, load(f"grad{i}"), f"grad{i}")


@pytest.mark.parametrize("general", [False, True], ids=["tuned", "general"])
@for_dtypes(*DTYPES)
@every_case
def test_against_reference(case, device, dtype, general, card):
    inputs = case.make(device, dtype)
    with case.package.general_kernels(general), case.package.trace_kernels() as kernels:
        actual = case.run(inputs)
    assert_correct(case, inputs, actual)
    ran = {name.partition("/")[2] for name in kernels} - {""}
    if general:
        assert ran == {"general"}, kernels
    elif device == "cuda":
        assert paths_in(kernels) == expected_paths(case, dtype, card), kernels
    else:
        assert ran and ran <= CPU_PATHS.get(torch.backends.cpu.get_cpu_capability(), {"general"}), kernels
    for name, x in case.make(device, dtype).items():
        assert torch.equal(inputs[name], x), f"{name} was modified"


@pytest.mark.cuda
@pytest.mark.kernels
@for_dtypes(torch.float32, torch.float16)
@for_cases(lambda case: not case.parameters and "psa_attention" not in case.name)
def test_tuned_and_general_kernels_agree(case, dtype):
    """For the sanitizers: no reference, which is slow under them, and no cuBLAS, which upsets them."""
    inputs = case.make("cuda", dtype)
    tuned = list(case.run(inputs).items())
    if any(x.dim() > 3 for x in inputs.values()):  # the window kernels read each layout in its own way
        for form in (channels_first, channels_last):
            tuned += case.run({name: form(x) for name, x in inputs.items()}, grad_form=form).items()
    with case.package.general_kernels(True):
        general = case.run(inputs)
    for name, result in tuned:
        expected = general[name].cpu()
        limit = 1e-4 if dtype == torch.float32 else 2e-2
        torch.testing.assert_close(
            result.cpu(),
            expected,
            rtol=0,
            atol=limit * magnitude(expected, case.fill) * expected.is_floating_point(),
        )


@for_dtypes(torch.float32, torch.bfloat16)
@every_case
def test_each_gradient_alone(case, device, dtype):
    inputs = case.make(device, dtype)
    for name in case.differentiable(inputs):
        assert_correct(case, inputs, case.run(inputs, wanted=[name]), wanted=[name])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@for_cases(lambda case: case.differentiable(case.make("cpu")))
def test_non_finite_values_spoil_only_what_depends_on_them(case, device, poison):
    for name in sorted(set(case.differentiable(case.make("cpu"))) - set(case.geometry)):
        inputs = case.make(device)
        inputs[name].view(-1)[inputs[name].numel() * 2 // 5] = poison
        actual, expected = case.run(inputs), case.expected(inputs)
        # An infinity can vanish by luck of its sign, so what depends on the element is found with a NaN.
        reach = case.expected({**inputs, name: inputs[name].nan_to_num(torch.nan, torch.nan)})
        for key, result in actual.items():
            clean = reach[key].isfinite() & expected[key].isfinite()
            assert_close(result[clean], expected[key][clean], f"{key} with {poison} in {name}", case.fill)
            if key.startswith("out") and poison != poison:
                assert torch.equal(result.isfinite(), clean), f"{key} hides a NaN in {name}"


@for_dtypes(torch.float32, torch.bfloat16)
@every_case
def test_repeatable(case, device, dtype):
    inputs = case.make(device, dtype)
    torch.use_deterministic_algorithms(True, warn_only=True)  # also fills new tensors with NaN
    try:
        first, *others = (case.run(inputs) for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    assert_correct(case, inputs, first)
    for other in others:
        for name, result in other.items():
            assert torch.equal(result, first[name]), name

"""The operators under the rest of torch: compilation, export, autocast, streams and graphs."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from .compare import assert_all_close, assert_correct
from .families import FAMILIES, for_cases, for_dtypes, smooth_cases, thorough_cases
from .recorder import record_operators

FIRST_CASES = [module.CASES[0] for module in FAMILIES.values()]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@thorough_cases
def test_opcheck(case, device):
    for op, args in record_operators(case, device):
        torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))
        args = [
            x.clone().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in args
        ]
        torch.library.opcheck(op, args, test_utils="test_autograd_registration")


@thorough_cases
@pytest.mark.parametrize("grad", [False, True])
def test_torch_function_sees_the_operators(case, grad):
    seen = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(getattr(function, "namespace", None))
            return function(*args, **(kwargs or {}))

    call, inputs = case.positional(case.make("cpu"))
    inputs = [x.requires_grad_(grad) for x in inputs]
    with Watch():
        actual = call(*inputs)
    assert f"nearops_{case.family}" in seen
    assert_all_close(actual, call(*inputs))
    assert [x.requires_grad for x in actual] == [x.requires_grad for x in call(*inputs)]


def assert_compiles(case, device, backend):
    compiled = torch.compile(case.function, fullgraph=True, dynamic=True, backend=backend)
    inputs = case.make(device)
    assert_correct(case, inputs, case.run(inputs, compiled, **case.unchecked))
    if case.batched:
        inputs = {name: torch.cat([x, x, x]) if name in case.batched else x for name, x in inputs.items()}
        assert_correct(case, inputs, case.run(inputs, compiled, **case.unchecked))


@thorough_cases
def test_compile(case, device):
    assert_compiles(case, device, "aot_eager")


@pytest.mark.parametrize("case", FIRST_CASES, ids=str)
def test_inductor(case, device):
    assert_compiles(case, device, "inductor")


@thorough_cases
def test_export(case, device):
    class Model(torch.nn.Module):
        def forward(self, inputs):
            return case.call(inputs, **case.unchecked)

    program = torch.export.export(Model(), (case.make(device),))
    assert "nearops" in str(program.graph)
    module, inputs = program.module(), case.make(device, seed=1)
    assert_correct(
        case, inputs, case.run(inputs, lambda **given: module({name: given[name] for name in inputs}))
    )


@thorough_cases
def test_meta_tensors(case):
    real, meta = (case.run(case.make(device), **case.unchecked) for device in ("cpu", "meta"))
    for name, x in real.items():
        assert (meta[name].shape, meta[name].dtype, meta[name].is_meta) == (x.shape, x.dtype, True), name


@thorough_cases
def test_inference_mode(case, device):
    expected = case.call(case.make(device))
    with torch.inference_mode():
        assert_all_close(case.call(case.make(device)), expected, case.fill)


@smooth_cases
def test_checkpointing(case, device):
    inputs = case.make(device)
    assert_correct(
        case,
        inputs,
        case.run(inputs, lambda **given: checkpoint(case.function, use_reentrant=False, **given)),
    )


@pytest.mark.cuda
@for_dtypes(torch.float32, torch.bfloat16)
@for_cases(lambda case: case.thorough or case.large)
def test_cuda_graph(case, dtype):
    """Capture runs on a side stream, and fails on any sync or any launch on another stream."""
    inputs, fresh = case.make("cuda", dtype), case.make("cuda", dtype, seed=1)
    case.run(inputs, **case.unchecked)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = case.run(inputs, **case.unchecked)
    for name, x in inputs.items():
        x.copy_(fresh[name])
    graph.replay()
    assert_correct(case, fresh, results)


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@for_dtypes(torch.float32, torch.bfloat16)
@for_cases(lambda case: case.thorough or case.large)
def test_second_gpu(case, dtype):
    case.run(case.make("cuda:0", dtype))
    inputs = case.make("cuda:1", dtype)
    assert_correct(case, inputs, case.run(inputs))
    assert torch.cuda.current_device() == 0


def test_eager_calls_step_below_autograd_and_come_back(monkeypatch):
    product, x = FAMILIES["rnn"].package._ops.tf32_product, torch.ones(2, 2)
    monkeypatch.setattr(product, "_reverse_mode", lambda *_: pytest.fail("the Autograd kernel ran"))
    assert torch.equal(product(x, x), 2 * x)
    with pytest.raises(ValueError, match="shape") as kept_alive:
        product(x, torch.ones(3, 2))
    assert (x.requires_grad_() * 2).requires_grad, kept_alive

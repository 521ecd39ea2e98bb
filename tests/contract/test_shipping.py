"""Every operator in ONNX and under `torch.jit.trace`."""

import torch

from . import shipping
from .compare import assert_all_close
from .families import for_cases, thorough_cases


@thorough_cases
def test_onnx(case):
    assert_same_results(case, shipping.through_onnx)


@for_cases(lambda case: case.thorough and not case.parameters)
def test_trace(case):
    """The tracer refuses `functional_call`. Modules are traced in tests/shipping."""
    assert_same_results(case, shipping.through_trace)


def assert_same_results(case, way):
    inputs, others = case.make("cpu"), case.make("cpu", seed=1)
    others = {name: torch.cat([x, x.flip(0), x]) if name in case.batched else x for name, x in others.items()}
    model = shipping.Model(lambda *values: case.call(dict(zip(inputs, values, strict=True))))
    shipped = way(model, tuple(inputs.values()), tuple(others.values()))
    for given in (inputs, others):
        actual, expected = shipped(*given.values()), case.call(given)
        assert [x.dtype for x in actual] == [x.dtype for x in expected]
        assert_all_close(actual, expected, case.fill)

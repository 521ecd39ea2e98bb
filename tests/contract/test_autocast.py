"""Each operator's dtype under autocast, and its backward pass on the mix that autocast leaves."""

import torch

from .case import as_tuple
from .compare import assert_correct
from .families import for_cases, for_dtypes

halves = for_dtypes(torch.float16, torch.bfloat16)


def cases_that(*rules):
    return for_cases(
        lambda case: case.thorough and case.autocast in rules and case.differentiable(case.make("cpu"))
    )


def under_autocast(case, device, dtype, widened=(), seen=None):
    """Gives the case's function, with some inputs in float32. The backward pass runs outside autocast."""

    def function(**given):
        with torch.autocast(device, dtype):
            outputs = as_tuple(
                case.function(**{name: x.float() if name in widened else x for name, x in given.items()})
            )
        if seen is None:
            return outputs
        seen.update(x.dtype for x in outputs)
        return [x.to(dtype) for x in outputs]

    return function


@halves
@cases_that("product")
def test_products_run_in_the_active_dtype(case, device, dtype):
    low = case.make(device, dtype)
    names = case.differentiable(low)
    for widened in (names, names[::2]):
        assert_correct(case, low, case.run(low, under_autocast(case, device, dtype, widened)))


@halves
@cases_that("state")
def test_a_float32_state_stays_so(case, device, dtype):
    low = case.make(device, dtype)
    names = case.differentiable(low)
    states = [name for name in names if name in ("hx", "cx", "hx0", "hx1")]
    for widened in (names, states, [name for name in names if name not in states]):
        seen = set()
        assert_correct(case, low, case.run(low, under_autocast(case, device, dtype, widened, seen)))
        assert seen == {torch.float32 if states[0] in widened and device in case.keeps_state else dtype}


@halves
@cases_that("keep", "float32")
def test_float32_stays_exact(case, device, dtype):
    inputs = case.make(device)
    assert_correct(case, inputs, case.run(inputs, under_autocast(case, device, dtype)))


@halves
@cases_that("keep", "float32")
def test_half_precision_inputs(case, device, dtype):
    low, seen = case.make(device, dtype), set()
    assert_correct(case, low, case.run(low, under_autocast(case, device, dtype, seen=seen)))
    assert seen == {dtype if case.autocast == "keep" else torch.float32}

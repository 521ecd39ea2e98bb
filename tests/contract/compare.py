"""The tolerances of the contract."""

import math

import torch

HALVES = (torch.float16, torch.bfloat16)


def magnitude(x, fill=None):
    keep = x.isfinite() if fill is None else x.isfinite() & ((x - fill).abs() > abs(fill) / 128)
    return x[keep].abs().max().item() if keep.any() else 0.0


def assert_close(actual, expected, name="", fill=None):
    """Element by element, for float32 and float64; exactly, for integers."""
    if not actual.is_floating_point():
        torch.testing.assert_close(actual.long(), expected.long(), msg=lambda text: f"{name}: {text}")
        return
    rtol, atol = (1e-9, 1e-11) if actual.dtype == expected.dtype == torch.float64 else (1e-4, 1e-5)
    atol *= magnitude(expected, fill)
    torch.testing.assert_close(
        actual.double(), expected.double(), rtol=rtol, atol=atol, msg=lambda text: f"{name}: {text}"
    )


def assert_as_good(actual, expected, rival, name="", fill=None, eps=None):
    """At most twice the largest error of `rival`, which ran in the same precision, plus one ulp."""
    assert actual.shape == expected.shape, name
    finite = expected.isfinite()
    assert torch.equal(actual.isfinite(), finite), name
    if fill is not None:
        filled = expected == fill
        assert (actual[filled] == torch.tensor(fill, dtype=actual.dtype)).all(), name
        finite &= ~filled
    largest = magnitude(expected, fill)
    ulp = (eps or torch.finfo(actual.dtype).eps) * 2.0 ** math.floor(math.log2(largest)) if largest else 0.0
    error, rival_error = (magnitude((x.double() - expected)[finite]) for x in (actual, rival))
    assert error <= 2 * rival_error + ulp, (
        f"{name}: error {error:.3g}, against the reference's {rival_error:.3g}"
    )


def assert_correct(case, inputs, actual, **keywords):
    """Holds the results of Case.run to the reference."""
    expected = case.expected(inputs, **keywords)
    dtype = next(x.dtype for x in inputs.values() if x.is_floating_point())
    rival = case.run(inputs, case.reference, **keywords)
    assert actual.keys() == expected.keys()
    for name, result in actual.items():
        assert result.dtype == rival[name].dtype, name
        if dtype in HALVES and result.is_floating_point():
            assert_as_good(result, expected[name], rival[name], name, case.fill, torch.finfo(dtype).eps)
        else:
            assert_close(result, expected[name], name, case.fill)


def assert_runs_correctly(case, device, dtype=torch.float32):
    """The reference runs on the CPU, where a sanitizer does not slow it."""
    actual = case.run(case.make(device, dtype))
    assert_correct(case, case.make("cpu", dtype), {name: x.cpu() for name, x in actual.items()})


def assert_all_close(actual, expected, fill=None):
    for i, (a, b) in enumerate(zip(actual, expected, strict=True)):
        assert_close(a, b, f"result {i}", fill)

"""Bad input gets a clear error, and the process lives on."""

import pytest
import torch

from .compare import assert_correct
from .families import FAMILIES, thorough_cases
from .recorder import record_operators


@pytest.mark.parametrize(
    ("family", "bad"), [(family, bad) for family, module in FAMILIES.items() for bad in module.BAD], ids=str
)
def test_error_names_the_argument(family, bad, device):
    (case,) = (case for case in FAMILIES[family].CASES if case.name == bad.case)
    inputs = case.make(device)
    change = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in bad.change.items()}
    with pytest.raises(bad.error, match=bad.match):
        case.function(**{**inputs, **case.options, **change})
    assert_correct(case, inputs, case.run(inputs))


@thorough_cases
def test_wrong_kind_of_tensor(case, device):
    inputs = case.make(device)
    for name in sorted(set(inputs) - set(case.parameters)):
        wrong = ["text", inputs[name].to(torch.complex64)]
        if len(inputs) > 1 and name != "lengths":  # which may be on any device
            wrong.append(inputs[name].to("meta"))
        for value in wrong:
            with pytest.raises((TypeError, ValueError), match=name.rstrip("0123456789")):
                case.call({**inputs, name: value})


@thorough_cases
def test_direct_calls_check_their_tensors(case, device):
    """Each tensor of each registered operator in turn gets a wrong rank, then a wrong dtype."""
    for op, args in record_operators(case, device):
        for i, x in enumerate(args):
            if isinstance(x, torch.Tensor):
                for wrong in (x[None, None], x.to(torch.int8)):
                    with pytest.raises((ValueError, RuntimeError), match="nearops"):
                        op(*args[:i], wrong.detach(), *args[i + 1 :])

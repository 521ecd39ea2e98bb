"""Bad input gets a clear error, and the process lives on."""

import inspect

import numpy as np
import pytest
import torch

import localAttention
from nearops import local_attention, local_relation, points, psa, rnn

from .compare import assert_correct
from .families import FAMILIES, for_cases, thorough_cases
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


def flags_of(case):
    parameters = inspect.signature(case.function).parameters.values()
    given = {**{p.name: p.default for p in parameters}, **case.options}
    return {name: value for name, value in given.items() if type(value) is bool}


@for_cases(lambda case: case.thorough and flags_of(case))
def test_flags_must_be_truth_values(case):
    inputs = case.make("cpu")
    for name, value in flags_of(case).items():
        for wrong in [(False, False), [], "False", 2, torch.tensor([False, False])]:
            with pytest.raises(TypeError, match=f"{name} must be True or False"):
                case.call(inputs, **{name: wrong})
        for same in [int(value), np.bool_(value), torch.tensor(value)]:
            torch.testing.assert_close(case.call(inputs, **{name: same}), case.call(inputs))


X = torch.ones(1, 1, 2, 2)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("enabled", lambda flag: psa.general_kernels(flag).__enter__()),
        ("compact", lambda flag: psa.PSA(2, 2, compact=flag)),
        ("psa_softmax", lambda flag: psa.PSA(2, 2, psa_softmax=flag)),
        ("bias", lambda flag: rnn.GRUCell(2, 2, flag)),
        ("bias", lambda flag: rnn.LSTMCell(2, 2, bias=flag)),
        ("batch_first", lambda flag: rnn.LSTM(2, 2, 1, True, flag)),
        ("bidirectional", lambda flag: rnn.GRU(2, 2, bidirectional=flag)),
        ("return_lse", lambda flag: local_attention.merge_attention([X], [X[..., 0]], return_lse=flag)),
        ("casual_mask", lambda flag: localAttention.similar_forward(X, X, 1, 1, flag)),
        ("is_ori", lambda flag: localAttention.similar_backward(X, X.view(1, 2, 2, 1), 1, 1, flag)),
        ("return_offset", lambda flag: points.Divide2Patch(1, torch.ones(1, 3), [1], flag)),
        ("non_blocking", lambda flag: points.Edges([0], [0], 1, 1).to("cpu", flag)),
    ],
)
def test_flags_outside_the_cases(name, call):
    with pytest.raises(TypeError, match=f"{name} must be True or False"):
        call((False, False))


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("kernel_size", lambda: local_relation.LocalRelation(8, 2**14)),
        ("kW", lambda: local_attention.LocalAttention(8, 8, 3, 2**14)),
        ("mask_h", lambda: psa.PSA(mask_h=2**15, mask_w=2**14)),
        ("mask_size", lambda: psa.PSAMask(0, mask_size=2**15)),
        ("num_keys", lambda: points.Edges(*torch.zeros(2, 3, dtype=torch.int32), 5, 2**31)),
        ("num_queries", lambda: points.Edges(*torch.zeros(2, 3, dtype=torch.int32), 2**31, 5)),
    ],
)
def test_sizes_past_a_limit_are_refused_at_once(name, make):
    with pytest.raises(ValueError, match=f"{name} must be at most"):
        make()

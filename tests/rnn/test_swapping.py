import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from nearops import rnn
from tests.contract.compare import assert_all_close

from .test_rnn import with_gradients

every_kind = pytest.mark.parametrize("kind", ["LSTM", "GRU", "LSTMCell", "GRUCell"])


def uses_our_kernels(layer, x):
    with rnn.trace_kernels() as kernels:
        layer(x)
    return bool(kernels)


@every_kind
def test_there_and_back(device, kind):
    model, x = nn.ModuleList([getattr(nn, kind)(4, 6, device=device)]), torch.randn(3, 4, device=device)
    layer, parameters, calls = model[0], list(model.parameters()), []
    expected = with_gradients(layer, layer(x))
    layer.register_forward_hook(lambda *_: calls.append(None))
    assert rnn.accelerate(rnn.accelerate(model)) is model and isinstance(layer, getattr(nn, kind))
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert uses_our_kernels(layer, x) and len(calls) == 1
    assert_all_close(with_gradients(layer, layer(x)), expected)
    assert rnn.restore(model) is model and type(layer) is getattr(nn, kind) and not uses_our_kernels(layer, x)
    assert_all_close(with_gradients(layer, layer(x)), expected)


def test_an_accelerated_layer_takes_resets_and_lengths():
    theirs, ours, x = rnn.accelerate(nn.GRU(4, 6)), rnn.GRU(4, 6), torch.randn(5, 2, 4)
    ours.load_state_dict(theirs.state_dict())
    options = {"reset": torch.rand(5, 2) < 0.4, "lengths": [5, 3]}
    assert_all_close(theirs(x, **options), ours(x, **options))


class Doubled(nn.LSTM):
    def forward(self, x):
        return 2 * super().forward(x)[0]


def test_a_subclass_keeps_its_methods_through_copies():
    layer, x = Doubled(4, 6), torch.randn(5, 2, 4)
    expected = layer(x)
    rnn.accelerate(layer)
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(each, Doubled) and uses_our_kernels(each, x)
        assert_all_close([each(x)], [expected])
        assert type(rnn.restore(each)) is Doubled


@pytest.mark.parametrize("swap_first", [False, True])
def test_a_parametrised_weight_stays_live(swap_first):
    theirs = nn.GRU(4, 6)
    ours, x = copy.deepcopy(theirs), torch.randn(5, 2, 4)
    weight_norm(theirs, "weight_hh_l0")
    rnn.accelerate(weight_norm(rnn.accelerate(ours) if swap_first else ours, "weight_hh_l0"))
    for layer in (ours, theirs):
        layer.parametrizations.weight_hh_l0.original0.data *= 2
    assert uses_our_kernels(ours, x)
    assert_all_close(*(with_gradients(layer, layer(x)) for layer in (ours, theirs)))
    assert not uses_our_kernels(rnn.restore(ours), x)


@every_kind
@pytest.mark.parametrize(
    "make", [lambda kind: getattr(rnn, kind)(4, 6), lambda kind: rnn.accelerate(getattr(nn, kind)(4, 6))]
)
def test_a_restored_layer_can_be_scripted_and_quantised(kind, make):
    layer, x = make(kind), torch.randn(3, 4)
    expected = layer(x)
    torch.testing.assert_close(torch.jit.script(rnn.restore(nn.Sequential(layer)))(x), expected)
    quantised = torch.ao.quantization.quantize_dynamic(nn.Sequential(layer))[0]
    assert "quantized" in type(quantised).__module__


def test_only_modules_are_taken():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        rnn.accelerate([nn.GRU(2, 2)])

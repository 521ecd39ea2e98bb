"""Other people's packages on accelerated layers. `nox -s programs` installs them, and runs this file."""

import copy

import pytest
import torch
from tensordict import TensorDict
from torchrl.modules import GRUModule, LSTMModule, set_recurrent_mode

from nearops import rnn
from tests.contract.compare import assert_all_close

from .test_rnn import with_gradients


@pytest.mark.parametrize("recurrent", [False, True], ids=["a step", "a rollout"])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_torchrl(kind, recurrent):
    layer, shape = getattr(torch.nn, kind)(4, 6, 2, batch_first=True), (3, 7) if recurrent else (3,)
    wrap = LSTMModule if kind == "LSTM" else GRUModule
    theirs, ours = (
        wrap(**{kind.lower(): each}, in_key="observation", out_key="out")
        for each in (layer, rnn.accelerate(copy.deepcopy(layer)))
    )
    data = TensorDict({"observation": torch.randn(*shape, 4), "is_init": torch.rand(*shape, 1) < 0.3}, shape)
    with set_recurrent_mode(recurrent), rnn.trace_kernels() as kernels:
        results = [with_gradients(module, module(data.clone())["out"]) for module in (ours, theirs)]
    assert kernels
    assert_all_close(*results)

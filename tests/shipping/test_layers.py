"""Every layer by every route, on the inputs that it was exported with and on inputs of other sizes."""

import subprocess
import sys

import pytest
import torch

import localAttention
import pointops
from nearops import local_attention, local_relation, points, rnn
from tests.contract import shipping
from tests.contract.compare import assert_all_close
from tests.contract.shipping import Model
from tests.releases import record

from .models import MODELS, WITH_LOOPS, call

WAYS = ["onnx", "tracing_onnx", "export", "trace", "fx"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", MODELS)
def test_same_results(name, way):
    model, *inputs = MODELS[name]()
    ship = getattr(shipping, f"through_{way}")
    if way == "tracing_onnx" and name in WITH_LOOPS:
        with pytest.raises(NotImplementedError, match=r"(LSTM|sample).*needs the default exporter"):
            ship(model, *inputs)
        return
    shipped = ship(model.eval(), *inputs)
    for given in inputs:
        assert_all_close(shipped(*given), model(*given))


def test_every_layer_is_among_the_models():
    assert set(record.models()) <= set(MODELS)


@pytest.mark.parametrize("name", record.models())
def test_a_layer_as_the_root_of_fx(name):
    """Its optional arguments are then the graph's too."""
    layer, inputs = record.make(name)
    traced = torch.fx.symbolic_trace(layer.eval())
    assert_all_close(record.results(traced, inputs), record.results(layer, inputs))


def kinds(model, *inputs):
    return [node.op_type for node in shipping.nodes_of(shipping.onnx_model(model, inputs).graph)]


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_recurrent_layer_is_one_node(kind):
    model, inputs, _ = MODELS[kind]()
    found = kinds(model, *inputs)
    assert found.count(kind) == 2 and not {"Scan", "Loop"} & set(found)


def attention_graph(size):
    return kinds(Model(lambda x: local_attention.local_attention(x, x, x, size)), torch.ones(2, 60, 70, 2, 4))


def relation_graph(size):
    return kinds(Model(call, local_relation.LocalRelation(4, size, 1, 2)), torch.ones(2, 4, 60, 70))


def reset_graph(size):
    model = Model(lambda gru, x, reset: gru(x, reset=reset), rnn.GRU(4, 4))
    return kinds(model, torch.ones(size, 2, 4), torch.ones(size, 2, dtype=torch.bool))


def sampling_graph(size):
    model = Model(lambda xyz: points.farthest_point_sample(xyz, [30], [size], num_samples=size))
    return kinds(model, torch.ones(30, 3))


@pytest.mark.parametrize("graph", [attention_graph, relation_graph, reset_graph, sampling_graph])
def test_graphs_do_not_grow(graph):
    """The exporter folds more of a small graph's tables into constants."""
    small, large = len(graph(5)), len(graph(25))
    assert large < small + 30 and large < 150


def test_the_error_names_what_cannot_be_exported():
    model = Model(lambda x, weights: localAttention.weighting_backward_ori(weights, x, 3, 3))
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"nearops_local_attention\W+spread"):
        shipping.onnx_model(model, (torch.ones(1, 2, 4, 4), torch.ones(1, 4, 4, 9)))


def test_so_do_the_errors_for_random_and_packed_input():
    def packed(gru, x):
        return gru(torch.nn.utils.rnn.PackedSequence(x, torch.tensor([2, 2])))[1]

    for model, name in [
        (Model(lambda xyz: pointops.random_ball_query(2, 1.0, 0.0, xyz, [4])), "randperm"),
        (Model(packed, rnn.GRU(3, 2)), "GRU cannot be exported"),
    ]:
        with pytest.raises(torch.onnx.OnnxExporterError, match=name):
            shipping.onnx_model(model, (torch.ones(4, 3),))


def test_tracing_is_quiet_and_imports_stay_light():
    code = """
import sys, torch
from nearops import local_attention, local_relation, points, psa, rnn
assert not {"onnx", "torch.onnx", "torch._dynamo", "torch.utils.flop_counter"} & set(sys.modules)
torch.jit.trace(local_attention.LocalAttention(2, 2, 3, 3), torch.ones(1, 2, 4, 4))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0 and "TracerWarning" not in done.stderr, done.stderr

"""Each way in which a model leaves Python, as a function from the model to what then runs in its place."""

import io

import onnx
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves, tree_map

DYNAMIC = torch.export.Dim.DYNAMIC


class Model(torch.nn.Module):
    """Makes a module, with a flat tuple of outputs, of a function or of a call of other modules."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleList(modules)

    def forward(self, *args):
        return tuple(tree_leaves(self.function(*self.parts, *args)))


def changing_sizes(inputs, others):
    """Marks the axes in which two sets of inputs differ."""
    pairs = zip(inputs, others, strict=True)
    return (tuple({i: DYNAMIC for i in range(a.dim()) if a.shape[i] != b.shape[i]} for a, b in pairs),)


def onnx_model(model, inputs, others=None, dynamo=True):
    sizes = None if others is None else changing_sizes(inputs, others)
    names = [f"input{i}" for i in range(len(inputs))]
    if dynamo:
        program = torch.onnx.export(
            model.eval(), inputs, input_names=names, dynamic_shapes=sizes, verbose=False
        )
        return program.model_proto
    axes = sizes and {
        name: {i: f"{name}_{i}" for i in given} for name, given in zip(names, sizes[0], strict=True)
    }
    file = io.BytesIO()
    torch.onnx.export(model.eval(), inputs, file, input_names=names, dynamic_axes=axes, dynamo=False)
    return onnx.load_from_string(file.getvalue())


def nodes_of(graph):
    inner = [
        nodes_of(attribute.g)
        for node in graph.node
        for attribute in node.attribute
        if attribute.HasField("g")
    ]
    return [*graph.node, *(node for nodes in inner for node in nodes)]


def onnx_runner(proto):
    onnx.checker.check_model(proto)
    assert {node.domain for node in nodes_of(proto.graph)} == {""} and not proto.functions
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)

    def run(*inputs):
        feeds = {x.name: inputs[int(x.name.removeprefix("input"))].numpy() for x in session.get_inputs()}
        return tree_map(torch.from_numpy, session.run(None, feeds))

    return run


def through_onnx(model, inputs, others=None):
    return onnx_runner(onnx_model(model, inputs, others))


def through_tracing_onnx(model, inputs, others=None):
    return onnx_runner(onnx_model(model, inputs, others, dynamo=False))


def reloaded(value, save, load):
    file = io.BytesIO()
    save(value, file)
    file.seek(0)
    return load(file)


def through_export(model, inputs, others=None):
    program = torch.export.export(model, inputs, dynamic_shapes=others and changing_sizes(inputs, others))
    return reloaded(program, torch.export.save, torch.export.load).module()


def through_trace(model, inputs, others=None):
    return reloaded(torch.jit.trace(model, inputs), torch.jit.save, torch.jit.load)


def through_fx(model, inputs, others=None):
    traced = torch.fx.symbolic_trace(model, concrete_args=(torch.fx.PH,) * len(inputs))
    return reloaded(traced, torch.save, lambda file: torch.load(file, weights_only=False))

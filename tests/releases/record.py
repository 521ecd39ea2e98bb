"""Records what the installed nearops promises: `python -m tests.releases.record <folder>`.

`nox -s record -- <commit>` runs this on a build of that commit, under the oldest torch, since every later
torch loads what that one saves.
"""

import importlib
import inspect
import json
import sys
import zipfile
from io import BytesIO
from pathlib import Path

import torch

FAMILIES = ["local_attention", "local_relation", "points", "psa", "rnn"]
MODULES = [
    *(f"nearops.{family}{part}" for family in FAMILIES for part in ("", ".reference")),
    *("localAttention", "pointops2.pointops", "pointops2_cuda"),
]


def parameters(function):
    """As [name, kind, the default's repr or None]."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def is_ours(value):
    return callable(value) and str(getattr(value, "__module__", "")).startswith(
        ("nearops", "localAttention", "pointops2")
    )


def signatures():
    """By `module:name`, of the public functions and classes, and of the classes' own methods."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        defined = [
            name for name, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__
        ]
        for name in getattr(module, "__all__", [name for name in defined if not name.startswith("_")]):
            value = getattr(module, name)
            found[f"{module.__name__}:{name}"] = parameters(value)
            for method, function in inspect.getmembers(value, is_ours) if isinstance(value, type) else ():
                if not method.startswith("_"):
                    found[f"{module.__name__}:{name}.{method}"] = parameters(function)
    return found


def schemas():
    return sorted(
        str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("nearops_")
    )


class Call(torch.nn.Module):
    """Exports a function that has no module."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def models():
    """By name, as (the class's module, its arguments, its keywords, the inputs)."""
    image, steps = torch.randn(2, 4, 5, 6), torch.randn(3, 2, 4)
    xyz, rows, index = torch.rand(5, 3), torch.randn(5, 4), torch.randint(5, (5, 2))
    pairs = torch.arange(10) // 2, index.flatten(), torch.arange(0, 11, 2)
    return {
        "LocalAttention": ("nearops.local_attention", (4, 4, 3, 3), {"border": "zero"}, image),
        "TorchLocalAttention": ("nearops.local_attention", (4, 4, 1, 3), {}, image),
        "WindowAttention": (
            "nearops.local_attention",
            (6, 2, 3),
            {"position_bias": True, "num_registers": 1},
            image,
        ),
        "LocalRelation": ("nearops.local_relation", (4, 3, 2, 2), {"prior_channels": 3}, image),
        "PointTransformerLayer": ("nearops.points", (4, 4, 2, 3), {}, [xyz, rows, torch.tensor([5])]),
        "GroupedVectorAttention": ("nearops.points", (4, 2), {}, rows, xyz, index),
        "StratifiedAttention": ("nearops.points", (4, 0.5, 2, 0.25), {}, rows, xyz, *pairs),
        "PSA": ("nearops.psa", (4, 2), {"mask_h": 5, "mask_w": 5}, image),
        "PSAMask": ("nearops.psa", (1, 2, 2), {}, image),
        "LSTM": ("nearops.rnn", (4, 3, 2), {"bidirectional": True, "proj_size": 2}, steps),
        "GRU": ("nearops.rnn", (4, 3), {"batch_first": True}, steps),
        "LSTMCell": ("nearops.rnn", (4, 3), {}, steps[0]),
        "LayerNormLSTMCell": ("nearops.rnn", (4, 3), {}, steps[0]),
        "LayerNormGRUCell": ("nearops.rnn", (4, 3), {}, steps[0]),
        "GRUCell": ("nearops.rnn", (4, 3), {}, steps[0]),
    }


def make(name):
    """One of those models, and its inputs."""
    home, args, kwargs, *inputs = models()[name]
    return getattr(importlib.import_module(home), name)(*args, **kwargs).eval(), tuple(inputs)


def on_points(xyz, x, edges):
    from nearops import points

    index = points.knn(xyz, xyz, 2, check=False)[0]
    return points.edge_attention(x, x, x, edges), points.grouping(xyz, index, check=False)


def results(module, inputs):
    """The outputs, and the gradient of the last floating-point input that is not coordinates."""
    inputs, structure = torch.utils._pytree.tree_flatten(inputs)
    last = max(i for i, x in enumerate(inputs) if x.is_floating_point() and x.shape[-1] != 3)
    inputs[last] = inputs[last].detach().requires_grad_()
    outputs = torch.utils._pytree.tree_leaves(module(*structure.unflatten(inputs)))
    (grad,) = torch.autograd.grad(sum(x.sin().sum() for x in outputs), inputs[last])
    return [x.detach() for x in (*outputs, grad)]


def saved(save, value):
    buffer = BytesIO()
    save(value, buffer)
    return buffer.getvalue()


def exported(module, inputs):
    program = torch.export.export(module, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # which names the recording machine's folders
    return saved(torch.export.save, program)


def record(folder):
    from nearops import points

    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    api = {"signatures": {name: json.dumps(x) for name, x in signatures().items()}, "schemas": schemas()}
    (folder / "api.json").write_text(json.dumps(api, indent=1) + "\n")
    with zipfile.ZipFile(folder / "stored.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, made in models().items():
            module, inputs = make(name)
            data = {"made": made[:3], "state": module.state_dict(), "pickled": module, "inputs": inputs}
            archive.writestr(f"{name}.pt", saved(torch.save, {**data, "results": results(module, inputs)}))
            archive.writestr(f"{name}.pt2", exported(module, inputs))
        inputs = torch.rand(5, 3), torch.randn(5, 2, 4), points.Edges(*torch.randint(5, (2, 9)), 5, 5)
        data = {"functions": [getattr(points, name) for name in points.__all__], "inputs": inputs}
        archive.writestr("points.pt", saved(torch.save, {**data, "results": results(on_points, inputs)}))
        archive.writestr("points.pt2", exported(Call(on_points), inputs))


if __name__ == "__main__":
    record(Path(sys.argv[1]))

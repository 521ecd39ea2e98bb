"""Replays what was recorded from a drop-in's or a layer's original. docs/architecture.md has the format."""

import importlib
import json
from pathlib import Path

import numpy as np
import torch

from .case import as_tuple
from .compare import assert_close


class Vectors:
    def __init__(self, file, home=None, fill=None):
        self.data = dict(np.load(Path(__file__).parents[1] / "vectors" / f"{file}.npz"))
        self.records = json.loads(str(self.data["cases"]))
        self.home, self.fill = home, fill

    def load(self, name, part, device="cpu"):
        return torch.from_numpy(self.data[f"{name}/{part}"]).to(device, copy=True)

    def make(self, name, device="cpu"):
        """Gives a case's function or module, and its arguments by position or keyword."""
        record = self.records[name]
        function = getattr(importlib.import_module(self.home or record["module"]), record["function"])
        if "init" in record:
            function = function(*record["init"]).to(device).train(record.get("train", False))
            function.load_state_dict(
                {key: self.load(name, f"state/{key}") for key in record.get("state", ())}
            )
        given = {
            key: self.load(name, f"arg{key}" if type(key) is int else key, device) if x == "tensor" else x
            for key, x in (*enumerate(record["args"]), *record.get("kwargs", {}).items())
        }
        return function, given

    @staticmethod
    def call(function, given):
        args = [x for key, x in given.items() if type(key) is int]
        outputs = function(*args, **{key: x for key, x in given.items() if type(key) is str})
        return [x for x in as_tuple(outputs) if x is not None]

    def replay(self, name, device, wrap=lambda function: function):
        record, (function, given) = self.records[name], self.make(name, device)
        leaves = {f"grad{key}": given[key].requires_grad_() for key in record["differentiable"]}
        outputs = self.call(wrap(function), given)
        assert len(outputs) == record["outputs"]
        for i, out in enumerate(outputs):
            expected = self.load(name, f"out{i}", device)
            assert out.dtype == expected.dtype
            assert_close(out, expected, f"out{i}", self.fill)
        live = {i: out for i, out in enumerate(outputs) if f"{name}/grad_out{i}" in self.data}
        torch.autograd.backward(list(live.values()), [self.load(name, f"grad_out{i}", device) for i in live])
        for part, leaf in leaves.items():
            assert_close(leaf.grad, self.load(name, part, device), part)
        if record.get("train"):
            self.assert_trained(name, function, device)

    def assert_trained(self, name, module, device):
        """A bias before a batch norm has a gradient of pure rounding, so all share one scale."""
        grads = {
            key: self.load(name, f"parameter_grad/{key}", device) for key, _ in module.named_parameters()
        }
        found = torch.cat([x.grad.flatten() for x in module.parameters()])
        assert_close(found, torch.cat([x.flatten() for x in grads.values()]), "the parameters' gradients")
        for key, buffer in module.named_buffers():
            assert_close(buffer, self.load(name, f"after/{key}", device), key)

"""Each call of a function or a layer in the manual's samples, through `torch.export`."""

import copy
import importlib
import inspect

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves

from tests.contract import shipping
from tests.contract.compare import assert_all_close
from tests.packaging.test_docs import SAMPLES
from tests.releases.record import FAMILIES

HOMES = [*(f"nearops.{name}" for name in FAMILIES), "natten", "pointops", "pointnet2_ops.pointnet2_utils"]


def calls_in(code, monkeypatch):
    """Gives the calls that the code itself makes with tensors, as (function, arguments, keywords)."""
    calls, depth = [], [0]

    def watched(function):
        def call(*args, **kwargs):
            if depth[0] == 0 and any(map(torch.is_tensor, tree_leaves((args, kwargs)))):
                kept = [copy.deepcopy(x) if isinstance(x, torch.nn.Module) else x for x in args]
                calls.append((function, kept, kwargs))
            depth[0] += 1
            try:
                return function(*args, **kwargs)
            finally:
                depth[0] -= 1

        return call

    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.Module, "__call__", watched(torch.nn.Module.__call__))
        for home in map(importlib.import_module, HOMES):
            for name, function in inspect.getmembers(home, inspect.isfunction):
                patch.setattr(home, name, watched(function))
        exec(code, {})
    return calls


@pytest.mark.parametrize("page", [page for page, blocks in SAMPLES.items() if blocks])
def test_samples_export(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    if page == "docs/shipping.md":  # which exports by itself, so only its model is of interest
        calls = calls_in(SAMPLES[page][0], monkeypatch)
    else:
        calls = calls_in("\n".join(SAMPLES[page]), monkeypatch)
    assert calls
    for function, args, kwargs in calls:
        assert_exports(function, *tree_flatten((args, kwargs)))


def assert_exports(function, leaves, structure):
    def call(*given):
        rest = iter(given)
        args, kwargs = structure.unflatten([next(rest) if is_input(x) else x for x in leaves])
        return function(*args, **kwargs)

    def is_input(x):
        return isinstance(x, (torch.Tensor, torch.nn.Module))

    modules = [x for x in leaves if isinstance(x, torch.nn.Module)]  # a layer is its call's first argument
    tensors = tuple(x.detach() for x in leaves if torch.is_tensor(x))
    model = shipping.Model(call, *modules)
    assert_all_close(shipping.through_export(model, tensors)(*tensors), model(*tensors))

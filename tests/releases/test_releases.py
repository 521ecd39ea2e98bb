"""Each recorded release's programs still run, and what it stored still loads."""

import functools
import importlib
import json
import zipfile
from io import BytesIO
from pathlib import Path

import pytest
import torch

from tests.contract.compare import assert_all_close

from . import record

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/api.json"))
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def stored_by(release):
    with zipfile.ZipFile(release / "stored.zip") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


STORED = {(release.name, name): data for release in RELEASES for name, data in stored_by(release).items()}


def breaks(old, new):
    """Lists how parameters have changed so that an old call could fail, or mean something else."""
    faults = [
        name
        for name, kind, default in new
        if default is None and "VAR" not in kind and name not in [p[0] for p in old]
    ]
    by_name = {p[0]: p for p in new}
    for position, (name, kind, default) in enumerate(old):
        now = by_name.get(name)
        moved = kind != "KEYWORD_ONLY" and new[position : position + 1] != [now]
        if (
            now is None
            or moved
            or now[1] not in (kind, "POSITIONAL_OR_KEYWORD")
            or default not in (None, now[2])
        ):
            faults.append(name)
    return faults


def test_what_counts_as_a_break():
    old = record.parameters(lambda a, b=1, *, c=2: 0)
    changes = {
        "": lambda a=0, b=1, c=2, d=3: 0,
        "ab": lambda b=1, a=0, *, c=2: 0,
        "b": lambda a, *, b=1, c=2: 0,
        "c": lambda a, b=1, *, c=3: 0,
        "d": lambda a, b=1, *, c=2, d: 0,
    }
    assert ["".join(breaks(old, record.parameters(new))) for new in changes.values()] == list(changes)


@every_release
def test_signatures(release):
    faults = {}
    for path, old in json.loads((release / "api.json").read_text())["signatures"].items():
        module, name = path.split(":")
        now = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        faults[path] = breaks(json.loads(old), record.parameters(now))
    assert faults and not {path: names for path, names in faults.items() if names}


@every_release
def test_schemas(release):
    for family in record.FAMILIES:
        importlib.import_module(f"nearops.{family}")
    released = json.loads((release / "api.json").read_text())["schemas"]
    assert released and set(released) <= set(record.schemas())


@pytest.mark.parametrize(
    ("release", "name"), [(release, name[:-3]) for release, name in STORED if name.endswith(".pt")]
)
def test_stored_models(release, name):
    data = torch.load(BytesIO(STORED[release, f"{name}.pt"]), weights_only=False)
    models = [torch.export.load(BytesIO(STORED[release, f"{name}.pt2"])).module()]
    if "made" in data:
        home, args, kwargs = data["made"]
        fresh = getattr(importlib.import_module(home), name)(*args, **kwargs).eval()
        fresh.load_state_dict(data["state"])
        models += [fresh, data["pickled"]]
    else:
        models.append(record.on_points)
    for model in models:
        assert_all_close(record.results(model, data["inputs"]), data["results"])


def test_every_module_is_recorded():
    public = [
        (name, getattr(package, name))
        for package in map(importlib.import_module, record.MODULES)
        for name in getattr(package, "__all__", ())
    ]
    assert {name for name, x in public if isinstance(x, type) and issubclass(x, torch.nn.Module)} == set(
        record.models()
    )

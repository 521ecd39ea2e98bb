"""What happens when nearops, or torch under it, is replaced by a later version."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nearops.psa

ROOT = Path(__file__).parents[2]
INTERNALS = ROOT / "shared" / "python" / "torch_internals.py"


def run(code, **env):
    done = subprocess.run(
        [sys.executable, "-c", code], env={**os.environ, **env}, capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_the_compile_cache_forgets_an_older_derivative(tmp_path):
    package = tmp_path / "site" / "nearops" / "psa"
    shutil.copytree(Path(nearops.psa.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    code = f"""
import sys
sys.path.insert(0, {str(tmp_path / "site")!r})
import torch
from torch._dynamo.utils import counters
from nearops import psa
x = torch.ones(1, 9, 2, 2, requires_grad=True)
torch.compile(psa.psa_mask, fullgraph=True)(x).backward(torch.ones(1, 4, 2, 2))
print(x.grad.sum().item(), counters["aot_autograd"]["autograd_cache_hit"])
"""
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "TORCHINDUCTOR_AUTOGRAD_CACHE": "1"}
    assert [run(code, **env), run(code, **env)] == ["16.0 0", "16.0 1"]
    source = package / "_ops.py"
    source.write_text(
        source.read_text().replace(
            "[to_masks(grad, *saved.options)]", "[to_masks(grad[:], *saved.options)[:, [4] * 9]]"
        )
    )
    assert run(code, **env) == "36.0 0"


def test_one_module_has_torchs_private_names():
    private = re.compile(
        r"\b(torch|forward_ad)(\.\w+)*\._[a-zA-Z]|from torch\S* import _|\._(version|schema|handle)\b"
    )
    sources = [*ROOT.glob("packages/*/src/**/*.py"), *ROOT.glob("shared/python/*.py")]
    assert [path for path in sources if private.search(path.read_text())] == [INTERNALS]


PRIVATE = re.findall(r'_find\(\s*"(.+?)",\s*"(.+?)"', INTERNALS.read_text())
PRIVATE += [("torch.autograd.forward_ad", "_current_level")]


@pytest.mark.parametrize(
    "hidden",
    [*([name] for name in PRIVATE[::4]), PRIVATE],
    ids=lambda names: names[0][1] if len(names) == 1 else "all",
)
def test_ordinary_passes_run_without_the_private_names(hidden):
    """Torch needs them itself, so they are hidden only while nearops is imported."""
    code = f"""
import functools, importlib, torch, torch._dynamo
saved = []
for module, name in {hidden!r}:
    *path, last = name.split(".")
    owner = functools.reduce(getattr, path, importlib.import_module(module))
    saved.append((owner, last, getattr(owner, last)))
    delattr(owner, last)
from nearops import local_attention, local_relation, points, psa, rnn
for entry in saved:
    setattr(*entry)
from tests.contract.compare import assert_runs_correctly
from tests.contract.families import CASES
for case in CASES:
    if case.thorough:
        assert_runs_correctly(case, "cpu")
print(len(saved))
"""
    assert run(code) == str(len(hidden))

"""What the packages promise as installed."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
FOLDERS = {path.name: path.parents[2] for path in ROOT.glob("packages/*/src/nearops/*")}
every_family = pytest.mark.parametrize("family", sorted(FOLDERS))


@every_family
def test_one_version_with_a_changelog_entry(family):
    version = re.search(r'^version = "(.*)"', (FOLDERS[family] / "pyproject.toml").read_text(), re.M)[1]
    assert importlib.import_module(f"nearops.{family}").__version__ == version
    assert f"## {version}" in (FOLDERS[family] / "CHANGELOG.md").read_text()


@every_family
def test_imports_no_sibling(family):
    code = f"import sys, nearops.{family}\n"
    code += "print(*{m.split('.')[1] for m in sys.modules if m.startswith('nearops.')})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [family]


@every_family
def test_build_info(family):
    info = importlib.import_module(f"nearops.{family}").build_info()
    assert (info.cuda is None) == (info.architectures == ())
    assert all(re.fullmatch(r"\d+\.\d[af]?(\+PTX)?", name) for name in info.architectures)


@pytest.mark.cuda
def test_cuda_tensor_needs_a_cuda_build():
    from nearops import psa

    x = torch.ones(1, 1, 1, 1, device="cuda")
    if psa.build_info().cuda:
        assert psa.psa_mask(x).item() == 1
    else:
        with pytest.raises(RuntimeError, match=r"CPU only.*NEAROPS_CUDA=1"):
            psa.psa_mask(x)

"""What the build makes of its environment, and the recipe's copies of the versions."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_cmake(folder, module, code, gpus=""):
    """Runs a script on a machine whose nvidia-smi lists `gpus`."""
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{gpus}'\n")
    (folder / "nvidia-smi").chmod(0o755)
    script = folder / "script.cmake"
    script.write_text(f"cmake_policy(VERSION 3.20)\ninclude({ROOT}/shared/cmake/{module}.cmake)\n{code}\n")
    command = [sys.executable, "-m", "cmake", "-P", script]
    done = subprocess.run(command, env={"PATH": str(folder)}, capture_output=True, text=True, check=False)
    return done.returncode, " ".join(done.stderr.split())


@pytest.mark.parametrize(
    ("wanted", "gpus", "status", "expected"),
    [
        ("8.0;9.0+PTX", "", 0, "[80-real;90]"),
        ("8.9 9.0a", "", 0, "[89-real;90a-real]"),
        ("Ampere;Hopper", "", 0, "[80-real;86;90]"),
        ("Turing+PTX,12.0", "", 0, "[75;120-real]"),
        ("native", r"8.9\n8.9\n9.0\n", 0, "[89-real;90-real]"),
        ("", r"8.6\n", 0, "[86-real]"),
        ("", "", 0, "[75-real;80-real;90]"),
        ("Volta;8.0", "", 0, "leaving out 7.0+PTX"),
        ("", r"6.1\n", 1, "found only 6.1: set NEAROPS_CUDA=0"),
        ("native", "", 1, "nvidia-smi shows no GPU"),
        ("sm_90", "", 1, "got 'sm_90'"),
    ],
)
def test_choice_of_gpus(tmp_path, wanted, gpus, status, expected):
    code = f'nearops_choose_architectures("{wanted}" chosen)\nmessage("[${{chosen}}]")'
    returned, text = run_cmake(tmp_path, "architectures", code, gpus)
    assert returned == status and expected in text


def test_an_old_compiler_stops_the_build(tmp_path):
    status, text = run_cmake(tmp_path, "compilers", "nearops_require_version(nvcc 11.8.89 12.1)")
    assert status == 1 and "nearops needs nvcc 12.1 or later, and found 11.8.89." in text


def test_the_recipe_has_each_packages_version():
    recipe, variants = ((ROOT / "recipe" / f"{name}.yaml").read_text() for name in ("recipe", "variants"))
    lists = (re.search(rf"^{key}: \[(.*)\]", variants, re.M)[1] for key in ("operator", "operator_version"))
    listed = dict(zip(*(text.replace('"', "").split(", ") for text in lists), strict=True))
    listed |= dict(re.findall(r'^  (\w+)_version: "(.*)"', recipe, re.M))
    actual = {
        path.parent.name: re.search(r'^version = "([\d.]+)', path.read_text(), re.M)[1]
        for path in ROOT.glob("packages/*/pyproject.toml")
    }
    assert listed == actual | {"shared": (ROOT / "shared" / "VERSION").read_text().strip()}

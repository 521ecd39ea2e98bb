"""The CPU kernels that a processor without AVX-512, or without AVX2, would run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.parametrize(("limit", "tests"), [("avx2", "float32 and tuned"), ("default", "tiny and tuned")])
def test_torchs_limit_holds(limit, tests):
    """The reference test also checks that the kernels follow torch's choice."""
    if torch.backends.cpu.get_cpu_capability() not in {"AVX2", "AVX512"} - {limit.upper()}:
        pytest.skip(f"needs a processor with more than {limit}")
    test = f"{Path(__file__).with_name('test_values.py')}::test_against_reference"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", test, "-k", f"cpu and {tests}"],
        env={**os.environ, "ATEN_CPU_CAPABILITY": limit},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout

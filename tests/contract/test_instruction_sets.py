"""The CPU kernels follow the processor's instruction set, and torch's limit on it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nearops import local_attention, rnn


def test_wide_rows_take_the_widest_vectors():
    widest = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "general")
    with local_attention.trace_kernels() as windows:
        local_attention.local_attention(*torch.randn(3, 1, 4, 4, 1, 32), 3)
    with rnn.trace_kernels() as steps:
        rnn.LSTM(4, 64)(torch.randn(2, 2, 4))
    assert f"attention/{widest}" in windows
    assert {f"step/{widest}", f"thin_product/{widest}"} <= set(steps)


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

"""What a toolkit makes of the conversions to half precision, which a machine without a GPU cannot run."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

NVCC = shutil.which(os.environ.get("CUDACXX", "nvcc"))
INCLUDE = Path(__file__).parents[2] / "shared" / "include"
SOURCE = """
#include "nearops/core/numerics.h"

__global__ void narrow(float value, nearops::Half* half, nearops::BFloat16* bfloat) {
  *half = nearops::Half(value);
  *bfloat = nearops::BFloat16(value);
}
"""


@pytest.mark.skipif(not NVCC, reason="needs nvcc")
@pytest.mark.parametrize(
    ("architecture", "instructions"),
    [(75, {"cvt.rn.f16.f32"}), (90, {"cvt.rn.f16.f32", "cvt.rn.bf16.f32"})],
)
def test_nvcc_rounds_once_and_never_to_an_integer(tmp_path, architecture, instructions):
    """Before sm_80, bfloat16 is rounded by integer arithmetic on the bits."""
    source = tmp_path / "narrow.cu"
    source.write_text(SOURCE)
    options = ["-std=c++20", "--expt-relaxed-constexpr", f"-arch=sm_{architecture}", f"-I{INCLUDE}"]
    subprocess.run([NVCC, *options, "-ptx", source, "-o", source.with_suffix(".ptx")], check=True)
    assert set(re.findall(r"cvt\.r\S+", source.with_suffix(".ptx").read_text())) == instructions

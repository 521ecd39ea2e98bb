"""Our declarations of torch's C functions, against those of the installed torch."""

import subprocess
import sys
from pathlib import Path

import torch

SOURCE = """
#define USE_CUDA
#include <torch/csrc/stable/c/shim.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cuda.h>
#include "nearops/torch/abi.h"
static_assert(nearops::torch::kAbiVersion == TORCH_VERSION_2_10_0);
"""


def test_declarations_match():
    folders = [Path(torch.__file__).parent / "include", Path(__file__).parents[2] / "shared" / "include"]
    folders.append(Path(sys.prefix, "include"))  # where conda has torch's headers
    command = ["c++", "-std=c++20", "-fsyntax-only", *(f"-I{folder}" for folder in folders), "-xc++", "-"]
    result = subprocess.run(command, input=SOURCE, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr

"""The window geometry that every kernel shares, against brute force on the host."""

import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def test_random_axes(tmp_path):
    program = tmp_path / "geometry"
    include = HERE.parents[1] / "shared" / "include"
    subprocess.run(
        ["c++", "-std=c++20", "-O1", f"-I{include}", HERE / "geometry.cpp", "-o", program], check=True
    )
    result = subprocess.run([program, "0", "20000"], capture_output=True, text=True, check=False)
    assert result.stdout == "20000 axes agree\n"

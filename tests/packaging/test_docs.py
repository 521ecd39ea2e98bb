"""The examples, and the code in the manual."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.benchmarks import page as benchmark_page

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("packages/*/README.md"))]
SAMPLES = {
    str(page.relative_to(ROOT)): re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in PAGES
}


@pytest.mark.parametrize("page", [page for page, blocks in SAMPLES.items() if blocks])
def test_samples(page):
    """A page's samples run in order, and assert what they show."""
    code = "\n".join(SAMPLES[page])
    assert "assert " in code
    exec(code, {})


def test_benchmark_tables_match_their_json():
    text = benchmark_page.PAGE.read_text()
    assert benchmark_page.filled(text) == text


def numbers(example, pattern, folder, *args):
    output = subprocess.check_output(
        [sys.executable, ROOT / "docs" / "examples" / example, *args], cwd=folder, text=True
    )
    return map(float, re.search(pattern, output).groups())


def test_tour(tmp_path):
    before, after = numbers("tour.py", r"PSNR: +([\d.]+) dB before, ([\d.]+)", tmp_path)
    assert after > before + 6 and (tmp_path / "tour.png").exists()


def test_lrnet_digits(tmp_path):
    (accuracy,) = numbers("lrnet_digits.py", r"accuracy: ([\d.]+)%", tmp_path, "--epochs", "4")
    assert accuracy > 85


def test_point_cloud(tmp_path):
    before, after = numbers("point_cloud.py", r"error: ([\d.]+) before, ([\d.]+)", tmp_path)
    assert after < before / 2 and (tmp_path / "point_cloud.png").exists()


def test_episode_memory(tmp_path):
    ours, loop = numbers(
        "episode_memory.py", r"last loss: ([\d.]+) and ([\d.]+)", tmp_path, "--updates", "30"
    )
    assert ours < 1.5 and ours == pytest.approx(loop, rel=0.05)


def test_segment_rooms(tmp_path):
    (accuracy,) = numbers("segment_rooms.py", r"accuracy: ([\d.]+)%", tmp_path, "--steps", "150")
    assert accuracy > 90 and (tmp_path / "segment_rooms.png").exists()


def test_point_cloud_says_which_files_it_takes(tmp_path):
    (tmp_path / "scan.pcd").write_text("VERSION .7")
    command = [sys.executable, ROOT / "docs" / "examples" / "point_cloud.py", tmp_path / "scan.pcd"]
    (line,) = subprocess.run(command, capture_output=True, text=True, check=False).stderr.splitlines()
    assert "expected a .npy file" in line

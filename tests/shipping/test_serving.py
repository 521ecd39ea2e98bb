"""An AOTInductor package of all five families, run by a C++ program that has no Python."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch._inductor

from nearops import local_attention, local_relation, points, psa, rnn
from tests.contract.shipping import DYNAMIC, Model

SOURCE = Path(__file__).parents[2] / "docs" / "examples" / "serve.cpp"


def every_family(attention, relation, mask, gru, x):
    cloud = x.reshape(-1, 3)
    nearest = points.grouping(cloud, points.knn(cloud, cloud, 2)[0])
    return attention(x), relation(x), mask(x), gru(x.flatten(2))[0], nearest


def test_a_program_needs_only_the_libraries(tmp_path):
    layers = local_attention.LocalAttention(4, 2, 3, 3), local_relation.LocalRelation(4, 3, 1, 2)
    model = Model(every_family, *layers, psa.PSAMask(0, 2, 2), rnn.GRU(36, 3, batch_first=True)).eval()
    with torch.no_grad():
        program = torch.export.export(model, (torch.ones(2, 4, 6, 6),), dynamic_shapes=(({0: DYNAMIC},),))
        package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
        expected = [x.sum().item() for x in model(torch.arange(3 * 144.0).view(3, 4, 6, 6) / 100)]

    # Conda has torch's files in the prefix. Through its links in the package, they miss their dependencies.
    roots = [Path(sys.prefix), Path(torch.__file__).parent]
    flags = [
        flag for root in roots for flag in (f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib")
    ]
    libraries = ["-Wl,--no-as-needed", "-ltorch", "-ltorch_cpu", "-lc10"]
    subprocess.run(["c++", "-std=c++20", SOURCE, "-o", tmp_path / "serve", *flags, *libraries], check=True)
    paths = [family.library_path() for family in (local_attention, local_relation, points, psa, rnn)]
    printed = subprocess.check_output([tmp_path / "serve", package, "3", *paths], text=True)
    assert list(map(float, printed.split())) == pytest.approx(expected, rel=1e-4)


def test_a_second_copy_of_a_library_is_refused(tmp_path):
    copy = tmp_path / "copy.so"
    copy.write_bytes(Path(psa.library_path()).read_bytes())
    code = f"import torch; torch.ops.load_library({str(copy)!r}); import nearops.psa"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 1 and "Is another copy of it loaded?" in done.stderr

#!/usr/bin/env python3
"""Fails if a kernel's stack frame or spills have grown past their figures in spills.json.

Those are for sm_90 under nvcc 13.0, and a kernel that is not listed must have none. As a compiler launcher,
`spills.py nvcc ... -o <object>` keeps what ptxas reports beside each object file.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

RECORD = Path(__file__).with_name("spills.json")
FIGURES = ("stack frame", "spill stores", "spill loads")
CUDA_OBJECT = re.compile(r"(?m)^build (\S+\.cu\.o):")
ENTRY = re.compile(
    r"Compiling entry function '(\w+)' for 'sm_90a?'\n.*\n"
    r" *(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
)


def compile_and_report(command):
    done = subprocess.run([*command, "-Xptxas=-v"], stderr=subprocess.PIPE, text=True, check=False)
    Path(command[command.index("-o") + 1] + ".ptxas").write_text(done.stderr)
    sys.stderr.write(re.sub(r"(?m)^(ptxas info| +\d+ bytes stack frame).*\n", "", done.stderr))
    return done.returncode


def parse(report):
    """Gives the bytes of FIGURES for each of our kernels, by its name and template arguments."""
    # A kernel for sm_90a has an empty twin for sm_90. Of the two, the larger figures come last, and count.
    entries = sorted(ENTRY.findall(report), key=lambda entry: list(map(int, entry[1:])))
    symbols = "\n".join(symbol for symbol, *_ in entries)
    names = subprocess.check_output(["c++filt", "--no-params"], input=symbols, text=True).splitlines()
    return {
        re.sub(r"\(anonymous namespace\)::|nearops::|\(\w+\)(?=\d)", "", name): list(map(int, figures))
        for name, (_, *figures) in zip(names, entries, strict=True)
        if name.startswith("nearops::")
    }


def measure(build):
    found = {}
    for rules in sorted(build.glob("*/build.ninja")):
        for target in CUDA_OBJECT.findall(rules.read_text()):
            report = (rules.parent / f"{target}.ptxas").read_text()
            source = f"{rules.parent.name}/{Path(target).stem}"
            found |= {f"{source}: {name}": x for name, x in parse(report).items()}
    return found


def grown(found, recorded):
    return [
        f"{name}: {figure} of {now} bytes, recorded as {before}"
        for name, figures in found.items()
        for figure, now, before in zip(FIGURES, figures, recorded.get(name, [0, 0, 0]), strict=True)
        if now > before
    ]


def main():
    if "-o" in sys.argv:
        return compile_and_report(sys.argv[1:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder that has a build folder for each package")
    parser.add_argument("--record", action="store_true", help="accept the present figures")
    options = parser.parse_args()
    found = measure(options.build)
    if not found:
        return f"{options.build} holds no kernel for sm_90: build with TORCH_CUDA_ARCH_LIST=9.0"
    if options.record:
        lines = [
            f"  {json.dumps(name)}: {figures}" for name, figures in sorted(found.items()) if any(figures)
        ]
        RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"{len(found)} kernels")
    return "\n".join(grown(found, json.loads(RECORD.read_text()))) or 0


if __name__ == "__main__":
    sys.exit(main())

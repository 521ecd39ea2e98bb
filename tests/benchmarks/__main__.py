"""Checks and times the benchmark rows: python -m tests.benchmarks --help."""

import argparse
import functools
import importlib
import json
import platform
import re
import sys
from pathlib import Path

import torch

from nearops.local_attention import trace_kernels
from tests.local_attention import draw
from tests.rnn import benchmarks as rnn_rows

from .check import check
from .host import host_times
from .models import MODELS, describe_model, run_model
from .page import ratios, times
from .timing import best_of_rounds, measure


def all_rows(kind="ROWS"):
    paths = sorted(Path(__file__).parents[1].glob("*/benchmarks.py"))
    return [
        row
        for path in paths
        for row in getattr(importlib.import_module(f"tests.{path.parent.name}.benchmarks"), kind)
    ]


def drawn_rows(seed):
    return draw.random_windows(seed) + rnn_rows.random_rows(seed)


def progress(text):
    print(f"  {text}", file=sys.stderr, flush=True)


def processor():
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return named[1] if named else platform.machine()


def run_row(row, device, peer_names):
    torch.manual_seed(0)
    torch.compiler.reset()
    workload, backward = row.make(device), len(row.target) != 1
    progress(f"{row.name}: checking and timing")
    result = {
        "name": row.name,
        "description": row.description,
        "error": check(workload, backward),
        "peers": {},
    }
    if device == "cuda" and row.target:
        result |= {"target": row.target, "floor": row.floor, "recorded": row.recorded}
    elif device == "cuda" and row.floor:
        with trace_kernels() as kernels:
            workload.ours(*(x.detach().requires_grad_() for x in workload.inputs)).sum().backward()
        result |= {"floor": row.floor, "general": any(name.endswith("/general") for name in kernels)}
    torch.cuda.empty_cache()
    timers = [
        functools.partial(measure, workload.ours, workload.inputs, workload.parameters, device, backward)
    ]
    result["ours"] = timers[0]()

    peers = ({"plain": lambda: workload.plain} if workload.time_plain else {}) | workload.peers
    for name, make in peers.items():
        if peer_names is not None and name not in peer_names:
            continue
        progress(f"{row.name}: {name}")
        try:
            made = make()
            function, inputs = made if isinstance(made, tuple) else (made, workload.inputs)
            parameters = getattr(function, "parameters", lambda: workload.parameters or [])()
            capture = getattr(function, "capturable", True)
            timer = functools.partial(measure, function, inputs, list(parameters), device, backward, capture)
            result["peers"][name] = timer()
            timers += [timer] * (device == "cpu")
        except (ImportError, RuntimeError) as error:
            progress(f"{row.name}: {name} left out: {str(error).splitlines()[0][:100]}")
        torch.backends.cuda.matmul.allow_tf32 = False
    if device == "cpu":
        best_of_rounds(timers, [result["ours"], *result["peers"].values()])
    return result


def describe(result):
    ours = result["ours"]
    lines = [f"{result['name']:5} {times(ours['ms'])} ms"]
    if "target" not in result:
        lines[0] += f", slowdown {draw.slowdown(result):.1f}" if "general" in result else ""
        lines[0] += f"  ({result['description']})"
    else:
        lines[0] += f", {ratios(ours['ms'], result['target'])}x the target of {times(result['target'])}"
        if result["floor"]:
            lines[0] += f", {ratios(ours['ms'], [result['floor']])}x the floor of {result['floor']}"
        lines[0] += f"; eager {times(ours['eager_ms'])}; peak {ours['megabytes'][-1]:.0f} MB"
    for name, peer in result["peers"].items():
        memory = f"; peak {peer['megabytes'][-1]:.0f} MB" if "megabytes" in peer else ""
        lines.append(
            f"        {name}: {times(peer['ms'])} ms, {ratios(peer['ms'], ours['ms'])}x ours{memory}"
        )
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(
        description="Check and time the benchmark rows, as forward / forward + backward."
    )
    parser.add_argument("rows", nargs="*", help="names or their beginnings, such as A3 or R; default: all")
    parser.add_argument("--cpu", action="store_true", help="run the CPU form of each row")
    parser.add_argument("--sweep", action="store_true", help="take the shapes around the rows instead")
    parser.add_argument(
        "--draw", type=int, metavar="SEED", help="take random windows (W) and RNNs (N) instead"
    )
    parser.add_argument("--models", action="store_true", help="take training steps of whole models instead")
    parser.add_argument("--host", action="store_true", help="also time single calls on the host")
    parser.add_argument("--peers", nargs="*", help="time only these peers, or none; default: all that import")
    parser.add_argument("--json", type=Path, help="write the results here")
    options = parser.parse_args()
    if not options.cpu and not torch.cuda.is_available():
        parser.error("there is no GPU: pass --cpu")
    device = "cpu" if options.cpu else "cuda"
    rows = [row for row in all_rows("SWEEP" if options.sweep else "ROWS") if row.on_cpu or not options.cpu]
    rows = MODELS if options.models else rows if options.draw is None else drawn_rows(options.draw)
    for prefix in options.rows:
        if not any(row.name.startswith(prefix) for row in rows):
            parser.error(f"no row begins with {prefix}; there are {', '.join(row.name for row in rows)}")

    hardware = (
        f"{processor()}, {torch.get_num_threads()} threads" if options.cpu else torch.cuda.get_device_name()
    )
    report = {"hardware": hardware, "torch": torch.__version__, "rows": []}
    print(f"{hardware}, torch {torch.__version__}")
    if options.host:
        report["host_us"] = host_times(device)
        for name, (without, with_grads) in report["host_us"].items():
            print(f"{name}: {without:.0f} us a call, {with_grads:.0f} with gradients")
    failed = False
    for row in rows:
        if not row.name.startswith(tuple(options.rows or [""])):
            continue
        try:
            if options.models:
                results = run_model(row, device, options.peers)
                report["rows"].append({"name": row.name, **results})
                print(describe_model(row.name, results), flush=True)
            else:
                report["rows"].append(run_row(row, device, options.peers))
                print(describe(report["rows"][-1]), flush=True)
        except AssertionError as error:
            print(f"{row.name:5} WRONG: {error}", flush=True)
            failed = True
        if options.json:
            options.json.write_text(json.dumps(report, indent=1) + "\n")
    if windows := [result for result in report["rows"] if "general" in result]:
        print(draw.summary(windows))
    if rnns := [result for result in report["rows"] if result["name"].startswith("N-") and result["peers"]]:
        print(rnn_rows.summary(rnns))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

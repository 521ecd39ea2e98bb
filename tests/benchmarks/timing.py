"""Times a function, and its backward pass."""

import functools
import gc
import statistics
import time

import torch

from tests.contract.case import as_tuple


@functools.cache
def _larger_than_l2():
    return torch.empty(256 << 20, dtype=torch.uint8, device="cuda")


def _median(sample, seconds):
    sample()
    times, end = [], time.perf_counter() + seconds
    # Three samples at least, unless they take seconds each.
    while time.perf_counter() < end + (2 if len(times) < 3 else 0) and len(times) < 50:
        times.append(sample())
    return statistics.median(times)


def wall_ms(step):
    def sample():
        start = time.perf_counter()
        step()
        return (time.perf_counter() - start) * 1e3

    return _median(sample, 0.5)


def event_ms(step):
    def sample():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        _larger_than_l2().zero_()
        start.record()
        step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    return _median(sample, 0.1)


def graph_ms(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return event_ms(graph.replay)


def peak_megabytes(step):
    """What the tensors ask for. The allocator rounds that up, by an amount that depends on its history."""
    gc.collect()  # or else what it frees during the step hides the peak
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    step()
    return (torch.cuda.memory_stats()["requested_bytes.all.peak"] - before) / 1e6


def measure(function, inputs, parameters, device, backward, capture=True):
    """Gives lists over (forward, forward + backward): `ms`, and on a GPU `eager_ms` and `megabytes`."""

    def forward():
        with torch.no_grad():
            return as_tuple(function(*inputs))

    steps = [forward]
    if backward:
        grads = [torch.randn_like(out) for out in forward()]

        def both():
            leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
            wanted = [x for x in leaves if x.requires_grad] + (parameters or [])
            return torch.autograd.grad(as_tuple(function(*leaves)), wanted, grads, allow_unused=True)

        steps.append(both)
    if device == "cpu":
        return {"ms": [wall_ms(step) for step in steps]}
    result = {
        "eager_ms": [event_ms(step) for step in steps],
        "megabytes": [peak_megabytes(step) for step in steps],
    }
    # Beyond 20 ms a graph gains nothing, and would need the memory a second time.
    capture &= result["eager_ms"][0] < 20
    return {"ms": [graph_ms(step) for step in steps] if capture else result["eager_ms"], **result}


def best_of_rounds(timers, results, rounds=5):
    """Gives the contenders more turns and keeps the best, since a shared processor's speed drifts."""
    for _ in range(rounds - 1):
        for timer, result in zip(timers, results, strict=True):
            if result["ms"][-1] < 1000:  # a longer call evens the drift out by itself
                result["ms"] = list(map(min, result["ms"], timer()["ms"]))

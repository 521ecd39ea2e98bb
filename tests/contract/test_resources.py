"""Running out of memory, costs that must follow the job, and switches that threads share."""

import subprocess
import sys
import time

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nearops import local_attention, local_relation, points, psa, rnn
from nearops.points import reference

from .families import FAMILIES


def vast(device, *shape):
    return torch.ones((), device=device, requires_grad=True).expand(shape)


N = 2**20
TOO_LARGE = {
    "local_attention": lambda device: local_attention.local_attention(
        *[vast(device, N, 2**14, 2**14, 1, 4)] * 3, 3
    ),
    "local_relation": lambda device: local_relation.local_relation(
        *[vast(device, N, 1, 2**15, 2**15)] * 3, vast(device, 1, 1, 1), 1, 1
    ),
    "psa": lambda device: psa.psa_mask(vast(device, N, 1, 2**8, 2**8), 0, 1, 1),
    "points": lambda device: points.grouping(
        vast(device, 1, N), torch.zeros(1, 1, device=device).int().expand(N, 2**16), check=False
    ),
    "rnn": lambda device: rnn.gru_cell(*[vast(device, 2**8 * N, 3 * N)] * 2, vast(device, 2**8 * N, N)),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("grad", [False, True])
def test_out_of_memory_is_torchs_error(device, family, grad):
    text = (
        "CUDA out of memory. Tried to allocate .* GPU 0 has"
        if device == "cuda"
        else "out of memory.*can't allocate"
    )
    with pytest.raises(torch.OutOfMemoryError, match=text), torch.set_grad_enabled(grad):
        TOO_LARGE[family](device)


@pytest.mark.cuda
def test_out_of_scratch_memory():
    """The result is small, but the kernel wants copies of the keys, which are vast and take no room."""
    one = torch.ones((), device="cuda", dtype=torch.float16)
    keys = one.expand(2**24, 1, 1, 1, 2**14)
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\. Tried to allocate .* GPU 0 has"):
        local_attention.local_attention(keys, keys, keys[..., :1], 1)


def run_within(megabytes, code):
    """Runs code in a process whose memory may grow by so much."""
    prelude = f"""
import resource, torch
from nearops.local_attention import local_attention
from nearops.local_relation import local_relation
torch.set_num_threads(1)
torch.func.vjp(torch.sin, torch.ones(1))
local_attention(*torch.ones(3, 1, 1, 1, 1, 1, requires_grad=True), 1).backward(torch.ones(1, 1, 1, 1, 1))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + {megabytes} * 2**20,) * 2)
"""
    done = subprocess.run([sys.executable, "-c", prelude + code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_cpu_kernel_that_runs_out_of_memory_says_so():
    run_within(
        400,
        """
query, keys = torch.ones(1, 1, 30000, 1), torch.ones(()).expand(1, 1, 30000, 2**14)
try:
    local_relation(query, keys, keys, torch.ones(1, 1, 16383), (1, 16383), 1)
except torch.OutOfMemoryError as error:
    assert "out of memory" in str(error) and "working memory" in str(error), error
else:
    raise AssertionError("it had memory enough")
""",
    )


def test_memory_does_not_grow_with_the_dilation_or_the_stride():
    run_within(
        400,
        """
x, prior = torch.randn(1, 8, 8, 8, requires_grad=True), torch.randn(8, 7, 7)
maps = [x[..., None]] * 3
calls = [lambda: local_attention(*maps, 7, dilation=10**6)]
for step in [{"dilation": 10**6}, {"stride": 10**6}, {"stride": 10**6, "dilation": 10**6 + 1}]:
    calls.append(lambda step=step: local_relation(x, x, x, prior, 7, 8, **step))
for call in calls:
    (first,) = torch.autograd.grad(call().square().sum(), x, create_graph=True)
    assert torch.autograd.grad(first.square().sum(), x)[0].isfinite().all()
""",
    )


class CountElements(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.count += sum(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))
        return result


@pytest.mark.parametrize("kind", [rnn.GRU, rnn.LSTM])
def test_second_derivatives_are_linear_in_the_steps(kind):
    def elements_written(steps):
        module, x = kind(3, 4), torch.randn(steps, 2, 3, requires_grad=True)
        (first,) = torch.autograd.grad(module(x)[0].square().sum(), x, create_graph=True)
        with CountElements() as counter:
            first.square().sum().backward()
        return counter.count

    assert elements_written(100) < 11 * elements_written(10)


def test_knn_is_not_quadratic_in_k(device):
    xyz = torch.rand(200_000, 3, device=device)
    queries = xyz[:4].clone()

    def seconds(k):
        start = time.perf_counter()
        points.knn(xyz, queries, k)[0].sum().item()
        return time.perf_counter() - start

    few, many = (min(seconds(k) for _ in range(3)) for k in (10_000, 100_000))
    assert many < 20 * few  # a quadratic one takes 50 to 100 times as long
    torch.testing.assert_close(points.knn(xyz, queries, 100_000), reference.knn(xyz, queries, 100_000))


def test_blocks_may_end_in_any_order():
    """As those of two threads do."""

    def run():
        with psa.trace_kernels() as names:
            psa.psa_mask(torch.ones(1, 9, 2, 2))
        return names

    usual = run()
    blocks = [psa.general_kernels(), psa.trace_kernels(), psa.general_kernels(), psa.trace_kernels()]
    _, first, _, second = (block.__enter__() for block in blocks)
    for block in blocks[:2]:
        block.__exit__(None, None, None)
    assert run() == ["to_matrix/general"]
    for block in blocks[2:]:
        block.__exit__(None, None, None)
    assert (first, second, run()) == ([], ["to_matrix/general"], usual)

import contextlib
import os

import hypothesis
import pytest
import torch

from .contract import cards

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(2 if len(os.sched_getaffinity(0)) > 2 else 1)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def pytest_addoption(parser):
    parser.addoption("--card", choices=list(cards.CARDS), help="take the GPU to be no more than this one")


@pytest.fixture(scope="session", autouse=True)
def card(request):
    """The GPU as the kernels see it, or None."""
    if not torch.cuda.is_available():
        yield None
        return
    card = cards.running_card(cards.CARDS.get(request.config.getoption("card")))
    with cards.described(card) if request.config.getoption("card") else contextlib.nullcontext():
        yield card


@pytest.fixture(autouse=True)
def _seeded_and_exact(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def pytest_collection_modifyitems(config, items):
    """Leaves out the tests that need a GPU, or a build for CUDA, where there is none."""
    has = {"cuda": torch.cuda.is_available(), "cuda_build": cards.is_built_for_cuda()}
    absent = {item for item in items for name in has if not has[name] and item.get_closest_marker(name)}
    config.hook.pytest_deselected(items=list(absent))
    items[:] = [item for item in items if item not in absent]

"""Any path can be forced by its name. It then gives the right result, or refuses the call."""

import pytest
import torch

from nearops import local_attention, rnn

from .cards import CARDS, launches, paths_in
from .compare import assert_correct
from .families import for_cases, for_dtypes

PATHS = {
    "cpu": {"local_attention": ["planar", "mirrored"], "rnn": ["thin"]},
    "cuda": {
        "local_attention": ["tiled", "hopper", "streamed", "gathered"],
        "local_relation": ["tiled", "narrow", "wide"],
        "points": ["rounds", "scan", "tiled", "tree", "on_chip"],
        "rnn": ["hopper", "sliced", "resident", "persistent", "wide", "in_block", "in_warps"],
    },
}


@for_dtypes(torch.float32, torch.float16)
@for_cases(lambda case: case.family in PATHS["cuda"])
def test_paths_that_would_not_be_chosen(case, device, dtype):
    inputs, chosen = case.make(device, dtype), case.paths.get(dtype, "").split()
    for path in (path for path in PATHS[device].get(case.family, []) if path not in chosen):
        try:
            with case.package.force_path(path):
                actual = case.run(inputs)
        except ValueError as error:
            assert f"the forced path '{path}' does not accept" in str(error)
        else:
            assert_correct(case, inputs, actual)


@pytest.mark.cuda_build
def test_a_forced_path_runs_until_its_block_ends():
    def paths():
        maps = torch.zeros(3, 1, 8, 8, 1, 32, dtype=torch.float16)
        planned = launches(CARDS["a100"], local_attention, lambda: local_attention.local_attention(*maps, 3))
        return paths_in(launch.name for launch in planned)

    with local_attention.force_path("tiled"):
        assert paths() == {"tiled"}
        with local_attention.general_kernels():
            assert paths() == {"general"}
        with local_attention.general_kernels(False):
            assert paths() == {"tensor_core"}
        assert paths() == {"tiled"}
    assert paths() == {"tensor_core"}


def test_a_path_refuses_what_it_cannot_serve():
    fine, taps = torch.ones(1, 2, 4, 4, requires_grad=True), torch.ones(1, 4, 4, 4)
    with (
        local_attention.force_path("mirrored"),
        pytest.raises(ValueError, match="'mirrored' does not accept"),
    ):
        local_attention.f_weighting(fine, taps, 2, 2).sum().backward()


@pytest.mark.parametrize(
    ("name", "error"), [("tensor_core", ValueError), ("", ValueError), (None, TypeError)]
)
def test_unknown_names(name, error):
    with pytest.raises(error, match="name must be"), rnn.force_path(name):
        pass

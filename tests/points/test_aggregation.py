import pytest
import torch

from tests.contract.compare import assert_runs_correctly
from tests.contract.families import for_dtypes

from .cases import CASES, over_neighbors


@for_dtypes(torch.float32, torch.float64, torch.float16)
@pytest.mark.parametrize("channels", [1, 7, 24, 43])
@pytest.mark.parametrize("weight_channels", [1, 3, 4, 8, 12, 16, 50])
def test_weights_repeat_across_the_cpus_vectors(channels, weight_channels, dtype):
    *_, case = over_neighbors("periods", 9, 11, 3, channels, weight_channels)
    assert_runs_correctly(case, "cpu", dtype)


@pytest.mark.parametrize("case", [case for case in CASES if case.name.startswith("gather_columns")], ids=str)
def test_columns_without_atomics(case, monkeypatch):
    """The way that CUDA takes under `use_deterministic_algorithms`."""
    monkeypatch.setattr("nearops.points._ops.avoids_atomics", lambda _: True)
    assert_runs_correctly(case, "cpu")

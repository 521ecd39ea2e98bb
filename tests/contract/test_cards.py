"""The paths and tile plans that each kind of card gets. None of this needs a GPU."""

import json

import pytest
import torch

from . import plans
from .cards import CARDS, expected_paths, launches, paths_in
from .families import for_cases, for_dtypes

pytestmark = pytest.mark.cuda_build


def assert_launchable(launch, card):
    assert launch.blocks > 0 and launch.threads % 32 == 0 and 0 < launch.threads <= 1024, launch
    assert launch.shared_bytes <= card.shared_bytes, launch
    assert not launch.cluster or (card.architecture >= 90 and launch.blocks % launch.cluster == 0), launch
    assert not launch.cooperative or launch.blocks <= card.multiprocessors, launch


@for_dtypes(torch.float32, torch.float16)
@for_cases(lambda case: not case.name.endswith("-padded"))  # a module pads only tensors that are on a GPU
def test_every_case_takes_the_cards_path(case, dtype):
    inputs = case.make("cpu", dtype)
    for name, card in CARDS.items():
        planned = launches(card, case.package, lambda: case.run(inputs))
        assert paths_in(launch.name for launch in planned) == expected_paths(case, dtype, card), name
        for launch in planned:
            assert_launchable(launch, card)


@pytest.mark.parametrize("name", CARDS)
@pytest.mark.parametrize("call", plans.CALLS)
def test_plans_are_as_recorded(call, name):
    planned = plans.plan(call, name)
    assert list(map(plans.in_words, planned)) == json.loads(plans.RECORD.read_text())[call][name]
    for launch in planned:
        assert_launchable(launch, CARDS[name])

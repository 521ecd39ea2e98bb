"""Collects each family's cases.py."""

import importlib
from pathlib import Path

import pytest

FAMILIES = {
    path.parent.name: importlib.import_module(f"tests.{path.parent.name}.cases")
    for path in sorted(Path(__file__).parents[1].glob("*/cases.py"))
}
CASES = []
for _name, _module in FAMILIES.items():
    for _case in _module.CASES:
        _case.family = _name
        CASES.append(_case)


def for_cases(keep=lambda case: True):
    return pytest.mark.parametrize("case", [case for case in CASES if keep(case)], ids=str)


every_case = for_cases()
thorough_cases = for_cases(lambda case: case.thorough)
smooth_cases = for_cases(lambda case: case.thorough and case.differentiable(case.make("cpu")))


def for_dtypes(*dtypes):
    return pytest.mark.parametrize("dtype", dtypes, ids=lambda dtype: str(dtype).removeprefix("torch."))

"""Tells `FlopCounterMode` what the operators cost.

Importing that module imports Triton too, which takes longer than importing nearops. So the formulas wait
until a program imports it.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

_COUNTER = "torch.utils.flop_counter"
_waiting: list[tuple[Any, Callable[..., int]]] = []


def register(operator: Any, formula: Callable[..., int]) -> None:
    """Count `formula(*arguments)` floating-point operations for each call of a `torch.ops` operator."""
    _waiting.append((operator, lambda *args, out_val: formula(*args)))
    if _COUNTER in sys.modules:
        _hand_over(sys.modules[_COUNTER])


def _hand_over(counter: Any) -> None:
    while _waiting:
        operator, formula = _waiting.pop()
        counter.register_flop_formula(operator, get_raw=True)(formula)


class _Finder:
    """Finds the counter's module as the other finders do, and hands the formulas over once it has run."""

    is_searching = False

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != _COUNTER or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        run = spec.loader.exec_module

        def run_and_hand_over(module: Any) -> None:
            run(module)
            _hand_over(module)

        spec.loader.exec_module = run_and_hand_over
        return spec  # type: ignore[no-any-return]


if _COUNTER not in sys.modules:
    sys.meta_path.insert(0, _Finder())

"""The switches of every generation. They keep their state, but nearops picks its own kernels."""

from collections.abc import Callable
from typing import Any

import torch

from ._nearops import build_info
from .utils import flag


class _Switch:
    def __init__(self, on: bool) -> None:
        self.on = on

    def use(self, mode: bool = True) -> None:
        self.on = flag("mode", mode)

    def enable(self) -> None:
        self.on = True

    def disable(self) -> None:
        self.on = False

    def is_on(self) -> bool:
        return self.on


_gemm, _tiled, _tf32, _kv_parallel = (_Switch(True) for _ in range(4))
_fused, _flex, _forced_flex, _deterministic, _flex_compile, _flex_backprop = (
    _Switch(False) for _ in range(6)
)
_tunes_forward, _tunes_backward, _thorough_forward, _thorough_backward = (_Switch(False) for _ in range(4))

use_gemm_na, is_gemm_na_enabled, enable_gemm_na, disable_gemm_na = (
    _gemm.use,
    _gemm.is_on,
    _gemm.enable,
    _gemm.disable,
)
use_tiled_na, is_tiled_na_enabled = _tiled.use, _tiled.is_on
enable_tiled_na, disable_tiled_na = _tiled.enable, _tiled.disable
use_tf32_in_gemm_na, is_tf32_in_gemm_na_enabled = _tf32.use, _tf32.is_on
enable_tf32, disable_tf32 = _tf32.enable, _tf32.disable
use_kv_parallelism_in_fused_na, is_kv_parallelism_in_fused_na_enabled = _kv_parallel.use, _kv_parallel.is_on
use_deterministic_algorithms, are_deterministic_algorithms_enabled = _deterministic.use, _deterministic.is_on
use_flex_attention, force_flex_attention = _flex.use, _forced_flex.use
is_flex_compile_allowed, is_flex_compile_backprop_allowed = _flex_compile.is_on, _flex_backprop.is_on
allow_flex_compile_backprop, disable_flex_compile_backprop = _flex_backprop.use, _flex_backprop.disable
is_autotuner_enabled_for_forward, is_autotuner_enabled_for_backward = (
    _tunes_forward.is_on,
    _tunes_backward.is_on,
)
is_autotuner_thorough_for_forward = _thorough_forward.is_on
is_autotuner_thorough_for_backward = _thorough_backward.is_on


def use_fused_na(
    mode: bool = True,
    kv_parallel: bool = True,
    use_flex_attention: bool = False,
    force_flex_attention: bool = False,
) -> None:
    """Set what `is_fused_na_enabled` says. Either way, the layers store scores only for dropout."""
    _fused.use(mode)
    _kv_parallel.use(_fused.on and kv_parallel)
    _flex.use(use_flex_attention)
    _forced_flex.use(force_flex_attention)


use_fna = use_fused_na
is_fna_enabled = is_fused_na_enabled = _fused.is_on


def allow_flex_compile(mode: bool = True, backprop: bool = False) -> None:
    """Set what `is_flex_compile_allowed` and its companion say."""
    _flex_compile.use(mode)
    _flex_backprop.use(_flex_compile.on and backprop)


def disable_flex_compile() -> None:
    """Undo `allow_flex_compile`."""
    allow_flex_compile(False)


def use_autotuner(
    forward_pass: bool | None = None,
    backward_pass: bool | None = None,
    thorough_mode_forward: bool | None = None,
    thorough_mode_backward: bool | None = None,
    warmup_steps_forward: int | None = None,
    warmup_steps_backward: int | None = None,
    steps_forward: int | None = None,
    steps_backward: int | None = None,
) -> None:
    """Set what the `is_autotuner_*` functions say. None leaves one as it is."""
    switches = _tunes_forward, _tunes_backward, _thorough_forward, _thorough_backward
    for switch, mode in zip(
        switches, (forward_pass, backward_pass, thorough_mode_forward, thorough_mode_backward), strict=True
    ):
        if mode is not None:
            switch.use(mode)


def disable_autotuner() -> None:
    """Undo `use_autotuner` for both passes."""
    use_autotuner(False, False)


def is_autotuner_enabled() -> bool:
    """Tell whether either pass is set to be tuned."""
    return _tunes_forward.on or _tunes_backward.on


_PREFERENCES = ("default", "strict", "unrestricted")
_preference = "default"


def set_memory_usage_preference(pref: str = "default") -> None:
    """Set what `get_memory_usage_preference` says."""
    global _preference
    if pref not in _PREFERENCES:
        raise ValueError(f"pref must be one of {_PREFERENCES}, got {pref!r}")
    _preference = pref


def get_memory_usage_preference() -> str:
    """Give the preference that was set last."""
    return _preference


def _prefers(name: str) -> Callable[[], bool]:
    return lambda: _preference == name


is_memory_usage_default, is_memory_usage_strict, is_memory_usage_unrestricted = map(_prefers, _PREFERENCES)


def has_cuda(device_index: Any = None) -> bool:
    """Tell whether there is a GPU, and nearops was built for one. It then takes every dtype."""
    return torch.cuda.is_available() and build_info().cuda is not None


has_half = has_bfloat = has_gemm = has_tf32_gemm = has_fp32_gemm = has_fp64_gemm = has_cuda


def has_fused_na(device_index: Any = None) -> bool:
    """Say yes: nearops has fused kernels on the CPU too."""
    return True


has_fna = has_fused_na
HAS_LIBNATTEN = True


def _no_tiles(*args: Any, **keywords: Any) -> list[Any]:
    """List the tile shapes that a caller could choose from: none."""
    return []


get_configs_for_cutlass_fmha = get_bwd_configs_for_cutlass_fmha = _no_tiles
get_configs_for_cutlass_fna = get_bwd_configs_for_cutlass_fna = _no_tiles
get_configs_for_cutlass_hopper_fmha = get_bwd_configs_for_cutlass_hopper_fmha = _no_tiles
get_configs_for_cutlass_hopper_fna = get_bwd_configs_for_cutlass_hopper_fna = _no_tiles
get_configs_for_cutlass_blackwell_fmha = get_bwd_configs_for_cutlass_blackwell_fmha = _no_tiles
get_configs_for_cutlass_blackwell_fna = get_bwd_configs_for_cutlass_blackwell_fna = _no_tiles
get_configs_for_flex_fmha = get_configs_for_flex_fna = _no_tiles

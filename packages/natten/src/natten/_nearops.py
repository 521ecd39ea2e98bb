"""The family that does the work."""

try:
    from nearops.local_attention import (
        build_info,
        local_attention,
        merge_attention,
        window_scores,
        window_sum,
    )
except ImportError as error:
    raise ImportError(
        "This natten is nearops's stand-in, and needs nearops-local-attention 0.2 or later. In the nearops"
        " repository, run: pip install ./packages/local-attention"
    ) from error

__all__ = ["build_info", "local_attention", "merge_attention", "window_scores", "window_sum"]

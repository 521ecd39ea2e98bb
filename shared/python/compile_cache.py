"""Keeps `torch.compile`'s disk cache from outliving this version of the package.

That cache is keyed by the forward graph, which names our operators but holds neither their fakes nor their
derivatives. So a fingerprint of the package's Python sources must be part of the key.
"""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.compiler.config

from .library import PACKAGE, build_info


@functools.cache
def _fingerprint() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return f"+{PACKAGE}-{build_info().version}-{hashlib.sha256(sources).hexdigest()[:16]}"


def tagging(fake: Callable[..., Any]) -> Callable[..., Any]:
    """Make an operator's fake add the fingerprint to the key. A graph is traced before it is looked up."""

    def tagged(*args: Any) -> Any:
        if _fingerprint() not in torch.compiler.config.cache_key_tag:
            torch.compiler.config.cache_key_tag += _fingerprint()
        return fake(*args)

    return tagged

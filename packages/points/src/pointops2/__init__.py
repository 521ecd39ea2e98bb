"""The import name of pointops2."""

from . import pointops

__all__ = ["pointops"]

"""Importing this fills `jaxprs.RULES`, the one table from primitives to their rules."""

from . import control, defined, dot, elementwise, indexing, reductions, refs, shapes, transfers, windows

__all__ = [
    "control",
    "defined",
    "dot",
    "elementwise",
    "indexing",
    "reductions",
    "refs",
    "shapes",
    "transfers",
    "windows",
]

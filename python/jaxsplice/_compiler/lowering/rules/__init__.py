"""Importing this fills `lower.RULES`, the one table from primitives to their rules."""

from . import control, dot, elementwise, indexing, reductions, refs, shapes

__all__ = ["control", "dot", "elementwise", "indexing", "reductions", "refs", "shapes"]

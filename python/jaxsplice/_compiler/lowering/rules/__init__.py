"""Importing this package fills `registry.RULES`, the one table from primitives to their rules."""

from . import branches, control, defined, dot, elementwise, indexing, reductions, refs, shapes, transfers, windows  # noqa: F401

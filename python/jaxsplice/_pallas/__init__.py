"""Turns the grid and the blocks of a pallas_call into loops, for the compiler."""

from . import rule  # noqa: F401 (importing it registers it)

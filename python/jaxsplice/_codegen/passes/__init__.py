"""Analyses and rewrites of the tile IR, one to a file."""

from collections.abc import Collection

from .. import ir
from ..expr import Buffer
from .collapse import collapse_axes
from .dead_code import remove_dead_code
from .merge import merge_maps
from .products import fuse_products
from .rows import fuse_rows
from .strips import mine_strips
from .transposes import band_transposes

_STRIP_BYTES = 128


def optimise(body: list[ir.Statement], outside: Collection[Buffer]) -> None:
    remove_dead_code(body, outside)
    fuse_products(body)
    reorder(body, outside)


def reorder(body: list[ir.Statement], outside: Collection[Buffer]) -> None:
    """Changes the order of the work, but no result."""
    merge_maps(body)
    fuse_rows(body, outside)
    collapse_axes(body)
    mine_strips(body, _STRIP_BYTES)
    band_transposes(body)

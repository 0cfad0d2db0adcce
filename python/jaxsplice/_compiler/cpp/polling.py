"""Decides how often a loop asks whether it should stop, so that Ctrl-C takes effect soon and costs nothing."""

import math

from .. import ir
from ..axes.loops import trips

_BETWEEN = 1 << 21  # instructions from one question to the next, which is about a millisecond at most
_BRIEF = 1 << 26  # instructions of a loop that need never ask
_CALLS = 32  # between two questions, because nothing tells how long one takes
_PRODUCTS = 16  # in one instruction of the micro-kernels


def period(loop: ir.Loop) -> int | None:
    """In trips, and a power of two."""
    each = max(_instructions(loop.body), 1)
    if (
        loop.count is not None
        and loop.count.most * each < _BRIEF
        and not any(map(_is_open_ended, ir.nested(loop.body)))
    ):
        return None
    between = 1 << max(int(math.log2(_BETWEEN / each)), 0)
    return between if loop.count is None or between < loop.count.most else None


def _is_open_ended(s: ir.Statement) -> bool:
    return isinstance(s, ir.Call) or (isinstance(s, ir.Loop) and s.count is None)


def _instructions(body: ir.Body) -> int:
    total = 0
    for s in body:
        if isinstance(s, ir.Region):
            total += _instructions(s.body) * (trips(s) if isinstance(s, ir.Loop) else 1)
        elif isinstance(s, ir.Matmul):
            total += math.prod(size.most for size in s.sizes) // _PRODUCTS
        else:
            total += _BETWEEN // _CALLS if isinstance(s, ir.Call) else len(s.nodes)
    return total

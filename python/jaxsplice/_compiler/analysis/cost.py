"""Counts how often each statement runs, how many instructions it takes, and how many bytes it moves.

Every estimate of generated code starts from these counts. A target only puts prices on them, in its own prices.py, with
the figures in tuning.py.
"""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from .. import ir, tuning
from ..ir import UNKNOWN_COUNT, UNROUNDED, Buffer, Expr, Index

# These ops need no instruction of their own. A load is priced with the accesses, and an unrounded product with its sum.
_FREE = ("const", "var", "load", UNROUNDED)


def trips(count: Index | None) -> int:
    """Return the most trips that a loop with this count makes, or a guess if only the data can tell."""
    return tuning.UNKNOWN_TRIPS if count is None or count.most >= UNKNOWN_COUNT[1] else count.most


def nest_trips(loops: Sequence[ir.Axis]) -> int:
    return math.prod(trips(count) for _, count in loops)


def executions(body: Iterable[ir.Statement], times: int = 1) -> Iterator[tuple[ir.Statement, int]]:
    """Yield each statement at any depth, and how often it runs if the body runs `times` and every branch is taken."""
    for s in body:
        yield s, times
        if isinstance(s, ir.Region):
            yield from executions(s.body, times * trips(s.count) if isinstance(s, ir.Loop) else times)


def work(body: Iterable[ir.Statement], is_counted: Callable[[ir.Statement], bool] = bool) -> int:
    """Return roughly how many operations on single elements a body does.

    Only the statements for which `is_counted` holds are counted, which by default is all of them.
    """
    leaves = ((s, times) for s, times in executions(body) if not isinstance(s, ir.Region))
    operations = lambda s: len(s.nodes) + (s.operations if isinstance(s, ir.Call) else 0)
    return sum(times * s.points * operations(s) for s, times in leaves if is_counted(s))


def instructions(x: Expr, of_target: Mapping[str, int], default: int = 1) -> int:
    """Return the instructions in one operation, without its arguments. `of_target` has a target's counts, by op."""
    if x.op in _FREE:
        return 0
    return tuning.MATH_INSTRUCTIONS.get(x.op) or of_target.get(x.op, default)


def bytes_moved(body: Iterable[ir.Statement], times: int = 1) -> dict[Buffer, int]:
    """Return how many bytes of each buffer the loads and stores move, if the body runs `times`."""
    moved = collections.Counter[Buffer]()
    for s, count in executions(body, times):
        for buffer, _ in s.accesses:
            moved[buffer] += count * s.points * buffer.dtype.itemsize
    return moved


def size_in_lines(body: ir.Body) -> int:
    """Return about how many lines of C++ a body becomes, without unrolling."""
    statements = list(ir.nested(body))
    return len(statements) + len({x for s in statements for x in s.nodes if x.op not in ("const", "var", "index")})

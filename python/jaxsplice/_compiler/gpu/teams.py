"""Writes a body for a *team* of threads that run it together. A team is a whole block, or a part of one warp.

All threads follow the same loops and branches, and compute the same scalars. They share out the points of each
statement that has axes, and fold reductions by warp shuffles. Here is a row of a softmax, for 256 threads:

    map j < 1024:  tmp[j] <- exp(in[j])           loop k < 4:  tmp[k] <- exp(in[k*256 + thread])
    reduce add over j < 1024:  sum[] <- tmp[j]    loop k < 4:  partial[] <- add(partial[], tmp[k])
                                                  sum[] <- across(partial[])
    map j < 1024:  out[j] <- div(tmp[j], sum[])   loop k < 4:  out[k*256 + thread] <- div(tmp[k], sum[])

A temporary is kept in the first of these that suits it:
- A copy in every thread, if it is small and all threads compute all of it, as `sum` is.
- A part in every thread, if each element is only ever touched by one thread, as `tmp` is.
- Shared memory, if there is room.
- A stretch of global memory that belongs to the team.
"""

import bisect
import functools
import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

from .. import ir, tuning
from ..analysis.nests import flatten_nest
from ..ir import Access, Buffer, Expr, Index, Rewriter, all_of, apply, compare, expr
from ..passes.buffers import Arena, plan_memory
from ..passes.folds import Fold
from . import prices
from .barriers import with_barriers
from .sharing import Turns, share_out, take_turns
from .threads import for_one_thread

SHARED_BYTES = 48 << 10  # what every GPU gives a block without being asked for more
FOLDING_BYTES = 256  # at the start of shared memory, which `across` in detail/gpu/threads.h uses


@dataclass(frozen=True)
class TeamCode:
    """Any temporary of `body` that neither arena has is private to each thread."""

    body: ir.Body
    shared: Arena
    overflow: Arena  # in global memory


def for_a_team(body: ir.Body, local: Set[Buffer], thread: Expr, size: int) -> TeamCode:
    """`thread` numbers the team's `size` threads. Only this body uses the `local` buffers."""
    body = ir.transform(body, functools.partial(_arranged, size))
    steps = list(_steps(body, local))
    copied = _computed_by_all([s for s, _ in steps], local)
    owned = _touched_by_one([s for s, _ in steps], local - copied, size)
    private = copied | owned | {x for s, own in steps if isinstance(s, ir.Loop) for x in own}
    room = SHARED_BYTES * min(size, prices.WARP) // prices.WARP - FOLDING_BYTES
    shared, overflow = _place(body, local - private, room)
    places = {x: range(offset, offset + x.nbytes) for x, offset in shared.offsets.items()}
    places |= {x: range(SHARED_BYTES + at, SHARED_BYTES + at + x.nbytes) for x, at in overflow.offsets.items()}
    body = _Distributor(Index.of(thread), size, copied).block(with_barriers(body, private, places))

    parts = {x: x.reshaped([math.ceil(x.size / size)]) for x in expr.in_order(owned)}
    to_part = lambda x: Access(parts[x.buffer], (x.offset.divmod(size)[0],)) if x.buffer in parts else x
    return TeamCode(Rewriter({}, to_part).body(body), shared, overflow)


def _arranged(size: int, s: ir.Statement) -> ir.Body:
    """Settles what the threads share out. Afterwards, they share the trips of every loop that is still independent."""
    if isinstance(s, ir.Loop) and not prices.shares_trips(s, size):
        return [s.replace(body=ir.transform(s.body, functools.partial(_arranged, size)), independent=False)]
    if isinstance(s, ir.If):
        return [s.replace(body=ir.transform(s.body, functools.partial(_arranged, size)))]
    if isinstance(s, ir.Reduce):
        s = s.replace(axes=prices.adjacent_last(s.axes, s), inner=prices.adjacent_last(s.inner, s))
        return ir.in_loops(s.axes, [s.replace(axes=[])]) if prices.threads_per_result(s, size) == size else [s]
    return [s.replace(axes=prices.adjacent_last(s.axes, s)) if isinstance(s, ir.Map) and not s.ordered else s]


def _steps(body: ir.Body, local: Set[Buffer]) -> Iterator[tuple[ir.Statement, set[Buffer]]]:
    """Each statement that all threads reach together, with the buffers that only it uses.

    For a branch, or a loop whose trips are not shared, that is its test and then the statements inside it.
    """
    for s, own in ir.with_locals(body, local):
        if isinstance(s, ir.If) or (isinstance(s, ir.Loop) and not s.independent):
            yield s.replace(body=[]), set()
            yield from _steps(s.body, own)
        else:
            yield s, own


def _computed_by_all(steps: Sequence[ir.Statement], local: Set[Buffer]) -> set[Buffer]:
    def stores_one_element(s: ir.Statement) -> bool:
        return isinstance(s, ir.Map | ir.Reduce) and not s.axes and [x.atomic for x in s.own_stores] == [None]

    small = {buffer for buffer in local if buffer.nbytes <= tuning.MAX_COPIED_BYTES}
    return small.difference(*(s.writes for s in steps if not stores_one_element(s)))


def _touched_by_one(steps: Sequence[ir.Statement], local: Set[Buffer], size: int) -> set[Buffer]:
    """Return the buffers whose element `p` is only touched at point `p` of a statement, and so always by one thread."""
    found = {buffer for buffer in local if buffer.size <= tuning.MAX_OWNED * size}
    for s in steps:
        is_plain_map = isinstance(s, ir.Map) and not s.ordered and not any(store.atomic for store in s.stores)
        is_whole_reduction = isinstance(s, ir.Reduce) and not s.axes
        if not (is_plain_map or is_whole_reduction) or not s.all_axes or any(n.terms for _, n in s.all_axes):
            found -= s.buffers
            continue
        point = expr.flatten([Index(0, {v: 1}) for v, _ in s.all_axes], [n.constant for _, n in s.all_axes])
        found -= {access.buffer for access in s.accesses if access.offset != point}
    return found


def _place(body: ir.Body, buffers: Set[Buffer], room: int) -> tuple[Arena, Arena]:
    """Return the layout of shared memory, which gets the smallest buffers, and that of the others."""
    by_size = sorted(expr.in_order(buffers), key=lambda buffer: buffer.nbytes)
    is_too_large = lambda count: plan_memory(body, set(by_size[:count])).nbytes > room
    count = bisect.bisect_left(range(1, len(by_size) + 1), True, key=is_too_large)
    return plan_memory(body, set(by_size[:count])), plan_memory(body, set(by_size[count:]))


class _Distributor:
    """Rewrites each statement as the part of it that one thread runs."""

    def __init__(self, thread: Index, size: int, copied: Set[Buffer]) -> None:
        self._thread, self._size, self._copied = thread, size, copied

    def block(self, body: ir.Body) -> ir.Body:
        return ir.transform(body, self._statement)

    def _statement(self, s: ir.Statement) -> ir.Body:
        if isinstance(s, ir.Loop) and s.independent:
            loops, inside = flatten_nest(s, set())
            return share_out(loops, for_one_thread(inside), self._thread, self._size)
        if isinstance(s, ir.Region):
            return [s.replace(body=self.block(s.body))]
        if isinstance(s, ir.Reduce):
            return self._reduction(s)
        if isinstance(s, ir.Map) and s.axes and not s.ordered:
            return share_out(s.axes, [s.replace(axes=())], self._thread, self._size)
        if s.writes <= self._copied:
            return [s]
        return [ir.If(compare("eq", self._thread, 0), for_one_thread([s]))]

    def _reduction(self, s: ir.Reduce) -> ir.Body:
        """Each result has a group of adjacent threads. A group without a result still takes part in the shuffles."""
        width = prices.threads_per_result(s, self._size) if s.axes else self._size
        group, member = self._thread.divmod(width)
        if width < self._size:  # as a difference, the remainder would not show that it is below `width`
            member = Index.of(apply("rem", self._thread.expr(), Index(width).expr()))
        result: ir.Body = []
        for turns in take_turns(s.axes, group, self._size // width, peels=False):
            (own,) = Rewriter(turns.values).statement(s)
            assert isinstance(own, ir.Reduce)
            fold = Fold(own)
            cells, start = fold.new_cells()
            steps = [
                x for terms in take_turns(own.inner, member, width, peels=True) for x in _sum(fold, own, terms, cells)
            ]
            total = expr.node("across", own.store.value.dtype, (fold.total(cells),), (s.op, width))
            is_writer = expr.TRUE if s.store.buffer in self._copied else compare("eq", member, 0)
            store = ir.assign(own.store.buffer, fold.total(cells), own.store.point)
            finish = [ir.assign(cells[0].buffer, total), ir.If(all_of([turns.is_inside, is_writer]), [store])]
            result += ir.in_loops(turns.axes, [start, *turns.guarded(steps), *finish])
        return result


def _sum(fold: Fold, s: ir.Reduce, turns: Turns, cells: Sequence[Access]) -> ir.Body:
    term = Rewriter(turns.values).expr(s.store.value)
    return fold.over(turns.axes, lambda cells: turns.guarded(fold.add(cells, [term])), cells)

"""Rewrites a body for a team of threads that run it together. A team is a whole block, or a part of one warp.

All threads follow the same loops and branches, and compute the same scalars. They share out the points of each
statement that has axes, and fold reductions by warp shuffles.

This is row `j` of `y / y.sum(1, keepdims=True)`, where `y = jnp.exp(x)`. Before:

    map i < 1024
      tmp[i] <- exp(in[j, i])
    reduce add over k < 1024
      tmp1[] <- tmp[k]
    map l < 1024
      out[j, l] <- div(tmp[l], tmp1[])

After, for thread `k` of 256:

    loop i < 4
      tmp[i] <- exp(in[j, i*256 + k])
    partial[] <- 0.0
    loop l < 4
      partial[] <- add(partial[], tmp[l])
    partial[] <- across_add_256(partial[])
    tmp1[] <- partial[]
    loop m < 4
      out[j, m*256 + k] <- div(tmp[m], tmp1[])

A temporary is kept in the first of these ways that suits it:
- It is *replicated* in every thread, if it is small and all threads compute all of it, as `tmp1` is.
- It is *distributed* over the threads, if each element is only ever touched by one thread, as `tmp` is.
- It is in shared memory, if there is room.
- It *overflows* to a part of global memory that belongs to the team.

The threads do not share a map whose points run in order. Thread 0 runs that, as it does a store of a single element
to memory that the team has in common.
"""

import bisect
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
    """Each thread of a team runs `body`. A temporary that is in neither arena is private to each thread."""

    body: ir.Body
    shared: Arena
    overflow: Arena  # in global memory


def for_a_team(body: ir.Body, local: Set[Buffer], thread: Expr, team_size: int) -> TeamCode:
    """Return the code of one thread, whose number within its team is `thread`. Only this body uses `local` buffers."""
    body = _choose_shared_axes(body, team_size)
    collective = list(_collective_statements(body, local))
    statements = [s for s, _ in collective]
    replicated = _computed_by_all(statements, local)
    distributed = _touched_by_one(statements, local - replicated, team_size)
    # One thread runs a whole trip of a shared loop, so it has that trip's temporaries to itself.
    of_one_trip = {x for s, buffers in collective if isinstance(s, ir.Loop) for x in buffers}
    private = replicated | distributed | of_one_trip

    # The teams of one warp are in the same block, so they divide its shared memory.
    room = SHARED_BYTES * min(team_size, prices.WARP) // prices.WARP - FOLDING_BYTES
    shared, overflow = _lay_out(body, local - private, room)
    # The overflow is numbered as if it came after shared memory, so that the two never seem to overlap.
    addresses = {x: range(offset, offset + x.nbytes) for x, offset in shared.offsets.items()}
    addresses |= {x: range(SHARED_BYTES + at, SHARED_BYTES + at + x.nbytes) for x, at in overflow.offsets.items()}
    body = with_barriers(body, private, addresses)
    body = _Distributor(Index.of(thread), team_size, replicated).block(body)
    return TeamCode(_keep_own_parts(body, distributed, team_size), shared, overflow)


def _choose_shared_axes(body: ir.Body, team_size: int) -> ir.Body:
    """Settle what the threads share out, and put last the axis along which adjacent threads should lie.

    Afterwards, the threads share the trips of every loop that is still independent.
    """

    def arrange(s: ir.Statement) -> ir.Body:
        if isinstance(s, ir.Loop) and not prices.shares_trips(s, team_size):
            return [s.replace(body=ir.transform(s.body, arrange), independent=False)]
        if isinstance(s, ir.If):
            return [s.replace(body=ir.transform(s.body, arrange))]
        if isinstance(s, ir.Reduce):
            s = s.replace(axes=prices.adjacent_last(s.axes, s), inner=prices.adjacent_last(s.inner, s))
            if prices.threads_per_result(s, team_size) == team_size:
                return ir.in_loops(s.axes, [s.replace(axes=[])])
        elif isinstance(s, ir.Map) and not s.ordered:
            s = s.replace(axes=prices.adjacent_last(s.axes, s))
        return [s]

    return ir.transform(body, arrange)


def _collective_statements(body: ir.Body, local: Set[Buffer]) -> Iterator[tuple[ir.Statement, set[Buffer]]]:
    """Yield each statement that all threads reach together, with the buffers that only that statement uses.

    A branch, or a loop whose trips are not shared, is yielded without its body, and then the statements of its body.
    """
    for s, buffers in ir.with_locals(body, local):
        if isinstance(s, ir.If) or (isinstance(s, ir.Loop) and not s.independent):
            yield s.replace(body=[]), set()
            yield from _collective_statements(s.body, buffers)
        else:
            yield s, buffers


def _computed_by_all(statements: Sequence[ir.Statement], local: Set[Buffer]) -> set[Buffer]:
    """Return the small buffers that are only written one element at a time, with a value that every thread has."""

    def stores_one_element(s: ir.Statement) -> bool:
        return isinstance(s, ir.Map | ir.Reduce) and not s.axes and [x.atomic for x in s.own_stores] == [None]

    small = {buffer for buffer in local if buffer.nbytes <= tuning.MAX_REPLICATED_BYTES}
    return small - ir.written(s for s in statements if not stores_one_element(s))


def _touched_by_one(statements: Sequence[ir.Statement], local: Set[Buffer], team_size: int) -> set[Buffer]:
    """Return the buffers whose element `p` is only touched at point `p` of a statement, and so always by one thread."""
    candidates = {buffer for buffer in local if buffer.size <= tuning.MAX_DISTRIBUTED * team_size}
    for s in statements:
        is_plain_map = isinstance(s, ir.Map) and not s.ordered and not any(store.atomic for store in s.stores)
        is_whole_reduction = isinstance(s, ir.Reduce) and not s.axes
        has_fixed_axes = s.all_axes and not any(extent.terms for _, extent in s.all_axes)
        if (is_plain_map or is_whole_reduction) and has_fixed_axes:
            point = [Index(0, {variable: 1}) for variable, _ in s.all_axes]
            position = expr.flatten(point, [extent.constant for _, extent in s.all_axes])
            candidates -= {access.buffer for access in s.accesses if access.offset != position}
        else:
            candidates -= s.buffers
    return candidates


def _lay_out(body: ir.Body, buffers: Set[Buffer], room: int) -> tuple[Arena, Arena]:
    """Return the layouts of shared memory, which gets the smallest buffers up to `room` bytes, and of the overflow."""
    by_size = sorted(expr.sorted_buffers(buffers), key=lambda buffer: buffer.nbytes)

    def bytes_of_smallest(count: int) -> int:
        return plan_memory(body, set(by_size[:count])).nbytes

    fitting = bisect.bisect_right(range(1, len(by_size) + 1), room, key=bytes_of_smallest)
    return plan_memory(body, set(by_size[:fitting])), plan_memory(body, set(by_size[fitting:]))


def _keep_own_parts(body: ir.Body, distributed: Set[Buffer], team_size: int) -> ir.Body:
    """Shrink each distributed buffer to the elements of one thread, which has one element for each of its turns."""
    parts = {x: x.reshaped([math.ceil(x.size / team_size)]) for x in expr.sorted_buffers(distributed)}

    def redirect(access: Access) -> Access:
        if access.buffer not in parts:
            return access
        turn, _ = access.offset.divmod(team_size)
        return Access(parts[access.buffer], (turn,))

    return Rewriter({}, redirect).body(body)


class _Distributor:
    """Rewrites each statement as the part of it that one thread runs."""

    def __init__(self, thread: Index, team_size: int, replicated: Set[Buffer]) -> None:
        self._thread = thread
        self._team_size = team_size
        self._replicated = replicated

    def block(self, body: ir.Body) -> ir.Body:
        return ir.transform(body, self._statement)

    def _statement(self, s: ir.Statement) -> ir.Body:
        if isinstance(s, ir.Loop) and s.independent:
            loops, trip = flatten_nest(s, set())
            return share_out(loops, for_one_thread(trip), self._thread, self._team_size)
        if isinstance(s, ir.Region):
            return [s.replace(body=self.block(s.body))]
        if isinstance(s, ir.Reduce):
            return self._reduction(s)
        if isinstance(s, ir.Map) and s.axes and not s.ordered:
            return share_out(s.axes, [s.replace(axes=())], self._thread, self._team_size)
        if s.writes <= self._replicated:
            return [s]
        return [ir.If(compare("eq", self._thread, 0), for_one_thread([s]))]

    def _reduction(self, s: ir.Reduce) -> ir.Body:
        """Give each result a group of adjacent threads, which share its terms and then fold their partial results.

        A group that has no result in some turn still takes part in the shuffles.
        """
        width = prices.threads_per_result(s, self._team_size) if s.axes else self._team_size
        group, member = self._thread.divmod(width)
        if width < self._team_size:  # as a difference, the remainder would not show that it is below `width`
            member = Index.of(apply("rem", self._thread.expr(), Index(width).expr()))
        body: ir.Body = []
        for turns in take_turns(s.axes, group, self._team_size // width, peels=False):
            (one_result,) = Rewriter(turns.point).statement(s)
            assert isinstance(one_result, ir.Reduce)
            store = one_result.store
            fold = Fold(one_result)
            cells, start = fold.new_cells()
            adding: ir.Body = []
            for term_turns in take_turns(one_result.inner, member, width, peels=True):
                adding += _add_terms(fold, store.value, term_turns, cells)
            total = expr.node("across", store.value.dtype, (fold.total(cells),), (s.op, width))
            is_writer = expr.TRUE if s.store.buffer in self._replicated else compare("eq", member, 0)
            write = ir.assign(store.buffer, fold.total(cells), store.point)
            finish = [ir.assign(cells[0].buffer, total), ir.If(all_of([turns.has_point, is_writer]), [write])]
            body += ir.in_loops(turns.axes, [start, *turns.guarded(adding), *finish])
        return body


def _add_terms(fold: Fold, term: Expr, turns: Turns, cells: Sequence[Access]) -> ir.Body:
    """Return the loops in which one thread adds the terms of its turns to the cells."""
    term = Rewriter(turns.point).expr(term)
    return fold.over(turns.axes, lambda cells: turns.guarded(fold.add(cells, [term])), cells)

"""Divides a program into launches, because only the end of a launch makes all blocks wait for each other.

A nest of independent loops with much work is one launch, whose trips the grid shares. The statements between two such
nests are one launch too, with a single trip. Cheap statements that depend only on inputs are not worth a launch, so
every thread that needs their results repeats them first, as its *prologue*.

This is `(x * w.sum()).max(1).max()`. Before:

    reduce add over i < 8
      tmp[] <- in[i]
    reduce max over j < 64 for k < 4096
      tmp1[k] <- mul(in1[k, j], tmp[])
    reduce max over l < 4096
      tmp2[] <- tmp1[l]
    out[] <- tmp2[]

The first launch has 4096 trips, and the sum is its prologue:

    reduce add over i < 8
      tmp[] <- in[i]
    each j < 4096
      reduce max over k < 64
        tmp1[j] <- mul(in1[j, k], tmp[])

The second has a single trip. Each listing names its buffers afresh, so this `tmp` is the `tmp1` above:

    reduce max over i < 4096
      tmp1[] <- tmp[i]
    out[] <- tmp1[]

A nest with little work gets no launch of its own, unless it is the whole program. Nor does a nest inside a branch or
inside a loop whose trips run in order.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from .. import ir, tuning
from ..analysis.cost import trips, work
from ..analysis.nests import flatten_nest
from ..ir import Buffer, Expr, expr
from ..passes.axis_loops import make_axis_loops


@dataclass(frozen=True)
class Launch:
    """Every thread runs the `prologue`, and then `body` runs once for each point of `loops`.

    No other launch sees what this one stores in the `local` buffers.
    """

    prologue: ir.Body
    loops: list[ir.Axis]
    body: ir.Body
    local: frozenset[Buffer]


class _Part(NamedTuple):
    """The statements that will become one launch. `run` is one nest, or all that stands between two nests."""

    prologue: ir.Body
    run: ir.Body

    @property
    def buffers(self) -> set[Buffer]:
        return {buffer for s in (*self.prologue, *self.run) for buffer in s.buffers}

    @property
    def free_variables(self) -> set[Expr]:
        defined = {s.variable for s in (*self.prologue, *self.run) if isinstance(s, ir.Let)}
        return {v for s in self.run for v in s.variables} - defined


def into_launches(body: ir.Body, temporaries: Set[Buffer]) -> list[Launch]:
    """Return the launches that run a program's body, in order."""
    results = ir.written(body) - temporaries
    body = make_axis_loops(body, temporaries, is_outermost=True)
    temporaries = ir.written(body) - results  # making the loops has replaced some of them by smaller ones
    nests: dict[ir.Statement, tuple[list[ir.Axis], ir.Body]] = {
        s: flatten_nest(s, local)
        for s, local in ir.with_locals(body, temporaries)
        if isinstance(s, ir.Loop) and (len(body) == 1 or _is_worth_a_launch(s)) and s.independent
    }
    lightest_trip = min((work(trip) for _, trip in nests.values()), default=0)
    budget = min(tuning.FREE_PROLOGUE + tuning.PROLOGUE_SHARE * lightest_trip, tuning.MAX_PROLOGUE)
    repeatable = _repeatable(body, temporaries, budget)

    runs = [list(run) for _, run in itertools.groupby(body, lambda s: s if s in nests else None)]
    parts = list(_pass_variables(_with_prologues(runs, repeatable)))

    users = collections.Counter(buffer for part in parts for buffer in part.buffers)
    # Each launch computes its own copy of what a repeatable statement writes.
    local = {x for x in temporaries if users[x] == 1} | ir.written(repeatable)
    launches = []
    for part in parts:
        loops, trip = nests.get(part.run[0], ([], part.run))
        part_local = frozenset(part.buffers & local)
        if loops:
            launches.append(Launch(part.prologue, loops, trip, part_local))
        else:
            launches.append(Launch([], [], [*part.prologue, *part.run], part_local))
    return launches


def _is_worth_a_launch(loop: ir.Loop) -> bool:
    has_unknown_count = loop.count is not None and trips(loop.count) < loop.count.most
    return has_unknown_count or work([loop]) > tuning.WORTH_A_LAUNCH


def _repeatable(body: ir.Body, temporaries: Set[Buffer], budget: float) -> set[ir.Statement]:
    """Return statements that give the same results whenever they run, and change nothing else.

    It starts from all cheap statements that write only temporaries, and drops each one that shares a buffer or a
    variable with a statement outside the set which sets it. While the work is over `budget`, it drops the later half.
    """
    candidates = {s for s in body if s.writes <= temporaries and work([s]) <= budget}
    while True:
        others = [s for s in body if s not in candidates]
        changed = ir.written(others)
        defined = {v for s in others for v in s.defines}
        kept = [
            s for s in body if s in candidates and s.buffers.isdisjoint(changed) and s.variables.isdisjoint(defined)
        ]
        if set(kept) != candidates:
            candidates = set(kept)
        elif work(kept) > budget:
            candidates -= set(kept[len(kept) // 2 :])
        else:
            return candidates


def _with_prologues(runs: Sequence[ir.Body], repeatable: Set[ir.Statement]) -> list[_Part]:
    """Return a part for each run that needs a launch. A run of only repeatable statements is left to the prologues."""
    parts = []
    for k, run in enumerate(runs):
        is_last_check = k == len(runs) - 1 and ir.has_check(run)  # no later prologue would make this check
        if is_last_check or not all(s in repeatable for s in run):
            earlier = [s for earlier_run in runs[:k] for s in earlier_run if s in repeatable]
            parts.append(_Part(_prologue(earlier, run), run))
    return parts


def _prologue(earlier: ir.Body, run: ir.Body) -> ir.Body:
    """Return the earlier statements whose results the run uses, and the checks that must pass before it starts."""
    wanted = set[Buffer | Expr]().union(*(s.buffers for s in run), *(s.variables for s in run))
    needed = []
    for s in reversed(earlier):
        if ir.has_check([s]) or not wanted.isdisjoint([*s.writes, *s.defines]):
            needed.append(s)
            wanted.update(s.reads, s.variables)
    return needed[::-1]


def _pass_variables(parts: Sequence[_Part]) -> Iterator[_Part]:
    """Add stores and loads, so that a variable which one launch defines and another uses travels through memory."""
    passed = {v for part in parts for v in part.free_variables}
    buffers: dict[Expr, Buffer] = {}
    for part in parts:
        wanted, location = part.free_variables, part.run[0].location
        loads = [ir.Let(v, expr.load(buffer), location=location) for v, buffer in buffers.items() if v in wanted]
        defined = {s.variable: s.location for s in part.run if isinstance(s, ir.Let) and s.variable in passed}
        buffers |= {v: Buffer("passed", v.dtype, ()) for v in defined}
        stores = [ir.assign(buffers[v], v).replace(location=defined[v]) for v in defined]
        yield _Part([*loads, *part.prologue], [*part.run, *stores])

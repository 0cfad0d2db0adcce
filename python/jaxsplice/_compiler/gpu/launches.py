"""Divides a program into launches, because only the end of a launch makes all blocks wait for each other.

A nest of independent loops with much work is one launch, whose trips the grid shares. The statements between two such
nests are one launch too, with a single trip. Cheap statements that depend only on inputs are not worth a launch, so
every thread that needs their results repeats them first, as its *prologue*:

    let scale = exp(in0[])                 launch 0: prologue  let scale = exp(in0[])
    each i < 65536                                   i < 65536: tmp[i] <- mul(in1[i], scale)
      tmp[i] <- mul(in1[i], scale)         launch 1: reduce add over j < 65536: out[] <- tmp[j]
    reduce add over j < 65536: out[] <- tmp[j]
"""

import collections
import itertools
from collections.abc import Collection, Iterator, Set
from dataclasses import dataclass

from .. import ir, tuning
from ..analysis.cost import trips, work
from ..analysis.nests import flatten_nest
from ..ir import Buffer, Expr, expr
from ..passes.axis_loops import as_loops


@dataclass(frozen=True)
class Launch:
    """`body` runs once for each point of `loops`. No other launch sees the `local` buffers."""

    prologue: ir.Body
    loops: list[ir.Axis]
    body: ir.Body
    local: frozenset[Buffer]


def into_launches(body: ir.Body, temporaries: Set[Buffer]) -> list[Launch]:
    shared = ir.written(body) - temporaries
    body = as_loops(body, temporaries, is_outermost=True)
    temporaries = ir.written(body) - shared
    nests: dict[ir.Statement, tuple[list[ir.Axis], ir.Body]] = {
        s: flatten_nest(s, own)
        for s, own in ir.with_locals(body, temporaries)
        if isinstance(s, ir.Loop) and (len(body) == 1 or _is_worth_a_launch(s)) and s.independent
    }
    lightest = min((work(inside) for _, inside in nests.values()), default=0)
    budget = min(tuning.FREE_PROLOGUE + tuning.PROLOGUE_SHARE * lightest, tuning.MAX_PROLOGUE)
    repeated = _repeatable(body, temporaries, budget)

    runs = [list(run) for _, run in itertools.groupby(body, lambda s: s if s in nests else None)]
    parts = []  # the prologue and the statements of each launch
    for k, run in enumerate(runs):
        is_last_check = k == len(runs) - 1 and ir.has_check(run)
        if is_last_check or not repeated.issuperset(run):
            parts.append((_needed([s for earlier in runs[:k] for s in earlier if s in repeated], run), run))
    parts = list(_with_variables_passed(parts))

    users = collections.Counter(x for prologue, run in parts for x in {y for s in (*prologue, *run) for y in s.buffers})
    local = {x for x in temporaries if users[x] == 1}.union(*(s.writes for s in repeated))
    launches = []
    for prologue, run in parts:
        loops, inside = nests.get(run[0], ([], run))
        own = frozenset(x for s in (*prologue, *run) for x in s.buffers if x in local)
        launches.append(Launch(prologue, loops, inside, own) if loops else Launch([], [], [*prologue, *run], own))
    return launches


def _is_worth_a_launch(loop: ir.Loop) -> bool:
    has_unknown_count = loop.count is not None and trips(loop.count) < loop.count.most
    return has_unknown_count or work([loop]) > tuning.WORTH_A_LAUNCH


def _repeatable(body: ir.Body, temporaries: Set[Buffer], budget: float) -> set[ir.Statement]:
    """Return statements that give the same results whenever they run, and change nothing else."""
    found = {s for s in body if s.writes <= temporaries and work([s]) <= budget}
    while True:
        changed = {buffer for s in body if s not in found for buffer in s.writes}
        defined = {v for s in body if s not in found for v in s.defines}
        kept = {s for s in found if s.buffers.isdisjoint(changed) and s.variables.isdisjoint(defined)}
        if kept != found:
            found = kept
        elif work(ordered := [s for s in body if s in found]) > budget:
            found -= set(ordered[len(ordered) // 2 :])
        else:
            return found


def _needed(earlier: ir.Body, run: ir.Body) -> ir.Body:
    """Return those of the earlier statements whose results the run uses, or that it must not pass."""
    wanted = set[Buffer | Expr]().union(*(s.buffers for s in run), *(s.variables for s in run))
    needed = []
    for s in reversed(earlier):
        if ir.has_check([s]) or not wanted.isdisjoint([*s.writes, *s.defines]):
            needed.append(s)
            wanted.update(s.reads, s.variables)
    return needed[::-1]


def _with_variables_passed(parts: Collection[tuple[ir.Body, ir.Body]]) -> Iterator[tuple[ir.Body, ir.Body]]:
    """A variable that one launch defines and another uses travels through memory."""

    def taken(prologue: ir.Body, run: ir.Body) -> set[Expr]:
        own = {s.variable for s in (*prologue, *run) if isinstance(s, ir.Let)}
        return {v for s in run for v in s.variables} - own

    passed = set().union(*itertools.starmap(taken, parts))
    homes: dict[Expr, Buffer] = {}
    for prologue, run in parts:
        wanted = taken(prologue, run)
        loads = [ir.Let(v, expr.load(home), location=run[0].location) for v, home in homes.items() if v in wanted]
        given = {s.variable: s.location for s in run if isinstance(s, ir.Let) and s.variable in passed}
        homes |= {v: Buffer("passed", v.dtype, ()) for v in given}
        yield [*loads, *prologue], [*run, *(ir.assign(homes[v], v).replace(location=given[v]) for v in given)]

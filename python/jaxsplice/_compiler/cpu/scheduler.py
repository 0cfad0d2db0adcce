"""Decides which loops get lanes, tiles and threads.

The scheduler walks a body from the outside in. At each level it makes a loop of each independent axis, takes the
cheapest option for each nest of such loops, and then schedules the body of that option in the same way. A *task* is one
trip of the loops that an option leaves, which is what threads share. This is `x - x.max(1, keepdims=True)`. Before:

    reduce max over i < 64 for j < 4096
      tmp[j] <- in[j, i]
    map k < 4096, l < 64
      out[k, l] <- sub(in[k, l], tmp[k])

After, with threads for the rows and lanes within each row:

    threads i < 4096
      reduce max over j < 64
        tmp[] <- in[i, j]
      loop k < 2
        lanes lane < 32
          out[i, k*32 + lane] <- sub(in[i, k*32 + lane], tmp[])

It wakes no threads for work that takes less time than waking them, and it never tiles the inside of a tile. The axis
that a reduction folds is left to reductions.py.
"""

import dataclasses
import functools
import math
from collections.abc import Set
from dataclasses import dataclass
from typing import NamedTuple

from .. import ir, tuning
from ..analysis.cost import nest_trips, trips
from ..analysis.divergence import Divergence
from ..ir import INT64, Buffer, Index, Location, apply, expr, located
from ..ir.schedule import Choice, chooser
from ..passes.axis_loops import make_axis_loops
from ..passes.conditions import reduce_conditions
from ..passes.layouts import with_free_layout
from ..passes.scalars import is_unrollable
from ..target import Cpu
from . import prices
from .matmuls import with_matmuls
from .options import Nest, Option
from .swaps import Swap, find_swaps, join_swapped


@dataclass(frozen=True, kw_only=True)
class _Context:
    """Says what the nests around a body have left for the nests inside it to do."""

    is_outermost: bool
    may_thread: bool
    may_tile: bool
    # If set, the body's loops stay outside the loops over a tile's axes, so that each trip passes over the whole tile.
    keeps_loops: bool = False
    # How often the sequential loops around the body repeat it. The threads are woken only once for all those times.
    repeats: int = 1
    runs: int = 1  # how often the body runs in one call, on all threads together


class Decision(NamedTuple):
    """The choice for the nest that starts at the loop `nest`, with what the user is told of the choices not made."""

    nest: ir.Loop
    choice: Choice
    why_no_lanes: str
    is_too_short_for_threads: bool


_OUTERMOST = _Context(is_outermost=True, may_thread=True, may_tile=True)
# The loops among lanes are not counted, so a body there is taken to run often.
_AMONG_LANES = _Context(is_outermost=False, may_thread=False, may_tile=False, runs=expr.FAR)


def schedule(body: ir.Body, local: Set[Buffer], target: Cpu) -> tuple[ir.Body, list[Decision]]:
    """Return the scheduled body, and the decision on each nest. Outer nests come before inner ones."""
    fixed = ir.written(body) - with_free_layout(body, local)
    scheduler = _Scheduler(target, prices.rough_cycles(body, target), fixed)
    body = functools.reduce(join_swapped, scheduler.swaps, scheduler.schedule_body(body, local, _OUTERMOST))
    return reduce_conditions(body), scheduler.decisions


class _Scheduler:
    def __init__(self, target: Cpu, cycles: float, fixed: set[Buffer]) -> None:
        self._target = target
        self._cycles = cycles  # of the whole program
        self._fixed = fixed  # the buffers that cannot take part in a further swap
        self.swaps: list[Swap] = []
        self.decisions: list[Decision] = []

    def schedule_body(self, body: ir.Body, local: Set[Buffer], context: _Context) -> ir.Body:
        if not context.may_thread:  # otherwise a product's own rows and columns may yet become tasks
            body = with_matmuls(body, local)
        shared = ir.written(body) - local
        body = make_axis_loops(body, local, context.is_outermost, context.keeps_loops)
        result: ir.Body = []
        for s, inner_local in ir.with_locals(body, ir.written(body) - shared):
            if isinstance(s, ir.Loop) and s.independent:
                result += self._schedule_nest(s, inner_local, context)
            elif isinstance(s, ir.Reduce) and _has_few_long_sums(s):
                (nest,) = ir.in_loops(s.axes, [s.replace(axes=[])], independent=True)
                assert isinstance(nest, ir.Loop)
                # A tile would only turn these loops into axes again.
                result += self._schedule_nest(nest, inner_local, dataclasses.replace(context, may_tile=False))
            elif isinstance(s, ir.Region):
                times = max(trips(s.count), 1) if isinstance(s, ir.Loop) else 1
                inside = dataclasses.replace(context, repeats=context.repeats * times, runs=context.runs * times)
                result.append(s.replace(body=self._schedule_with_swaps(s.body, inner_local, inside)))
            else:
                result.append(s)
        return result

    def _schedule_with_swaps(self, body: ir.Body, local: Set[Buffer], context: _Context) -> ir.Body:
        """Schedule the body of a loop or a branch. Nothing moves across a swap, so each side is scheduled apart."""
        if (found := find_swaps(body, local, self._fixed)) is None:
            return self.schedule_body(body, local, context)
        position, swaps, rest = found
        self.swaps += swaps
        self._fixed.update(buffer for swap in swaps for buffer in (swap.carry, swap.next))
        before, after = [*body[:position], *rest], body[position + 1 :]
        with located(body[position].location):
            flips = [swap.flip for swap in swaps]
        scheduled = self.schedule_body(before, local - {swap.next for swap in swaps} - _buffers_of(after), context)
        return [*scheduled, *flips, *self._schedule_with_swaps(after, local - _buffers_of(before), context)]

    def _schedule_nest(self, outermost: ir.Loop, local: Set[Buffer], context: _Context) -> ir.Body:
        with located(outermost.location):
            nest = Nest(outermost, local, self._target, self._cycles / context.runs)
            option = self._choose(nest, context)
        choice = option.choice
        self.decisions.append(Decision(outermost, choice, nest.why_no_lanes, context.may_thread and not choice.threads))
        shared = outermost.writes - local
        inner_local = ir.written(option.body) - shared  # an option may have temporaries of its own
        if choice.lanes:
            body = self._schedule_common(option.body, inner_local)
        else:
            # If there are few tasks, the threads that are left over help inside them.
            has_few_tasks = nest_trips(option.loops) < tuning.FEW_TASKS_PER_CORE * self._target.cores
            inside = _Context(
                is_outermost=False,
                may_thread=context.may_thread and has_few_tasks and not choice.tiles,
                may_tile=context.may_tile and not choice.tiles,
                keeps_loops=option.streams,
                repeats=1 if choice.threads else context.repeats,
                runs=context.runs * max(nest_trips(option.loops), 1),
            )
            body = self.schedule_body(option.body, inner_local, inside)
        loops = [(variable, count) for variable, count in option.loops if count != Index(1)]
        return _on_threads(loops, body, outermost.location) if choice.threads else ir.in_loops(loops, body)

    def _choose(self, nest: Nest, context: _Context) -> Option:
        """Return the fastest option for a nest, with threads or without, unless a test's chooser picks another."""
        timed: list[tuple[float, Option]] = []
        overhead = max(tuning.WAKING / context.repeats, tuning.MEETING)
        for option in nest.options(may_tile=context.may_tile):
            tasks = nest_trips(option.loops)
            timed.append((tasks * option.cycles, option))
            if context.may_thread and tasks > 1 and self._target.cores > 1:
                threaded = dataclasses.replace(option, choice=dataclasses.replace(option.choice, threads=True))
                timed.append((overhead + math.ceil(tasks / self._target.cores) * option.cycles, threaded))
        fastest_first = {option.choice: option for _, option in sorted(timed, key=lambda pair: pair[0])}
        choose = chooser.get()
        return fastest_first[choose(list(fastest_first))]

    def _schedule_common(self, body: ir.Body, local: Set[Buffer], divergence: Divergence | None = None) -> ir.Body:
        """Give lanes of its own to each statement that is the same in all lanes of the loop around it.

        `divergence` is that of the loop over lanes, once the walk has entered it.
        """
        result: ir.Body = []
        for s, inner_local in ir.with_locals(body, local):
            if isinstance(s, ir.Loop) and s.variable.lane:
                of_lanes = Divergence(s.body, s.variable, inner_local)
                result.append(s.replace(body=self._schedule_common(s.body, inner_local, of_lanes)))
            elif isinstance(s, ir.Region):
                result.append(s.replace(body=self._schedule_common(s.body, inner_local, divergence)))
            elif divergence and s.all_axes and divergence.is_uniform(s) and not is_unrollable(s, in_lanes=True):
                result += self.schedule_body([s], inner_local, _AMONG_LANES)
            else:
                result.append(s)
        return result


def _buffers_of(body: ir.Body) -> set[Buffer]:
    return {buffer for s in body for buffer in s.buffers}


def _has_few_long_sums(s: ir.Reduce) -> bool:
    """Return whether a reduction has long sums, but too few of them for its axes to have become loops.

    A lane for each sum, with the other lanes idle, may still beat folding a vector for each sum.
    """
    are_few = bool(s.axes) and all(
        tuning.MIN_AXIS_FOR_LANES <= extent.most <= tuning.SHORT_AXIS for _, extent in s.axes
    )
    return are_few and not is_unrollable(s, in_lanes=False)


def _on_threads(loops: list[ir.Axis], body: ir.Body, location: Location | None) -> ir.Body:
    """Return a nest whose trips the threads share. Its outer loops are joined into one until that has enough trips."""
    count = next((k for k in range(1, len(loops)) if nest_trips(loops[:k]) >= tuning.ENOUGH_TASKS), len(loops))
    joined = loops[:count]
    body = ir.in_loops(loops[count:], body)
    if len(joined) == 1:
        return [ir.Loop(*joined[0], body, independent=True, threaded=True)]
    tasks = expr.const(1, INT64)
    for _, extent in joined:
        tasks = apply("mul", tasks, extent.expr())
    # The variables of the joined loops are the digits of the task's number, each in the base of its loop's count.
    quotient = task = expr.counter(Index.of(tasks).most)
    digits: ir.Body = []
    for variable, extent in reversed(joined):
        digits.append(ir.Let(variable, apply("rem", quotient, extent.expr()), location=location))
        quotient = apply("div", quotient, extent.expr())
    return [ir.Loop(task, Index.of(tasks), [*digits, *body], independent=True, threaded=True)]

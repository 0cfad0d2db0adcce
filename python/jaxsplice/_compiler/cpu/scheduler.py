"""Walks a body from the outside in. At each level it finds the independent loops, and takes a choice for each nest."""

import dataclasses
import math
from collections.abc import Set
from dataclasses import dataclass

from .. import ir, tuning
from ..analysis.cost import nest_trips
from ..analysis.divergence import Divergence
from ..ir import Buffer, Index, Location, apply, expr, located
from ..ir.schedule import Choice, chooser
from ..passes.axis_loops import as_loops
from ..passes.conditions import reduce_conditions
from ..passes.scalars import is_short
from ..target import Cpu
from .matmuls import with_matmuls
from .options import Nest, Option


@dataclass(frozen=True)
class _Context:
    is_outermost: bool = True
    may_thread: bool = True
    may_tile: bool = True
    keeps_loops: bool = False  # outside the loops over a tile's axes, so that each trip passes over the whole tile


def schedule(body: ir.Body, local: Set[Buffer], target: Cpu) -> tuple[ir.Body, list[Choice]]:
    scheduler = _Scheduler(target)
    body = scheduler.block(body, local, _Context())
    return reduce_conditions(body), scheduler.choices


class _Scheduler:
    def __init__(self, target: Cpu) -> None:
        self._target = target
        self.choices: list[Choice] = []

    def block(self, body: ir.Body, local: Set[Buffer], context: _Context) -> ir.Body:
        if not context.may_thread:  # otherwise a product's own rows and columns may yet become tasks
            body = with_matmuls(body, local)
        shared = {buffer for s in body for buffer in s.writes if buffer not in local}
        body = as_loops(body, local, context.is_outermost, context.keeps_loops)
        result: ir.Body = []
        for s, own in ir.with_locals(body, ir.written(body) - shared):
            if isinstance(s, ir.Loop) and s.independent:
                result += self._nest(s, own, context)
            elif isinstance(s, ir.Reduce) and _has_few_long_sums(s):
                (nest,) = ir.in_loops(s.axes, [s.replace(axes=[])], independent=True)
                assert isinstance(nest, ir.Loop)
                result += self._nest(nest, own, dataclasses.replace(context, may_tile=False))
            elif isinstance(s, ir.Region):
                result.append(s.replace(body=self.block(s.body, own, context)))
            else:
                result.append(s)
        return result

    def _nest(self, outermost: ir.Loop, local: Set[Buffer], context: _Context) -> ir.Body:
        with located(outermost.location):
            option = self._choose(Nest(outermost, local, self._target), context)
        self.choices.append(choice := option.choice)
        local = ir.written(option.body) - (outermost.writes - local)
        if choice.lanes:
            body = self._around_lanes(option.body, local)
        else:
            # If there are few tasks, the threads that are left over help inside them.
            may_thread = context.may_thread and nest_trips(option.loops) < 2 * self._target.cores and not choice.tiles
            may_tile = context.may_tile and not choice.tiles
            inside = _Context(is_outermost=False, may_thread=may_thread, may_tile=may_tile, keeps_loops=option.streams)
            body = self.block(option.body, local, inside)
        loops = [(variable, count) for variable, count in option.loops if count != Index(1)]
        return _on_threads(loops, body, outermost.location) if choice.threads else ir.in_loops(loops, body)

    def _choose(self, nest: Nest, context: _Context) -> Option:
        timed: list[tuple[float, Option]] = []
        for option in nest.options(context.may_tile):
            tasks = nest_trips(option.loops)
            timed.append((tasks * option.cycles, option))
            if context.may_thread and tasks > 1 and self._target.cores > 1:
                threaded = dataclasses.replace(option, choice=dataclasses.replace(option.choice, threads=True))
                timed.append((tuning.WAKING + math.ceil(tasks / self._target.cores) * option.cycles, threaded))
        options = {option.choice: option for _, option in sorted(timed, key=lambda pair: pair[0])}
        return options[chooser.get()(list(options))]

    def _around_lanes(self, body: ir.Body, local: Set[Buffer], known: Divergence | None = None) -> ir.Body:
        """A statement that is the same in every lane takes lanes of its own."""
        result: ir.Body = []
        for s, own in ir.with_locals(body, local):
            if isinstance(s, ir.Loop) and s.variable.lane:
                result.append(s.replace(body=self._around_lanes(s.body, own, Divergence(s.body, s.variable, own))))
            elif isinstance(s, ir.Region):
                result.append(s.replace(body=self._around_lanes(s.body, own, known)))
            elif known and s.all_axes and known.is_common(s) and not is_short(s, in_lanes=True):
                result += self.block([s], own, _Context(is_outermost=False, may_thread=False, may_tile=False))
            else:
                result.append(s)
        return result


def _has_few_long_sums(s: ir.Reduce) -> bool:
    """Then a vector with idle lanes, one sum to each of the others, may beat folding a vector for each sum."""
    are_few = bool(s.axes) and all(2 < extent.most <= tuning.SHORT_AXIS for _, extent in s.axes)
    return are_few and not is_short(s, in_lanes=False)


def _on_threads(loops: list[ir.Axis], body: ir.Body, location: Location | None) -> ir.Body:
    count = next((k for k in range(1, len(loops)) if nest_trips(loops[:k]) >= tuning.ENOUGH_TASKS), len(loops))
    shared, body = loops[:count], ir.in_loops(loops[count:], body)
    if len(shared) == 1:
        return [ir.Loop(*shared[0], body, independent=True, threaded=True)]
    total = expr.const(1, expr.INT64)
    for _, extent in shared:
        total = apply("mul", total, extent.expr())
    rest = task = expr.counter(Index.of(total).most)
    lets: ir.Body = []
    for variable, extent in reversed(shared):
        lets.append(ir.Let(variable, apply("rem", rest, extent.expr()), location=location))
        rest = apply("div", rest, extent.expr())
    return [ir.Loop(task, Index.of(total), [*lets, *body], independent=True, threaded=True)]

"""Makes a loop of each independent axis, around as many statements as keep to it."""

import functools
from collections.abc import Callable, Set

from .. import ir, tuning
from ..analysis.axis_groups import AxisGroup, AxisGroups
from ..analysis.cost import work
from ..ir import MATH, Access, Buffer, Index, Rewriter, expr
from .coalescing import coalesce


def as_loops(body: ir.Body, local: Set[Buffer], is_outermost: bool, keeps_loops: bool = False) -> ir.Body:
    """For this body's statements, but not inside their own loops. Each new loop starts as deep a nest as it can."""
    given = {s for s in body if isinstance(s, ir.Loop) and s.independent}
    kept = {s for s in body if keeps_loops and isinstance(s, ir.Loop) and not s.independent}
    groups, made = AxisGroups(body), set[ir.Statement](kept)
    for group in _by_promise(groups):
        if group.extent.most > tuning.SHORT_AXIS or is_outermost or _has_much_math(group):
            body = _with_loops(body, local, groups, group, made, is_outermost)
    nests = (made - kept) | given
    return [_deepened(s, own) if isinstance(s, ir.Loop) and s in nests else s for s, own in ir.with_locals(body, local)]


def _has_much_math(group: AxisGroup) -> bool:
    """Whether even a short axis is worth a vector, with the other lanes idle."""
    calls = sum(s.points * sum(x.op in MATH for x in s.nodes) for s in group.statements)
    return group.extent.most > 2 and calls >= tuning.MUCH_MATH


def _by_promise(groups: AxisGroups) -> list[AxisGroup]:
    """Those that take in the most statements first, and among equals the outermost axis."""

    def rank(group: AxisGroup) -> tuple[int, int]:
        places = ([v for v, _ in s.all_axes].index(groups.variable_of(group, s)) for s in group.statements)  # type: ignore[arg-type]
        return -len(group.statements), min(places)

    return sorted(groups.all, key=rank)


def _is_member(s: ir.Statement, group: AxisGroup) -> bool:
    return not group.variables.keys().isdisjoint(s.defines)


def _with_loops(
    body: ir.Body, local: Set[Buffer], groups: AxisGroups, group: AxisGroup, made: set[ir.Statement], is_outermost: bool
) -> ir.Body:
    start = 0
    while members := [k for k in range(start, len(body)) if body[k] not in made and _is_member(body[k], group)]:
        run = _longest_run(body, functools.partial(_Run, body, local, groups, group), members, start, made)
        if run is None or not run.is_worth_a_loop(is_outermost):
            start = members[0] + 1 if run is None else run.end
            continue
        made.add(loop := run.loop(run.inside))
        body = [*body[: run.start], *run.before, loop, *body[run.end :]]
        start = run.start + len(run.before) + 1
    return body


class _Run:
    """The statements `body[start:end]`, or as many of them as keep to the group.

    Those that stay `before` the loop are the same for every place, and need nothing from `inside` it.
    """

    def __init__(
        self, body: ir.Body, local: Set[Buffer], groups: AxisGroups, group: AxisGroup, start: int, end: int
    ) -> None:
        self.group, self.start, self.end = group, start, start
        self.before: ir.Body = []
        self.inside: ir.Body = []
        self._separation = groups.separation(group)
        of_members = {buffer for s in body[start:end] if _is_member(s, group) for buffer in s.writes}
        touched, written, defined = set[Buffer](), set[Buffer](), set[expr.Expr]()
        for s in body[start:end]:
            if isinstance(s, ir.Break) or ir.has_call([s]):
                break
            is_apart = s.reads.isdisjoint(written) and s.writes.isdisjoint(touched) and s.variables.isdisjoint(defined)
            if is_apart and not _is_member(s, group) and s.writes.isdisjoint(of_members):
                self.before.append(s)
            elif not any(map(ir.is_opaque, ir.nested([s]))) and self._separation.try_add(s):
                self.inside.append(s)
                touched |= s.buffers
                written |= s.writes
                defined |= s.defines
            else:
                break
            self.end += 1
        others = [*body[:start], *self.before, *body[self.end :]]
        self._local = {buffer for buffer in written if buffer in local}.difference(*(s.buffers for s in others))
        # What every place would compute for itself must not be seen from outside.
        escaping = {*(self._separation.common - self._local), *(defined & group.extent.variables)}
        escaping.update(*(s.variables & defined for s in body[self.end :]))
        self.offender = next((s for s in self.inside if not escaping.isdisjoint(s.writes | s.defines)), None)

    @property
    def has_members(self) -> bool:
        return any(_is_member(s, self.group) for s in self.inside)

    def repeats_little(self, statements: ir.Body, sharing: int = 1) -> bool:
        """Whether each place can afford to run them, though some are the same for all places."""

        common = work(statements, lambda s: not _is_member(s, self.group))
        own = (work(statements) - common) / max(self.group.extent.most, 1)
        return common / sharing <= tuning.FREE_REPEATED_WORK + tuning.REPEATED_WORK * own

    def is_worth_a_loop(self, is_outermost: bool) -> bool:
        if all(isinstance(s, ir.Loop) and s.independent for s in self.inside):  # they will take it in themselves
            return False
        if self.group.extent.most <= tuning.SHORT_AXIS and not _has_much_math(self.group):  # only threads can gain
            return any(isinstance(s, ir.Loop) for s in self.inside) and work(self.inside) > tuning.WORK_FOR_THREADS
        return self.repeats_little(self.inside, tuning.EXPECTED_LANES if is_outermost else 1)

    def loop(self, statements: ir.Body) -> ir.Loop:
        variable = expr.counter(self.group.extent.most)
        shrunk = {}
        for buffer in expr.in_order(self._separation.divided & self._local):
            k = self._separation.stripes[buffer][0].dimension
            shrunk[buffer] = buffer.reshaped((*buffer.shape[:k], *buffer.shape[k + 1 :])), k

        def move(access: Access) -> Access:
            if access.buffer not in shrunk:
                return access
            buffer, k = shrunk[access.buffer]
            return Access(buffer, (*access.point[:k], *access.point[k + 1 :]))

        rewriter = Rewriter(dict.fromkeys(self.group.variables, Index(0, {variable: 1})), move)
        return ir.Loop(variable, self.group.extent, rewriter.body(statements), independent=True)


def _longest_run(
    body: ir.Body, make: Callable[[int, int], _Run], members: list[int], earliest: int, made: Set[ir.Statement]
) -> _Run | None:
    """One that starts with the first member, or with what sets up that member's loops."""
    start, end = members[0], members[-1] + 1
    end = next((k for k in range(start, end) if body[k] in made), end)
    carried = {buffer for k in members if k < end and isinstance(body[k], ir.Region) for buffer in body[k].writes}
    for k in reversed(range(earliest, start) if carried else ()):
        if body[k] in made or isinstance(body[k], ir.Break):
            break
        if not body[k].writes.isdisjoint(carried):
            start = k
    while start <= members[0] < end:
        run = make(start, end)
        if run.offender is None and run.has_members:
            return run
        obstacle = run.end if run.offender is None else body.index(run.offender)
        if obstacle < members[0]:
            start = obstacle + 1
        elif obstacle < end:
            end = obstacle
        else:
            break
    return None


def _deepened(outer: ir.Loop, local: Set[Buffer]) -> ir.Loop:
    """With the axes that all of its body keeps to as loops directly inside it."""
    nest = [outer]
    while True:
        body = nest[-1].body
        inner = body[0] if len(body) == 1 else None
        if isinstance(inner, ir.Loop) and inner.independent:
            nest = coalesce([*nest, inner], local)
        elif deeper := _one_deeper(nest, local):
            nest = deeper
        else:
            break
        local = set(local) | (nest[-1].writes - outer.buffers)
    result = nest[-1]
    for loop in reversed(nest[:-1]):
        result = loop.replace(body=[result])
    return result


def _one_deeper(nest: list[ir.Loop], local: Set[Buffer]) -> list[ir.Loop] | None:
    body = nest[-1].body
    groups = AxisGroups(body)
    lets = {s.variable for s in body if isinstance(s, ir.Let)}
    for group in _by_promise(groups)[: tuning.NEST_TRIALS]:
        run = _Run(body, local, groups, group, 0, len(body))
        if run.end < len(body) or run.offender or not run.has_members or not run.repeats_little(body):
            continue
        if not group.extent.variables.isdisjoint(lets) or not all(s.writes <= local for s in run.before):
            continue
        if group.extent.bounds[0] < 1 and ir.has_check(run.before):
            continue  # a loop without trips would skip the check, which may be the very one that explains why
        inner = run.loop(body)
        deeper = coalesce([*nest, inner], set(local) | (inner.writes - nest[-1].buffers))
        if group.extent.most > tuning.SHORT_AXIS or len(deeper) == len(nest):
            return deeper
    return None

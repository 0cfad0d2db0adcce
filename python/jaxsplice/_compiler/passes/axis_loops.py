"""Makes an independent loop of each axis group, around as many statements as keep to their own elements along it.

An *axis group* is a set of axes, of different statements, that index the same dimensions of buffers: `j` and `k` below.
This fuses statements, and a temporary that only the loop uses loses the loop's dimension. It also gives the schedule
the loops that it spreads over lanes and threads. This is `x - x.max(1, keepdims=True)`. Before:

    reduce max over i < 64 for j < 4096
      tmp[j] <- in[j, i]
    map k < 4096, l < 64
      out[k, l] <- sub(in[k, l], tmp[k])

After, with the variables named afresh:

    each i < 4096
      reduce max over j < 64
        tmp[] <- in[i, j]
      map k < 64
        out[i, k] <- sub(in[i, k], tmp[])

A *member* of a group is a statement that has one of the group's axes, at any depth. For each group in turn, the pass
looks for *runs*: consecutive statements, members or not, that can share one loop. Each new loop is then deepened into a
nest, by the groups that its whole body keeps to.

A run ends wherever one trip would need another's elements, and at a Break, which would leave the wrong loop. It also
ends at a Call, a Matmul or an atomic store, whose accesses do not show all that they touch. A Call takes whole arrays,
so it cannot be cut into trips. But if lowering has made a loop of calls over the group, the run takes in that loop's
body, so a call for each element of a batch does not break up the batch's loop.

A run without loops inside it ends once it reads very many arrays. Two large statements that have nothing to do with
each other do not share a loop that would take one of them down its columns.

A run gets no loop if its trips would repeat too much common work. A short axis is left to be unrolled, unless it has so
many calls of functions such as `exp` that even a partly filled vector pays, or so much work that threads do.
"""

import functools
from collections.abc import Callable, Set

from .. import ir, tuning
from ..analysis.axis_groups import AxisGroup, AxisGroups, axes_with_loops_of_calls, is_loop_of_calls
from ..analysis.cost import work
from ..ir import Access, Buffer, Index, Rewriter, expr
from .coalescing import coalesce


def make_axis_loops(body: ir.Body, local: Set[Buffer], is_outermost: bool, keeps_loops: bool = False) -> ir.Body:
    """Return the body with nests of independent loops around its statements. It does not enter loops or branches.

    `is_outermost` says that no nest is around the body. With `keeps_loops`, the body's sequential loops stay outside
    the new ones, as a tile that streams through memory needs. An independent loop that is there already is deepened
    like a new one.
    """
    given = {s for s in body if isinstance(s, ir.Loop) and s.independent}
    kept = {s for s in body if keeps_loops and isinstance(s, ir.Loop) and not s.independent}
    groups = AxisGroups(body, axes_with_loops_of_calls(body))
    shared = ir.written(body) - local
    finished = set[ir.Statement](kept)
    for group in _best_first(groups):
        if group.extent.most > tuning.SHORT_AXIS or is_outermost or _has_much_math(group):
            body = _with_loops_over(body, local, groups, group, finished, is_outermost)
    nests = (finished - kept) | given
    return [
        _deepened(s, private) if isinstance(s, ir.Loop) and s in nests else s
        for s, private in ir.with_locals(body, ir.written(body) - shared)  # A buffer that has shrunk is a new one.
    ]


def _has_much_math(group: AxisGroup) -> bool:
    """Return whether even a short axis is worth a vector, with the other lanes idle."""
    calls = sum(s.points * sum(x.op in tuning.MATH_INSTRUCTIONS for x in s.nodes) for s in group.statements)
    return group.extent.most >= tuning.MIN_AXIS_FOR_LANES and calls >= tuning.MUCH_MATH


def _best_first(groups: AxisGroups) -> list[AxisGroup]:
    """Return the groups, with those of the most statements first, and among equals those of the outermost axes."""

    def rank(group: AxisGroup) -> tuple[int, int]:
        positions = ([v for v, _ in groups.axes_of(s)].index(groups.variable_of(group, s)) for s in group.statements)  # type: ignore[arg-type]
        return -len(group.statements), min(positions)

    return sorted(groups.all, key=rank)


def _private_to_loops_of_calls(body: ir.Body, local: Set[Buffer]) -> set[Buffer]:
    """Return the buffers of which each trip of a loop of calls has its own copy."""
    private = set[Buffer]()
    for s, inner_local in ir.with_locals(body, local):
        if is_loop_of_calls(s):
            private |= inner_local
        elif isinstance(s, ir.Region):
            private |= _private_to_loops_of_calls(s.body, inner_local)
    return private


def _run_crosswise(a: ir.Statement, b: ir.Statement, group: AxisGroup) -> bool:
    """Return whether the group runs along the rows of one large Map's result, and down the columns of the other's."""
    are_large = all(
        isinstance(s, ir.Map) and len(s.axes) > 1 and s.points >= tuning.CROSSWISE_POINTS and group.has_member(s)
        for s in (a, b)
    )
    return are_large and (a.all_axes[-1][0] in group.variables) != (b.all_axes[-1][0] in group.variables)


def _with_loops_over(
    body: ir.Body,
    local: Set[Buffer],
    groups: AxisGroups,
    group: AxisGroup,
    finished: set[ir.Statement],
    is_outermost: bool,
) -> ir.Body:
    """Return the body with a loop over one group around each run that is worth it.

    No run takes in a `finished` statement, and each new loop is added to that set.
    """
    start = 0
    while members := [k for k in range(start, len(body)) if body[k] not in finished and group.has_member(body[k])]:
        run = _longest_run(body, functools.partial(_Run, body, local, groups, group), members, start, finished)
        if run is None:
            start = members[0] + 1
        elif run.is_worth_a_loop(is_outermost):
            loop = run.loop(run.inside)
            finished.add(loop)
            body = [*body[: run.start], *run.before, loop, *body[run.end :]]
            start = run.start + len(run.before) + 1
        else:
            start = run.end
    return body


class _Run:
    """The statements `body[start:end]`, or as many of the first of them as can share a loop over the group.

    Each goes `inside` the loop, or stays `before` it if it is the same for every trip and needs nothing from inside.
    `leak` is the first statement inside whose result is needed outside, though each trip would compute a copy of its
    own. A run that has a leak cannot become a loop.
    """

    def __init__(
        self, body: ir.Body, local: Set[Buffer], groups: AxisGroups, group: AxisGroup, start: int, end: int
    ) -> None:
        self.group = group
        self.start = self.end = start
        self.before: ir.Body = []
        self.inside: ir.Body = []
        has_calls = any(isinstance(s, ir.Call) for s in group.statements)
        self._separation = groups.separation(group, exempt=_private_to_loops_of_calls(body, local) if has_calls else ())
        member_writes = {buffer for s in body[start:end] if group.has_member(s) for buffer in s.writes}
        has_loop = any(isinstance(s, ir.Region) for s in body[start:end])
        # These sets describe the statements that are inside so far.
        touched, written, defined = set[Buffer](), set[Buffer](), set[expr.Expr]()
        for s in body[start:end]:
            opaque = [x for x in s.opaque if not (isinstance(x, ir.Call) and x in group.statements)]
            if isinstance(s, ir.Break) or ir.has_call(opaque):
                break
            if not has_loop and len(touched) - len(written) > tuning.MAX_LOOP_INPUTS:
                break
            is_unrelated = s.reads.isdisjoint(written) and s.writes.isdisjoint(touched)
            if is_unrelated and any(_run_crosswise(s, other, group) for other in self.inside[-1:]):
                break
            can_hoist = is_unrelated and s.variables.isdisjoint(defined)
            if can_hoist and not group.has_member(s) and s.writes.isdisjoint(member_writes):
                self.before.append(s)
            elif not opaque and self._separation.try_add(s):
                self.inside.append(s)
                touched |= s.buffers
                written |= s.writes
                defined |= s.defines
            else:
                break
            self.end += 1
        outside = [*body[:start], *self.before, *body[self.end :]]
        self._private = {buffer for buffer in written if buffer in local}.difference(*(s.buffers for s in outside))
        # Every trip computes its own copy of the common buffers and of the variables, so neither can leave the loop.
        buffers_needed = self._separation.common - self._private
        variables_needed = group.extent.variables.union(*(s.variables for s in body[self.end :]))
        self.leak = next((s for s in self.inside if s.writes & buffers_needed or s.defines & variables_needed), None)

    @property
    def has_members(self) -> bool:
        return any(self.group.has_member(s) for s in self.inside)

    def repeats_little(self, statements: ir.Body, sharing: float = 1) -> bool:
        """Return whether each trip can afford the statements' common work, if `sharing` lanes do it once for all."""
        common = work(statements, lambda s: not self.group.has_member(s))
        per_trip = (work(statements) - common) / max(self.group.extent.most, 1)
        return common / sharing <= tuning.FREE_REPEATED_WORK + tuning.REPEATED_WORK * per_trip

    def is_worth_a_loop(self, is_outermost: bool) -> bool:
        if all(isinstance(s, ir.Loop) and s.independent for s in self.inside):
            return False  # Those loops will take in the axis themselves, when they are deepened.
        if self.group.extent.most <= tuning.SHORT_AXIS and not _has_much_math(self.group):
            # The axis is too short for vectors, so only threads can gain from a loop.
            has_steps = any(isinstance(s, ir.Loop) and not s.independent for s in self.inside)
            return has_steps and work(self.inside) > tuning.WORK_FOR_THREADS
        return self.repeats_little(self.inside, tuning.EXPECTED_LANES if is_outermost else 1)

    def loop(self, statements: ir.Body) -> ir.Loop:
        """Return a loop over the group around the statements. Buffers that only it uses lose the group's dimension."""
        variable = expr.counter(self.group.extent.most)
        shrunk = {}
        for buffer in expr.sorted_buffers(self._separation.divided & self._private):
            k = self._separation.stripes[buffer][0].dimension  # an axis group's stripes are one element wide
            shrunk[buffer] = buffer.reshaped((*buffer.shape[:k], *buffer.shape[k + 1 :])), k

        def move(access: Access) -> Access:
            if access.buffer not in shrunk:
                return access
            buffer, k = shrunk[access.buffer]
            return Access(buffer, (*access.point[:k], *access.point[k + 1 :]))

        rewriter = Rewriter(dict.fromkeys(self.group.variables, Index(0, {variable: 1})), move)
        return ir.Loop(variable, self.group.extent, rewriter.body(statements), independent=True)


def _longest_run(
    body: ir.Body, make_run: Callable[[int, int], _Run], members: list[int], earliest: int, finished: Set[ir.Statement]
) -> _Run | None:
    """Return the longest run without a leak that holds the first member, or None.

    `members` are positions in the body. The run may start before the first, though not before `earliest`.
    """
    start, end = members[0], members[-1] + 1
    end = next((k for k in range(start, end) if body[k] in finished), end)
    # The statements that set up what a member's loop carries belong in the run, so that the carry can shrink too.
    carried = {buffer for k in members if k < end and isinstance(body[k], ir.Region) for buffer in body[k].writes}
    for k in reversed(range(earliest, start) if carried else ()):
        if body[k] in finished or isinstance(body[k], ir.Break):
            break
        if not body[k].writes.isdisjoint(carried):
            start = k
    # Each failure cuts the range at the obstacle, and keeps the side that has the first member.
    while start <= members[0] < end:
        run = make_run(start, end)
        if run.leak is None and run.has_members:
            return run
        obstacle = run.end if run.leak is None else body.index(run.leak)
        if obstacle < members[0]:
            start = obstacle + 1
        elif obstacle < end:
            end = obstacle
        else:
            break
    return None


def _deepened(outer: ir.Loop, local: Set[Buffer]) -> ir.Loop:
    """Return a loop with further loops directly inside it, for the axes that all of its body keeps to."""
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
        # A buffer that has lost a dimension is a new one, which only this nest uses.
        local = set(local) | (nest[-1].writes - outer.buffers)
    result = nest[-1]
    for loop in reversed(nest[:-1]):
        result = loop.replace(body=[result])
    return result


def _one_deeper(nest: list[ir.Loop], local: Set[Buffer]) -> list[ir.Loop] | None:
    """Return the nest with one more axis of its innermost body as a loop, or None if no axis will do."""
    body = nest[-1].body
    groups = AxisGroups(body, axes_with_loops_of_calls(body))
    lets = {s.variable for s in body if isinstance(s, ir.Let)}
    for group in _best_first(groups)[: tuning.NEST_TRIALS]:
        run = _Run(body, local, groups, group, 0, len(body))
        if run.end < len(body) or run.leak or not run.has_members or not run.repeats_little(body):
            continue
        # The lanes can do without a short axis, so that is not worth repeating even a little.
        if group.extent.most <= tuning.SHORT_AXIS and not run.repeats_little(body, 1 / tuning.EXPECTED_LANES):
            continue
        if not group.extent.variables.isdisjoint(lets) or not all(s.writes <= local for s in run.before):
            continue
        if any(not s.reads.isdisjoint(ir.written(run.inside)) for s in run.before):
            continue  # Each trip repeats those statements, which would then read what other trips have written.
        if group.extent.bounds[0] < 1 and ir.has_check(run.before):
            continue  # A loop without trips would skip the check, which may be what reports the bad length.
        inner = run.loop(body)  # even `run.before` goes inside, because a nest has nothing between its loops
        deeper = coalesce([*nest, inner], set(local) | (inner.writes - nest[-1].buffers))
        # A short axis is worth taking only if it has joined a loop that was there.
        if group.extent.most > tuning.SHORT_AXIS or len(deeper) == len(nest):
            return deeper
    return None

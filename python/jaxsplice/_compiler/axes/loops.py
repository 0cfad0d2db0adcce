"""Makes a loop of each independent axis, around as many statements as keep to it."""

from collections.abc import Sequence, Set

from .. import ir
from ..ir import expr
from ..ir.algebra import MATH
from ..ir.expr import Access, Buffer, Index
from ..ir.rewrite import Rewriter
from ..simplifying.scalars import SHORT_AXIS
from .families import Families, Family
from .nests import coalesce

UNKNOWN_TRIPS = 30  # assumed of a loop whose count depends on the data
# Work that is the same for every place may be repeated for each, if it is at most this many times a place's own.
_REPEATED_WORK = 4
_MUCH_MATH = 12  # calls of long functions
_LANES = 16  # that can be expected to share such work, in an outermost loop


def work(body: Sequence[ir.Statement]) -> float:
    """Operations on single elements, roughly."""
    total = 0.0
    for s in body:
        if isinstance(s, ir.Region):
            total += work(s.body) * (trips(s) if isinstance(s, ir.Loop) else 1)
        else:
            total += len(s.nodes) * s.points
    return total


def trips(loop: ir.Loop) -> int:
    """A guess, if only the data can tell."""
    return UNKNOWN_TRIPS if loop.count is None or loop.count.most >= 2**31 - 1 else loop.count.most


def has_product(body: Sequence[ir.Statement]) -> bool:
    """Whether it multiplies matrices, at least once a loop around it has been made an axis again."""
    sums = (s for s in ir.leaves(body) if isinstance(s, ir.Reduce) and s.op == "add")
    return any(s.store.value.op.endswith("mul") and all(x.op == "load" for x in s.store.value.args) for s in sums)


def as_loops(body: ir.Body, local: Set[Buffer], is_outermost: bool, keeps_loops: bool = False) -> ir.Body:
    """For this body's statements, but not inside their own loops. Each new loop starts as deep a nest as it can."""
    given = {s for s in body if isinstance(s, ir.Loop) and s.independent}
    kept = {s for s in body if keeps_loops and isinstance(s, ir.Loop) and not s.independent}
    families, made = Families(body), set[ir.Statement](kept)
    for family in _by_promise(families):
        if family.extent.most > SHORT_AXIS or is_outermost or _has_much_math(family):
            body = _with_loops(body, local, families, family, made, is_outermost)
    nests = (made - kept) | given
    return [_deepened(s, own) if isinstance(s, ir.Loop) and s in nests else s for s, own in ir.with_locals(body, local)]


def _has_much_math(family: Family) -> bool:
    """Whether even a short axis is worth a vector, with the other lanes idle."""
    calls = sum(s.points * sum(x.op in MATH for x in s.nodes) for s in family.statements)
    return family.extent.most > 2 and calls >= _MUCH_MATH


def _by_promise(families: Families) -> list[Family]:
    """Those that take in the most statements first, and among equals the outermost axis."""

    def rank(family: Family) -> tuple[int, int]:
        places = ([v for v, _ in s.all_axes].index(family.variable_of(s)) for s in family.statements)  # type: ignore[arg-type]
        return -len(family.statements), min(places)

    return sorted(families.all, key=rank)


def _is_member(s: ir.Statement, family: Family) -> bool:
    return not family.variables.keys().isdisjoint(s.defines)


def _with_loops(
    body: ir.Body, local: Set[Buffer], families: Families, family: Family, made: set[ir.Statement], is_outermost: bool
) -> ir.Body:
    start = 0
    while members := [k for k in range(start, len(body)) if body[k] not in made and _is_member(body[k], family)]:
        run = _longest_run(body, local, families, family, members, start, made)
        if run is None or not run.is_worth_a_loop(is_outermost):
            start = members[0] + 1 if run is None else run.end
            continue
        made.add(loop := run.loop(run.inside))
        body = [*body[: run.start], *run.before, loop, *body[run.end :]]
        start = run.start + len(run.before) + 1
    return body


class _Run:
    """The statements `body[start:end]`, or as many of them as keep to the family.

    Those that stay `before` the loop are the same for every place, and need nothing from `inside` it.
    """

    def __init__(
        self, body: ir.Body, local: Set[Buffer], families: Families, family: Family, start: int, end: int
    ) -> None:
        self.family, self.start, self.end = family, start, start
        self.before: ir.Body = []
        self.inside: ir.Body = []
        self._separation = families.separation(family)
        of_members = {buffer for s in body[start:end] if _is_member(s, family) for buffer in s.writes}
        touched, written, defined = set[Buffer](), set[Buffer](), set[expr.Expr]()
        for s in body[start:end]:
            if isinstance(s, ir.Break) or ir.has_call([s]):
                break
            is_apart = s.reads.isdisjoint(written) and s.writes.isdisjoint(touched) and s.variables.isdisjoint(defined)
            if is_apart and not _is_member(s, family) and s.writes.isdisjoint(of_members):
                self.before.append(s)
            elif self._separation.try_add(s):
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
        escaping = {*(self._separation.common - self._local), *(defined & family.extent.variables)}
        escaping.update(*(s.variables & defined for s in body[self.end :]))
        self.offender = next((s for s in self.inside if not escaping.isdisjoint(s.writes | s.defines)), None)

    @property
    def has_members(self) -> bool:
        return any(_is_member(s, self.family) for s in self.inside)

    def repeats_little(self, statements: ir.Body, sharing: int = 1) -> bool:
        """Whether each place can afford to run them, though some are the same for all places."""

        def common_work(body: ir.Body) -> float:
            regions = (s for s in body if isinstance(s, ir.Region))
            inner = sum(common_work(s.body) * (trips(s) if isinstance(s, ir.Loop) else 1) for s in regions)
            return inner + work([s for s in body if not isinstance(s, ir.Region) and not _is_member(s, self.family)])

        common = common_work(statements)
        return common / sharing <= 64 + _REPEATED_WORK * (work(statements) - common) / max(self.family.extent.most, 1)

    def is_worth_a_loop(self, is_outermost: bool) -> bool:
        if all(isinstance(s, ir.Loop) and s.independent for s in self.inside):  # they will take it in themselves
            return False
        if self.family.extent.most <= SHORT_AXIS and not _has_much_math(self.family):  # only for the sake of threads
            return any(isinstance(s, ir.Loop) for s in self.inside) and work(self.inside) > 1e6
        return self.repeats_little(self.inside, _LANES if is_outermost else 1)

    def loop(self, statements: ir.Body) -> ir.Loop:
        variable = expr.counter(self.family.extent.most)
        shrunk = {}
        for buffer in expr.in_order(self._separation.divided & self._local):
            k = self._separation.placement(buffer).dimension
            shrunk[buffer] = buffer.reshaped((*buffer.shape[:k], *buffer.shape[k + 1 :])), k

        def move(access: Access) -> Access:
            if access.buffer not in shrunk:
                return access
            buffer, k = shrunk[access.buffer]
            return Access(buffer, (*access.point[:k], *access.point[k + 1 :]))

        rewriter = Rewriter(dict.fromkeys(self.family.variables, Index(0, {variable: 1})), move)
        return ir.Loop(variable, self.family.extent, rewriter.body(statements), independent=True)


def _longest_run(
    body: ir.Body,
    local: Set[Buffer],
    families: Families,
    family: Family,
    members: list[int],
    earliest: int,
    made: Set[ir.Statement],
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
        run = _Run(body, local, families, family, start, end)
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
    families = Families(body)
    lets = {s.variable for s in body if isinstance(s, ir.Let)}
    for family in _by_promise(families)[:4]:
        run = _Run(body, local, families, family, 0, len(body))
        if run.end < len(body) or run.offender or not run.has_members or not run.repeats_little(body):
            continue
        if not family.extent.variables.isdisjoint(lets) or not all(s.writes <= local for s in run.before):
            continue
        if family.extent.bounds[0] < 1 and ir.has_check(run.before):
            continue  # a loop without trips would skip the check, which may be the very one that explains why
        inner = run.loop(body)
        deeper = coalesce([*nest, inner], set(local) | (inner.writes - nest[-1].buffers))
        if family.extent.most > SHORT_AXIS or len(deeper) == len(nest):
            return deeper
    return None

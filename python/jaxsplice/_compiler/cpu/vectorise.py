"""Gives each trip of a loop over lanes its lane. Where the trips part ways, all go on under a mask."""

from collections.abc import Collection, Set
from dataclasses import dataclass

from .. import ir, tuning
from ..analysis.divergence import Divergence
from ..ir import BOOL, TRUE, Access, Buffer, Expr, Index, Rewriter, all_of, apply, compare, expr, negated
from ..target import Cpu
from . import reductions
from .matmuls import as_matmul


def vectorise(body: ir.Body, local: Set[Buffer], target: Cpu) -> ir.Body:
    locals_of = dict(ir.with_locals(body, local))

    def rewrite(s: ir.Statement) -> ir.Body:
        if isinstance(s, ir.Loop) and s.variable.lane:
            return _Lanes(s, locals_of[s], target).body
        if isinstance(s, ir.Region):
            return [s.replace(body=vectorise(s.body, locals_of[s], target))]
        if not isinstance(s, ir.Reduce):
            return ir.as_plain_loops(s)
        loops = as_matmul(s) or reductions.across_lanes(s, target) or reductions.in_order(s, tuning.SCALAR_PARTIAL_SUMS)
        return vectorise(loops, locals_of[s], target)

    return ir.transform(body, rewrite)


@dataclass(frozen=True)
class _Mask:
    """Which lanes are running, and the local buffers in which the others' elements must stay as they are."""

    running: Expr = TRUE
    guarded: Collection[Buffer] = ()


class _Lanes:
    """What differs between the lanes becomes a vector: a variable directly, and a buffer by a last axis."""

    def __init__(self, loop: ir.Loop, local: Set[Buffer], target: Cpu) -> None:
        assert loop.count is not None
        self._lane, self._target, self._local = loop.variable, target, local
        self._place, self._count = Index(0, {loop.variable: 1}), loop.variable.data.count
        self._known = Divergence(loop.body, loop.variable, local)
        self._wide: dict[Buffer, Buffer] = {}
        self._vectors: dict[Expr, Expr] = {}
        self._rewriters: dict[Expr, Rewriter] = {}
        self._exists = compare("lt", self._place, loop.count)
        self.body = self._block(loop.body, _Mask(self._exists))

    def _move(self, access: Access) -> Access:
        buffer = access.buffer
        if buffer not in self._known.varying:
            return access
        if buffer not in self._wide:
            self._wide[buffer] = buffer.reshaped((*buffer.shape, self._count))
        return Access(self._wide[buffer], (*access.point, self._place))

    def _may_stray(self, access: Access, own_mask: Expr | None) -> bool:
        """Whether a lane that is not running, and so has passed no check, might touch what it must not."""
        return self._known.differs([*access.offset.terms, own_mask])

    def _rewriter(self, mask: _Mask) -> Rewriter:
        def replace(old: Expr, new: Expr) -> Expr:
            if old.op == new.op == "load" and self._may_stray(old.data, expr.mask_of(old)):
                return expr.load(new.data.buffer, new.data.point, all_of([mask.running, expr.mask_of(new)]))
            return new

        if mask.running not in self._rewriters:
            self._rewriters[mask.running] = Rewriter(self._vectors, self._move, replace)
        return self._rewriters[mask.running]

    def _block(self, body: ir.Body, mask: _Mask) -> ir.Body:
        return ir.transform(body, lambda s: self._statement(s, mask))

    def _statement(self, s: ir.Statement, mask: _Mask) -> ir.Body:
        rewriter = self._rewriter(mask)
        if isinstance(s, ir.Loop) and s.variable.lane:  # what is the same in all of our lanes
            return vectorise([s], self._known.own(s), self._target)
        if isinstance(s, ir.Loop):
            return self._loop(s, mask)
        if isinstance(s, ir.If):
            return self._branch(s, mask)
        if isinstance(s, ir.Call):
            return self._call(s, mask)
        if self._known.is_common(s):
            return vectorise([s], set(), self._target)
        if isinstance(s, ir.Reduce):
            return self._reduction(s, mask)
        if isinstance(s, ir.Map):
            return ir.in_loops(s.axes, [ir.Map([], [self._store(store, mask) for store in s.stores])])
        if isinstance(s, ir.Let):
            self._vectors[s.variable] = expr.var(s.variable.dtype, s.variable.bounds, self._lane)
            return [ir.Let(self._vectors[s.variable], rewriter.expr(s.value))]
        if isinstance(s, ir.Check):
            fails = all_of([mask.running, negated(rewriter.expr(s.condition))])
            numbers = [self._of_first(fails, rewriter.expr(x)) for x in s.numbers]
            return [s.replace(condition=negated(_any(fails)), numbers=numbers)]
        assert isinstance(s, ir.Break)
        flag: expr.Access = mask.running.data
        narrowed = ir.Store(*flag, all_of([mask.running, rewriter.expr(s.condition)]))
        return [ir.Map([], [narrowed]), ir.Break(_any(mask.running))]

    def _of_first(self, chosen: Expr, number: Expr) -> Expr:
        """Its value in the first of some lanes."""
        if number.lane is None:
            return number
        first = expr.across("min", apply("select", chosen, self._lane, expr.const(self._count, expr.INT32)))
        return expr.across("add", apply("select", apply("eq", self._lane, first), number, expr.const(0, number.dtype)))

    def _store(self, store: ir.Store, mask: _Mask) -> ir.Store:
        new = self._rewriter(mask).store(store)
        is_private = store.buffer in self._known.varying
        if not is_private and store.buffer in self._local:
            return new
        if not is_private or self._may_stray(store.targets[0], store.mask) or store.mask:
            running = all_of([mask.running, new.mask])
            return ir.Store(new.buffer, new.point, new.value, None if running is TRUE else running)
        if store.buffer in mask.guarded:
            kept = apply("select", mask.running, new.value, expr.load(new.buffer, new.point))
            return ir.Store(new.buffer, new.point, kept)
        return new

    def _branch(self, s: ir.If, mask: _Mask) -> ir.Body:
        condition = self._rewriter(mask).expr(s.condition)
        if not self._known.splits(s):
            return [ir.If(condition, self._block(s.body, mask))]
        running = expr.var(BOOL, lane=self._lane)
        body = self._block(s.body, _Mask(running, self._known.escaping(s)))
        return [ir.Let(running, all_of([mask.running, condition])), ir.If(_any(running), body)]

    def _loop(self, s: ir.Loop, mask: _Mask) -> ir.Body:
        """The lanes leave together, as soon as none of them is running."""
        if not self._known.splits(s):
            return [ir.Loop(s.variable, s.count, self._block(s.body, mask))]
        flags = Buffer("running", BOOL, (self._count,))
        inner = _Mask(expr.load(flags, (self._place,)), self._known.escaping(s))
        start = ir.assign(flags, mask.running, (self._place,))
        if s.count is None or not self._known.differs(s.count.terms):
            return [start, ir.Loop(s.variable, s.count, self._block(s.body, inner))]
        is_due = expr.node("lt", BOOL, (s.variable, s.count.expr()))  # which the variable's bounds must not decide
        return [start, ir.Loop(s.variable, Index(s.count.most), self._block([ir.Break(is_due), *s.body], inner))]

    def _call(self, s: ir.Call, mask: _Mask) -> ir.Body:
        """For one running lane after another, on copies of its elements."""
        lane, flags = expr.counter(self._count), Buffer("running", BOOL, (self._count,))
        before: ir.Body = []
        after: ir.Body = []
        arguments = []
        for argument in s.arguments:
            if argument.buffer in self._known.varying:
                wide, own = self._move(argument.corner).buffer, argument.buffer.reshaped(argument.buffer.shape)
                axes, point = ir.new_axes(own.shape)
                place = (*point, Index(0, {lane: 1}))
                if argument.is_read:
                    before += ir.in_loops(axes, [ir.assign(own, expr.load(wide, place), point)])
                if argument.is_written:
                    after += ir.in_loops(axes, [ir.assign(wide, expr.load(own, point), place)])
                argument = argument._replace(buffer=own)
            arguments.append(argument)
        body = [*before, s.replace(arguments=arguments), *after]
        if mask.running is TRUE:
            return [ir.Loop(lane, Index(self._count), body)]
        chosen = ir.Loop(lane, Index(self._count), [ir.If(expr.load(flags, (Index(0, {lane: 1}),)), body)])
        return [ir.assign(flags, mask.running, (self._place,)), chosen]

    def _reduction(self, s: ir.Reduce, mask: _Mask) -> ir.Body:
        if s.store.buffer not in mask.guarded and s.store.buffer in self._known.varying:
            (widened,) = self._rewriter(mask).statement(s)
            if calls := as_matmul(widened.replace(axes=[*s.axes, (self._lane, Index(self._count))])):
                return calls
        body = reductions.in_order(s, max(tuning.PARTIAL_SUMS * self._lane.data.width // self._count, 1))
        sums = ir.written(body) - s.writes
        self._known.varying.update(sums)
        return self._block(body, mask)


def _any(condition: Expr) -> Expr:
    return expr.across("bit_or", condition)

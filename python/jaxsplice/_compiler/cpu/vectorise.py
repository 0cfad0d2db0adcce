"""Turns each loop over lanes into operations on vectors, and the axes that are left into plain loops.

A value that differs between the lanes becomes a vector, and a temporary that differs gets a last axis for the lanes.
Where the lanes part ways, they all go on, under a mask that says which of them are *running*. A branch is entered if
any lane takes it, and a loop goes on until no lane is running. This is `while x > 1: x *= 0.5` under `vmap`. Before:

    lanes lane < 8
      let v = in[lane]
      tmp[] <- v
      loop
        let v1 = tmp[]
        break unless lt(1.0, v1)
        tmp[] <- mul(v1, 0.5)
      out[lane] <- tmp[]

After:

    let v = in[lane]
    tmp[lane] <- v
    running[lane] <- True
    loop
      let v1 = tmp[lane]
      running[lane] <- bit_and(running[lane], lt(1.0, v1))
      break unless across_bit_or(running[lane])
      tmp[lane] <- select(running[lane], mul(v1, 0.5), tmp[lane])
    out[lane] <- tmp[lane]

No loop binds `lane` any more: it stands for the vector 0, 1, 2 and so on, and whatever uses it is a vector.

What is the same in all lanes stays scalar, and a branch or a loop on which they agree gets no mask. Code is only ever
reached if some lane is running. Little is masked, because a lane that is not running may compute any rubbish:

    arithmetic                                  is never masked
    a load                                      is masked if its address differs between the lanes
    a store to a result, or at such an address  is masked
    a store to a temporary of each lane's own   keeps the other lanes' old elements if they read them later
    a check                                     fails only for a running lane
    a call                                      is made for one running lane after another, as it may have effects
"""

from collections.abc import Collection, Set
from dataclasses import dataclass

from .. import ir, tuning
from ..analysis.divergence import Divergence
from ..ir import BOOL, INT32, TRUE, Access, Buffer, Expr, Index, Rewriter, all_of, apply, compare, expr, negated
from ..target import Cpu
from . import reductions
from .matmuls import as_matmul


def vectorise(body: ir.Body, local: Set[Buffer], target: Cpu) -> ir.Body:
    """Return a scheduled body in its final form, which has vectors and masks, and no axes or reductions."""
    locals_of = dict(ir.with_locals(body, local))

    def rewrite(s: ir.Statement) -> ir.Body:
        if isinstance(s, ir.Loop) and s.variable.lane:
            return _LaneLoop(s, locals_of[s], target).body
        if isinstance(s, ir.Region):
            return [s.replace(body=vectorise(s.body, locals_of[s], target))]
        if not isinstance(s, ir.Reduce):
            return ir.as_plain_loops(s)
        loops = as_matmul(s) or reductions.across_lanes(s, target) or reductions.in_order(s, tuning.SCALAR_PARTIAL_SUMS)
        return vectorise(loops, locals_of[s], target)

    return ir.transform(body, rewrite)


@dataclass(frozen=True)
class _Mask:
    """Says which lanes are `running`. In the `guarded` buffers, the elements of the other lanes must not change."""

    running: Expr = TRUE
    guarded: Collection[Buffer] = ()


class _LaneLoop:
    """Rewrites one loop over lanes. `body` is the vector code that takes the loop's place."""

    def __init__(self, loop: ir.Loop, local: Set[Buffer], target: Cpu) -> None:
        assert loop.count is not None
        self._lane, self._target, self._local = loop.variable, target, local
        self._count = loop.variable.data.count
        self._place = Index(0, {loop.variable: 1})
        self._divergence = Divergence(loop.body, loop.variable, local)
        self._widened: dict[Buffer, Buffer] = {}  # each varying temporary, with its axis for the lanes
        self._vectors: dict[Expr, Expr] = {}  # each varying variable, as a vector
        self._rewriters: dict[Expr, Rewriter] = {}  # one for each mask, since a Rewriter remembers its results
        has_a_trip = compare("lt", self._place, loop.count)  # false in the lanes that the last vector has to spare
        self.body = self._body(loop.body, _Mask(has_a_trip))

    def _move(self, access: Access) -> Access:
        """Return an access to each lane's own element, if the buffer is a temporary that differs between the lanes."""
        buffer = access.buffer
        if buffer not in self._divergence.varying:
            return access
        if buffer not in self._widened:
            self._widened[buffer] = buffer.reshaped((*buffer.shape, self._count))
        return Access(self._widened[buffer], (*access.point, self._place))

    def _may_stray(self, access: Access, own_mask: Expr | None) -> bool:
        """Return whether a lane that is not running, and so has passed no check, might touch what it must not."""
        return self._divergence.differs([*access.offset.terms, own_mask])

    def _rewriter(self, mask: _Mask) -> Rewriter:
        """Return a Rewriter that makes vectors of expressions, and puts the mask on each load that may stray."""

        def with_mask(old: Expr, new: Expr) -> Expr:
            if old.op == new.op == "load" and self._may_stray(old.data, expr.mask_of(old)):
                return expr.load(new.data.buffer, new.data.point, all_of([mask.running, expr.mask_of(new)]))
            return new

        if mask.running not in self._rewriters:
            self._rewriters[mask.running] = Rewriter(self._vectors, self._move, with_mask)
        return self._rewriters[mask.running]

    def _body(self, body: ir.Body, mask: _Mask) -> ir.Body:
        return ir.transform(body, lambda s: self._statement(s, mask))

    def _statement(self, s: ir.Statement, mask: _Mask) -> ir.Body:
        if isinstance(s, ir.Loop) and s.variable.lane:
            # The scheduler gives inner lanes only to work that is the same in all outer lanes, so it needs no mask.
            return vectorise([s], self._divergence.local_to(s), self._target)
        if isinstance(s, ir.Loop):
            return self._loop(s, mask)
        if isinstance(s, ir.If):
            return self._branch(s, mask)
        if isinstance(s, ir.Call):
            return self._call(s, mask)
        if self._divergence.is_uniform(s):
            return vectorise([s], set(), self._target)
        if isinstance(s, ir.Reduce):
            return self._reduction(s, mask)
        if isinstance(s, ir.Map):
            return ir.in_loops(s.axes, [ir.Map([], [self._store(store, mask) for store in s.stores])])
        if isinstance(s, ir.Let):
            self._vectors[s.variable] = expr.var(s.variable.dtype, s.variable.bounds, self._lane)
            return [ir.Let(self._vectors[s.variable], self._rewriter(mask).expr(s.value))]
        if isinstance(s, ir.Check):
            return self._check(s, mask)
        assert isinstance(s, ir.Break)
        return self._break(s, mask)

    def _break(self, s: ir.Break, mask: _Mask) -> ir.Body:
        """Stop the lanes that leave the loop here, and leave it if those were the last."""
        flags: Access = mask.running.data  # a Break stands directly in its loop, whose mask is a load of flags
        still_running = all_of([mask.running, self._rewriter(mask).expr(s.condition)])
        return [ir.Map([], [ir.Store(*flags, still_running)]), ir.Break(_in_any_lane(mask.running))]

    def _check(self, s: ir.Check, mask: _Mask) -> ir.Body:
        """Fail if any running lane fails, and report the numbers of the first such lane."""
        rewriter = self._rewriter(mask)
        fails = all_of([mask.running, negated(rewriter.expr(s.condition))])
        numbers = [self._in_first_lane(fails, rewriter.expr(x)) for x in s.numbers]
        return [s.replace(condition=negated(_in_any_lane(fails)), numbers=numbers)]

    def _in_first_lane(self, chosen: Expr, number: Expr) -> Expr:
        """Return, as a scalar, the value of `number` in the first lane in which `chosen` holds."""
        if number.lane is None:
            return number
        first = expr.across("min", apply("select", chosen, self._lane, expr.const(self._count, INT32)))
        return expr.across("add", apply("select", apply("eq", self._lane, first), number, expr.const(0, number.dtype)))

    def _store(self, store: ir.Store, mask: _Mask) -> ir.Store:
        """Return the store for all lanes, in the cheapest form that lets no stopped lane do harm."""
        new = self._rewriter(mask).store(store)
        is_per_lane = store.buffer in self._divergence.varying
        if not is_per_lane and store.buffer in self._local:  # all lanes store the same value in the same place
            return new
        if not is_per_lane or self._may_stray(store.targets[0], store.mask) or store.mask:
            running = all_of([mask.running, new.mask])
            return ir.Store(new.buffer, new.point, new.value, None if running is TRUE else running)
        if store.buffer in mask.guarded:  # a select, unlike a masked store, lets the temporary stay in registers
            kept = apply("select", mask.running, new.value, expr.load(new.buffer, new.point))
            return ir.Store(new.buffer, new.point, kept)
        return new

    def _branch(self, s: ir.If, mask: _Mask) -> ir.Body:
        """Enter the branch if any lane takes it, with only those lanes running."""
        condition = self._rewriter(mask).expr(s.condition)
        if not self._divergence.diverges_at(s):
            return [ir.If(condition, self._body(s.body, mask))]
        running = expr.var(BOOL, lane=self._lane)
        body = self._body(s.body, _Mask(running, self._divergence.escaping(s)))
        return [ir.Let(running, all_of([mask.running, condition])), ir.If(_in_any_lane(running), body)]

    def _loop(self, s: ir.Loop, mask: _Mask) -> ir.Body:
        """Keep a flag for each lane that is still in the loop. The lanes leave together, once no flag is set."""
        if not self._divergence.diverges_at(s):
            return [ir.Loop(s.variable, s.count, self._body(s.body, mask))]
        flags = Buffer("running", BOOL, (self._count,))
        inner = _Mask(expr.load(flags, (self._place,)), self._divergence.escaping(s))
        start = ir.assign(flags, mask.running, (self._place,))
        if s.count is None or not self._divergence.differs(s.count.terms):
            return [start, ir.Loop(s.variable, s.count, self._body(s.body, inner))]
        # The lanes' counts differ, so each breaks at its own. `compare` would take the variable to be below its count.
        goes_on = expr.node("lt", BOOL, (s.variable, s.count.expr()))
        return [start, ir.Loop(s.variable, Index(s.count.most), self._body([ir.Break(goes_on), *s.body], inner))]

    def _call(self, s: ir.Call, mask: _Mask) -> ir.Body:
        """Make the call for one running lane after another, on dense copies of that lane's elements."""
        counter = expr.counter(self._count)
        lane = Index(0, {counter: 1})
        flags = Buffer("running", BOOL, (self._count,))
        copy_in: ir.Body = []
        copy_out: ir.Body = []
        arguments = []
        for argument in s.arguments:
            if argument.buffer in self._divergence.varying:
                widened = self._move(argument.corner).buffer
                dense = argument.buffer.reshaped(argument.buffer.shape)  # a new buffer
                axes, point = ir.new_axes(dense.shape)
                if argument.is_read:
                    copy_in += ir.in_loops(axes, [ir.assign(dense, expr.load(widened, (*point, lane)), point)])
                if argument.is_written:
                    copy_out += ir.in_loops(axes, [ir.assign(widened, expr.load(dense, point), (*point, lane))])
                argument = argument._replace(buffer=dense)
            arguments.append(argument)
        body = [*copy_in, s.replace(arguments=arguments), *copy_out]
        if mask.running is TRUE:
            return [ir.Loop(counter, Index(self._count), body)]
        calls = ir.Loop(counter, Index(self._count), [ir.If(expr.load(flags, (lane,)), body)])
        return [ir.assign(flags, mask.running, (self._place,)), calls]

    def _reduction(self, s: ir.Reduce, mask: _Mask) -> ir.Body:
        """Compute a reduction in each lane: as a matrix product whose columns are the lanes, or else by loops."""
        # The micro-kernels know no masks, so they must be free to overwrite the elements of every lane.
        if s.store.buffer not in mask.guarded and s.store.buffer in self._divergence.varying:
            (widened,) = self._rewriter(mask).statement(s)
            if calls := as_matmul(widened.replace(axes=[*s.axes, (self._lane, Index(self._count))])):
                return calls
        registers_per_value = self._count // self._lane.data.width
        cells = int(self._target.registers * tuning.BLOCK_SHARE) // registers_per_value
        body = reductions.in_blocks(s, cells) or reductions.in_order(
            s, max(tuning.PARTIAL_SUMS // registers_per_value, 1)
        )
        partial_results = ir.written(body) - s.writes
        self._divergence.varying.update(partial_results)  # these are newer than the analysis
        return self._body(body, mask)


def _in_any_lane(condition: Expr) -> Expr:
    return expr.across("bit_or", condition)

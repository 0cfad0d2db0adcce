"""Cuts a whole program along a batch, into equal *parts* that devices can run without hearing from each other.

The batch is an axis group whose trips keep to their own elements, except that statements may sum over it. Each part
then computes one *term* of such a sum, and XLA adds the terms. This is `(x * arange(400)).sum()`. Before:

    reduce add over i < 400
      tmp[] <- mul(in[i], float32(int32(i)))
    out[] <- tmp[]

After, for one of four devices, where `in` has 100 elements and `part` is the part's number:

    let v = part[]
    reduce add over i < 100
      tmp[] <- mul(in[i], float32((v*100 + i)))

The last statement has moved to a tail, which runs once the sum is whole; see tails.py. What cannot move there, such as
the total that a loop keeps, is computed on each part's term if it is linear in the sums.

An axis is refused if one trip along it needs another's elements, if a sum over it is needed on the batch again, as in
`x - x.sum()`, or if a term would have to go through anything that is not linear.
"""

import contextlib
import enum
import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

import numpy as np

from .. import ir, tuning
from ..analysis.axis_groups import AxisGroup, AxisGroups
from ..analysis.cost import work
from ..analysis.independence import Stripe
from ..ir import INT32, UNROUNDED, Access, Buffer, Expr, Index, Program, Rewriter, apply, compare, expr
from .tails import split_tail


class Whole(enum.Enum):
    """How an array that is not cut relates to the arrays that the parts have in its place."""

    SAME = enum.auto()  # every part has the whole array
    SUM = enum.auto()  # the array is the sum of the parts' arrays


@dataclass(frozen=True)
class Parts:
    """A program that has been cut. `program` runs one of `count` parts of `head`, and then `tail` runs once.

    The last input of `program` is the number of its part.
    """

    program: Program
    count: int
    shares: dict[Buffer, int | Whole]  # for each array of the head, the axis that is cut, or how it is whole
    head: Program
    tail: Program | None


class _CannotCutError(Exception):
    """One part of the batch would need what another part has."""


def cut_into_parts(program: Program, devices: int, sharded_axes: Sequence[tuple[Buffer, int]]) -> Parts | None:
    """Return the program cut along the axis that divides the most work, or None if no axis can be cut.

    Only the `sharded_axes` are tried, each a buffer and a dimension. If none is known, those of the inputs are tried.
    """
    guesses = [(buffer, axis) for buffer in reversed(program.read) for axis in range(len(buffer.shape))]
    guesses.sort(key=lambda guess: guess[1] > 0)  # Leading axes are the likeliest batches, so they come first.
    divisible = [(x, axis) for x, axis in sharded_axes or guesses if math.gcd(x.shape[axis], devices) > 1]
    groups = _batch_groups(program.body)
    candidates = dict.fromkeys(groups.along(buffer, axis) for buffer, axis in divisible if buffer.size)
    best, best_work = None, 0
    for group in list(filter(None, candidates))[: tuning.SHARDING_TRIALS]:
        with contextlib.suppress(_CannotCutError):
            batch = _Batch(program, groups, group)
            parts = batch.cut(math.gcd(batch.size, devices))
            if batch.divided_work > best_work:
                best, best_work = parts, batch.divided_work
    return best


def _batch_groups(body: ir.Body) -> AxisGroups:
    """Return the groups that may be a batch. They include axes that are summed over, and independent loops."""
    axes = {s: list(s.all_axes) for s in ir.nested(body)}
    for loop in axes:
        if isinstance(loop, ir.Loop) and loop.independent and loop.count:
            for s in ir.nested(loop.body):
                axes[s].append((loop.variable, loop.count))
    return AxisGroups(body, axes.__getitem__, whole_only=True)


def _is_surely_finite(x: Expr) -> bool:
    return x.dtype.kind in "iu" or (x.op == "const" and bool(np.isfinite(x.value)))


class _Batch:
    """One axis group, taken as the batch of a program. `axes` has the dimension along which each buffer is cut.

    The constructor and `cut` raise _CannotCutError if the group will not do.
    """

    def __init__(self, program: Program, groups: AxisGroups, group: AxisGroup) -> None:
        self._program = program
        self._statements = list(ir.nested(program.body))
        self.size = group.extent.constant
        self._variables = set(group.variables)
        used = expr.sorted_buffers({buffer for s in program.body for buffer in s.buffers})
        cut = [(x, k) for x in used for k in range(len(x.shape)) if groups.along(x, k) is group]
        self.axes = dict(cut)
        if len(cut) > len(self.axes):  # Some buffer has the batch along two dimensions.
            raise _CannotCutError
        uncut = set(self._uncut_buffers(program.body, program.temporaries(program.body)))
        separation = groups.separation(group, watched=self.axes, exempt=uncut)
        is_apart = all(map(separation.try_add, program.body)) and separation.divided <= self.axes.keys()
        if not is_apart or any(Stripe(k) not in separation.stripes[x] for x, k in cut):
            raise _CannotCutError
        self._sums: set[Buffer | Expr] = set()  # the buffers and variables of which each part holds only a term
        self._part_input = Buffer("part", INT32, (), fixed=True)
        self._part = expr.var(INT32)

    @property
    def divided_work(self) -> int:
        return work([s for s in self._statements if not isinstance(s, ir.If) and self._batch_variable(s)])

    def _batch_variable(self, s: ir.Statement) -> Expr | None:
        variables = [s.variable] if isinstance(s, ir.Loop) else [v for v, _ in s.all_axes]
        return next((v for v in variables if v in self._variables), None)

    def _uncut_buffers(self, body: ir.Body, local: Set[Buffer]) -> Iterator[Buffer]:
        """Yield the buffers that the batch may write without cutting them: its sums, and those private to a trip."""
        for s, private in ir.with_locals(body, local):
            if isinstance(s, ir.Region):
                yield from private if self._batch_variable(s) else self._uncut_buffers(s.body, private)
            elif self._is_summing(s):
                yield from s.writes

    def cut(self, count: int) -> Parts:
        tail = None
        if any(map(self._is_summing, self._statements)):
            self._program, tail = split_tail(self._program, self._is_on_batch)
            self._statements = list(ir.nested(self._program.body))
        self._find_sums()
        length = self.size // count
        self._part = expr.var(INT32, (0, count - 1))
        shrunk = {
            buffer: buffer.reshaped([length if k == axis else size for k, size in enumerate(buffer.shape)])
            for buffer, axis in self.axes.items()
        }
        # A variable of the batch becomes `first + counter`, and an index into a cut buffer loses `first` again.
        first = Index(0, {self._part: length})
        counters = {variable: expr.counter(length) for variable in self._variables}

        def move(access: Access) -> Access:
            if access.buffer not in shrunk:
                return access
            point = (index - first if k == self.axes[access.buffer] else index for k, index in enumerate(access.point))
            return Access(shrunk[access.buffer], tuple(point))

        rewriter = Rewriter({variable: first + Index(0, {new: 1}) for variable, new in counters.items()}, move)
        number = ir.Let(self._part, expr.load(self._part_input), location=self._statements[0].location)
        body = [number, *rewriter.body(self._for_one_part(self._program.body, counters, length))]
        read = [shrunk.get(x, x) for x in self._program.read]
        written = [shrunk.get(x, x) for x in self._program.written]
        shares = {
            buffer: self.axes.get(buffer, Whole.SUM if buffer in self._sums else Whole.SAME)
            for buffer in (*self._program.read, *self._program.written)
        }
        part = Program(self._program.name, body, [*read, self._part_input], written)
        return Parts(part, count, shares, self._program, tail)

    def _is_on_batch(self, s: ir.Statement) -> bool:
        return not (self._variables.isdisjoint(s.defines) and s.buffers.isdisjoint(self.axes))

    def _is_summing(self, s: ir.Statement) -> bool:
        return isinstance(s, ir.Reduce) and s.op == "add" and any(v in self._variables for v, _ in s.inner)

    def _uses_sum(self, x: Expr) -> bool:
        return not (self._sums.isdisjoint(x.reads) and self._sums.isdisjoint(x.variables))

    def _find_sums(self) -> None:
        """Fill `_sums` with the sums over the batch, and with everything that is computed from them."""
        self._sums.update(buffer for s in self._statements if self._is_summing(s) for buffer in s.writes)
        previous_count = 0
        while previous_count < len(self._sums):
            previous_count = len(self._sums)
            for s in self._statements:
                self._sums.update(self._sums_made_by(s))
        if not self._sums.isdisjoint(self.axes):
            raise _CannotCutError

    def _sums_made_by(self, s: ir.Statement) -> Iterator[Buffer | Expr]:
        """Yield the buffers or the variable into which a statement puts a value that is computed from a sum."""
        if isinstance(s, ir.Let):
            if self._uses_sum(s.value):
                yield s.variable
            return
        # A term may only be stored or summed further, off the batch. It is of no use as an index or a condition.
        values = [store.value for store in s.own_stores if isinstance(s, ir.Map | ir.Reduce)]
        may_hold_terms = not self._batch_variable(s) and getattr(s, "op", "add") == "add"
        if any(self._uses_sum(x) and not (may_hold_terms and x in values) for x in s.roots):
            raise _CannotCutError
        yield from (store.buffer for store in s.own_stores if self._uses_sum(store.value))

    def _term(self, x: Expr) -> Expr:
        """Return this part's term of a value that is linear in the sums. All that is no sum goes to the first part.

        A term may be far larger than its sum, or be zero. So it must not be rounded to a shorter float, or be scaled by
        a float that might be infinite.
        """
        if not self._uses_sum(x):
            rounded = apply("mul", *x.args) if x.op == UNROUNDED else x
            return apply("select", compare("eq", Index.of(self._part), 0), rounded, expr.const(0, x.dtype))
        with_sums = [self._uses_sum(arg) for arg in x.args]
        if x.op in ("load", "var") and not any(with_sums):
            return x
        if x.op in ("add", "sub", "neg"):
            return apply(x.op, *map(self._term, x.args))
        if x.op == "select" and not with_sums[0]:
            return apply("select", x.args[0], *map(self._term, x.args[1:]))
        if x.op == "convert" and x.dtype.kind == "f" and np.can_cast(x.args[0].dtype, x.dtype) and not x.args[0].bounds:
            return expr.convert(self._term(x.args[0]), x.dtype)
        if x.op in ("mul", UNROUNDED) and any(_is_surely_finite(arg) and not self._uses_sum(arg) for arg in x.args):
            return apply(x.op, *(self._term(arg) if self._uses_sum(arg) else arg for arg in x.args))
        raise _CannotCutError

    def _with_terms(self, s: ir.Statement) -> ir.Statement:
        """Return a statement that computes only this part's term of each value that is computed from a sum."""
        if isinstance(s, ir.Let):
            return s.replace(value=self._term(s.value)) if s.variable in self._sums else s
        if self._sums.isdisjoint(s.writes) or self._is_summing(s):
            return s
        if not isinstance(s, ir.Map) and getattr(s, "op", None) != "add":
            raise _CannotCutError
        stores = [
            ir.Store(x.buffer, x.point, self._term(x.value), x.mask) if x.buffer in self._sums else x
            for x in s.own_stores
        ]
        return s.replace(stores=stores) if isinstance(s, ir.Map) else s.replace(store=stores[0])

    def _for_one_part(self, body: ir.Body, counters: dict[Expr, Expr], length: int) -> ir.Body:
        """Return the body with terms in place of sums, and with a counter of this length for each axis of the batch."""

        def new_axes(axes: Sequence[ir.Axis]) -> list[ir.Axis]:
            return [(counters[v], Index(length)) if v in counters else (v, extent) for v, extent in axes]

        def rewrite(s: ir.Statement) -> ir.Body:
            if isinstance(s, ir.Loop) and s.count:
                ((variable, count),) = new_axes([(s.variable, s.count)])
                s = s.replace(variable=variable, count=count)
            if isinstance(s, ir.Region):
                return [s.replace(body=ir.transform(s.body, rewrite))]
            changes = {name: new_axes(getattr(s, name)) for name in ("axes", "inner") if hasattr(s, name)}
            return [self._with_terms(s).replace(**changes)]

        return ir.transform(body, rewrite)

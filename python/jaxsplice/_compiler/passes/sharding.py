"""Cuts a whole program along a batch, into equal parts that devices can run without hearing from each other."""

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
from ..ir import UNROUNDED, Access, Buffer, Expr, Index, Program, Rewriter, apply, compare, expr
from .tails import split_tail


class Whole(enum.Enum):
    """How an array that is not cut relates to those of the parts."""

    SAME = enum.auto()
    SUM = enum.auto()


@dataclass(frozen=True)
class Parts:
    """`program` runs one of `count` parts of `head`, and reads that part's number last. Then `tail` runs once."""

    program: Program
    count: int
    shares: dict[Buffer, int | Whole]  # of each array of the head: the axis that is cut, if any is
    head: Program
    tail: Program | None


class _MixedError(Exception):
    """One place of the batch needs another."""


def in_parts(program: Program, devices: int, known: Sequence[tuple[Buffer, int]]) -> Parts | None:
    """Along an axis that is `known` to be sharded. Or else along the one that runs through the most work."""
    guesses = [(buffer, axis) for buffer in reversed(program.read) for axis in range(len(buffer.shape))]
    guesses.sort(key=lambda guess: guess[1] > 0)
    seeds = [(buffer, axis) for buffer, axis in known or guesses if math.gcd(buffer.shape[axis], devices) > 1]
    groups = _batch_groups(program.body)
    candidates = dict.fromkeys(groups.along(buffer, axis) for buffer, axis in seeds if buffer.size)
    best, most = None, 0
    for group in list(filter(None, candidates))[: tuning.SHARDING_TRIALS]:
        with contextlib.suppress(_MixedError):
            batch = _Batch(program, groups, group)
            parts = batch.cut(math.gcd(batch.size, devices))
            if batch.divided_work > most:
                best, most = parts, batch.divided_work
    return best


def _batch_groups(body: ir.Body) -> AxisGroups:
    """A batch may also run along an axis that a statement sums over, or along an independent loop around it."""
    axes = {s: list(s.all_axes) for s in ir.nested(body)}
    for loop in axes:
        if isinstance(loop, ir.Loop) and loop.independent and loop.count:
            for s in ir.nested(loop.body):
                axes[s].append((loop.variable, loop.count))
    return AxisGroups(body, axes.__getitem__, whole_only=True)


def _is_finite(x: Expr) -> bool:
    """Whether that is certain."""
    return x.dtype.kind in "iu" or (x.op == "const" and bool(np.isfinite(x.value)))


class _Batch:
    """One group of axes, as the batch of a program. `axes` has the dimension along which each buffer is cut."""

    def __init__(self, program: Program, groups: AxisGroups, group: AxisGroup) -> None:
        self._program, self._statements = program, list(ir.nested(program.body))
        self.size, self._variables = group.extent.constant, set(group.variables)
        used = expr.in_order({buffer for s in program.body for buffer in s.buffers})
        cut = [(x, k) for x in used for k in range(len(x.shape)) if groups.along(x, k) is group]
        self.axes = dict(cut)
        uncut = set(self._uncut(program.body, program.temporaries(program.body)))
        separation = groups.separation(group, watched=self.axes, exempt=uncut)
        is_apart = all(map(separation.try_add, program.body)) and separation.divided <= self.axes.keys()
        if not is_apart or len(cut) > len(self.axes) or any(Stripe(k) not in separation.stripes[x] for x, k in cut):
            raise _MixedError
        self._sums: set[Buffer | Expr] = set()  # of which each part holds a term
        self._number = Buffer("part", expr.INT32, (), fixed=True)
        self._place = expr.var(expr.INT32)

    @property
    def divided_work(self) -> int:
        return work([s for s in self._statements if not isinstance(s, ir.If) and self._variable_of(s)])

    def _variable_of(self, s: ir.Statement) -> Expr | None:
        own = [s.variable] if isinstance(s, ir.Loop) else [v for v, _ in s.all_axes]
        return next((v for v in own if v in self._variables), None)

    def _uncut(self, body: ir.Body, local: Set[Buffer]) -> Iterator[Buffer]:
        """Yield the buffers that the batch may write without cutting them: its sums, and each trip's own."""
        for s, own in ir.with_locals(body, local):
            if isinstance(s, ir.Region):
                yield from own if self._variable_of(s) else self._uncut(s.body, own)
            elif self._is_summing(s):
                yield from s.writes

    def cut(self, count: int) -> Parts:
        tail = None
        if any(map(self._is_summing, self._statements)):
            self._program, tail = split_tail(self._program, self._is_on_batch)
            self._statements = list(ir.nested(self._program.body))
        self._find_sums()
        length = self.size // count
        self._place = expr.var(expr.INT32, (0, count - 1))
        shrunk = {
            buffer: buffer.reshaped([length if k == axis else size for k, size in enumerate(buffer.shape)])
            for buffer, axis in self.axes.items()
        }
        first = Index(0, {self._place: length})
        counters = {variable: expr.counter(length) for variable in self._variables}

        def move(access: Access) -> Access:
            if access.buffer not in shrunk:
                return access
            point = (index - first if k == self.axes[access.buffer] else index for k, index in enumerate(access.point))
            return Access(shrunk[access.buffer], tuple(point))

        rewriter = Rewriter({variable: first + Index(0, {own: 1}) for variable, own in counters.items()}, move)
        number = ir.Let(self._place, expr.load(self._number), location=self._statements[0].location)
        body = [number, *self._shortened(self._program.body, rewriter, counters)]
        read, written = ([shrunk.get(x, x) for x in side] for side in (self._program.read, self._program.written))
        shares = {
            buffer: self.axes.get(buffer, Whole.SUM if buffer in self._sums else Whole.SAME)
            for buffer in (*self._program.read, *self._program.written)
        }
        part = Program(self._program.name, body, [*read, self._number], written)
        return Parts(part, count, shares, self._program, tail)

    def _is_on_batch(self, s: ir.Statement) -> bool:
        return not (self._variables.isdisjoint(s.defines) and s.buffers.isdisjoint(self.axes))

    def _is_summing(self, s: ir.Statement) -> bool:
        return isinstance(s, ir.Reduce) and s.op == "add" and any(v in self._variables for v, _ in s.inner)

    def _has_sum(self, x: Expr) -> bool:
        return not (self._sums.isdisjoint(x.reads) and self._sums.isdisjoint(x.variables))

    def _find_sums(self) -> None:
        self._sums.update(buffer for s in self._statements if self._is_summing(s) for buffer in s.writes)
        found = 0
        while found < len(self._sums):
            found = len(self._sums)
            for s in self._statements:
                self._sums.update(self._reached(s))
        if not self._sums.isdisjoint(self.axes):
            raise _MixedError

    def _reached(self, s: ir.Statement) -> Iterator[Buffer | Expr]:
        if isinstance(s, ir.Let):
            yield from [s.variable] if self._has_sum(s.value) else []
            return
        values = [store.value for store in s.own_stores if isinstance(s, ir.Map | ir.Reduce)]
        is_plain = not self._variable_of(s) and getattr(s, "op", "add") == "add"
        if any(self._has_sum(x) and not (is_plain and x in values) for x in s.roots):
            raise _MixedError
        yield from (store.buffer for store in s.own_stores if self._has_sum(store.value))

    def _term(self, x: Expr) -> Expr:
        """This part's term of a value that is linear in the sums. The first part's has all that is not a sum.

        A term may be far larger than its sum, or be zero. So it must not be rounded to a shorter float, or be scaled by
        a float that might be infinite.
        """
        if not self._has_sum(x):
            rounded = apply("mul", *x.args) if x.op == UNROUNDED else x
            return apply("select", compare("eq", Index.of(self._place), 0), rounded, expr.const(0, x.dtype))
        moving = [self._has_sum(arg) for arg in x.args]
        if x.op in ("load", "var") and not any(moving):
            return x
        if x.op in ("add", "sub", "neg"):
            return apply(x.op, *map(self._term, x.args))
        if x.op == "select" and not moving[0]:
            return apply("select", x.args[0], *map(self._term, x.args[1:]))
        if x.op == "convert" and x.dtype.kind == "f" and np.can_cast(x.args[0].dtype, x.dtype) and not x.args[0].bounds:
            return expr.convert(self._term(x.args[0]), x.dtype)
        if x.op in ("mul", UNROUNDED) and any(_is_finite(arg) and not self._has_sum(arg) for arg in x.args):
            return apply(x.op, *(self._term(arg) if self._has_sum(arg) else arg for arg in x.args))
        raise _MixedError

    def _with_terms(self, s: ir.Statement) -> ir.Statement:
        if isinstance(s, ir.Let):
            return s.replace(value=self._term(s.value)) if s.variable in self._sums else s
        if self._sums.isdisjoint(s.writes) or self._is_summing(s):
            return s
        if not isinstance(s, ir.Map) and getattr(s, "op", None) != "add":
            raise _MixedError
        stores = [
            ir.Store(x.buffer, x.point, self._term(x.value), x.mask) if x.buffer in self._sums else x
            for x in s.own_stores
        ]
        return s.replace(stores=stores) if isinstance(s, ir.Map) else s.replace(store=stores[0])

    def _shortened(self, body: ir.Body, rewriter: Rewriter, counters: dict[Expr, Expr]) -> ir.Body:
        def axes(old: Sequence[ir.Axis]) -> list[ir.Axis]:
            length = lambda v: Index(counters[v].bounds[1] + 1)  # type: ignore[index]
            return [(counters[v], length(v)) if v in counters else (v, extent) for v, extent in old]

        def shortened(s: ir.Statement) -> ir.Body:
            if isinstance(s, ir.Loop) and s.count:
                ((variable, count),) = axes([(s.variable, s.count)])
                s = s.replace(variable=variable, count=count)
            if isinstance(s, ir.Region):
                return [s.replace(body=ir.transform(s.body, shortened))]
            changes = {name: axes(getattr(s, name)) for name in ("axes", "inner") if hasattr(s, name)}
            return [self._with_terms(s).replace(**changes)]

        return rewriter.body(ir.transform(body, shortened))

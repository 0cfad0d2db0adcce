"""Cuts a whole program along a batch, into equal parts that devices can run without hearing from each other."""

import enum
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .. import ir
from ..ir import expr
from ..ir.algebra import UNROUNDED, apply, compare
from ..ir.expr import Access, Buffer, Expr, Index
from ..ir.program import Program
from ..ir.rewrite import Rewriter
from .loops import work
from .tails import split_tail

_MAX_TRIALS = 24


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
    best, most, seen, trials = None, 0.0, set[tuple[Buffer, int]](), 0
    for seed in seeds:
        if seed in seen or seed[0].size == 0 or (trials := trials + 1) > _MAX_TRIALS:
            continue
        batch = _Batch(program, *seed)
        try:
            parts = batch.cut(math.gcd(batch.size, devices))
        except _MixedError:
            parts = None
        seen.update(batch.axes.items())
        if parts and batch.divided_work > most:
            best, most = parts, batch.divided_work
    return best


def _is_finite(x: Expr) -> bool:
    """Whether that is certain."""
    return x.dtype.kind in "iu" or (x.op == "const" and bool(np.isfinite(x.value)))


class _Batch:
    """Follows one axis of one input through a program."""

    def __init__(self, program: Program, buffer: Buffer, axis: int) -> None:
        self._program, self._statements = program, list(ir.nested(program.body))
        self.size, self.axes = buffer.shape[axis], {buffer: axis}
        self._variables: set[Expr] = set()
        self._sums: set[Buffer | Expr] = set()  # of which each part holds a term
        self._number = Buffer("part", expr.INT32, (), fixed=True)
        self._place = expr.var(expr.INT32)

    @property
    def divided_work(self) -> float:
        return work([s for s in self._statements if not isinstance(s, ir.If) and self._variable_of(s)])

    def _variable_of(self, s: ir.Statement) -> Expr | None:
        own = [s.variable] if isinstance(s, ir.Loop) else [v for v, _ in s.all_axes]
        found = self._variables.intersection(own)
        if len(found) > 1:
            raise _MixedError
        return found.pop() if found else None

    def cut(self, count: int) -> Parts:
        self._spread()
        self._check(self._program.body, self._program.temporaries(self._program.body))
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
        body = [ir.Let(self._place, expr.load(self._number)), *self._shortened(self._program.body, rewriter, counters)]
        read, written = ([shrunk.get(x, x) for x in side] for side in (self._program.read, self._program.written))
        shares = {
            buffer: self.axes.get(buffer, Whole.SUM if buffer in self._sums else Whole.SAME)
            for buffer in (*self._program.read, *self._program.written)
        }
        part = Program(self._program.name, body, [*read, self._number], written)
        return Parts(part, count, shares, self._program, tail)

    def _is_on_batch(self, s: ir.Statement) -> bool:
        return not (self._variables.isdisjoint(s.defines) and s.buffers.isdisjoint(self.axes))

    def _spread(self) -> None:
        """A variable that indexes a cut axis runs along the batch, and an axis that such a variable indexes is cut."""
        free = {v for s in self._statements for v, extent in s.all_axes if extent == Index(self.size)}
        loops = (s for s in self._statements if isinstance(s, ir.Loop) and s.independent)
        free |= {loop.variable for loop in loops if loop.count == Index(self.size)}
        accesses = [access for s in self._statements for access in s.accesses if access.buffer.value is None]
        found = -1
        while found < len(self.axes) + len(self._variables):
            found = len(self.axes) + len(self._variables)
            for buffer, point in (*accesses, *reversed(accesses)):
                for axis, index in enumerate(point):
                    variable = next((v for v in index.terms if index == Index(0, {v: 1}) and v in free), None)
                    if self.axes.get(buffer) == axis:
                        if variable is None:
                            raise _MixedError
                        self._variables.add(variable)
                    elif variable in self._variables and buffer.shape[axis] == self.size:
                        if buffer in self.axes:
                            raise _MixedError
                        self.axes[buffer] = axis

    def _check(self, body: ir.Body, local: set[Buffer]) -> None:
        """What is written along the batch must be cut, unless each place has its own."""
        for s, own in ir.with_locals(body, local):
            variable = self._variable_of(s)
            if isinstance(s, ir.Region) and variable is None:
                self._check(s.body, own)
            elif isinstance(s, ir.Loop):
                is_nested = any(self._variable_of(inner) for inner in ir.nested(s.body))
                if is_nested or not s.writes - own <= self.axes.keys():
                    raise _MixedError
            elif variable and not self._is_summing(s) and not s.writes <= self.axes.keys():
                raise _MixedError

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
            return [(counters[v], length(v)) if v in counters else (v, rewriter.index(extent)) for v, extent in old]

        result: ir.Body = []
        for s in body:
            if isinstance(s, ir.If):
                result.append(ir.If(rewriter.expr(s.condition), self._shortened(s.body, rewriter, counters)))
            elif isinstance(s, ir.Loop):
                variable, count = axes([(s.variable, s.count)])[0] if s.count else (s.variable, None)
                result.append(
                    s.replace(variable=variable, count=count, body=self._shortened(s.body, rewriter, counters))
                )
            else:
                changes = {name: axes(getattr(s, name)) for name in ("axes", "inner") if hasattr(s, name)}
                result += [new.replace(**changes) for new in rewriter.statement(self._with_terms(s))]
        return result

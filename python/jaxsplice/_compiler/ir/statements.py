"""Statements. They never change, so each works out once what it reads, writes and uses."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from . import expr
from .expr import Access, Buffer, Expr, Index, Point
from .location import Location, current_location, located

Axis = tuple[Expr, Index]  # a variable, and how many values it takes


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    point: Point
    value: Expr
    mask: Expr | None = None
    # If set, the store is one atomic step, in which this variable holds the old element for `value`.
    atomic: Expr | None = None
    old_to: Access | None = None  # where an atomic store leaves the old element

    @property
    def targets(self) -> list[Access]:
        return [Access(self.buffer, self.point), *filter(None, [self.old_to])]


@dataclass(frozen=True, eq=False)
class Statement:
    """`all_axes`, `own_stores`, `roots` and `accesses` are those of the statement itself. The sets include its body."""

    location: Location | None = dataclasses.field(default_factory=current_location.get, kw_only=True)

    def __post_init__(self) -> None:
        if self.location is None and self._inside:  # a loop or a branch that a pass has put around other statements
            object.__setattr__(self, "location", self._inside[0].location)

    @property
    def locations(self) -> list[Location]:
        """Its own location, and then those of the equations whose operations were fused into it."""
        return list(filter(None, dict.fromkeys([self.location, *(x.location for x in self.nodes)])))

    @cached_property
    def all_axes(self) -> Sequence[Axis]:
        return [*getattr(self, "axes", ()), *getattr(self, "inner", ())]

    @property
    def own_stores(self) -> Sequence[Store]:
        return ()

    @property
    def _operands(self) -> Iterable[Expr]:
        return ()

    @property
    def _inside(self) -> Sequence[Statement]:
        return getattr(self, "body", ())

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @cached_property
    def roots(self) -> list[Expr]:
        found = [*self._operands, *(term for _, extent in self.all_axes for term in extent.terms)]
        for store in self.own_stores:
            found += filter(None, [store.value, store.mask, *(x for target in store.targets for x in target.terms)])
        return found

    @cached_property
    def nodes(self) -> list[Expr]:
        return list(expr.walk(self.roots))

    @cached_property
    def accesses(self) -> list[Access]:
        loads = [x.data for x in self.nodes if x.op == "load"]
        return [*loads, *(target for store in self.own_stores for target in store.targets)]

    @cached_property
    def reads(self) -> frozenset[Buffer]:
        updated = (store.buffer for store in self.own_stores if store.atomic)
        return frozenset(updated).union(*(x.reads for x in self.roots), *(s.reads for s in self._inside))

    @cached_property
    def writes(self) -> frozenset[Buffer]:
        own = (target.buffer for store in self.own_stores for target in store.targets)
        return frozenset(own).union(*(s.writes for s in self._inside))

    @cached_property
    def buffers(self) -> frozenset[Buffer]:
        return self.reads | self.writes

    @cached_property
    def defines(self) -> frozenset[Expr]:
        own = [*(v for v, _ in self.all_axes), *(store.atomic for store in self.own_stores if store.atomic)]
        if isinstance(self, Let | Loop):
            own.append(self.variable)
        return frozenset(own).union(*(s.defines for s in self._inside))

    @cached_property
    def variables(self) -> frozenset[Expr]:
        """Those that it takes from outside."""
        used = frozenset().union(*(x.variables for x in self.roots), *(s.variables for s in self._inside))
        return used - self.defines

    @property
    def points(self) -> int:
        return math.prod(max(extent.most, 0) for _, extent in self.all_axes)


Body = list[Statement]


@dataclass(frozen=True, eq=False)
class Map(Statement):
    """At each point, computes all values and then stores them. The points are independent, unless it is `ordered`."""

    axes: Sequence[Axis]
    stores: Sequence[Store]
    ordered: bool = False

    @property
    def own_stores(self) -> Sequence[Store]:
        return self.stores


@dataclass(frozen=True, eq=False)
class Reduce(Statement):
    """Folds `store.value` over `inner`, in any order, for each point of `axes`."""

    axes: Sequence[Axis]
    inner: Sequence[Axis]
    op: str
    store: Store

    @property
    def own_stores(self) -> Sequence[Store]:
        return [self.store]


@dataclass(frozen=True, eq=False)
class Let(Statement):
    variable: Expr
    value: Expr

    @property
    def _operands(self) -> Iterable[Expr]:
        return [self.value]


@dataclass(frozen=True, eq=False)
class _Test(Statement):
    condition: Expr
    axes: Sequence[Axis] = ()

    @property
    def _operands(self) -> Iterable[Expr]:
        return [self.condition]


@dataclass(frozen=True, eq=False)
class Check(_Test):
    """Fails the call, unless the condition holds at every point. The message shows the `numbers` of one that fails.

    Without a message, the program gives up instead, and its caller runs it again in another way.
    """

    message: str = ""
    numbers: Sequence[Expr] = ()

    @property
    def _operands(self) -> Iterable[Expr]:
        return [self.condition, *self.numbers]


@dataclass(frozen=True, eq=False)
class Break(_Test):
    """Leaves the loop whose body it is in, unless the condition holds at some point.

    Further trips change nothing for a point at which it does not hold, so any group of points may leave by itself.
    """


@dataclass(frozen=True, eq=False)
class Barrier(Statement):
    """On a GPU, waits for every thread of the team that runs this trip. Each then sees what the others have stored."""


@dataclass(frozen=True, eq=False)
class Loop(Statement):
    """Without a `count`, it runs until a Break. `independent` trips can run in any order, or at once.

    Each such trip has its own copy of the buffers that are used nowhere else. If `variable` numbers the lanes of a
    vector, then all trips run together.
    """

    variable: Expr
    count: Index | None
    body: Body
    independent: bool = False
    threaded: bool = False

    @property
    def _operands(self) -> Iterable[Expr]:
        return self.count.terms if self.count else ()


@dataclass(frozen=True, eq=False)
class If(Statement):
    condition: Expr
    body: Body

    @property
    def _operands(self) -> Iterable[Expr]:
        return [self.condition]


Region = Loop | If


class Matrix(NamedTuple):
    corner: Access
    row_stride: int
    column_stride: int


@dataclass(frozen=True, eq=False)
class Matmul(Statement):
    """A call of the micro-kernels, for `c = a @ b`, or `c += a @ b` if it `adds`. The rows of `c` are contiguous."""

    sizes: tuple[Index, Index, Index]  # rows, columns, depth
    a: Matrix
    b: Matrix
    c: Matrix
    adds: bool = False

    @property
    def _operands(self) -> Iterable[Expr]:
        corners = [self.a.corner, self.b.corner, *([self.c.corner] if self.adds else [])]
        return [
            *(expr.node("load", x.buffer.dtype, x.terms, x) for x in corners),
            *(x for n in self.sizes for x in n.terms),
        ]

    @property
    def own_stores(self) -> Sequence[Store]:
        return [Store(*self.c.corner, expr.const(0, self.c.corner.buffer.dtype))]


class Argument(NamedTuple):
    buffer: Buffer
    is_read: bool
    is_written: bool

    @property
    def corner(self) -> Access:
        return Access(self.buffer, (Index(),) * len(self.buffer.shape))


@dataclass(frozen=True, eq=False)
class Call(Statement):
    """Runs something that is not generated code, on whole arrays. Only the front end knows what a `callee` is.

    It may fail. What it writes is never shared between the trips of an independent loop.
    """

    callee: Any
    arguments: Sequence[Argument]
    has_effect: bool

    @property
    def _operands(self) -> Iterable[Expr]:
        return [expr.node("load", x.buffer.dtype, (), x.corner) for x in self.arguments if x.is_read and x.buffer.size]

    @property
    def own_stores(self) -> Sequence[Store]:
        written = (x for x in self.arguments if x.is_written and x.buffer.size)
        return [Store(*x.corner, expr.const(0, x.buffer.dtype)) for x in written]


def is_opaque(s: Statement) -> bool:
    """Whether it touches memory in a way that its accesses do not show in full, so that they cannot be rearranged."""
    return isinstance(s, Matmul | Call) or any(store.atomic for store in s.own_stores)


def written(body: Iterable[Statement]) -> set[Buffer]:
    return {buffer for s in body for buffer in s.writes}


def transform(body: Iterable[Statement], rewrite: Callable[[Statement], Body]) -> Body:
    """Replace each statement of a body by what `rewrite` returns. New statements get the old one's location."""
    result: Body = []
    for s in body:
        with located(s.location):
            result += rewrite(s)
    return result


def transform_leaves(body: Iterable[Statement], rewrite: Callable[[Statement], Body]) -> Body:
    """Do as `transform` does, at any depth, to each statement that is not a loop or a branch."""
    entered = lambda region: [region.replace(body=transform_leaves(region.body, rewrite))]
    return transform(body, lambda s: entered(s) if isinstance(s, Region) else rewrite(s))


def has_call(body: Iterable[Statement]) -> bool:
    return any(isinstance(s, Call) for s in nested(body))


def has_loop(body: Iterable[Statement]) -> bool:
    return any(isinstance(s, Loop) for s in nested(body))


def has_check(body: Iterable[Statement]) -> bool:
    return any(isinstance(s, Check) for s in nested(body))


def assign(cell: Buffer, value: Expr, point: Point = ()) -> Map:
    return Map([], [Store(cell, point, value)])


def new_axes(shape: Sequence[int | Index]) -> tuple[list[Axis], Point]:
    """Axes for a shape, and the point that they describe. A length of one needs no axis."""
    extents = [Index() + size for size in shape]
    axes = [(expr.counter(extent.most), extent) for extent in extents]
    point = tuple(Index() if extent == Index(1) else Index(0, {variable: 1}) for variable, extent in axes)
    return [axis for axis in axes if axis[1] != Index(1)], point


def nested(body: Iterable[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Region):
            yield from nested(statement.body)


def leaves(body: Iterable[Statement]) -> Iterator[Statement]:
    return (statement for statement in nested(body) if not isinstance(statement, Region))


def with_locals(body: Body, local: Set[Buffer]) -> Iterator[tuple[Statement, set[Buffer]]]:
    """Given the buffers that only this body uses, each statement with those that only it uses.

    A temporary is filled before it is read, so such a buffer carries nothing from one trip of a loop to the next.
    """
    users = collections.Counter(buffer for statement in body for buffer in statement.buffers)
    for statement in body:
        yield statement, {buffer for buffer in statement.buffers if users[buffer] == 1 and buffer in local}


def in_loops(axes: Sequence[Axis], body: Body, independent: bool = False) -> Body:
    """The first axis's loop is the outermost."""
    for variable, count in reversed(axes):
        body = [Loop(variable, count, body, independent)]
    return body


def as_plain_loops(s: Statement) -> Body:
    """Return a statement that is no reduction, with a loop in place of each of its axes."""
    return in_loops(s.all_axes, [s.replace(axes=())]) if s.all_axes else [s]


def first_use(buffer: Buffer, body: Iterable[Statement]) -> Statement | None:
    return next((statement for statement in body if buffer in statement.buffers), None)


def overwrites(buffer: Buffer, statement: Statement | None) -> bool:
    """Whether it replaces every element, and reads none."""
    if not isinstance(statement, Map) or statement.ordered or buffer in statement.reads:
        return False
    count = math.prod(max(extent.bounds[0], 0) for _, extent in statement.axes)
    return count == buffer.size and any(store.buffer is buffer and store.mask is None for store in statement.stores)

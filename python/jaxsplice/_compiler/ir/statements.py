"""The kinds of statement, and helpers that walk and rebuild bodies. __init__.py shows how each kind is printed.

A statement never changes, so it works out only once what it reads, writes and uses.
"""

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
from .remarks import Kind, Remark

Axis = tuple[Expr, Index]  # a variable, and how many values it takes


@dataclass(frozen=True)
class Store:
    """Writes `value` to one element of a buffer, unless `mask` is false. It is a part of a statement."""

    buffer: Buffer
    point: Point
    value: Expr
    mask: Expr | None = None
    # If set, the store is one atomic step, in which this variable holds the old element for `value`.
    atomic: Expr | None = None
    old_to: Access | None = None  # where an atomic store leaves the old element

    @property
    def targets(self) -> list[Access]:
        """The written elements are the store's own, and then `old_to` if there is one."""
        return [Access(self.buffer, self.point), *filter(None, [self.old_to])]


@dataclass(frozen=True, eq=False)
class Statement:
    """The base of all statements, which are compared by identity.

    The properties that are lists, such as `roots` and `accesses`, describe only the statement itself. The properties
    that are sets, such as `reads` and `variables`, also cover the body of a loop or a branch.
    """

    location: Location | None = dataclasses.field(default_factory=current_location.get, kw_only=True)

    def __post_init__(self) -> None:
        # A loop or a branch that a pass has put around other statements takes the location of the first.
        if self.location is None and self._children:
            object.__setattr__(self, "location", self._children[0].location)

    @property
    def locations(self) -> list[Location]:
        """The statement's own location comes first, and then those of the equations that were fused into it."""
        return list(filter(None, dict.fromkeys([self.location, *(x.location for x in self.nodes)])))

    @cached_property
    def all_axes(self) -> Sequence[Axis]:
        """The axes that a reduction folds over are included, and come last."""
        return [*getattr(self, "axes", ()), *getattr(self, "inner", ())]

    @property
    def own_stores(self) -> Sequence[Store]:
        return ()

    @property
    def _operands(self) -> Iterable[Expr]:
        """A subclass lists here the expressions that it evaluates outside its axes and its stores."""
        return ()

    @property
    def _children(self) -> Sequence[Statement]:
        return getattr(self, "body", ())

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @cached_property
    def roots(self) -> list[Expr]:
        """The roots are the outermost expressions that the statement evaluates, including indices and extents."""
        roots = [*self._operands, *(term for _, extent in self.all_axes for term in extent.terms)]
        for store in self.own_stores:
            roots += filter(None, [store.value, store.mask, *(x for target in store.targets for x in target.terms)])
        return roots

    @cached_property
    def nodes(self) -> list[Expr]:
        """The nodes are the roots and all expressions inside them. Each comes once, after its arguments."""
        return list(expr.walk(self.roots))

    @cached_property
    def accesses(self) -> list[Access]:
        loads = [x.data for x in self.nodes if x.op == "load"]
        return [*loads, *(target for store in self.own_stores for target in store.targets)]

    @cached_property
    def reads(self) -> frozenset[Buffer]:
        updated = (store.buffer for store in self.own_stores if store.atomic)
        return frozenset(updated).union(*(x.reads for x in self.roots), *(s.reads for s in self._children))

    @cached_property
    def writes(self) -> frozenset[Buffer]:
        stored = (target.buffer for store in self.own_stores for target in store.targets)
        return frozenset(stored).union(*(s.writes for s in self._children))

    @cached_property
    def buffers(self) -> frozenset[Buffer]:
        return self.reads | self.writes

    @cached_property
    def defines(self) -> frozenset[Expr]:
        """These are the variables to which the statement, or any statement inside it, gives a value."""
        bound = [*(v for v, _ in self.all_axes), *(store.atomic for store in self.own_stores if store.atomic)]
        if isinstance(self, Let | Loop):
            bound.append(self.variable)
        return frozenset(bound).union(*(s.defines for s in self._children))

    @cached_property
    def variables(self) -> frozenset[Expr]:
        """These are the free variables, which the statement uses and does not define."""
        used = frozenset().union(*(x.variables for x in self.roots), *(s.variables for s in self._children))
        return used - self.defines

    @cached_property
    def opaque(self) -> list[Statement]:
        """These are the statements, of this one and those inside it, for which `is_opaque` holds."""
        return [self] if is_opaque(self) else [inner for s in self._children for inner in s.opaque]

    @property
    def points(self) -> int:
        """This is the greatest number of points that the axes can have. It is 1 without axes."""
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
    """Folds `store.value` with `op` over the `inner` axes, in any order, to one result at each point of `axes`."""

    axes: Sequence[Axis]
    inner: Sequence[Axis]
    op: str
    store: Store

    @property
    def own_stores(self) -> Sequence[Store]:
        return [self.store]


@dataclass(frozen=True, eq=False)
class Let(Statement):
    """Evaluates `value` now, and gives it to `variable` for the rest of the body."""

    variable: Expr
    value: Expr

    @property
    def _operands(self) -> Iterable[Expr]:
        return [self.value]


@dataclass(frozen=True, eq=False)
class _Conditional(Statement):
    condition: Expr
    axes: Sequence[Axis] = ()

    @property
    def _operands(self) -> Iterable[Expr]:
        return [self.condition]


@dataclass(frozen=True, eq=False)
class Check(_Conditional):
    """Fails the call, unless the condition holds at every point. The message shows the `numbers` at a failing point.

    Without a message, the program gives up instead, and its caller runs it again in another way.
    """

    message: str = ""
    numbers: Sequence[Expr] = ()

    @property
    def _operands(self) -> Iterable[Expr]:
        return [self.condition, *self.numbers]


@dataclass(frozen=True, eq=False)
class Break(_Conditional):
    """Leaves the loop whose body it is directly in, unless the condition holds at some point.

    Further trips change nothing for a point at which the condition is false, so any group of points may leave alone.
    """


@dataclass(frozen=True, eq=False)
class Barrier(Statement):
    """On a GPU, waits for every thread of the team that runs this trip. Each then sees what the others have stored."""


@dataclass(frozen=True, eq=False)
class Loop(Statement):
    """Runs its body `count` times, or until a Break. `count` is None if only a Break ends the loop.

    The trips of an `independent` loop can run in any order, or at once. Each such trip has its own copy of the buffers
    that are used nowhere else. The trips of a `threaded` loop are shared among threads. If `variable` numbers the lanes
    of a vector, then all trips run together.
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


Region = Loop | If  # a statement that has a body


class Matrix(NamedTuple):
    """An operand of a Matmul. `corner` is its first element, and the strides are in elements."""

    corner: Access
    row_stride: int
    column_stride: int


@dataclass(frozen=True, eq=False)
class Matmul(Statement):
    """Calls the micro-kernels for `c = a @ b`, or `c += a @ b` if it `adds`. The rows of `c` are contiguous.

    To the analyses, it looks like loads and a store of the matrices' corners. See `is_opaque`.
    """

    sizes: tuple[Index, Index, Index]  # rows, columns, depth
    a: Matrix
    b: Matrix
    c: Matrix
    adds: bool = False

    @property
    def _operands(self) -> Iterable[Expr]:
        corners = [self.a.corner, self.b.corner]
        if self.adds:
            corners.append(self.c.corner)
        loads = [expr.node("load", corner.buffer.dtype, corner.terms, corner) for corner in corners]
        return [*loads, *(term for size in self.sizes for term in size.terms)]

    @property
    def own_stores(self) -> Sequence[Store]:
        return [Store(*self.c.corner, expr.const(0, self.c.corner.buffer.dtype))]


class Argument(NamedTuple):
    """A whole buffer that is passed to a Call."""

    buffer: Buffer
    is_read: bool
    is_written: bool

    @property
    def corner(self) -> Access:
        return Access(self.buffer, (Index(),) * len(self.buffer.shape))


@dataclass(frozen=True, eq=False)
class Call(Statement):
    """Runs something that is not generated code, on whole buffers. Only the front end knows what a `callee` is.

    A call may fail. What it writes is never shared between the trips of an independent loop. To the analyses, it looks
    like loads and stores of its arguments' first elements. See `is_opaque`.
    """

    callee: Any
    arguments: Sequence[Argument]
    has_effect: bool
    name: str = ""  # for listings
    operations: int = 0  # roughly how many the callee does, if that is known
    remark: Remark = Remark(Kind.KERNEL, "calls other code")  # noqa: RUF009 (it is a tuple)

    @property
    def _operands(self) -> Iterable[Expr]:
        return [expr.node("load", x.buffer.dtype, (), x.corner) for x in self.arguments if x.is_read and x.buffer.size]

    @property
    def own_stores(self) -> Sequence[Store]:
        written = (x for x in self.arguments if x.is_written and x.buffer.size)
        return [Store(*x.corner, expr.const(0, x.buffer.dtype)) for x in written]


def is_opaque(s: Statement) -> bool:
    """Return whether a statement touches memory in a way that its `accesses` do not show in full.

    The accesses of such a statement cannot be rearranged.
    """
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

    def visit(s: Statement) -> Body:
        return [s.replace(body=transform(s.body, visit))] if isinstance(s, Region) else rewrite(s)

    return transform(body, visit)


def has_call(body: Iterable[Statement]) -> bool:
    return any(isinstance(inner, Call) for s in body for inner in s.opaque)


def has_loop(body: Iterable[Statement]) -> bool:
    return any(isinstance(s, Loop) for s in nested(body))


def has_check(body: Iterable[Statement]) -> bool:
    return any(isinstance(s, Check) for s in nested(body))


def assign(cell: Buffer, value: Expr, point: Point = ()) -> Map:
    """Return a statement that stores one element."""
    return Map([], [Store(cell, point, value)])


def new_axes(shape: Sequence[int | Index]) -> tuple[list[Axis], Point]:
    """Return fresh axes for a shape, and the point that runs over the shape. A length of one gets no axis."""
    extents = [Index() + size for size in shape]
    axes = [(expr.counter(extent.most), extent) for extent in extents]
    point = tuple(Index() if extent == Index(1) else Index(0, {variable: 1}) for variable, extent in axes)
    return [axis for axis in axes if axis[1] != Index(1)], point


def nested(body: Iterable[Statement]) -> Iterator[Statement]:
    """Yield the statements of a body at every depth. A loop or a branch comes before its own body."""
    for statement in body:
        yield statement
        if isinstance(statement, Region):
            yield from nested(statement.body)


def leaves(body: Iterable[Statement]) -> Iterator[Statement]:
    """Yield the statements of a body at every depth, except for the loops and branches themselves."""
    return (statement for statement in nested(body) if not isinstance(statement, Region))


def with_locals(body: Body, local: Set[Buffer]) -> Iterator[tuple[Statement, set[Buffer]]]:
    """Yield each statement with the buffers that only it uses. `local` has the buffers that only this body uses.

    A temporary is filled before it is read, so such a buffer carries nothing from one trip of a loop to the next.
    """
    users = collections.Counter(buffer for statement in body for buffer in statement.buffers)
    for statement in body:
        yield statement, {buffer for buffer in statement.buffers if users[buffer] == 1 and buffer in local}


def in_loops(axes: Sequence[Axis], body: Body, independent: bool = False) -> Body:
    """Return the body inside a loop for each axis. The first axis's loop is the outermost."""
    for variable, count in reversed(axes):
        body = [Loop(variable, count, body, independent=independent)]
    return body


def as_plain_loops(s: Statement) -> Body:
    """Return the statement with a loop in place of each of its axes. The statement must not be a Reduce."""
    return in_loops(s.all_axes, [s.replace(axes=())]) if s.all_axes else [s]


def first_use(buffer: Buffer, body: Iterable[Statement]) -> Statement | None:
    return next((statement for statement in body if buffer in statement.buffers), None)


def overwrites(buffer: Buffer, statement: Statement | None) -> bool:
    """Return whether the statement replaces every element of the buffer, and reads none."""
    if not isinstance(statement, Map) or statement.ordered or buffer in statement.reads:
        return False
    # Independent points store to different elements, so it is enough to count the points that are sure to run.
    count = math.prod(max(extent.bounds[0], 0) for _, extent in statement.axes)
    return count == buffer.size and any(store.buffer is buffer and store.mask is None for store in statement.stores)

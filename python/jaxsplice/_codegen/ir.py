"""The tile IR: statements over whole tiles, whose elements are scalar expressions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from .expr import Buffer, Expr, Index, walk

Axis = tuple[Expr, Index]  # a variable, and how many values it takes


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    offset: Index
    value: Expr
    mask: Expr | None = None
    # If set, the store is one atomic step, in which this variable holds the old element for `value`.
    atomic: Expr | None = None
    old_to: tuple[Buffer, Index] | None = None  # where an atomic store leaves the old element


@dataclass
class Map:
    """At each point, computes all values and then stores them. Only `ordered` needs the last axis in order."""

    axes: list[Axis]
    stores: list[Store]
    ordered: bool = False


@dataclass
class Reduce:
    """Folds `store.value` over `inner`, in several lanes, for each point of `axes`."""

    axes: list[Axis]
    inner: list[Axis]
    op: str
    start: Expr
    store: Store


def reduction_lanes(length: int, itemsize: int) -> int:
    """How many partial results a Reduce keeps along a last axis: several vectors, so that no add waits for the last."""
    return min(128 // itemsize, 32, 1 << length.bit_length() - 1)


Matrix = tuple[Buffer, Index, int, int]  # with its row and column strides


@dataclass
class Matmul:
    sizes: tuple[int, int, int]  # m, n, k
    a: Matrix
    b: Matrix
    c: Matrix
    variables: tuple[Expr, ...]  # that stand for the places along m, n and k


@dataclass
class Let:
    variable: Expr
    value: Expr


@dataclass
class Check:
    condition: Expr
    message: str


@dataclass
class Loop:
    """Without a `count`, it runs until a Break."""

    variable: Expr
    count: Expr | None
    body: list[Statement] = field(default_factory=list)
    private: list[Buffer] | None = None  # if set, trips can run at once, each with a copy of these


@dataclass
class Break:
    unless: Expr


@dataclass
class If:
    condition: Expr
    body: list[Statement] = field(default_factory=list)
    is_rare: bool = False


Statement = Map | Reduce | Matmul | Let | Check | Loop | Break | If


def stores(statement: Statement) -> list[Store]:
    return (
        statement.stores if isinstance(statement, Map) else [statement.store] if isinstance(statement, Reduce) else []
    )


def axes_of(statement: Statement) -> list[Axis]:
    """All that the statement itself runs over."""
    if isinstance(statement, Matmul):
        return list(zip(statement.variables, map(Index, statement.sizes), strict=True))
    return [*getattr(statement, "axes", ()), *getattr(statement, "inner", ())]


def expressions(statement: Statement) -> list[Expr]:
    """Those of the statement itself, and not of its body."""
    match statement:
        case Map() | Reduce():
            parts = [(s.value, s.mask, *s.offset.terms) for s in stores(statement)]
            extents = [term for _, extent in statement.axes for term in extent.terms]
            return [*extents, *(x for part in parts for x in part if x)]
        case Matmul():
            return [term for matrix in (statement.a, statement.b, statement.c) for term in matrix[1].terms]
        case Let(_, x) | Check(x) | Break(x) | If(x) | Loop(_, x):
            return [x] if x else []


def reads(statement: Statement) -> list[Buffer]:
    loaded = [x.data[0] for x in walk(expressions(statement)) if x.op == "load"]
    operands = [statement.a[0], statement.b[0]] if isinstance(statement, Matmul) else []
    return [*loaded, *operands, *(store.buffer for store in stores(statement) if store.atomic)]


def writes(statement: Statement) -> list[Buffer]:
    if isinstance(statement, Matmul):
        return [statement.c[0]]
    return [buffer for s in stores(statement) for buffer in (s.buffer, *(s.old_to or ())[:1])]


def nested(body: list[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Loop | If):
            yield from nested(statement.body)


def blocks(body: list[Statement]) -> list[list[Statement]]:
    """The body, and each one inside it."""
    return [body, *(statement.body for statement in nested(body) if isinstance(statement, Loop | If))]


def in_loops(axes: list[tuple[Expr, Expr]], body: list[Statement]) -> list[Statement]:
    """The first variable's loop is the outermost."""
    for variable, count in reversed(axes):
        body = [Loop(variable, count, body)]
    return body


def first_use(buffer: Buffer, body: Iterable[Statement]) -> Statement | None:
    uses = lambda statement: any(buffer in (*reads(s), *writes(s)) for s in nested([statement]))
    return next(filter(uses, body), None)


def overwrites(buffer: Buffer, statement: Statement | None) -> bool:
    """Whether it replaces every element, and reads none."""
    if not isinstance(statement, Map) or statement.ordered or buffer in reads(statement):
        return False
    count = math.prod(max(extent.bounds[0], 0) for _, extent in statement.axes)
    return count == buffer.size and any(store.buffer is buffer and store.mask is None for store in statement.stores)

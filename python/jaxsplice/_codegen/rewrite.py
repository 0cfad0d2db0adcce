"""Copies of expressions and statements, with loop variables or buffers replaced."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

from . import expr, ir
from .expr import Buffer, Expr, Index

Access = tuple[Buffer, Index]


class Rewriter:
    """`values` may only narrow a variable's range.

    `move` gets each access after they have been put in, and `replace` each expression beside its copy.
    """

    def __init__(
        self,
        values: Mapping[Expr, Index],
        move: Callable[[Buffer, Index], Access] = lambda buffer, offset: (buffer, offset),
        replace: Callable[[Expr, Expr], Expr] = lambda old, new: new,
    ) -> None:
        self._values, self._move, self._replace = values, move, replace
        self._done: dict[Expr, Expr] = {}

    def index(self, index: Index) -> Index:
        parts = (self._values.get(term) or Index(0, {self.expr(term): 1}) for term in index.terms)
        return sum(
            (part * factor for part, factor in zip(parts, index.terms.values(), strict=True)), Index(index.constant)
        )

    def expr(self, root: Expr) -> Expr:
        if root not in self._done:
            for x in expr.walk([root]):
                if x not in self._done:
                    self._done[x] = self._replace(x, self._rebuilt(x))
        return self._done[root]

    def _rebuilt(self, x: Expr) -> Expr:
        if x.op in ("var", "const"):
            return self._values[x].expr() if x in self._values else x
        if x.op == "index":
            return self.index(x.data).expr()
        if x.op == "load":
            mask = expr.mask_of(x)
            return expr.load(*self._move(x.data[0], self.index(x.data[1])), mask and self._done[mask])
        return expr.with_arguments(x, tuple(self._done[arg] for arg in x.args))

    def store(self, store: ir.Store) -> ir.Store:
        """The place where an atomic one leaves the old element stays as it is."""
        buffer, offset = self._move(store.buffer, self.index(store.offset))
        mask = store.mask and self.expr(store.mask)
        return dataclasses.replace(store, buffer=buffer, offset=offset, value=self.expr(store.value), mask=mask)

    def values_in(self, statement: ir.Statement) -> ir.Statement:
        """With what it stores and tests rewritten, but not its body, its extents or a product's places."""
        match statement:
            case ir.Map() | ir.Reduce():
                return self.statement(statement, statement.axes)
            case ir.Let(variable, value):
                return ir.Let(variable, self.expr(value))
            case ir.Check(condition) | ir.If(condition):
                return dataclasses.replace(statement, condition=self.expr(condition))
            case ir.Break(unless):
                return ir.Break(self.expr(unless))
        return statement

    def statement(self, statement: ir.Map | ir.Reduce, axes: list[ir.Axis]) -> ir.Map | ir.Reduce:
        if isinstance(statement, ir.Reduce):
            return dataclasses.replace(statement, axes=axes, store=self.store(statement.store))
        return ir.Map(axes, list(map(self.store, statement.stores)), statement.ordered)


def accesses(statement: ir.Statement) -> Iterator[Access]:
    """Of a Map or a Reduce."""
    yield from (x.data for x in expr.walk(ir.expressions(statement)) if x.op == "load")
    yield from ((store.buffer, store.offset) for store in ir.stores(statement))


def is_regular(statement: ir.Statement) -> bool:
    """A Map or a Reduce over fixed extents, with no order or atomics to keep."""
    if not isinstance(statement, ir.Map | ir.Reduce) or getattr(statement, "ordered", False):
        return False
    return not any(extent.terms for _, extent in statement.axes) and not any(s.atomic for s in ir.stores(statement))


def is_pointwise(statements: list[ir.Map]) -> bool:
    """Whether each point keeps to elements of its own, in all that these Maps over the same axes write."""
    places: dict[Buffer, Index] = {}
    for statement in statements:
        for store in statement.stores:
            places.setdefault(store.buffer, store.offset)
    axes = statements[0].axes
    return all(_is_one_to_one(offset, axes) for offset in places.values()) and all(
        places.get(buffer, offset) == offset for statement in statements for buffer, offset in accesses(statement)
    )


def _is_one_to_one(offset: Index, axes: list[ir.Axis]) -> bool:
    variables, reach = {variable for variable, _ in axes}, 0
    for stride, extent in sorted((abs(offset.terms.get(variable, 0)), extent.constant) for variable, extent in axes):
        if stride <= reach:
            return False
        reach += stride * (extent - 1)
    return all(term in variables or term.free().isdisjoint(variables) for term in offset.terms)


def on_axes(statement: ir.Map, axes: list[ir.Axis]) -> ir.Map:
    """With the variables of other axes that have the same extents."""
    values = {old: Index(0, {new: 1}) for (old, _), (new, _) in zip(statement.axes, axes, strict=True)}
    return ir.Map(axes, list(map(Rewriter(values).store, statement.stores)))


def extents(statement: ir.Map | ir.Reduce) -> list[Index]:
    return [extent for _, extent in statement.axes]

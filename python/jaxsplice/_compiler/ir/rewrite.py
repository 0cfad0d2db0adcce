"""Copies expressions and statements, with variables or buffers replaced, and simplifies the copies again.

For example, `Rewriter({i: Index(3)})` drops the axis `i` from

    map i < 4, j < 8
      out[i, j] <- in[i*8 + j]

and leaves a Map over `j` that stores `out[3, j] <- in[j + 24]`.
"""

from collections.abc import Callable, Collection, Iterable, Mapping

from . import expr
from . import statements as ir
from .algebra import apply
from .dtypes import INT32, fits_in
from .expr import FALSE, TRUE, Access, Buffer, Expr, Index
from .location import current_location


class Rewriter:
    """Makes copies under one substitution. It remembers each expression's copy, so what was shared stays shared.

    `values` maps variables, or any other expressions, to their replacements. A replacement must stay within the bounds
    of what it replaces, because earlier simplifications have relied on those bounds.

    `move` is called with each access after `values` have been put in, and returns the access to use. `replace` is
    called with each expression and its copy, and returns the expression to use.
    """

    def __init__(
        self,
        values: Mapping[Expr, Index | Expr],
        move: Callable[[Access], Access] | None = None,
        replace: Callable[[Expr, Expr], Expr] | None = None,
    ) -> None:
        self._values, self._move, self._replace = values, move, replace
        self._done: dict[Expr, Expr] = {}  # the copy of each expression that has been rewritten
        self._indices: dict[tuple[object, ...], Index] = {}  # and that of each index

    def index(self, index: Index) -> Index:
        key = index.constant, *index.terms.items()  # Equal indices may have their terms in different orders.
        if (result := self._indices.get(key)) is None:
            result = Index(index.constant)
            for term, factor in index.terms.items():
                value = self._values.get(term)
                result += (value if isinstance(value, Index) else Index.of(self.expr(term))) * factor
            self._indices[key] = result
        return result

    def access(self, access: Access) -> Access:
        rewritten = Access(access.buffer, tuple(map(self.index, access.point)))
        return self._move(rewritten) if self._move else rewritten

    def expr(self, root: Expr) -> Expr:
        if root not in self._done:
            for x in expr.walk([root], self._done):
                new = self._rebuilt(x)
                new = self._replace(x, new) if self._replace else new
                self._done[x] = expr.locate(new, x.location or current_location.get())
        return self._done[root]

    def _rebuilt(self, x: Expr) -> Expr:
        """Return the copy of one expression, whose arguments have already been rewritten."""
        if (value := self._values.get(x)) is not None:
            return expr.convert(value.expr(), x.dtype) if isinstance(value, Index) else value
        if x.op == "load":
            mask = expr.mask_of(x)
            return expr.load(*self.access(x.data), mask and self._done[mask], None if mask else x.bounds)
        args = tuple(self._done[arg] for arg in x.args)
        if args == x.args:
            return x
        if x.op == "index":
            index = self.index(x.data)
            # The new bounds can exceed an int32 only in lanes that do not run, so the index keeps its dtype.
            if x.dtype == INT32 and not fits_in(index.bounds, x.dtype):
                return expr.node("index", x.dtype, tuple(index.terms), index)
            return expr.convert(index.expr(), x.dtype)
        if x.op in ("round_to_odd", "across"):
            return expr.node(x.op, x.dtype, args, x.data)
        if x.op == "convert":
            return expr.convert(args[0], x.dtype)
        if x.op == "bit_cast":
            return expr.bit_cast(args[0], x.dtype)
        return apply(x.op, *args)

    def store(self, store: ir.Store) -> ir.Store:
        mask = store.mask and self.expr(store.mask)
        target, *old_to = map(self.access, store.targets)
        atomic = store.atomic and self.expr(store.atomic)
        return ir.Store(*target, self.expr(store.value), None if mask is TRUE else mask, atomic, *old_to)

    def axes(self, axes: Iterable[ir.Axis]) -> list[ir.Axis]:
        """Drop each axis whose variable is replaced by an Index. Rename each whose variable is replaced by another."""
        kept = (axis for axis in axes if not isinstance(self._values.get(axis[0]), Index))
        return [(self.expr(variable), self.index(extent)) for variable, extent in kept]

    def body(self, body: Iterable[ir.Statement]) -> ir.Body:
        return ir.transform(body, self._statement)

    def statement(self, s: ir.Statement) -> ir.Body:
        """Return the copy of a statement as a body, since a constant condition can remove it or leave only its body."""
        return self.body([s])

    def where_used(self, body: ir.Body, buffers: Collection[Buffer]) -> ir.Body:
        """Rewrite only the statements that use one of the buffers, which saves time."""
        return ir.transform(body, lambda s: [s] if s.buffers.isdisjoint(buffers) else self._statement(s))

    def _statement(self, s: ir.Statement) -> ir.Body:
        match s:
            case ir.Map():
                stores = [store for store in map(self.store, s.stores) if store.mask is not FALSE]
                return [ir.Map(self.axes(s.axes), stores, s.ordered)] if stores else []
            case ir.Reduce():
                return [ir.Reduce(self.axes(s.axes), self.axes(s.inner), s.op, self.store(s.store))]
            case ir.Let():
                return [ir.Let(self.expr(s.variable), self.expr(s.value))]
            case ir.Check() | ir.Break():
                condition = self.expr(s.condition)
                extra = {"numbers": list(map(self.expr, s.numbers))} if isinstance(s, ir.Check) else {}
                return [] if condition is TRUE else [s.replace(condition=condition, axes=self.axes(s.axes), **extra)]
            case ir.If():
                condition = self.expr(s.condition)
                if condition.op == "const":
                    return self.body(s.body) if condition is TRUE else []
                return [ir.If(condition, self.body(s.body))]
            case ir.Loop() if isinstance(self._values.get(s.variable), Index):  # as an axis is dropped
                return self.body(s.body)
            case ir.Loop():
                count = s.count and self.index(s.count)
                return [s.replace(variable=self.expr(s.variable), count=count, body=self.body(s.body))]
            case ir.Barrier():
                return [s]
            case ir.Call():
                return [s.replace(arguments=[x._replace(buffer=self.access(x.corner).buffer) for x in s.arguments])]
        assert isinstance(s, ir.Matmul)
        a, b, c = (matrix._replace(corner=self.access(matrix.corner)) for matrix in (s.a, s.b, s.c))
        return [s.replace(sizes=tuple(map(self.index, s.sizes)), a=a, b=b, c=c)]


def renaming(buffers: Mapping[Buffer, Buffer]) -> Callable[[Access], Access]:
    """Return a `move` for a Rewriter, which replaces these buffers and keeps each access's point."""
    return lambda access: Access(buffers.get(access.buffer, access.buffer), access.point)


def fresh_copy(body: ir.Body, local: Iterable[Buffer]) -> ir.Body:
    """Return a copy of a body, with new variables for those that it defines and new buffers for the `local` ones."""
    variables = {v: expr.var(v.dtype, v.bounds) for statement in body for v in statement.defines}
    buffers = {buffer: buffer.reshaped(buffer.shape) for buffer in expr.sorted_buffers(local)}
    return Rewriter(variables, renaming(buffers)).body(body)


def with_new_axes(s: ir.Statement) -> ir.Body:
    """Return a copy of a statement whose axes have variables of their own, so that it can stand beside the original."""
    return Rewriter({v: expr.var(v.dtype, v.bounds) for v, _ in s.all_axes}).statement(s)

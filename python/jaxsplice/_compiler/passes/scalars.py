"""Takes small arrays out of memory. Short axes are unrolled, and each element gets a cell of its own.

A load is then replaced by the value that was last stored, where that is known. This is `x / x.sum()` for two elements.
Before:

    reduce add over i < 2
      tmp[] <- in[i]
    map j < 2
      out[j] <- div(in[j], tmp[])

After:

    let v = in[0]
    let v1 = in[1]
    tmp[] <- add(add(0.0, v), v1)
    out[0] <- div(v, add(add(0.0, v), v1))
    out[1] <- div(v1, add(add(0.0, v), v1))

The store to `tmp` is left for dead_code.py, and the repeated sum is one expression, which is computed once.

An array stays in memory unless it is local and all of its indices end up constant. Loops are never unrolled, and the
largest statements stay rolled if the code would otherwise grow too much.
"""

import functools
import itertools
from collections.abc import Sequence, Set

from .. import ir, tuning
from ..ir import TRUE, Access, Buffer, Expr, Index, Rewriter, apply, expr, neutral


def to_scalars(body: ir.Body, local: Set[Buffer], in_lanes: bool = False) -> ir.Body:
    """Return the body with its short statements unrolled, and its small local arrays in cells.

    A body is `in_lanes` if it already runs side by side with others, in a vector or on a GPU's threads. Its own axes
    are then of no use for vectors, so longer ones are unrolled.
    """
    max_points = tuning.MAX_UNROLLED_POINTS
    while max_points > 1 and _growth(body, max_points, in_lanes) > tuning.MAX_UNROLLED_GROWTH:
        max_points //= 2
    body = _unrolled(body, max_points, in_lanes)
    indexed = {access.buffer for s in ir.nested(body) for access in s.accesses if not _is_constant_access(s, access)}
    return _Forwarder(local - indexed).block(body, {})


def is_unrollable(s: ir.Statement, in_lanes: bool, max_points: int = tuning.MAX_UNROLLED_POINTS) -> bool:
    """Return whether a statement's axes are constant, and short enough to be unrolled."""
    if not isinstance(s, ir.Map | ir.Reduce) or s.points > max_points or ir.is_opaque(s):
        return False
    longest = tuning.SHORT_AXIS_IN_LANES if in_lanes else tuning.SHORT_AXIS
    return all(not extent.terms and extent.constant <= longest for _, extent in s.all_axes)


def _is_loop_over_lanes(s: ir.Statement) -> bool:
    return isinstance(s, ir.Loop) and s.variable.lane is not None


def _growth(body: ir.Body, max_points: int, in_lanes: bool) -> int:
    """Return about how many operations unrolling would add to a body."""
    total = 0
    for s in body:
        if isinstance(s, ir.Region):
            total += _growth(s.body, max_points, in_lanes or _is_loop_over_lanes(s))
        elif s.all_axes and is_unrollable(s, in_lanes, max_points):
            total += (s.points - 1) * (1 + sum(x.op not in ("const", "var", "index", "load") for x in s.nodes))
    return total


def _unrolled(body: ir.Body, max_points: int, in_lanes: bool) -> ir.Body:
    def unroll(s: ir.Statement) -> ir.Body:
        if isinstance(s, ir.Region):
            return [s.replace(body=_unrolled(s.body, max_points, in_lanes or _is_loop_over_lanes(s)))]
        if isinstance(s, ir.Map) and s.axes and is_unrollable(s, in_lanes, max_points):
            return [new for point in _points(s.axes) for new in Rewriter(point).statement(s)]
        if isinstance(s, ir.Reduce) and (is_unrollable(s, in_lanes, max_points) or not s.all_axes):
            return [_reduced_at(s, point) for point in _points(s.axes)]
        return [s]

    return ir.transform(body, unroll)


def _reduced_at(s: ir.Reduce, point: dict[Expr, Index]) -> ir.Map:
    """Return a store of one element of a reduction's result, with all of its terms in one expression."""
    total = _combined(s, [Rewriter(point | inner).expr(s.store.value) for inner in _points(s.inner)])
    return ir.Map([], [ir.Store(*Rewriter(point).access(s.store.targets[0]), total)])


def _combined(s: ir.Reduce, terms: list[Expr]) -> Expr:
    if not terms or s.op not in ("max", "min"):
        return functools.reduce(functools.partial(apply, s.op), terms, neutral(s.op, s.store.value.dtype))
    # A maximum or a minimum takes several instructions, so the terms go in pairs, which need not wait for each other.
    while len(terms) > 1:
        terms = [*terms[2:], apply(s.op, *terms[:2])]
    return terms[0]


def _points(axes: Sequence[ir.Axis]) -> list[dict[Expr, Index]]:
    """Return every point of these axes, as a value for each variable. The extents must be constant."""
    choices = [[(variable, Index(k)) for k in range(extent.constant)] for variable, extent in axes]
    return list(map(dict, itertools.product(*choices)))


def _is_constant_access(s: ir.Statement, access: Access) -> bool:
    """Return whether an access means one fixed element, which is inside its buffer."""
    return not ir.is_opaque(s) and not access.terms and access.is_inside


class _Forwarder:
    """Gives each element of some buffers a cell of its own, and replaces a load by the value that was stored.

    Its methods pass along and update `known`, which has the current value of each load and condition for which that is
    known. No value in it reads memory, so each stays right whatever is stored later.
    """

    def __init__(self, buffers: Set[Buffer]) -> None:
        self._buffers = buffers
        self._cells: dict[Buffer, dict[expr.Point, Buffer]] = {}
        self._named_loads: dict[Buffer, set[Expr]] = {}  # the loads from each other buffer that have been named

    def _cell(self, access: Access) -> Access:
        buffer, point = access
        if buffer not in self._buffers:
            return access
        cells = self._cells.setdefault(buffer, {})
        if point not in cells:
            cells[point] = buffer.reshaped(())
        return Access(cells[point], ())

    def _forget(self, statement: ir.Statement, known: dict[Expr, Expr]) -> None:
        """Remove from `known` every load that a statement may change, at any depth."""
        for s in ir.leaves([statement]):
            for store in s.own_stores:
                if store.buffer in self._buffers:
                    known.pop(expr.load(*self._cell(store.targets[0])), None)
        self._forget_named_loads(statement, known)

    def _forget_named_loads(self, s: ir.Statement, known: dict[Expr, Expr]) -> None:
        for buffer in s.writes:
            for load in self._named_loads.get(buffer, ()):
                known.pop(load, None)

    def block(self, body: ir.Body, known: dict[Expr, Expr]) -> ir.Body:
        return ir.transform(body, functools.partial(self._statement, known))

    def _statement(self, known: dict[Expr, Expr], s: ir.Statement) -> ir.Body:
        if isinstance(s, ir.Map) and not s.axes and not s.writes.isdisjoint(self._buffers):
            result: ir.Body = []
            # All values are read before any is stored, as a Map requires.
            stores = list(map(self._rewriter(known, lets=result).store, s.stores))
            self._append_stores(stores, s, known, result)
            self._forget_named_loads(s, known)
            return result
        if isinstance(s, ir.Loop):  # A trip may see what an earlier one has stored.
            self._forget(s, known)
        rewriter = self._rewriter(known, lets=None)
        result = self._region(s, rewriter, known) if isinstance(s, ir.Region) else rewriter.statement(s)
        self._forget(s, known)
        if isinstance(s, ir.Break) and result and isinstance(result[0], ir.Break) and not result[0].condition.reads:
            known[result[0].condition] = TRUE  # Otherwise the loop has been left.
        return result

    def _rewriter(self, known: dict[Expr, Expr], lets: ir.Body | None) -> Rewriter:
        """Return a Rewriter that moves accesses to their cells, and puts in the known values.

        If `lets` is given, each other load is named by a Let that is appended to it, so its value outlives a store.
        """

        def replace(old: Expr, new: Expr) -> Expr:
            if new in known:  # A load's value may itself be a condition that is known to hold.
                return known.get(known[new], known[new])
            if lets is None or new.op != "load":
                return new
            variable = _named(new, lets)
            if old.op == "load" and old.data.buffer not in self._buffers:
                self._named_loads.setdefault(new.data.buffer, set()).add(new)
                known[new] = variable
            elif old.op == "load" and not new.args:  # It loads a cell, and has no mask.
                known[new] = variable
            return variable

        return Rewriter({}, self._cell, replace)

    def _region(self, s: ir.Region, rewriter: Rewriter, known: dict[Expr, Expr]) -> ir.Body:
        if isinstance(s, ir.Loop):
            return [s.replace(count=s.count and rewriter.index(s.count), body=self.block(s.body, dict(known)))]
        condition = rewriter.expr(s.condition)
        if condition is expr.FALSE:
            return []
        body = self.block(s.body, dict(known))
        return body if condition is TRUE else [ir.If(condition, body)]

    def _append_stores(
        self, stores: list[ir.Store], old: ir.Statement, known: dict[Expr, Expr], result: ir.Body
    ) -> None:
        """Append the rewritten stores of `old` to `result`, one to a statement, and note what each cell now holds."""
        for store, original in zip(stores, old.own_stores, strict=True):
            if original.buffer in self._buffers:
                element = expr.load(store.buffer)
                value = store.value
                if store.mask is not None:
                    before = known.get(element) or _named(element, result)
                    value = apply("select", store.mask, value, before)
                if value.depth > tuning.MAX_VALUE_DEPTH or len(value.variables) > tuning.MAX_VALUE_VARIABLES:
                    value = _named(value, result)
                known[element] = value
                store = ir.Store(store.buffer, (), value)
            result.append(ir.Map([], [store]))


def _named(value: Expr, lets: ir.Body) -> Expr:
    """Append a Let of the value to `lets`, and return its variable."""
    variable = expr.var(value.dtype, value.bounds)
    lets.append(ir.Let(variable, value))
    return variable

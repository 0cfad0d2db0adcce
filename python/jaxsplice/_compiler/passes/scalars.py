"""Takes small arrays out of memory. Short axes are unrolled, and each element becomes a value or a variable."""

import functools
import itertools
from collections.abc import Sequence, Set

from .. import ir, tuning
from ..ir import TRUE, Access, Buffer, Expr, Index, Rewriter, apply, expr, neutral


def to_scalars(body: ir.Body, local: Set[Buffer], in_lanes: bool = False) -> ir.Body:
    """A body is `in_lanes` if it already runs side by side with others, so that its own axes are of no use for that."""
    most = tuning.MAX_UNROLLED_POINTS
    while most > 1 and _growth(body, most, in_lanes) > tuning.MAX_UNROLLED_GROWTH:
        most //= 2
    body = ir.transform(body, functools.partial(_unroll, most, in_lanes))
    indexed = {access.buffer for s in ir.nested(body) for access in s.accesses if not _is_known(s, access)}
    return _Forwarder(local - indexed).block(body, {})


def is_short(s: ir.Statement, in_lanes: bool, most: int = tuning.MAX_UNROLLED_POINTS) -> bool:
    if not isinstance(s, ir.Map | ir.Reduce) or s.points > most or ir.is_opaque(s):
        return False
    longest = tuning.SHORT_AXIS_IN_LANES if in_lanes else tuning.SHORT_AXIS
    return all(not extent.terms and extent.constant <= longest for _, extent in s.all_axes)


def _has_lanes(s: ir.Statement) -> bool:
    return isinstance(s, ir.Loop) and s.variable.lane is not None


def _growth(body: ir.Body, most: int, in_lanes: bool) -> int:
    total = 0
    for s in body:
        if isinstance(s, ir.Region):
            total += _growth(s.body, most, in_lanes or _has_lanes(s))
        elif s.all_axes and is_short(s, in_lanes, most):
            total += (s.points - 1) * (1 + sum(x.op not in ("const", "var", "index", "load") for x in s.nodes))
    return total


def _unroll(most: int, in_lanes: bool, s: ir.Statement) -> ir.Body:
    if isinstance(s, ir.Region):
        return [s.replace(body=ir.transform(s.body, functools.partial(_unroll, most, in_lanes or _has_lanes(s))))]
    if isinstance(s, ir.Map) and s.axes and is_short(s, in_lanes, most):
        return [new for point in _points(s.axes) for new in Rewriter(point).statement(s)]
    if isinstance(s, ir.Reduce) and (is_short(s, in_lanes, most) or not s.all_axes):
        return [_folded_at(s, point) for point in _points(s.axes)]
    return [s]


def _folded_at(s: ir.Reduce, point: dict[Expr, Index]) -> ir.Map:
    total = _folded(s, [Rewriter(point | inner).expr(s.store.value) for inner in _points(s.inner)])
    return ir.Map([], [ir.Store(*Rewriter(point).access(s.store.targets[0]), total)])


def _folded(s: ir.Reduce, terms: list[Expr]) -> Expr:
    """A maximum or a minimum takes several instructions, so those go in pairs, which need not wait for each other."""
    if not terms or s.op not in ("max", "min"):
        return functools.reduce(functools.partial(apply, s.op), terms, neutral(s.op, s.store.value.dtype))
    while len(terms) > 1:
        terms = [*terms[2:], apply(s.op, *terms[:2])]
    return terms[0]


def _points(axes: Sequence[ir.Axis]) -> list[dict[Expr, Index]]:
    choices = [[(variable, Index(k)) for k in range(extent.constant)] for variable, extent in axes]
    return list(map(dict, itertools.product(*choices)))


def _is_known(s: ir.Statement, access: Access) -> bool:
    """Whether it is plain which one element the access means."""
    return not ir.is_opaque(s) and not access.terms and access.is_inside


class _Forwarder:
    """Gives each element of some buffers a cell of its own, and replaces a load by the value that was stored."""

    def __init__(self, buffers: Set[Buffer]) -> None:
        self._buffers = buffers
        self._cells: dict[Buffer, dict[expr.Point, Buffer]] = {}
        self._loads: dict[Buffer, set[Expr]] = {}  # from other buffers, that have been given a name

    def _cell(self, access: Access) -> Access:
        buffer, point = access
        if buffer not in self._buffers:
            return access
        cells = self._cells.setdefault(buffer, {})
        if point not in cells:
            cells[point] = buffer.reshaped(())
        return Access(cells[point], ())

    def _forget(self, region: ir.Statement, known: dict[Expr, Expr]) -> None:
        for s in ir.leaves([region]):
            for store in s.own_stores:
                if store.buffer in self._buffers:
                    known.pop(expr.load(*self._cell(store.targets[0])), None)
        self._forget_arrays(region, known)

    def _forget_arrays(self, s: ir.Statement, known: dict[Expr, Expr]) -> None:
        for buffer in s.writes:
            for load in self._loads.get(buffer, ()):
                known.pop(load, None)

    def block(self, body: ir.Body, known: dict[Expr, Expr]) -> ir.Body:
        """`known` has the values of loads and of conditions. None of them reads memory."""
        return ir.transform(body, functools.partial(self._statement, known))

    def _statement(self, known: dict[Expr, Expr], s: ir.Statement) -> ir.Body:
        if isinstance(s, ir.Map) and not s.axes and not s.writes.isdisjoint(self._buffers):
            result: ir.Body = []
            self._store(list(map(self._rewriter(known, result).store, s.stores)), s, known, result)
            self._forget_arrays(s, known)
            return result
        if isinstance(s, ir.Loop):
            self._forget(s, known)
        rewriter = self._rewriter(known, None)
        result = self._region(s, rewriter, known) if isinstance(s, ir.Region) else rewriter.statement(s)
        self._forget(s, known)
        if isinstance(s, ir.Break) and result and isinstance(result[0], ir.Break) and not result[0].condition.reads:
            known[result[0].condition] = TRUE
        return result

    def _rewriter(self, known: dict[Expr, Expr], lets: ir.Body | None) -> Rewriter:
        """With `lets`, what is loaded is named there, so that values can outlive the next store."""

        def replace(old: Expr, new: Expr) -> Expr:
            if new in known:
                return known.get(known[new], known[new])
            if lets is None or new.op != "load":
                return new
            variable = _named(new, lets)
            if old.op == "load" and old.data.buffer not in self._buffers:
                self._loads.setdefault(new.data.buffer, set()).add(new)
                known[new] = variable
            elif old.op == "load" and not new.args:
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

    def _store(self, stores: list[ir.Store], old: ir.Statement, known: dict[Expr, Expr], result: ir.Body) -> None:
        for store, original in zip(stores, old.own_stores, strict=True):
            if original.buffer in self._buffers:
                element, value = expr.load(store.buffer), store.value
                if store.mask is not None:
                    before = known.get(element) or _named(element, result)
                    value = apply("select", store.mask, value, before)
                if value.depth > tuning.MAX_VALUE_DEPTH or len(value.variables) > tuning.MAX_VALUE_VARIABLES:
                    value = _named(value, result)
                known[element] = value
                store = ir.Store(store.buffer, (), value)
            result.append(ir.Map([], [store]))


def _named(value: Expr, lets: ir.Body) -> Expr:
    variable = expr.var(value.dtype, value.bounds)
    lets.append(ir.Let(variable, value))
    return variable

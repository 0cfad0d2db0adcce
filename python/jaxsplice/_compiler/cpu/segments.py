"""Sorts the indices of a scatter once, if they do not change in a loop. Each trip then sums over *segments*.

A scatter must run in order, and each update waits for memory. A segment has the updates of one element, in their
original order, so the result has the same bits. Segments are independent, so threads can share them. Whatever else the
updates need that does not change is stored in the sorted order too. For a sparse matrix, that converts COO to CSR.

This is a loop of twenty steps `x = zeros(200).at[rows].add(a * x[columns])`. Before:

    loop i < 20
      map j < 200
        tmp[j] <- 0.0
      map k < 1000 in order
        v = min(max(in[k], 0), 199)
        v1 = min(max(select(lt(in2[k], 0), add(in2[k], 200), in2[k]), 0), 199)
        tmp[v] <- add(tmp[v], unrounded_mul(in1[k], tmp1[v1]))
      map l < 200
        tmp1[l] <- tmp[l]

After the statements that count and sort, this is the loop:

    loop i < 20
      map j < 200
        tmp[j] <- 0.0
      each k < 200
        let v = int64(order[k])
        total[] <- tmp[v]
        let v1 = starts[k]
        let v2 = sub(starts[k + 1], v1)
        loop l < v2
          let v3 = (v1 + l)
          total[] <- add(total[], unrounded_mul(sorted[v3], tmp1[sorted1[v3]]))
        tmp[v] <- total[]
      map m < 200
        tmp1[m] <- tmp[m]

The sort goes before the outermost loop that it can. Scatters at the same indices share a sort. They also share one loop
over its segments where they can, since each addition to a total waits for the one before. A scatter is left alone if it
or its loops are short, or if it has few updates for each element of its result.
"""

import itertools
import math
from collections.abc import Hashable, Sequence, Set
from typing import NamedTuple

from .. import ir, tuning
from ..analysis.cost import trips
from ..ir import INT32, INT64, UNKNOWN_COUNT, UNROUNDED, Buffer, Expr, Index, Rewriter, apply, expr, located
from ..ir.rewrite import with_new_axes
from .counting import count_keys, element, place_items, starts_of
from .scatters import row_axes

_ANY_UPDATE = expr.var(INT32, UNKNOWN_COUNT)  # stands for an update's number, when two scatters' indices are compared


class _Level(NamedTuple):
    """A loop around a scatter, with the body that is being built around that loop. Code appended there precedes it."""

    loop: ir.Loop
    before: ir.Body
    sorts: dict[Hashable, "_Sorted"]  # those that precede the loop, so that scatters at the same indices can share one


class _Sorted(NamedTuple):
    starts: Buffer  # the position at which each segment starts
    order: Buffer  # the number of the update at each position
    keys: Buffer  # the element of the result that each segment goes to


def sum_by_segments(body: ir.Body, levels: Sequence[_Level] = ()) -> ir.Body:
    result: ir.Body = []
    latest: dict[_Sorted, _Sums] = {}
    for s in body:
        if isinstance(s, ir.Region):
            inner = [*levels, _Level(s, result, {})] if isinstance(s, ir.Loop) else levels
            rewritten = sum_by_segments(s.body, inner)
            result.append(s.replace(body=rewritten))
        elif scatter := _Scatter.of(s, levels):
            with located(s.location):
                scatter.append_to(result, latest)
        else:
            result.append(s)
    return result


class _Sums:
    """The `loop` over the segments of one sort, with a total for each scatter that shares it.

    Inside, `key` is the element that the segment goes to, and `place` is the position of an update in the sorted order.
    """

    loop: ir.Loop

    def __init__(self, sort: _Sorted) -> None:
        self._sort = sort
        self.key, self.place = expr.counter(sort.keys.size), expr.var(INT64, (0, sort.order.size - 1))
        self._loads: ir.Body = []
        self._additions: ir.Body = []
        self._stores: ir.Body = []

    def can_wait_for(self, scatter: ir.Statement, body: ir.Body) -> bool:
        """Return whether the loop can move to the end of the body that it is in, and run at once with a scatter."""
        later = [*body[body.index(self.loop) + 1 :], scatter]
        is_unrelated = lambda s: s.buffers.isdisjoint(self.loop.writes) and s.writes.isdisjoint(self.loop.reads)
        return all(isinstance(s, ir.Map | ir.Reduce | ir.Let) and is_unrelated(s) for s in later)

    def append(self, load: ir.Body, addition: ir.Statement, store: ir.Body) -> None:
        """Make the loop again with one more total, which is loaded, added to for each update, and stored."""
        self._loads += load
        self._additions.append(addition)
        self._stores += store
        starts, order, keys = self._sort
        segment, step = expr.counter(keys.size), expr.counter(order.size)
        first, length = expr.var(INT32, (0, order.size)), expr.var(INT32, UNKNOWN_COUNT)
        place = ir.Let(self.place, (Index.of(first) + Index.of(step)).expr())
        body: ir.Body = [
            ir.Let(self.key, element(keys, Index.of(segment), keys.size).expr()),
            *self._loads,
            ir.Let(first, expr.load(starts, (Index.of(segment),))),
            ir.Let(length, apply("sub", expr.load(starts, (Index.of(segment) + 1,)), first)),
            ir.Loop(step, Index.of(length), [place, *self._additions]),
            *self._stores,
        ]
        self.loop = ir.Loop(segment, Index(keys.size), body, independent=True)


class _Scatter:
    """An ordered Map in loops. Its `rows` axes pick an element along the `keyed` dimensions of its result.

    Its other axes are windows, which run along the other dimensions. `levels` are the loops in which its indices do not
    change, from the outermost inwards.
    """

    def __init__(self, s: ir.Map, levels: Sequence[_Level], rows: list[ir.Axis], keyed: list[int]) -> None:
        (self._store,) = s.stores
        self._levels, self._rows, self._keyed = levels, rows, keyed
        self._windows = [axis for axis in s.axes if axis not in rows]
        self._row_shape = [extent.constant for _, extent in rows]
        self._key_shape = [self._store.buffer.shape[k] for k in keyed]

    @staticmethod
    def of(s: ir.Statement, levels: Sequence[_Level]) -> "_Scatter | None":
        """Return the statement as a _Scatter, or None if it is not one that repays sorting."""
        if not isinstance(s, ir.Map) or not s.ordered or len(s.stores) != 1 or ir.is_opaque(s):
            return None
        (store,) = s.stores
        rows = row_axes(s)
        variables = {v for v, _ in rows}
        keyed = [k for k, index in enumerate(store.point) if not variables.isdisjoint(index.variables)]
        deciding = [*(store.point[k].expr() for k in keyed), *filter(None, [store.mask])]
        levels = _fixed_levels(levels, deciding, variables)
        if any(extent.terms for _, extent in s.axes) or not levels:
            return None
        old = expr.load(store.buffer, store.point)
        reads_only_old = all(x is old for x in s.nodes if x.op == "load" and x.data.buffer is store.buffer)
        windows = [v for v, _ in s.axes if v not in variables]
        has_own_windows = all(any(index.terms.get(v) == 1 for index in store.point) for v in windows)
        updates = math.prod(extent.constant for _, extent in rows)
        keys = math.prod(store.buffer.shape[k] for k in keyed)
        repays = max(tuning.MIN_INSPECTED_UPDATES, tuning.MIN_SEGMENT * keys) <= updates < UNKNOWN_COUNT[1]
        return _Scatter(s, levels, rows, keyed) if reads_only_old and has_own_windows and repays else None

    def _level_of(self, x: Expr) -> _Level | None:
        """Return the outermost loop that repays computing an expression before it, or None if there is none."""
        return next(iter(_fixed_levels(self._levels, [x], {v for v, _ in self._rows})), None)

    def _at_row(self, number: Index) -> dict[Expr, Index]:
        """Return the values of the row axes for the update with this number."""
        return dict(zip((v for v, _ in self._rows), expr.unflatten(number, self._row_shape), strict=True))

    def _key_of(self, number: Index) -> tuple[Index, Expr | None]:
        """Return the element that an update goes to, and any condition under which it is made."""
        store = Rewriter(self._at_row(number)).store(self._store)
        return expr.flatten([store.point[k] for k in self._keyed], self._key_shape), store.mask

    def _fixed_parts(self) -> list[Expr]:
        """Return the largest parts of an update's value that read memory, and are the same in every trip."""
        is_part = lambda x: bool(x.reads and x.variables) and x.op != UNROUNDED and self._level_of(x)
        old = expr.load(self._store.buffer, self._store.point)
        parts = {x for x in expr.walk([self._store.value]) if is_part(x)}
        return list(
            dict.fromkeys(y for x in expr.walk([self._store.value], {old, *parts}) for y in x.args if y in parts)
        )

    def _prepare_values(self) -> ir.Body:
        """If the rows have several axes, return code that computes the updates in that order, and use its results.

        That code has vectors. In the order of the segments, each update would need divisions and several gathers.
        """
        store = self._store
        old = expr.load(store.buffer, store.point)
        updates = [x for x in store.value.args if x is not old] if old in store.value.args else [store.value]
        if len(self._rows) < 2 or len(updates) != 1 or store.buffer in updates[0].reads or self._level_of(updates[0]):
            return []
        (update,), axes = updates, [*self._windows, *self._rows]
        if update.op == UNROUNDED or ir.Map(self._windows, []).points > tuning.SHORT_AXIS:
            return []
        values = Buffer("prepared", update.dtype, tuple(extent.constant for _, extent in axes))
        point = tuple(Index(0, {v: 1}) for v, _ in axes)
        self._store = Rewriter({update: expr.load(values, point)}).store(store)
        return with_new_axes(ir.Map(axes, [ir.Store(values, point, update)]))

    def _sort(self, code: ir.Body) -> _Sorted:
        """Append code that sorts the updates into segments.

        Within each block of keys, the segments are in the order of their lengths. The processor then foresees where
        each ends, whereas a wrong guess costs as much as ten updates.
        """
        updates, keys = math.prod(self._row_shape), math.prod(self._key_shape)
        counts = count_keys(code, updates, keys, self._key_of)

        def class_of(key: Index) -> tuple[Index, None]:
            length = element(counts, key, updates + 1).clamp(0, tuning.SORTED_LENGTHS - 1)
            return key.divmod(tuning.SORTED_SEGMENTS)[0] * tuning.SORTED_LENGTHS + length, None

        def segment_of(number: Index) -> tuple[Index, Expr | None]:
            key, is_made = self._key_of(number)
            return element(segments, key, keys), is_made

        classes = math.ceil(keys / tuning.SORTED_SEGMENTS) * tuning.SORTED_LENGTHS
        sizes = count_keys(code, keys, classes, class_of)
        class_starts = starts_of(code, classes, lambda k: element(sizes, k, keys + 1))
        keys_in_order, segments = place_items(code, keys, class_starts, class_of)
        key_at = lambda segment: element(keys_in_order, segment, keys)
        starts = starts_of(code, keys, lambda segment: element(counts, key_at(segment), updates + 1))
        return _Sorted(starts, place_items(code, updates, starts, segment_of)[0], keys_in_order)

    def append_to(self, result: ir.Body, latest: dict[_Sorted, _Sums]) -> None:
        """Append the statements that replace the scatter, and put what they need before the loops.

        `latest` has the last loop in `result` over the segments of each sort, which this scatter may join.
        """
        result += (preparation := self._prepare_values())
        _, before, sorts = self._levels[0]
        indices = self._key_of(Index.of(_ANY_UPDATE)), *self._row_shape, *self._key_shape
        if indices not in sorts:
            sorts[indices] = self._sort(before)
        sort = sorts[indices]
        sums = latest.pop(sort, None)
        if sums and not self._windows and sums.can_wait_for(ir.Map([], [self._store]), result):
            result.remove(sums.loop)
        else:
            sums = _Sums(sort)
        self._add_to(sums, sort.order, [] if preparation else self._fixed_parts())
        result.append(sums.loop)
        if not self._windows:  # A window's totals do not wait for each other, and need the registers.
            latest[sort] = sums

    def _add_to(self, sums: _Sums, order: Buffer, fixed_parts: list[Expr]) -> None:
        """Add the scatter's total to a loop over segments, and sort the fixed parts of its updates beforehand."""
        store = self._store
        row_at = lambda position: self._at_row(element(order, position, order.size))
        sorted_parts = {x: Buffer("sorted", x.dtype, order.shape) for x in fixed_parts}
        for x, part in sorted_parts.items():
            axes, (position,) = ir.new_axes(order.shape)
            level = self._level_of(x)
            assert level is not None
            level.before.append(ir.Map(axes, [ir.Store(part, (position,), Rewriter(row_at(position)).expr(x))]))

        position = Index.of(sums.place)
        point = list(store.point)
        for k, index in zip(self._keyed, expr.unflatten(Index.of(sums.key), self._key_shape), strict=True):
            point[k] = index
        target = ir.Access(store.buffer, tuple(point))
        # The total is a temporary, so that it can stay in registers.
        window_shape = tuple(extent.constant for _, extent in self._windows)
        window_point = tuple(Index(0, {v: 1}) for v, _ in self._windows)
        total = ir.Access(Buffer("total", store.buffer.dtype, window_shape), window_point)
        copy = lambda to, source: with_new_axes(
            ir.Map(self._windows, [ir.Store(to.buffer, to.point, expr.load(*source))])
        )
        values: dict[Expr, Index | Expr] = {
            x: expr.load(y, (position,), bounds=x.bounds) for x, y in sorted_parts.items()
        }
        values |= {expr.load(store.buffer, store.point): expr.load(*total), **row_at(position)}
        add = ir.Map(self._windows, [ir.Store(*total, Rewriter(values).expr(store.value))])
        sums.append(copy(total, target), add, copy(target, total))


def _fixed_levels(levels: Sequence[_Level], values: Sequence[Expr], rows: Set[Expr]) -> Sequence[_Level]:
    """Return the loops before which expressions of the `rows` can be evaluated, or none if their trips are few."""
    if not all(y.data.is_inside for y in expr.walk(values) if y.op == "load"):
        return []
    is_fixed = lambda x, loop: x.reads.isdisjoint(loop.writes) and (x.variables - rows).isdisjoint(loop.defines)
    fixed = list(itertools.takewhile(lambda level: all(is_fixed(x, level.loop) for x in values), reversed(levels)))
    repeats = math.prod(trips(level.loop.count) for level in fixed if not level.loop.independent)
    # Nothing leaves an independent loop by itself, since that loop may yet join those around it.
    fixed = list(itertools.dropwhile(lambda level: level.loop.independent, reversed(fixed)))
    return fixed if repeats >= tuning.MIN_INSPECTED_TRIPS else []

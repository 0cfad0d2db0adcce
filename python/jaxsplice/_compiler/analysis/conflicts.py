"""Looks for two trips of a Pallas grid that depend on each other, by evaluating indices at every trip with NumPy.

independence.py proves that trips are independent. This file is for the trips that have no such proof, but that a user
has promised are independent. The promise is trusted unless a conflict is found. For example, if the block of an output
starts at `div(i, 2)*8`, then the starts are 0, 0, 8, 8 and so on, and trips 0 and 1 conflict.

The search may miss a conflict: it ignores what depends on data, and covers only a corner of a very large grid.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .. import ir, tuning
from ..ir import INT64, Access, Buffer, Expr, Index, expr
from ..ir.algebra import NUMPY_FUNCTIONS
from .divergence import Divergence

# A box has the least and the greatest index along each dimension of a buffer. Each is an array, with a value per trip.
_Box = list[tuple[Any, Any]]


def _quotient(a: Any, b: Any) -> Any:
    """Divide integers as C does, rounding towards zero."""
    return np.sign(a) * np.sign(b) * (abs(a) // np.maximum(abs(b), 1))


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **NUMPY_FUNCTIONS,
    "div": _quotient,
    "rem": lambda a, b: a - b * _quotient(a, b),
    "sign": np.sign,
    "min": np.minimum,
    "max": np.maximum,
    "select": np.where,
    "shift_left": np.left_shift,
    "shift_right_logical": np.right_shift,
    "shift_right_arithmetic": np.right_shift,
    "convert": np.asarray,
}


class Trips:
    """Evaluates expressions at all trips of a nest at once. `axes` has the variables of the nest's loops.

    A value is a flat array, with an element for each trip.
    """

    def __init__(self, axes: Sequence[Expr]) -> None:
        self._shape = [Index.of(axis).bounds[1] + 1 for axis in axes]
        while math.prod(self._shape) > tuning.MAX_SEARCHED_TRIPS:  # Halve the longest axis, to search only a corner.
            self._shape[self._shape.index(max(self._shape))] //= 2
        self._coordinates = dict(zip(axes, np.indices(self._shape, sparse=True), strict=True))

    def _evaluate(self, root: Expr) -> np.ndarray | None:
        """Return an expression's value at each trip, or None if the variables of the nest are not enough to tell."""
        values: dict[Expr, Any] = dict(self._coordinates)
        for x in expr.walk([root]):
            if x.op == "const":
                values[x] = x.value
            elif x.op == "index":
                terms = (values[term].astype(np.int64) * factor for term, factor in x.data.terms.items())
                values[x] = sum(terms, np.int64(x.data.constant))
            elif x.op in _OPERATIONS:
                values[x] = _OPERATIONS[x.op](*(values[arg] for arg in x.args)).astype(x.dtype)
            elif x not in values:
                return None
        return np.broadcast_to(values[root], self._shape).ravel()

    def _positions(self, axis: Expr) -> np.ndarray:
        """Return the position of each trip along one axis."""
        return np.broadcast_to(self._coordinates[axis], self._shape).ravel()

    def shares_block(self, axis: Expr, corner: Sequence[Index], sizes: Sequence[int], index_maps: ir.Body) -> bool:
        """Return whether two trips that differ along the axis get overlapping blocks.

        The block starts at `corner` and has these `sizes`. `index_maps` has the statements that compute the corner.
        """
        all_starts = []  # for each dimension that tells blocks apart, the block's start at each trip
        for start, size in zip(corner, sizes, strict=True):
            if (starts := self._evaluate(start.expr())) is not None:
                # Windows that overlap without being equal tell no trips apart.
                if np.all(np.diff(np.unique(starts)) >= size):
                    all_starts.append(starts)
            elif Divergence(index_maps, axis, ir.written(index_maps)).differs(start.terms):
                return False  # Only the data can tell, so the promise stands.
        # Sorting brings the trips with the same block together, so it is enough to compare neighbours.
        positions = self._positions(axis)
        order = np.lexsort([positions, *all_starts])
        is_same_block = _all(np.diff(starts[order]) == 0 for starts in all_starts)
        return bool(np.any(is_same_block & (np.diff(positions[order]) != 0)))

    def shares_scratch(self, axis: Expr, scratch: Buffer, kernel: ir.Body) -> bool:
        """Return whether a trip reads an element of `scratch` that no trip at its position on the axis has written yet.

        Such an element must come from another position. Only the first trip at each position after 0 is examined, and
        only the least and the greatest corner of each load.
        """
        is_first = _all(self._positions(other) == 0 for other in self._coordinates if other is not axis)
        is_examined = is_first & (self._positions(axis) > 0)
        stores: list[tuple[np.ndarray, _Box]] = []  # the trips at which each store may run, and what it may reach
        for s, runs, is_certain in self._with_conditions(kernel, is_examined, is_certain=True):
            if is_certain:
                for corner in self._corners_read(s, scratch):
                    reached = (store_runs & _contains(box, corner) for store_runs, box in stores)
                    is_written = functools.reduce(np.logical_or, reached, np.False_)
                    if np.any(runs & ~is_written):
                        return True
            # The statements in a branch come next by themselves. Those in a loop do not, so a loop's loads are never
            # examined: any of its stores may come before them.
            if not isinstance(s, ir.If):
                targets = [x for leaf in ir.leaves([s]) for store in leaf.own_stores for x in store.targets]
                # A box without dimensions contains every element, as it must if only the data can tell.
                stores += [(runs, self._box(x) or []) for x in targets if x.buffer is scratch]
        return False

    def _with_conditions(
        self, body: ir.Body, runs: np.ndarray, is_certain: bool
    ) -> Iterator[tuple[ir.Statement, np.ndarray, bool]]:
        """Yield each statement, also inside branches, with the trips at which it may run, and whether it then must."""
        for s in body:
            yield s, runs, is_certain
            if isinstance(s, ir.If):
                if (is_taken := self._evaluate(s.condition)) is None:
                    yield from self._with_conditions(s.body, runs, is_certain=False)
                else:
                    yield from self._with_conditions(s.body, runs & is_taken, is_certain=is_certain)

    def _corners_read(self, s: ir.Statement, buffer: Buffer) -> Iterator[list[Any]]:
        """Yield the least and the greatest corner of each unmasked load of the buffer, where those are known."""
        loads = (x.data for x in s.nodes if x.op == "load" and x.data.buffer is buffer and not expr.mask_of(x))
        for box in map(self._box, loads):
            if box is not None:
                yield [low for low, _ in box]
                yield [high for _, high in box]

    def _box(self, access: Access) -> _Box | None:
        """Return the box that an access covers in each trip, or None if only the data can tell."""
        box = []
        for index in access.point:
            # One part of the index is fixed by the trip. The other must be made of counters, which sweep their bounds.
            fixed = index.where(lambda term: not term.reads and term.variables <= self._coordinates.keys())
            swept = index - fixed
            starts = self._evaluate(fixed.expr())
            if starts is None or any(term.op != "var" or term.dtype != INT64 for term in swept.terms):
                return None
            box.append((starts + swept.bounds[0], starts + swept.bounds[1]))
        return box


def _all(conditions: Iterable[Any]) -> Any:
    """Return, for each trip, whether all of the conditions hold."""
    return functools.reduce(np.logical_and, conditions, np.True_)


def _contains(box: _Box, point: Sequence[Any]) -> Any:
    """Return, for each trip, whether the point is inside the box."""
    return _all((low <= i) & (i <= high) for i, (low, high) in zip(point, box, strict=False))

"""Looks for two trips of a loop nest that depend on each other, by evaluating indices at every trip with NumPy.

independence.py proves that trips are independent. This is for trips that it cannot prove so, but that a user has
promised are: the promise is kept unless a conflict is found.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .. import ir, tuning
from ..ir import Access, Buffer, Expr, Index, expr
from ..ir.algebra import IN_NUMPY
from .divergence import Divergence


def _quotient(a: Any, b: Any) -> Any:
    return np.sign(a) * np.sign(b) * (abs(a) // np.maximum(abs(b), 1))


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **IN_NUMPY,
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
    """The trips of a loop nest, at all of which it evaluates expressions."""

    def __init__(self, axes: Sequence[Expr]) -> None:
        self._shape = [Index.of(axis).bounds[1] + 1 for axis in axes]
        while math.prod(self._shape) > tuning.MAX_SEARCHED_TRIPS:
            self._shape[self._shape.index(max(self._shape))] //= 2
        self._places = dict(zip(axes, np.indices(self._shape, sparse=True), strict=True))

    def _evaluate(self, root: Expr) -> np.ndarray | None:
        """As a flat array. None if it depends on more than the place in the grid."""
        values: dict[Expr, Any] = dict(self._places)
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

    def _along(self, axis: Expr) -> np.ndarray:
        return np.broadcast_to(self._places[axis], self._shape).ravel()

    def share_block(self, axis: Expr, corner: Sequence[Index], sizes: Sequence[int], index_maps: ir.Body) -> bool:
        """Whether two steps that differ along the axis get overlapping blocks."""
        known = []
        for start, size in zip(corner, sizes, strict=True):
            if (starts := self._evaluate(start.expr())) is not None:
                # Windows that overlap without being equal tell no steps apart.
                if np.all(np.diff(np.unique(starts)) >= size):
                    known.append(starts)
            elif Divergence(index_maps, axis, ir.written(index_maps)).differs(start.terms):
                return False  # only the data can tell, so the promise stands
        places = self._along(axis)
        order = np.lexsort([places, *known])
        same = functools.reduce(np.logical_and, (np.diff(starts[order]) == 0 for starts in known), np.True_)
        return bool(np.any(same & (np.diff(places[order]) != 0)))

    def share_scratch(self, axis: Expr, scratch: Buffer, kernel: ir.Body) -> bool:
        """Whether at some place along the axis, a step reads an element that no step at that place has written yet.

        It looks at the two corners of each read, in the first step of each place.
        """
        others = [self._along(other) == 0 for other in self._places if other is not axis]
        is_first = functools.reduce(np.logical_and, others, self._along(axis) > 0)
        written: list[tuple[np.ndarray, list[tuple[Any, Any]]]] = []  # when each store may run, and where it may reach
        for s, is_known, runs in self._with_conditions(kernel, is_first):
            loads = [x.data for x in s.nodes if x.op == "load" and x.data.buffer is scratch and not expr.mask_of(x)]
            boxes = [box for box in map(self._box, loads) if box is not None] if is_known else []
            for corner in ([ends[side] for ends in box] for box in boxes for side in (0, 1)):
                is_written = functools.reduce(np.logical_or, (_reaches(x, corner) for x in written), np.False_)
                if np.any(runs & ~is_written):
                    return True
            # Any store in a loop may come before any of its loads.
            for part in ir.leaves([s]) if not isinstance(s, ir.If) else ():
                targets = [x for store in part.own_stores for x in store.targets if x.buffer is scratch]
                written += [(runs, self._box(x) or []) for x in targets]
        return False

    def _with_conditions(
        self, body: ir.Body, runs: np.ndarray, is_known: bool = True
    ) -> Iterator[tuple[ir.Statement, bool, Any]]:
        """Each statement, also inside branches, with the steps at which it may run, and whether it then must."""
        for s in body:
            yield s, is_known, runs
            if isinstance(s, ir.If):
                when = self._evaluate(s.condition)
                yield from self._with_conditions(
                    s.body, runs if when is None else runs & when, is_known and when is not None
                )

    def _box(self, access: Access) -> list[tuple[Any, Any]] | None:
        """The least and the greatest index along each dimension, at each step. None if only the data can tell."""
        box = []
        for index in access.point:
            of_step = index.where(lambda term: not term.reads and term.variables <= self._places.keys())
            rest, starts = index - of_step, self._evaluate(of_step.expr())
            if starts is None or any(term.op != "var" or term.dtype != expr.INT64 for term in rest.terms):
                return None
            box.append((starts + rest.bounds[0], starts + rest.bounds[1]))
        return box


def _reaches(store: tuple[np.ndarray, list[tuple[Any, Any]]], corner: Sequence[Any]) -> Any:
    runs, box = store
    return functools.reduce(
        np.logical_and, ((low <= i) & (i <= high) for i, (low, high) in zip(corner, box, strict=False)), runs
    )

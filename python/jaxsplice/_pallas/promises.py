"""Finds the axes that a kernel calls "parallel", although it can be seen that their steps depend on each other.

A TPU runs most such axes in order anyway, so kernels that were written for one get away with it.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .._codegen import expr, ir
from .._codegen.expr import Buffer, Expr, Index
from .._codegen.passes.divergence import Divergence
from .blocks import Block

_MOST_STEPS = 1 << 20  # of a larger grid, only a corner is looked at


def _quotient(a: Any, b: Any) -> Any:
    return np.sign(a) * np.sign(b) * (abs(a) // np.maximum(abs(b), 1))


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _quotient,
    "rem": lambda a, b: a - b * _quotient(a, b),
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "min": np.minimum,
    "max": np.maximum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "select": np.where,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "bit_not": np.invert,
    "shift_left": np.left_shift,
    "shift_right_logical": np.right_shift,
    "shift_right_arithmetic": np.right_shift,
    "convert": np.asarray,
}


class Steps:
    """The steps of a grid, at all of which it evaluates expressions."""

    def __init__(self, axes: Sequence[Expr]) -> None:
        self._shape = [Index.of(axis).bounds[1] + 1 for axis in axes]
        while math.prod(self._shape) > _MOST_STEPS:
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

    def share_block(self, axis: Expr, block: Block, step: list[ir.Statement]) -> bool:
        """Whether two steps that differ along the axis get overlapping blocks."""
        known = []
        for start, size in zip(block.starts, block.sizes, strict=True):
            if (starts := self._evaluate(start.expr())) is not None:
                # Windows that overlap without being equal tell no steps apart.
                if np.all(np.diff(np.unique(starts)) >= size):
                    known.append(starts)
            elif Divergence(step, axis, []).differs(start.terms):
                return False  # only the data can tell, so the promise stands
        places = self._along(axis)
        order = np.lexsort([places, *known])
        same = functools.reduce(np.logical_and, (np.diff(starts[order]) == 0 for starts in known), np.True_)
        return bool(np.any(same & (np.diff(places[order]) != 0)))

    def share_scratch(self, axis: Expr, scratch: Buffer, step: list[ir.Statement]) -> bool:
        """Whether at some place along the axis, the steps read the scratch and none of them fills it first."""
        places = self._along(axis)
        is_filled = np.zeros(len(places), bool)
        for statement in step:
            first = ir.first_use(scratch, _leaves([statement]))
            if first is None:
                continue
            if scratch in ir.reads(first):
                return len(np.unique(places[is_filled])) < len(np.unique(places))
            when = self._evaluate(statement.condition) if isinstance(statement, ir.If) else None
            if when is None:
                return False
            is_filled |= when
        return False


def _leaves(body: list[ir.Statement]) -> Iterable[ir.Statement]:
    return (statement for statement in ir.nested(body) if not isinstance(statement, ir.Loop | ir.If))

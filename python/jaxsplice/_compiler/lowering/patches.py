"""Defines patched arrays: the results of small updates that have not been written to memory yet.

If `x` is still needed, `y = x.at[i].set(v)` cannot overwrite it, and a copy would cost as much as `x` is large. So `y`
is kept as the *base* `x` with a *patch*, which says where `v` goes. That costs nothing, and both stay readable:

    x[j]    is    x[j]
    y[j]    is    select(j == i, v, x[j])

A patch is only a description. updates.py decides when it is written, and carries it through other operations.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

import numpy as np

from .. import ir, tuning
from ..ir import Buffer, Expr, Index, Location, Point, all_of, apply, compare, expr, is_in_range
from ..ir.location import current_location
from .values import LazyArray, Shape, derive

_PointMap = Callable[[Point], Point]


@dataclass(frozen=True, eq=False)
class Patch:
    """Puts each of the `values` at one point of an array, or combines it with the element there by an `op`.

    `destination` takes the `indices` and a point of the values. It returns the point of the array, and a condition
    under which the update is made. It must use no other array, because the indices may be replaced by stored ones.

    A *window* or *batch* axis of the values runs along an axis of the array, and the two mappings say which. Only a
    batch axis also picks the indices. Each point of the remaining axes is a *row*, and rows may hit the same element.
    """

    values: LazyArray
    indices: tuple[LazyArray, ...]
    destination: Callable[[Sequence[LazyArray], Point], tuple[Point, Expr]]
    window_axes: Mapping[int, int]
    batch_axes: Mapping[int, int] = field(default_factory=dict)
    op: str = ""
    mask: LazyArray | None = None  # which of the values count
    # If the array has since been reshaped or transposed, these map a point of the original to the view, and back.
    to_view: _PointMap = lambda point: point
    from_view: _PointMap = lambda point: point
    location: Location | None = field(default_factory=current_location.get)

    @property
    def arrays(self) -> list[LazyArray]:
        return [self.values, *self.indices, *filter(None, [self.mask])]

    def with_arrays(self, change: Callable[[LazyArray], LazyArray]) -> Patch:
        """Return the patch with each of its `arrays` changed, in that order."""
        values, indices = change(self.values), tuple(map(change, self.indices))
        return replace(self, values=values, indices=indices, mask=self.mask and change(self.mask))

    @property
    def _row_axes(self) -> list[int]:
        return [k for k in range(len(self.values.shape)) if k not in self.window_axes and k not in self.batch_axes]

    @property
    def rows(self) -> int:
        return math.prod(self.values.shape[k] for k in self._row_axes)

    def target(self, point: Point) -> tuple[Point, Expr]:
        """Return the point of the array that one of the values goes to, and the condition under which it does."""
        target, condition = self.destination(self.indices, point)
        return self.to_view(target), all_of([condition, self.mask.at(point) if self.mask else None])

    def gathered(self, array: LazyArray) -> LazyArray:
        """Return, for each of the values, the element of an array at the point that the value goes to."""
        at = lambda point: array.at(self.to_view(self.destination(self.indices, point)[0]))
        return derive(self.values.shape, array.dtype, at, [array, *self.indices], cost=0)

    def masked(self, condition: LazyArray) -> Patch:
        """Return the patch that changes only those elements of the array for which the condition holds."""
        chosen, old = self.gathered(condition), self.mask
        if old is None:
            return replace(self, mask=chosen)
        both = lambda point: apply("bit_and", old.at(point), chosen.at(point))
        return replace(self, mask=derive(old.shape, old.dtype, both, [old, chosen]))

    def viewed(self, to_view: _PointMap, from_view: _PointMap) -> Patch:
        return replace(
            self, to_view=lambda p: to_view(self.to_view(p)), from_view=lambda p: self.from_view(from_view(p))
        )

    def over(self, element: Expr, point: Point) -> Expr:
        """Return the array's element at a point after the patch, given the `element` that was there before it."""
        point, shape, row_axes = self.from_view(point), self.values.shape, self._row_axes
        spanned = {*self.window_axes.values(), *self.batch_axes.values()}
        for row in itertools.product(*(range(shape[k]) for k in row_axes)):
            source = {k: Index(i) for k, i in zip(row_axes, row, strict=True)}
            source |= {k: point[axis] for k, axis in self.batch_axes.items()}
            corner, is_made = self.destination(self.indices, tuple(source.get(k, Index()) for k in range(len(shape))))
            source |= {k: point[axis] - corner[axis] for k, axis in self.window_axes.items()}
            in_window = all_of(is_in_range(source[k], shape[k]) for k in self.window_axes)
            elsewhere = (compare("eq", point[axis], corner[axis]) for axis in range(len(point)) if axis not in spanned)
            if (hits := all_of([is_made, in_window, *elsewhere])) is expr.FALSE:
                continue
            here = tuple(source[k] for k in range(len(shape)))
            value = self.values.at_if(in_window, here)
            hits = all_of([hits, self.mask.at_if(in_window, here) if self.mask else None])
            element = apply("select", hits, apply(self.op, element, value) if self.op else value, element)
        return element


@dataclass(frozen=True, eq=False)
class Patched:
    """The array that results from applying the patches, in order, to the base."""

    base: LazyArray
    patches: tuple[Patch, ...] = ()

    @staticmethod
    def of(value: LazyArray | Patched) -> Patched:
        return value if isinstance(value, Patched) else Patched(value)

    @property
    def shape(self) -> Shape:
        return self.base.shape

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    @property
    def size(self) -> int:
        return self.base.size

    @property
    def arrays(self) -> list[LazyArray]:
        return [self.base, *(array for patch in self.patches for array in patch.arrays)]

    @property
    def reads(self) -> Set[Buffer]:
        return frozenset().union(*(array.reads for array in self.arrays))

    @property
    def rows(self) -> int:
        """This is how many selects it takes to read one element."""
        return sum(patch.rows for patch in self.patches)

    def with_arrays(self, change: Callable[[LazyArray], LazyArray]) -> Patched:
        """Return the value with each of its `arrays` changed, in that order."""
        return Patched(change(self.base), tuple(patch.with_arrays(change) for patch in self.patches))

    def by_selects(self) -> LazyArray:
        """Return a lazy array of the patched elements, which writes nothing."""

        def at(point: Point) -> Expr:
            element = self.base.at(point)
            for patch in self.patches:
                element = patch.over(element, point)
            return element

        return derive(self.shape, self.dtype, at, self.arrays, cost=tuning.PART_COST * self.rows)

    def patches_since(self, earlier: Patched) -> tuple[Patch, ...] | None:
        """Return the patches that turn an earlier value into this one, or None if this is not such an update of it."""
        count = len(earlier.patches)
        is_update = self.base.equals(earlier.base) and count_shared(self.patches, earlier.patches) == count
        return self.patches[count:] if is_update else None


def count_shared(some: Sequence[Patch], others: Sequence[Patch]) -> int:
    """Return how many patches at the start of both sequences do the same."""
    return sum(1 for _ in itertools.takewhile(lambda pair: _are_equal(*pair), zip(some, others, strict=False)))


def _are_equal(a: Patch, b: Patch) -> bool:
    if a is b or a.op != b.op or not a.values.equals(b.values):
        return a is b
    _, point = ir.new_axes(a.values.shape)
    return a.target(point) == b.target(point)

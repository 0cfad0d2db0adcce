"""Finds the block of an array that one step of the grid sees, and copies it where it cannot be used in place.

A block "overhangs" where it reaches outside its array, and a dimension in which that may happen is "ragged". With 10
rows in blocks of 4, the third block has rows 8 to 11, and so overhangs by two. The kernel is then lowered on a
"stand-in", which is a buffer of the block's full shape. Afterwards edges.py ties the stand-in to the array.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _compat
from .._compiler import ir
from .._compiler.analysis.liveness import blocks_cover, fills_block
from .._compiler.ir import Access, Buffer, Expr, Index, Point, all_of, apply, compare, expr, is_in_range, negated
from .._compiler.lowering import NUMBER, Builder, Ref, lower_jaxpr, uniform


@dataclass
class Array:
    """An Array is an operand or a result of the call. It collects every point at which the kernel touches it."""

    buffer: Buffer
    shape: tuple[Any, ...]  # the first size may be symbolic, and no stride depends on it
    rows: Index | None = None  # the value of the first size, if that is symbolic
    touched: list[Point] = field(default_factory=list)

    @property
    def extents(self) -> list[Index]:
        return [Index(size) if isinstance(size, int) else self.rows or Index() for size in self.shape]

    def clear(self, b: Builder) -> None:
        b.each(self.extents, lambda point: [ir.Store(self.buffer, point, expr.const(0, self.buffer.dtype))])


class Block:
    """A Block is the part of an array that a step sees: `sizes` elements from `starts`, in terms of the grid's axes.

    The kernel works on it in place, unless it may overhang the array or `is_private`. Then the block has a `stand_in`.
    A private block is always copied, so that it keeps its values while the kernel writes the array by another ref.
    """

    def __init__(self, b: Builder, array: Array, mapping: Any, indices: Sequence[Any], *, is_private: bool) -> None:
        """Emit the index map of a BlockMapping, which takes the `indices`, and the checks of what it returns."""
        self.array = array
        self.is_private = is_private
        self.starts: list[Index] = []
        self.sizes: list[int] = []
        self.ragged: list[int] = []  # the dimensions in which the block may overhang
        self.is_padded = False  # whether the block may start before the array
        # A TPU keeps the overhang from one step to the next, for an output that the kernel adds to.
        self.keeps_overhang = False
        self._bounded: dict[int, Index] = {}  # by dimension: how much of a pl.BoundedSlice this step has
        self._unsqueezed: list[int] = []  # the dimensions that the kernel sees

        chosen = mapping.index_map_out_tree.unflatten(map(b.index, lower_jaxpr(b, mapping.index_map_jaxpr, indices)))
        places = iter(jax.tree.leaves(chosen, is_leaf=lambda x: isinstance(x, _compat.Slice)))
        for dim, extent in zip(mapping.block_shape, array.shape, strict=True):
            self._add_dimension(b, dim, extent, next(places), mapping.origin)
        self.stand_in: Buffer | None = None
        if is_private or self.ragged:
            self.stand_in = Buffer("block", array.buffer.dtype, tuple(self.sizes), fixed=array.buffer.fixed)

    def _add_dimension(self, b: Builder, dim: Any, extent: Any, place: Any, origin: str) -> None:
        """Add the next dimension. `dim` is its entry in the block's shape, and `place` is what the index map chose."""
        from jax.experimental import pallas as pl  # importing Pallas is slow

        axis = len(self.sizes)
        size = getattr(dim, "block_size", 1)
        low, high = getattr(dim, "padding", (0, 0))
        if isinstance(dim, pl.BoundedSlice):
            place, length = Index() + place.start, Index() + place.size
            problem = f"the index map of {origin} chose a slice of {NUMBER}, where at most {size} fit"
            b.check(is_in_range(length, size + 1), problem, numbers=[length.expr()])
            self._bounded[axis] = length.clamp(0, size)
        # The index map counts in blocks for these two kinds of dimension, and in elements for the others.
        padded_start = place * (size if isinstance(dim, pl.Blocked | pl.Squeezed) else 1)
        if extent != 0:
            problem = f"the index map of {origin} chose a block outside its shape, {self.array.shape}: "
            is_empty = compare("eq", self._bounded.get(axis, 1), 0)
            is_inside = apply("bit_or", is_empty, is_in_range(padded_start, self.array.extents[axis] + low + high))
            b.check(is_inside, f"{problem}it gave {NUMBER} for axis {axis}", numbers=[place.expr()])
        start = padded_start - low
        self.starts.append(start)
        self.sizes.append(size)
        self.is_padded |= low > 0
        fits = isinstance(extent, int) and start.is_inside(extent - size + 1)
        # A block whose size divides the array's also fits, once its start has passed the check above.
        fits = fits or (not isinstance(dim, pl.Element) and size > 0 and extent % size == 0)
        if not fits or axis in self._bounded or (extent == 0 and size > 0):
            self.ragged.append(axis)
        if not isinstance(dim, pl.Squeezed):
            self._unsqueezed.append(axis)

    @property
    def ref(self) -> Ref:
        """Return the block as the kernel sees it, without its squeezed dimensions."""

        def unsqueeze(point: Point) -> list[Index]:
            indices = dict(zip(self._unsqueezed, point, strict=True))
            return [indices.get(k, Index()) for k in range(len(self.sizes))]

        whole = Ref.dense(self.stand_in) if self.stand_in else Ref(tuple(self.sizes), self.array.buffer, self._locate)
        return whole.view([self.sizes[k] for k in self._unsqueezed], unsqueeze)

    def is_covered_by(self, kernel: ir.Body, grid: Sequence[ir.Axis]) -> bool:
        """Return whether each step begins by writing its whole block, and the blocks of all steps cover the array."""
        if self._bounded or self.array.rows is not None:
            return False
        corner = [Index()] * len(self.sizes) if self.stand_in else self.starts
        revisiting = [axis for axis, _ in grid if not any(axis in start.variables for start in self.starts)]
        is_filled = fills_block(kernel, self.stand_in or self.array.buffer, corner, self.sizes, revisiting)
        return is_filled and blocks_cover(self.starts, self.sizes, self.array.shape, grid)

    def in_array(self, point: Point) -> Access:
        """Return the element of the array that is at this point of the block."""
        return Access(self.array.buffer, self._locate(point))

    def _locate(self, point: Point) -> Point:
        """Return where a point of the block is in the array, and record that the kernel touches the array there."""
        # An index that is checked only at run time may be anywhere in the block, but not outside it.
        reach = [
            i if i.is_inside(size) or size == extent else Index.of(expr.counter(size))
            for i, size, extent in zip(point, self.sizes, self.array.shape, strict=True)
        ]
        self.array.touched.append(tuple(map(Index.__add__, self.starts, reach)))
        return tuple(map(Index.__add__, self.starts, point))

    @property
    def is_whole(self) -> Expr:
        """Return the condition that this step's block lies inside the array."""
        inside = (is_in_range(self.starts[k], self.array.extents[k] - self.sizes[k] + 1) for k in self.ragged)
        return all_of([*inside, *(compare("eq", length, self.sizes[k]) for k, length in self._bounded.items())])

    def length(self, dimension: int) -> Index:
        """Return the length of this step's block in a dimension, without what lies past the array's end."""
        length = (self.array.extents[dimension] - self.starts[dimension]).clamp(0, self.sizes[dimension])
        if dimension in self._bounded:
            return Index.of(apply("min", length.expr(), self._bounded[dimension].expr()))
        return length

    def fill(self, b: Builder) -> None:
        """Fill the stand-in with NaN, or with the least integer.

        Pallas's interpreter does much the same, so a kernel that fails to mask the overhang off shows that here too.
        """
        assert self.stand_in is not None
        dtype = self.stand_in.dtype
        filler: float = np.nan if jnp.issubdtype(dtype, jnp.inexact) else 0
        if dtype.kind in "iu":
            filler = np.iinfo(dtype).min
        b.store([(Ref.dense(self.stand_in), uniform(expr.const(filler, dtype), self.sizes))])

    def copy_in(self, b: Builder) -> None:
        if self.ragged and not self.keeps_overhang:
            with b.when(negated(self.is_whole)):
                self.fill(b)
        self._copy(b, lambda in_copy, in_array: _copy_element(in_array, in_copy))

    def copy_out(self, b: Builder) -> None:
        self._copy(b, _copy_element)

    def _copy(self, b: Builder, store: Callable[[Access, Access], ir.Store]) -> None:
        """Emit `store(element of the stand-in, element of the array)` for each element that the two have in common."""
        firsts = [Index()] * len(self.sizes)
        counts = list(map(Index, self.sizes))
        for k in self.ragged:
            firsts[k] = (self.starts[k] * -1).clamp(0, self.sizes[k])
            counts[k] = self.length(k) - firsts[k]

        def stores(point: Point) -> list[ir.Store]:
            assert self.stand_in is not None
            inside = tuple(map(Index.__add__, firsts, point))
            return [store(Access(self.stand_in, inside), self.in_array(inside))]

        b.each(counts, stores)


def _copy_element(source: Access, target: Access) -> ir.Store:
    return ir.Store(target.buffer, target.point, expr.load(source.buffer, source.point))

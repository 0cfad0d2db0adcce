"""The block of an array that one step of the grid sees."""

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
    """An operand or a result, and every point of it that the kernel touches."""

    buffer: Buffer
    shape: tuple[Any, ...]  # the first may be symbolic, and no stride depends on it
    rows: Index | None = None  # its value, if so
    touched: list[Point] = field(default_factory=list)

    @property
    def extents(self) -> list[Index]:
        return [Index(size) if isinstance(size, int) else self.rows or Index() for size in self.shape]

    def clear(self, b: Builder) -> None:
        b.each(self.extents, lambda point: [ir.Store(self.buffer, point, expr.const(0, self.buffer.dtype))])


class Block:
    """A kernel works on it in place, unless it may overhang the array or must be `private`.

    Then it works on `stand_in`, a buffer of the block's shape, which edges.py later ties to the array.
    """

    def __init__(self, b: Builder, array: Array, mapping: Any, indices: Sequence[Any], private: bool) -> None:
        from jax.experimental import pallas as pl  # importing Pallas is slow

        self.array, self.private = array, private
        chosen = mapping.index_map_out_tree.unflatten(map(b.index, lower_jaxpr(b, mapping.index_map_jaxpr, indices)))
        places = iter(jax.tree.leaves(chosen, is_leaf=lambda x: isinstance(x, _compat.Slice)))
        self._bounded: dict[int, Index] = {}  # by dimension: how much of a pl.BoundedSlice this step has
        self.starts: list[Index] = []
        self.sizes: list[int] = []
        self.ragged: list[int] = []  # the dimensions in which it may overhang
        self.is_padded = False  # whether it may start before the array
        self.keeps_overhang = False  # from one step to the next, as a TPU does for an output that the kernel adds to
        self._kept: list[int] = []
        for axis, (dim, extent) in enumerate(zip(mapping.block_shape, array.shape, strict=True)):
            size = getattr(dim, "block_size", 1)
            low, high = getattr(dim, "padding", (0, 0))
            place = next(places)
            if isinstance(dim, pl.BoundedSlice):
                place, length = Index() + place.start, Index() + place.size
                problem = f"the index map of {mapping.origin} chose a slice of {NUMBER}, where at most {size} fit"
                b.check(is_in_range(length, size + 1), problem, numbers=[length.expr()])
                self._bounded[axis] = length.clamp(0, size)
            start = place * (size if isinstance(dim, pl.Blocked | pl.Squeezed) else 1)
            if extent != 0:
                problem = f"the index map of {mapping.origin} chose a block outside its shape, {array.shape}: "
                is_empty = compare("eq", self._bounded.get(axis, 1), 0)
                is_inside = apply("bit_or", is_empty, is_in_range(start, array.extents[axis] + low + high))
                b.check(is_inside, f"{problem}it gave {NUMBER} for axis {axis}", numbers=[place.expr()])
            self.starts.append(start - low)
            self.sizes.append(size)
            self.is_padded |= low > 0
            fits = isinstance(extent, int) and (start - low).is_inside(extent - size + 1)
            fits = fits or (not isinstance(dim, pl.Element) and size > 0 and extent % size == 0)
            if not fits or axis in self._bounded or (extent == 0 and size > 0):
                self.ragged.append(axis)
            if not isinstance(dim, pl.Squeezed):
                self._kept.append(axis)
        self.stand_in: Buffer | None = None
        if private or self.ragged:
            self.stand_in = Buffer("block", array.buffer.dtype, tuple(self.sizes), array.buffer.fixed)

    @property
    def ref(self) -> Ref:
        """As the kernel sees it."""
        whole = Ref.dense(self.stand_in) if self.stand_in else Ref(tuple(self.sizes), self.array.buffer, self._locate)
        unsqueezed = lambda point: [
            point[self._kept.index(k)] if k in self._kept else Index() for k in range(len(self.sizes))
        ]
        return whole.view([self.sizes[k] for k in self._kept], unsqueezed)

    def is_covered_by(self, kernel: ir.Body, grid: Sequence[ir.Axis]) -> bool:
        """Whether each step begins by writing its whole block, and the blocks of all steps cover the array."""
        if self._bounded or self.array.rows is not None:
            return False
        corner = [Index()] * len(self.sizes) if self.stand_in else self.starts
        revisiting = [axis for axis, _ in grid if not any(axis in start.variables for start in self.starts)]
        is_filled = fills_block(kernel, self.stand_in or self.array.buffer, corner, self.sizes, revisiting)
        return is_filled and blocks_cover(self.starts, self.sizes, self.array.shape, grid)

    def in_array(self, point: Point) -> Access:
        return Access(self.array.buffer, self._locate(point))

    def _locate(self, point: Point) -> Point:
        # An index that is checked only at run time may be anywhere in the block, but not outside it.
        known = [
            i if i.is_inside(size) or size == extent else Index.of(expr.counter(size))
            for i, size, extent in zip(point, self.sizes, self.array.shape, strict=True)
        ]
        self.array.touched.append(tuple(map(Index.__add__, self.starts, known)))
        return tuple(map(Index.__add__, self.starts, point))

    @property
    def is_whole(self) -> Expr:
        """Whether this step's block lies inside the array."""
        inside = (is_in_range(self.starts[k], self.array.extents[k] - self.sizes[k] + 1) for k in self.ragged)
        return all_of([*inside, *(compare("eq", length, self.sizes[k]) for k, length in self._bounded.items())])

    def length(self, dimension: int) -> Index:
        """From the block's start to the array's end, at most."""
        rest = (self.array.extents[dimension] - self.starts[dimension]).clamp(0, self.sizes[dimension])
        return (
            Index.of(apply("min", rest.expr(), self._bounded[dimension].expr())) if dimension in self._bounded else rest
        )

    def fill(self, b: Builder) -> None:
        """Much as the interpreter does, so that a kernel that fails to mask the overhang off shows that here too."""
        assert self.stand_in is not None
        dtype = self.stand_in.dtype
        filler = np.iinfo(dtype).min if dtype.kind in "iu" else np.nan if jnp.issubdtype(dtype, jnp.inexact) else 0
        b.store([(Ref.dense(self.stand_in), uniform(expr.const(filler, dtype), self.sizes))])

    def copy_in(self, b: Builder) -> None:
        if self.ragged and not self.keeps_overhang:
            with b.when(negated(self.is_whole)):
                self.fill(b)
        self._copy(b, lambda own, arrays: ir.Store(own.buffer, own.point, expr.load(arrays.buffer, arrays.point)))

    def copy_out(self, b: Builder) -> None:
        self._copy(b, lambda own, arrays: ir.Store(arrays.buffer, arrays.point, expr.load(own.buffer, own.point)))

    def _copy(self, b: Builder, store: Callable[[Access, Access], ir.Store]) -> None:
        firsts, counts = [Index()] * len(self.sizes), list(map(Index, self.sizes))
        for k in self.ragged:
            firsts[k] = (self.starts[k] * -1).clamp(0, self.sizes[k])
            counts[k] = self.length(k) - firsts[k]

        def stores(point: Point) -> list[ir.Store]:
            assert self.stand_in is not None
            inside = tuple(map(Index.__add__, firsts, point))
            return [store(Access(self.stand_in, inside), self.in_array(inside))]

        b.each(counts, stores)

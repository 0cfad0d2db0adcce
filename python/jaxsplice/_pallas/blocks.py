"""The block of an array that one step of the grid sees."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import _compat
from .._codegen import expr, ir
from .._codegen.builder import Builder
from .._codegen.expr import Buffer, Expr, Index, apply
from .._codegen.lower import lower_jaxpr, unsupported
from .._codegen.rules.indexing import all_of
from .._codegen.tile import Point, Ref, uniform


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


def _is_below(index: Index, limit: Index) -> Expr:
    """And not negative."""
    return all_of([apply("le", expr.const(0, expr.INT64), index.expr()), apply("lt", index.expr(), limit.expr())])


class Block:
    """Where it overhangs the array, or must be `private`, the kernel gets a copy. Otherwise it works in place."""

    def __init__(self, b: Builder, array: Array, mapping: Any, indices: Sequence[Any], private: bool) -> None:
        self._b, self._array = b, array
        places = iter(map(b.index, lower_jaxpr(b, mapping.index_map_jaxpr, indices)))
        self.starts: list[Index] = []
        self.sizes: list[int] = []
        self._kept: list[int] = []
        self.private = private
        self.ragged: list[int] = []  # the dimensions in which it may overhang
        for axis, (dim, extent) in enumerate(zip(mapping.block_shape, array.shape, strict=True)):
            kind, size = type(dim).__name__, getattr(dim, "block_size", 1)
            if kind not in ("Blocked", "Squeezed", "Element"):
                raise unsupported(b, f"a block dimension of the kind {kind}")
            low, high = getattr(dim, "padding", (0, 0))
            start = next(places) * (1 if kind == "Element" else size)
            if not _compat.is_static_shape([size]):
                raise unsupported(b, "a block whose size is symbolic")
            if extent != 0:
                problem = f"the index map of {mapping.origin} chose a block outside its shape, {array.shape}"
                b.check(_is_below(start, array.extents[axis] + low + high), problem)
            self.starts.append(start - low)
            self.sizes.append(size)
            fits = isinstance(extent, int) and (start - low).is_inside(extent - size + 1)
            fits = fits or (kind != "Element" and size > 0 and extent % size == 0)
            self.ragged += [axis] * (not fits or (extent == 0 and size > 0))
            self._kept += [axis] * (kind != "Squeezed")

    @property
    def may_overhang(self) -> bool:
        return bool(self.ragged)

    @property
    def extents(self) -> tuple[Any, ...]:
        """Of the array."""
        return self._array.shape

    @property
    def buffer(self) -> Buffer:
        return self._array.buffer

    @property
    def shape(self) -> list[int]:
        """As the kernel sees it."""
        return [self.sizes[k] for k in self._kept]

    @property
    def in_place(self) -> Ref:
        """The kernel's ref, for a block that is whole and not private."""
        return self._b.watched(self, Ref(tuple(self.sizes), self.buffer, self._locate)).view(
            self.shape, self._unsqueezed
        )

    def _unsqueezed(self, point: Point) -> list[Index]:
        return [point[self._kept.index(k)] if k in self._kept else Index() for k in range(len(self.sizes))]

    def offset(self, starts: Sequence[Index], point: Point) -> Index:
        """In the array, of a point of the block if that were at `starts`."""
        return expr.flatten(
            [start + i for start, i in zip(starts, self._unsqueezed(point), strict=True)], self._array.shape
        )

    def is_whole(self, starts: Sequence[Index] | None = None) -> Expr:
        """Whether this step's block lies inside the array."""
        if not self.may_overhang:
            return expr.const(True, expr.BOOL)
        places = zip(starts or self.starts, self.sizes, self._array.extents, strict=True)
        return all_of([_is_below(start, extent - size + 1) for start, size, extent in places])

    @contextlib.contextmanager
    def opened(self, whole: bool, written: bool) -> Iterator[Ref]:
        """The kernel's ref, for the steps at which the block is known to be `whole`, or for any step."""
        if not self.private and (whole or not self.may_overhang):
            yield self.in_place
            return
        copy = self._b.temporary(self.sizes, self.buffer.dtype)
        self._fill(copy)
        yield copy.view(self.shape, self._unsqueezed)
        if written:
            self._move(copy, outwards=True)

    def _locate(self, point: Point) -> Index:
        array = self._array
        # An index that is checked only at run time may be anywhere in the block, but not outside it.
        known = [
            i if i.is_inside(size) or size == extent else Index.of(expr.var(bounds=(0, size - 1)))
            for i, size, extent in zip(point, self.sizes, array.shape, strict=True)
        ]
        array.touched.append(tuple(start + i for start, i in zip(self.starts, known, strict=True)))
        return expr.flatten([start + i for start, i in zip(self.starts, point, strict=True)], array.shape)

    def _overlap(self) -> tuple[list[Index], list[Index]]:
        """Where the array begins inside the block, and how much of it there is."""
        firsts = [(start * -1).clamp(0, size) for start, size in zip(self.starts, self.sizes, strict=True)]
        ends = [(extent - self.starts[k]).clamp(0, self.sizes[k]) for k, extent in enumerate(self._array.extents)]
        return firsts, [end - first for first, end in zip(firsts, ends, strict=True)]

    def _move(self, copy: Ref, outwards: bool) -> None:
        firsts, counts = self._overlap()

        def stores(point: Point) -> list[ir.Store]:
            inside = tuple(first + i for first, i in zip(firsts, point, strict=True))
            ends = [(copy.buffer, copy.locate(inside)), (self._array.buffer, self._locate(inside))]
            return [ir.Store(*ends[outwards], expr.load(*ends[not outwards]))]

        self._b.each(counts, stores)

    def _fill(self, copy: Ref) -> None:
        # Much as the interpreter's filler, so that a kernel that fails to mask it off shows that here too.
        filler = np.iinfo(copy.dtype).min if copy.dtype.kind in "iu" else 0 if copy.dtype == expr.BOOL else np.nan
        with self._b.inside(ir.If(apply("bit_not", self.is_whole()))):
            self._b.store([(copy, uniform(expr.const(filler, copy.dtype), copy.shape))])
        self._move(copy, outwards=False)

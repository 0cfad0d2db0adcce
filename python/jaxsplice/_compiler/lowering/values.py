"""Values while a jaxpr is lowered. A tile is a rule for its elements, and costs nothing until it is stored."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..ir import Buffer, Expr, Index, Point, expr
from ..ir.location import current_location

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class LazyArray:
    shape: Shape
    dtype: np.dtype
    at: Callable[[Point], Expr]
    reads: frozenset[Buffer] = frozenset()
    cost: int = 0  # of one element, in operations
    depth: int = 0  # of the calls that `at` makes
    whole: Buffer | None = None  # if it is just that buffer's contents
    constant: Expr | None = None  # if every element is that number
    is_mask: bool = False  # whether it is bools that were just cast to numbers

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def scalar(self) -> Expr:
        return self.at((Index(),) * len(self.shape))

    def remap(self, shape: Sequence[int], source: Callable[[Point], Sequence[Index]]) -> LazyArray:
        if self.constant is not None:
            return uniform(self.constant, shape)
        return derive(shape, self.dtype, lambda point: self.at(tuple(source(point))), [self], 0)

    def broadcast(self, shape: Sequence[int], axes: Sequence[int] | None = None) -> LazyArray:
        places = range(len(shape) - len(self.shape), len(shape)) if axes is None else axes
        if tuple(shape) == self.shape and list(places) == list(range(len(shape))):
            return self
        pairs = list(zip(places, self.shape, strict=True))
        return self.remap(shape, lambda point: [Index() if size == 1 else point[axis] for axis, size in pairs])

    def reshape(self, shape: Sequence[int]) -> LazyArray:
        if tuple(shape) == self.shape:
            return self
        return replace(self.remap(shape, reshaping(shape, self.shape)), is_mask=self.is_mask)

    def transpose(self, order: Sequence[int]) -> LazyArray:
        inverse = np.argsort(order)
        return self.remap([self.shape[axis] for axis in order], lambda point: [point[k] for k in inverse])

    def part(self, axis: int, start: int | Index, sizes: Sequence[int]) -> LazyArray:
        """The stretch of an axis from `start` on, folded into axes of these sizes."""
        return self.remap(*_part(self.shape, axis, start, sizes))

    def astype(self, dtype: np.dtype) -> LazyArray:
        return self if dtype == self.dtype else elementwise(lambda x: expr.convert(x, dtype), [self], dtype)


def reshaping(new: Sequence[int], old: Sequence[int]) -> Callable[[Point], Point]:
    """From a point of the new shape to that of the old. Axes that only pass through get no division."""
    if 0 in old:
        return lambda _: (Index(),) * len(old)
    starts = lambda shape: {math.prod(shape[:k]): k for k in reversed(range(len(shape) + 1))}
    new_starts, old_starts = starts(new), starts(old)
    cuts = [(new_starts[size], old_starts[size]) for size in sorted(new_starts.keys() & old_starts.keys())]
    cuts = [*cuts[: max(len(cuts) - 1, 1)], (len(new), len(old))]

    def source(point: Point) -> Point:
        result: list[Index] = []
        for (new_start, old_start), (new_end, old_end) in itertools.pairwise(cuts):
            offset = expr.flatten(point[new_start:new_end], new[new_start:new_end])
            sizes = old[old_start:old_end]
            long = iter(expr.unflatten(offset, [size for size in sizes if size != 1]))
            result += [Index() if size == 1 else next(long) for size in sizes]
        return tuple(result)

    return source


def _part(shape: Shape, axis: int, start: int | Index, sizes: Sequence[int]) -> tuple[Shape, Callable[[Point], Point]]:
    end = axis + len(sizes)
    source = lambda point: (*point[:axis], expr.flatten(point[axis:end], sizes) + start, *point[end:])
    return (*shape[:axis], *sizes, *shape[axis + 1 :]), source


def derive(
    shape: Sequence[int], dtype: np.dtype, at: Callable[[Point], Expr], sources: Sequence[LazyArray], cost: int = 1
) -> LazyArray:
    reads = frozenset().union(*(tile.reads for tile in sources))
    total = min(cost + sum(tile.cost for tile in sources), 1000)
    location = current_location.get()
    element = functools.cache(lambda point: expr.locate(at(point), location))
    return LazyArray(tuple(shape), dtype, element, reads, total, 1 + max((t.depth for t in sources), default=0))


def elementwise(rule: Callable[..., Expr], tiles: Sequence[LazyArray], dtype: np.dtype, cost: int = 1) -> LazyArray:
    shape = np.broadcast_shapes(*(tile.shape for tile in tiles))
    if all(tile.constant for tile in tiles) and (folded := rule(*(tile.constant for tile in tiles))).op == "const":
        return uniform(folded, shape)
    tiles = [tile.broadcast(shape) for tile in tiles]
    return derive(shape, dtype, lambda point: rule(*[tile.at(point) for tile in tiles]), tiles, cost)


def uniform(value: Expr, shape: Sequence[int] = ()) -> LazyArray:
    """`value` must read no memory."""
    return LazyArray(tuple(shape), value.dtype, lambda _: value, constant=value if value.op == "const" else None)


@dataclass(frozen=True, eq=False)
class Ref:
    """Memory that can be written. `locate` gives an element's point in the buffer."""

    shape: Shape
    buffer: Buffer
    locate: Callable[[Point], Point]
    is_dense: bool = False

    @staticmethod
    def dense(buffer: Buffer) -> Ref:
        return Ref(buffer.shape, buffer, lambda point: point, is_dense=True)

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    def view(self, shape: Sequence[int], source: Callable[[Point], Sequence[Index]]) -> Ref:
        return Ref(tuple(shape), self.buffer, lambda point: self.locate(tuple(source(point))))

    def part(self, axis: int, start: int | Index, sizes: Sequence[int]) -> Ref:
        return self.view(*_part(self.shape, axis, start, sizes))

    def read(self) -> LazyArray:
        at = lambda point: expr.load(self.buffer, self.locate(point))
        whole = self.buffer if self.is_dense else None
        return LazyArray(self.shape, self.dtype, at, frozenset([self.buffer]), whole=whole)

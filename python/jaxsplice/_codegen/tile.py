"""Values while a jaxpr is lowered. A tile is a rule for its elements, and costs nothing until it is stored."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from . import expr
from .expr import Buffer, Expr, Index

Point = tuple[Index, ...]
Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Tile:
    shape: Shape
    dtype: np.dtype
    at: Callable[[Point], Expr]
    reads: frozenset[Buffer] = frozenset()
    cost: int = 0  # of one element, in operations
    depth: int = 0  # of the calls that `at` makes

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def scalar(self) -> Expr:
        return self.at((Index(),) * len(self.shape))

    def remap(self, shape: Sequence[int], source: Callable[[Point], Sequence[Index]]) -> Tile:
        return derive(shape, self.dtype, lambda point: self.at(tuple(source(point))), [self], 0)

    def broadcast(self, shape: Sequence[int], axes: Sequence[int] | None = None) -> Tile:
        places = range(len(shape) - len(self.shape), len(shape)) if axes is None else axes
        if tuple(shape) == self.shape and list(places) == list(range(len(shape))):
            return self
        pairs = list(zip(places, self.shape, strict=True))
        return self.remap(shape, lambda point: [Index() if size == 1 else point[axis] for axis, size in pairs])

    def reshape(self, shape: Sequence[int]) -> Tile:
        return self.remap(shape, lambda point: expr.unflatten(expr.flatten(point, shape), self.shape))

    def transpose(self, order: Sequence[int]) -> Tile:
        inverse = np.argsort(order)
        return self.remap([self.shape[axis] for axis in order], lambda point: [point[k] for k in inverse])

    def part(self, axis: int, start: int, sizes: Sequence[int]) -> Tile:
        """The stretch of an axis from `start` on, folded into axes of these sizes."""
        return self.remap(*_part(self.shape, axis, start, sizes))

    def astype(self, dtype: np.dtype) -> Tile:
        return self if dtype == self.dtype else elementwise(lambda x: expr.convert(x, dtype), [self], dtype)


def _part(shape: Shape, axis: int, start: int, sizes: Sequence[int]) -> tuple[Shape, Callable[[Point], Point]]:
    end = axis + len(sizes)
    source = lambda point: (*point[:axis], expr.flatten(point[axis:end], sizes) + start, *point[end:])
    return (*shape[:axis], *sizes, *shape[axis + 1 :]), source


def derive(
    shape: Sequence[int], dtype: np.dtype, at: Callable[[Point], Expr], sources: Sequence[Tile], cost: int = 1
) -> Tile:
    reads = frozenset().union(*(tile.reads for tile in sources))
    total = min(cost + sum(tile.cost for tile in sources), 1000)
    return Tile(tuple(shape), dtype, functools.cache(at), reads, total, 1 + max((t.depth for t in sources), default=0))


def elementwise(rule: Callable[..., Expr], tiles: Sequence[Tile], dtype: np.dtype, cost: int = 1) -> Tile:
    shape = np.broadcast_shapes(*(tile.shape for tile in tiles))
    tiles = [tile.broadcast(shape) for tile in tiles]
    return derive(shape, dtype, lambda point: rule(*[tile.at(point) for tile in tiles]), tiles, cost)


def uniform(value: Expr, shape: Sequence[int] = ()) -> Tile:
    """`value` must read no memory."""
    return Tile(tuple(shape), value.dtype, lambda _: value)


@dataclass(frozen=True, eq=False)
class Ref:
    """Memory that can be written. `locate` gives an element's offset in the buffer."""

    shape: Shape
    buffer: Buffer
    locate: Callable[[Point], Index]

    @staticmethod
    def dense(buffer: Buffer, shape: Sequence[int]) -> Ref:
        return Ref(tuple(shape), buffer, lambda point: expr.flatten(point, shape))

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    def view(self, shape: Sequence[int], source: Callable[[Point], Sequence[Index]]) -> Ref:
        return Ref(tuple(shape), self.buffer, lambda point: self.locate(tuple(source(point))))

    def part(self, axis: int, start: int, sizes: Sequence[int]) -> Ref:
        return self.view(*_part(self.shape, axis, start, sizes))

    def tile(self) -> Tile:
        return Tile(self.shape, self.dtype, lambda p: expr.load(self.buffer, self.locate(p)), frozenset([self.buffer]))

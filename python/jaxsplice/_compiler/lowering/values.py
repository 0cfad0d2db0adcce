"""The two kinds of value that rules take and return: lazy arrays and refs.

A *lazy array* has no memory of its own. It is a Python function, `at`, from a point to the scalar expression of the
element there. An elementwise operation wraps its operands' functions, and a transpose, slice, broadcast or reshape
changes the point that it passes on. None of them emits a statement:

    x = Ref.dense(buffer).read()    # x.at((i, j)) is buffer[i, j]
    t = x.transpose([1, 0])         # t.at((i, j)) is buffer[j, i]
    y = elementwise(lambda p, q: apply("add", p, q), [x, t], x.dtype)
                                    # y.at((i, j)) is add(buffer[i, j], buffer[j, i])

Code appears only when a statement asks for an element, and the whole chain then runs inside that statement. That is
how operations fuse. It has two consequences for a rule:

- An element is computed again each time that it is asked for. A rule that needs each element many times, as a matrix
  product does, first passes the array through `Builder.store_if_costly`.
- The loads see memory as it is when the statement runs, and not as it was when the lazy array was made. So each lazy
  array lists the buffers that it `reads`, and builder.py explains how it is stored before one of them changes.

A *ref* is memory that can be written: a buffer, or a view of part of one.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .. import ir, tuning
from ..ir import Buffer, Expr, Index, Point, expr
from ..ir.location import current_location

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class LazyArray:
    """An array whose elements are computed where they are used. Make one with `derive`, `elementwise` or `uniform`."""

    shape: Shape
    dtype: np.dtype
    at: Callable[[Point], Expr]  # gives the element at a point
    reads: frozenset[Buffer] = frozenset()  # every buffer that an element may load from
    cost: int = 0  # the operations that one element takes
    depth: int = 0  # how deeply the calls that `at` makes are nested
    whole: Buffer | None = None  # set if the array is exactly the contents of this buffer
    permuted: Buffer | None = None  # set if it has each element of this buffer once, as a reshape or a transpose does
    constant: Expr | None = None  # set if every element is this number
    is_mask: bool = False  # whether the elements are bools that were only cast to numbers

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def scalar(self) -> Expr:
        """Return the first element, for an array that has only one."""
        return self.at((Index(),) * len(self.shape))

    def at_if(self, is_inside: Expr, point: Point) -> Expr:
        """Return the element at a point that may be outside the array. It is arbitrary unless `is_inside` holds.

        Loads that may then be out of range get that condition as their mask.
        """
        element = self.at(point)
        if all(map(Index.is_inside, point, self.shape)) or not element.reads:
            return element
        given = {term: term for index in point for term in index.terms}

        def with_mask(old: Expr, new: Expr) -> Expr:
            if new.op != "load" or old in given:
                return new
            # The bounds of a quotient hold only if its dividend is not negative, so only plain terms are trusted.
            if new.data.is_inside and all(term.op == "var" or term in given for term in new.data.terms):
                return new
            return expr.load(new.data.buffer, new.data.point, ir.all_of([is_inside, expr.mask_of(new)]))

        return ir.Rewriter(given, replace=with_mask).expr(element)

    def equals(self, other: LazyArray) -> bool:
        """Return whether two arrays are sure to be equal, however they were made. Costly ones are not compared."""
        if self is other:
            return True
        is_alike = (self.shape, self.dtype, self.reads) == (other.shape, other.dtype, other.reads)
        if not is_alike or max(self.cost, other.cost) > tuning.COMPARED_COST or self.size == 0:
            return False
        _, point = ir.new_axes(self.shape)
        return self.at(point) is other.at(point)

    def remap(self, shape: Sequence[int], source: Callable[[Point], Sequence[Index]]) -> LazyArray:
        """Return an array of this shape whose element at each point is `self.at(source(point))`."""
        if self.constant is not None:
            return uniform(self.constant, shape)
        return derive(shape, self.dtype, lambda point: self.at(tuple(source(point))), [self], cost=0)

    def broadcast(self, shape: Sequence[int], axes: Sequence[int] | None = None) -> LazyArray:
        """Broadcast to a shape. Axis k becomes axis `axes[k]`; by default the last axes line up, as in NumPy."""
        if axes is None:
            axes = range(len(shape) - len(self.shape), len(shape))
        if tuple(shape) == self.shape and list(axes) == list(range(len(shape))):
            return self
        pairs = list(zip(axes, self.shape, strict=True))
        result = self.remap(shape, lambda point: [Index() if size == 1 else point[axis] for axis, size in pairs])
        return replace(result, permuted=self.permuted) if result.size == self.size else result

    def reshape(self, shape: Sequence[int]) -> LazyArray:
        if tuple(shape) == self.shape:
            return self
        return replace(self.remap(shape, reshaping(shape, self.shape)), is_mask=self.is_mask, permuted=self.permuted)

    def transpose(self, order: Sequence[int]) -> LazyArray:
        inverse = np.argsort(order)
        result = self.remap([self.shape[axis] for axis in order], lambda point: [point[k] for k in inverse])
        return replace(result, permuted=self.permuted)

    def part(self, axis: int, start: int | Index, sizes: Sequence[int]) -> LazyArray:
        """Return a slice of one axis, which begins at `start` and is reshaped into axes of these sizes.

        So `x.part(0, 4, [2, 3])` is `x[4:10].reshape(2, 3, ...)`, and `x.part(0, i, [])` is `x[i]`.
        """
        return self.remap(*_part(self.shape, axis, start, sizes))

    def astype(self, dtype: np.dtype) -> LazyArray:
        return self if dtype == self.dtype else elementwise(lambda x: expr.convert(x, dtype), [self], dtype)


def reshaping(new: Sequence[int], old: Sequence[int]) -> Callable[[Point], Point]:
    """Return the function from a point of the new shape to the point of the same element in the old shape.

    Flattening and unflattening the whole point would put a division in every index. So both shapes are split wherever
    the same number of elements lies before the split, and each group of axes is converted alone. With an old shape of
    (2, 3, 4) and a new one of (6, 4), the point (i, j) becomes (i // 3, i % 3, j), and j needs no division.
    """
    if 0 in old:
        return lambda _: (Index(),) * len(old)
    new_splits, old_splits = _splits(new), _splits(old)
    total = math.prod(old)
    shared_counts = sorted((new_splits.keys() & old_splits.keys()) - {1, total})
    bounds = [(0, 0), *((new_splits[count], old_splits[count]) for count in shared_counts), (len(new), len(old))]

    def source(point: Point) -> Point:
        result: list[Index] = []
        for (new_start, old_start), (new_end, old_end) in itertools.pairwise(bounds):
            offset = expr.flatten(point[new_start:new_end], new[new_start:new_end])
            sizes = old[old_start:old_end]
            indices = iter(expr.unflatten(offset, [size for size in sizes if size != 1]))
            result += [Index() if size == 1 else next(indices) for size in sizes]
        return tuple(result)

    return source


def _splits(shape: Sequence[int]) -> dict[int, int]:
    """Map each product of leading sizes to the fewest leading axes that have this product."""
    return {math.prod(shape[:k]): k for k in reversed(range(len(shape) + 1))}


def _part(shape: Shape, axis: int, start: int | Index, sizes: Sequence[int]) -> tuple[Shape, Callable[[Point], Point]]:
    """Return the shape that `part` gives, and the function from a point of the part to a point of the whole."""
    end = axis + len(sizes)

    def source(point: Point) -> Point:
        return (*point[:axis], expr.flatten(point[axis:end], sizes) + start, *point[end:])

    return (*shape[:axis], *sizes, *shape[axis + 1 :]), source


def derive(
    shape: Sequence[int], dtype: np.dtype, at: Callable[[Point], Expr], sources: Sequence[LazyArray], cost: int = 1
) -> LazyArray:
    """Return the lazy array whose elements `at` computes. `cost` counts the operations that `at` itself adds.

    `sources` must have every lazy array that `at` evaluates, or the Builder will not know which memory the result
    reads. `at` must emit no statement, because it is called later, and any number of times.
    """
    reads = frozenset().union(*(source.reads for source in sources))
    # A source that is used twice counts twice, so without a cap the cost could grow exponentially.
    total_cost = min(cost + sum(source.cost for source in sources), tuning.MAX_LAZY_COST)
    depth = 1 + max((source.depth for source in sources), default=0)
    # By the time that `at` is called, another equation is being lowered.
    location = current_location.get()
    element = functools.cache(lambda point: expr.locate(at(point), location))
    return LazyArray(tuple(shape), dtype, element, reads, total_cost, depth)


def elementwise(
    operation: Callable[..., Expr], operands: Sequence[LazyArray], dtype: np.dtype, cost: int = 1
) -> LazyArray:
    """Apply a function of scalar expressions to each element of the operands, which are broadcast as in NumPy."""
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    if all(x.constant for x in operands):
        folded = operation(*(x.constant for x in operands))
        if folded.op == "const":
            return uniform(folded, shape)
    operands = [x.broadcast(shape) for x in operands]
    return derive(shape, dtype, lambda point: operation(*[x.at(point) for x in operands]), operands, cost)


def uniform(value: Expr, shape: Sequence[int] = ()) -> LazyArray:
    """Return an array that has one value everywhere. The value must read no memory; `Builder.let` makes it so."""
    return LazyArray(tuple(shape), value.dtype, lambda _: value, constant=value if value.op == "const" else None)


@dataclass(frozen=True, eq=False)
class Ref:
    """A view of a buffer, which can be written with `Builder.store`."""

    shape: Shape
    buffer: Buffer
    locate: Callable[[Point], Point]  # takes a point of the view, and gives the point in the buffer
    is_dense: bool = False  # whether the view is the whole buffer, just as it is
    is_permutation: bool = False  # whether it has each element of the buffer once

    @staticmethod
    def dense(buffer: Buffer) -> Ref:
        """Return a ref to the whole of a buffer."""
        return Ref(buffer.shape, buffer, lambda point: point, is_dense=True, is_permutation=True)

    @staticmethod
    def under(array: LazyArray) -> Ref:
        """Return a ref to the memory that a `permuted` array shows, with the array's shape."""
        assert array.permuted is not None
        if array.whole:
            return Ref.dense(array.whole)
        return Ref(array.shape, array.permuted, lambda point: array.at(point).data.point, is_permutation=True)

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    def view(self, shape: Sequence[int], source: Callable[[Point], Sequence[Index]]) -> Ref:
        """Return a ref of this shape whose element at each point is this ref's element at `source(point)`."""
        return Ref(tuple(shape), self.buffer, lambda point: self.locate(tuple(source(point))))

    def part(self, axis: int, start: int | Index, sizes: Sequence[int]) -> Ref:
        """Return a view of the elements that `LazyArray.part` would select."""
        return self.view(*_part(self.shape, axis, start, sizes))

    def read(self) -> LazyArray:
        """Return a lazy array of loads from the ref. Nothing is copied, so it is not a snapshot."""
        at = lambda point: expr.load(self.buffer, self.locate(point))
        whole = self.buffer if self.is_dense else None
        permuted = self.buffer if self.is_permutation else None
        return LazyArray(self.shape, self.dtype, at, frozenset([self.buffer]), whole=whole, permuted=permuted)

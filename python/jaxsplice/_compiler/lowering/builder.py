"""Appends statements, and sees to it that no tile is evaluated after the memory that it reads has changed."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ... import _compat
from .. import ir, tuning
from ..ir import Buffer, Expr, Index, Point, expr
from ..ir.location import at, current_line
from .registry import Lower
from .values import LazyArray, Ref, uniform

NUMBER = "\1"  # in the message of a check, as in message.h


def _is_index(tile: LazyArray) -> bool:
    """Arithmetic on positions stays visible, so that bounds can be proven and loads can be contiguous."""
    if tile.reads or tile.dtype.kind not in "iub":
        return False
    if tile.size == 1:
        return True
    nodes = lambda: list(expr.walk([tile.at(ir.new_axes(tile.shape)[1])]))
    return tile.depth <= tuning.INDEX_DEPTH and len(nodes()) <= tuning.INDEX_NODES


class Builder:
    """`plans` has the function that lowers each equation. An axis that the `devices` could share is kept whole."""

    def __init__(self, plans: Mapping[Any, Lower], devices: int) -> None:
        self.plans, self._devices = plans, devices
        self.body: ir.Body = []
        self.frames: list[dict[Any, Any]] = []  # the values that are still needed, of each jaxpr being lowered
        self.grid: dict[Any, tuple[Expr, Expr]] = {}  # by axis number or name: this step's position, and the size
        self.result_buffers: set[Buffer] = set()  # that can be results of the whole piece just as they are
        self.gave_up: Buffer | None = None
        self._constants: dict[tuple[Any, ...], Buffer] = {}
        self._own: set[Buffer] = set()  # that nothing reads but the tiles in `frames`
        self._of_values: set[Buffer] = set()

    def may_shard(self, *sizes: int) -> bool:
        return any(size > 0 and math.gcd(size, self._devices) > 1 for size in sizes)

    def temporary(self, shape: Sequence[int], dtype: np.dtype, fixed: bool = False) -> Ref:
        self._own.add(buffer := Buffer("tmp", dtype, tuple(map(int, shape)), fixed))
        self._of_values.add(buffer)
        return Ref.dense(buffer)

    def constant(self, value: np.ndarray) -> LazyArray:
        data = value.tobytes()
        if value.size <= 1 or data == value.flat[0].tobytes() * value.size:
            return uniform(expr.const(value.flat[0] if value.size else 0, value.dtype), value.shape)
        fresh = Buffer("constant", value.dtype, value.shape, fixed=True, value=value)
        return Ref.dense(self._constants.setdefault((value.dtype, value.shape, data), fresh)).read()

    def let(self, value: Expr) -> Expr:
        """The value as it is now, whatever happens to memory later."""
        if value.op in ("const", "var"):
            return value
        variable = expr.var(value.dtype, value.bounds)
        self.body.append(ir.Let(variable, value))
        return variable

    def index(self, tile: LazyArray) -> Index:
        """A scalar as an index. Arithmetic on loop variables stays visible, for the sake of proofs."""
        return Index.of(self.let(tile.scalar()) if tile.reads else tile.scalar())

    def materialize(self, tile: LazyArray) -> LazyArray:
        is_scalar = tile.size == 1
        stored = uniform(self.let(tile.scalar()), tile.shape) if is_scalar else self.copy(tile, fixed=True).read()
        return dataclasses.replace(stored, is_mask=tile.is_mask)

    def cheap(self, tile: LazyArray, limit: int = 0) -> LazyArray:
        """For a tile whose elements are each needed many times."""
        return self.materialize(tile) if tile.cost > limit and not _is_index(tile) else tile

    def copy(self, tile: LazyArray, fixed: bool = False) -> Ref:
        ref = self.temporary(tile.shape, tile.dtype, fixed)
        self.store([(ref, tile)])
        return ref

    def in_memory(self, tile: LazyArray) -> Buffer:
        """A buffer that holds just the tile, for now."""
        return tile.whole or self.copy(tile, fixed=True).buffer

    def adopt(self, buffers: Iterable[Buffer]) -> None:
        """Lets values that stand for these be updated in place."""
        self._own.update(buffers)

    def result(self, aval: Any) -> Ref:
        """Memory for a value of this type."""
        aval = _compat.physical(aval)
        return self.temporary(aval.shape, aval.dtype, fixed=True)

    def can_take(self, tile: Any) -> bool:
        """Whether it is all of a large temporary that no other value stands for."""
        if not isinstance(tile, LazyArray) or tile.whole not in self._own or tile.size < tuning.IN_PLACE_SIZE:
            return False
        return not any(value is tile for frame in self.frames for value in frame.values())

    def take(self, tile: LazyArray, others: Sequence[Any]) -> tuple[Ref, list[Any]]:
        """Memory that holds the tile, to be changed: its own if it dies here. Also the `others`, safe from that."""
        if not self.can_take(tile) or tile.whole is None:
            return self.copy(tile), list(others)
        self.frames.append(dict(enumerate(others)))
        self.settle(lambda buffer: buffer is tile.whole)
        return Ref.dense(tile.whole), list(self.frames.pop().values())

    def lend(self, ref: Ref) -> Ref:
        """Marks memory as that of a ref, which no value may take for its own."""
        self._own.discard(ref.buffer)
        self._of_values.discard(ref.buffer)
        return ref

    def is_computed(self, tile: LazyArray) -> bool:
        """Whether it reads a value that was stored on the way."""
        return not tile.reads.isdisjoint(self._of_values)

    def is_ref(self, buffer: Buffer) -> bool:
        """Whether an equation with an effect might write it."""
        return not buffer.fixed and buffer not in self._of_values

    def settle(self, changes: Callable[[Buffer], bool]) -> None:
        """Stores each tile that is still needed, if it reads memory that is about to change."""
        done: dict[LazyArray, LazyArray] = {}
        for frame in self.frames:
            for name, value in frame.items():
                if isinstance(value, LazyArray) and any(map(changes, value.reads)):
                    frame[name] = done[value] = done.get(value) or self.materialize(value)

    def store(
        self, pairs: Sequence[tuple[Ref, LazyArray]], mask: LazyArray | None = None, ordered: bool = False
    ) -> None:
        """Writes tiles of one shape in one pass. All are read before any is written."""
        if 0 in pairs[0][0].shape:
            return
        axes, point = ir.new_axes(pairs[0][0].shape)
        places = {ref.buffer: ref.locate(point) for ref, _ in pairs}

        def safe(tile: LazyArray) -> Expr:
            value = tile.at(point)
            if axes and not value.reads.isdisjoint(places):
                loads = (x.data for x in expr.walk([value]) if x.op == "load")
                if any(buffer in places and (ordered or place != places[buffer]) for buffer, place in loads):
                    return self.materialize(tile).at(point)
            return value

        condition = safe(mask) if mask else None
        stores = [ir.Store(ref.buffer, places[ref.buffer], safe(tile), condition) for ref, tile in pairs]
        self.body.append(ir.Map(axes, stores, ordered))

    def each(
        self, shape: Sequence[int | Index], stores: Callable[[Point], list[ir.Store]], ordered: bool = False
    ) -> None:
        """For stores whose hazards the caller has thought about."""
        if 0 not in shape:
            axes, point = ir.new_axes(shape)
            self.body.append(ir.Map(axes, stores(point), ordered))

    def check(self, condition: Expr, problem: str, axes: Sequence[ir.Axis] = (), numbers: Sequence[Expr] = ()) -> None:
        """`problem` has a NUMBER for each of the `numbers`."""
        if condition is expr.TRUE:
            return
        step = [place for axis, (place, _) in self.grid.items() if isinstance(axis, int)]
        when = f"in step ({', '.join([NUMBER] * len(step))}) of the grid, " if step else ""
        used = [axis for axis in axes if any(axis[0] in x.variables for x in (condition, *numbers))]
        self.body.append(ir.Check(condition, used, f"{when}{problem}{at(current_line())}", [*step, *numbers]))

    def give_up(self) -> None:
        """End the program here, so that its caller runs it again in another way."""
        self.gave_up = self.gave_up or Buffer("gave_up", expr.INT32, ())
        self.body.append(ir.Check(expr.FALSE))

    @contextlib.contextmanager
    def apart(self, own: Iterable[Buffer] = ()) -> Iterator[ir.Body]:
        """Appends to a new body meanwhile, which may update `own` in place. First settle what lives across it."""
        outer = self.body, self.frames, self._own
        self.body, self.frames, self._own = [], [], set(own)
        try:
            yield self.body
        finally:
            self.body, self.frames, self._own = outer

    @contextlib.contextmanager
    def when(self, condition: Expr, own: Iterable[Buffer] = ()) -> Iterator[None]:
        with self.apart(own) as body:
            yield
        self.body.append(ir.If(condition, body))

    @contextlib.contextmanager
    def loop(self, count: int, own: Iterable[Buffer] = (), independent: bool = False) -> Iterator[Index]:
        variable = expr.counter(count)
        with self.apart(own) as body:
            yield Index.of(variable)
        self.body += body if count == 1 else [ir.Loop(variable, Index(count), body, independent)]

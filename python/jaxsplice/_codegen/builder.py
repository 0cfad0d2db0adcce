"""Appends statements, and sees to it that no tile is evaluated after the memory that it reads has changed."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import expr, ir
from .expr import Buffer, Expr, Index
from .tile import Point, Ref, Tile, uniform


def new_axes(shape: Sequence[int | Index]) -> tuple[list[ir.Axis], Point]:
    """Loop axes for a shape, and the point that they describe. An axis of length one needs no loop."""
    extents = [size if isinstance(size, Index) else Index(size) for size in shape]
    variables = [expr.var(bounds=(0, max(extent.bounds[1] - 1, 0))) for extent in extents]
    axes = [(variable, extent) for variable, extent in zip(variables, extents, strict=True) if extent != Index(1)]
    return axes, tuple(map(Index.of, variables))


class Visit(NamedTuple):
    owner: object
    buffer: Buffer
    point: Point
    offset: Index


class Builder:
    def __init__(self) -> None:
        self.body: list[ir.Statement] = []
        self.frames: list[dict[Any, Any]] = []  # the values that are still needed, of each jaxpr being lowered
        self.constants: dict[Buffer, np.ndarray] = {}
        self.grid: dict[Any, tuple[Expr, Expr]] = {}  # by axis number or name: this step's position, and the size
        self.on_debug: Callable[[Any, Sequence[Tile]], None] | None = None
        self.index_hint = ""  # ends the message about an index that is out of bounds
        self.in_lanes = False  # whether each element will become a vector
        self.visits: list[Visit] | None = None  # if set, collects the elements of watched refs that are used
        self.location = ""  # of the user's line that is being lowered

    def temporary(self, shape: Sequence[int], dtype: np.dtype, fixed: bool = False) -> Ref:
        buffer = Buffer("tmp", dtype, math.prod(shape), fixed)
        return self.watched(buffer, Ref.dense(buffer, shape))

    def watched(self, owner: object, ref: Ref) -> Ref:
        def locate(point: Point) -> Index:
            offset = ref.locate(point)
            if self.visits is not None:
                self.visits.append(Visit(owner, ref.buffer, point, offset))
            return offset

        return Ref(ref.shape, ref.buffer, locate)

    def constant(self, value: np.ndarray) -> Tile:
        if value.size <= 1 or value.tobytes() == value.flat[0].tobytes() * value.size:
            return uniform(expr.const(value.flat[0] if value.size else 0, value.dtype), value.shape)
        # A kernel may be lowered several times, and can take only so many arrays.
        same = (
            b for b, known in self.constants.items() if (b.dtype, known.tobytes()) == (value.dtype, value.tobytes())
        )
        buffer = next(same, None) or Buffer("constant", value.dtype, value.size, fixed=True)
        self.constants.setdefault(buffer, value)
        return Ref.dense(buffer, value.shape).tile()

    def let(self, value: Expr) -> Expr:
        """The value as it is now, whatever happens to memory later."""
        if value.op in ("const", "var"):
            return value
        variable = expr.var(value.dtype, value.bounds)
        self.body.append(ir.Let(variable, value))
        return variable

    def index(self, tile: Tile) -> Index:
        """A scalar as an index. Arithmetic on loop variables stays visible, for the sake of proofs."""
        return Index.of(self.let(tile.scalar()) if tile.reads else tile.scalar())

    def materialize(self, tile: Tile) -> Tile:
        if tile.size == 1:
            return uniform(self.let(tile.scalar()), tile.shape)
        ref = self.temporary(tile.shape, tile.dtype, fixed=True)
        self.store([(ref, tile)])
        return ref.tile()

    def cheap(self, tile: Tile, limit: int = 0) -> Tile:
        """For a tile whose elements are each needed many times."""
        is_index = tile.size == 1 and not tile.reads and tile.dtype.kind in "iub"
        return self.materialize(tile) if tile.cost > limit and not is_index else tile

    def copy(self, tile: Tile) -> Ref:
        ref = self.temporary(tile.shape, tile.dtype)
        self.store([(ref, tile)])
        return ref

    def settle(self, changes: Callable[[Buffer], bool]) -> None:
        """Stores each tile that is still needed, if it reads memory that is about to change."""
        done: dict[Tile, Tile] = {}
        for frame in self.frames:
            for name, value in frame.items():
                if isinstance(value, Tile) and any(map(changes, value.reads)):
                    frame[name] = done[value] = done.get(value) or self.materialize(value)

    def store(self, pairs: Sequence[tuple[Ref, Tile]], mask: Tile | None = None, ordered: bool = False) -> None:
        """Writes tiles of one shape in one pass. All are read before any is written."""
        if 0 in pairs[0][0].shape:
            return
        axes, point = new_axes(pairs[0][0].shape)
        offsets = {ref.buffer: ref.locate(point) for ref, _ in pairs}

        def safe(tile: Tile) -> Expr:
            value = tile.at(point)
            if axes and not tile.reads.isdisjoint(offsets):
                loads = (x.data for x in expr.walk([value]) if x.op == "load")
                if any(buffer in offsets and (ordered or offset != offsets[buffer]) for buffer, offset in loads):
                    return self.materialize(tile).at(point)
            return value

        condition = safe(mask) if mask else None
        stores = [ir.Store(ref.buffer, offsets[ref.buffer], safe(tile), condition) for ref, tile in pairs]
        self.body.append(ir.Map(axes, stores, ordered))

    def each(
        self, shape: Sequence[int | Index], stores: Callable[[Point], list[ir.Store]], ordered: bool = False
    ) -> None:
        """For stores whose hazards the caller has thought about."""
        if 0 not in shape:
            axes, point = new_axes(shape)
            self.body.append(ir.Map(axes, stores(point), ordered))

    def check(self, condition: Expr, problem: str) -> None:
        if condition is not expr.const(True, expr.BOOL):
            self.body.append(ir.Check(condition, f"{problem}, at {self.location}"))

    @contextlib.contextmanager
    def inside(self, statement: ir.Loop | ir.If) -> Iterator[None]:
        """The caller must first settle the values that live across it."""
        self.body.append(statement)
        with self.apart(statement.body):
            yield

    @contextlib.contextmanager
    def apart(self, body: list[ir.Statement]) -> Iterator[None]:
        """Appends to another body meanwhile."""
        outer = self.body, self.frames
        self.body, self.frames = body, []
        try:
            yield
        finally:
            self.body, self.frames = outer

    @contextlib.contextmanager
    def for_lanes(self) -> Iterator[None]:
        self.in_lanes = True
        yield
        self.in_lanes = False

    @contextlib.contextmanager
    def loop(self, count: int) -> Iterator[Index]:
        variable = expr.var(bounds=(0, max(count - 1, 0)))
        with self.inside(ir.Loop(variable, expr.const(count, expr.INT64))):
            yield Index.of(variable)

"""Chooses the order of arrays' axes in memory, so that vectors can be loaded whole, and drops unread rows."""

import collections
from collections.abc import Mapping, Set

from .. import ir
from ..axes.loops import trips
from ..ir import expr
from ..ir.expr import Access, Buffer, Index
from ..ir.rewrite import Rewriter
from .scalars import SHORT_AXIS

_LONG_AXIS = 16
_MIN_TRIPS = 16  # that pay for a transposed copy
_LONG_ROW = 128  # which is summed in vectors of its own, so that the last step of folding one no longer counts
_MAX_COPIED_BYTES = 8 << 20


def with_last(items: tuple, axis: int) -> tuple:  # type: ignore[type-arg]
    return (*items[:axis], *items[axis + 1 :], items[axis])


def _moved(homes: Mapping[Buffer, tuple[Buffer, int]]) -> Rewriter:
    """`homes` has each buffer's replacement, and the axis that is last in that."""

    def move(access: Access) -> Access:
        if access.buffer not in homes:
            return access
        home, axis = homes[access.buffer]
        return Access(home, with_last(access.point, axis))

    return Rewriter({}, move)


def _rewritten(body: ir.Body, rewriter: Rewriter, buffers: Set[Buffer]) -> ir.Body:
    return [new for s in body for new in ([s] if s.buffers.isdisjoint(buffers) else rewriter.statement(s))]


def private(body: ir.Body, local: Set[Buffer]) -> set[Buffer]:
    return set(local).difference(*(s.buffers for s in ir.leaves(body) if isinstance(s, ir.Call)))


def put_long_axes_last(body: ir.Body, local: Set[Buffer]) -> ir.Body:
    """In temporaries whose last axis is too short for a vector, such as a batch of points."""
    narrow = {x for x in private(body, local) if len(x.shape) > 1 and x.shape[-1] <= SHORT_AXIS}
    swept: dict[Buffer, set[int]] = collections.defaultdict(set)  # the long axes that some statement runs along
    for s in ir.leaves(body):
        for buffer, point in s.accesses if not narrow.isdisjoint(s.writes) else ():
            if buffer in narrow and buffer in s.writes:
                long = (k for k, size in enumerate(buffer.shape) if size >= _LONG_AXIS)
                swept[buffer].update(k for k in long if not s.defines.isdisjoint(point[k].terms))
    axes = {x: max(sorted(swept[x]), key=x.shape.__getitem__) for x in expr.in_order(swept) if swept[x]}
    homes = {buffer: (buffer.reshaped(with_last(buffer.shape, axis)), axis) for buffer, axis in axes.items()}
    return _rewritten(body, _moved(homes), homes.keys())


def transpose_invariants(body: ir.Body) -> ir.Body:
    """A loop gets a transposed copy of each matrix that it would read by columns, as for a product with a vector."""
    result: ir.Body = []
    for s in body:
        if isinstance(s, ir.Loop) and not s.independent and trips(s) >= _MIN_TRIPS:
            homes: dict[Buffer, tuple[Buffer, int]] = {}
            s = _with_copies(s, s.writes, homes)
            for buffer, (home, axis) in homes.items():
                axes, point = ir.new_axes(buffer.shape)
                result.append(ir.Map(axes, [ir.Store(home, with_last(point, axis), expr.load(buffer, point))]))
        result.append(s.replace(body=transpose_invariants(s.body)) if isinstance(s, ir.Region) else s)
    return result


def _with_copies(s: ir.Statement, changing: Set[Buffer], homes: dict[Buffer, tuple[Buffer, int]]) -> ir.Statement:
    if isinstance(s, ir.Region):
        return s.replace(body=[_with_copies(inner, changing, homes) for inner in s.body])
    if not isinstance(s, ir.Map | ir.Reduce) or not s.axes or s.axes[-1][1].most <= SHORT_AXIS:
        return s
    column, chosen = Index(0, {s.axes[-1][0]: 1}), {}
    for buffer, point in (x.data for x in s.nodes if x.op == "load" and column in x.data.point[:-1]):
        is_reused = all(index.variables <= s.defines for index in point) and buffer not in changing
        is_slow = buffer.shape[-1] <= _LONG_ROW or len(s.axes) > 1
        if is_reused and is_slow and point[-1] != column and buffer.nbytes <= _MAX_COPIED_BYTES:
            axis = point.index(column)
            home = Buffer("transposed", buffer.dtype, with_last(buffer.shape, axis), fixed=True)
            chosen[buffer] = homes.setdefault(buffer, (home, axis))
    return _moved(chosen).statement(s)[0] if chosen else s


def keep_last_rows(body: ir.Body, local: Set[Buffer]) -> ir.Body:
    """A loop that stacks a result, of which only the last row is read, overwrites one row instead."""
    rows: dict[Buffer, set[Index]] = collections.defaultdict(set)
    for access in (x.data for s in ir.nested(body) for x in s.nodes if x.op == "load" and x.data.point):
        rows[access.buffer].add(access.point[0])
    chosen = {x for x in private(body, local) if x.shape[:1] > (1,) and rows[x] == {Index(x.shape[0] - 1)}}
    writers = collections.Counter(x for s in ir.leaves(body) for x in s.writes & chosen)
    homes = {}
    for loop in (s for s in ir.nested(body) if isinstance(s, ir.Loop) and not s.independent and s.count):
        for store in (store for s in loop.body if isinstance(s, ir.Map) for store in s.stores if not store.mask):
            is_stacked = store.point[:1] == (Index(0, {loop.variable: 1}),) and loop.count == Index(
                store.buffer.shape[0]
            )
            if is_stacked and writers[store.buffer] == 1 and store.buffer not in loop.reads:
                homes[store.buffer] = Buffer(store.buffer.name, store.buffer.dtype, store.buffer.shape[1:])
    move = lambda access: Access(homes[access.buffer], access.point[1:]) if access.buffer in homes else access
    return _rewritten(body, Rewriter({}, move), homes.keys())

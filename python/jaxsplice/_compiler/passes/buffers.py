"""Gives each temporary a place: a variable if it is one value, or else scratch that others use before and after."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, field

from .. import ir
from ..analysis.liveness import lifetimes
from ..ir import Buffer, Expr, Index, expr
from .allocation import allocate, pack


@dataclass
class Arena:
    """The scratch of the whole kernel, or of one thread in one loop."""

    offsets: dict[Buffer, int] = field(default_factory=dict)
    nbytes: int = 0
    inner: dict[ir.Loop, "Arena"] = field(default_factory=dict)  # by threaded loop

    @property
    def depth(self) -> int:
        """Of the threaded loops inside it."""
        return max((1 + arena.depth for arena in self.inner.values()), default=0)

    @property
    def task_bytes(self) -> int:
        return max((max(arena.nbytes, arena.task_bytes) for arena in self.inner.values()), default=0)


def find_cells(body: ir.Body, local: Set[Buffer]) -> dict[Buffer, Expr | None]:
    """The buffers that are always taken whole, as one scalar or as one vector, each with the lanes of that."""
    cells: dict[Buffer, Expr | None] = {}
    others: set[Buffer] = set()
    for s in ir.nested(body):
        masked = {x.data.buffer for x in s.nodes if x.op == "load" and expr.mask_of(x)}
        others |= masked | {target.buffer for x in s.own_stores if x.mask or x.atomic for target in x.targets}
        for access in s.accesses:
            offset, size = access.offset, access.buffer.size
            lane = next((x for x in offset.terms if x.lane is x and x.data.count == size), None)
            is_whole = offset == Index(0, {lane: 1}) if lane else offset == Index() and size == 1
            if isinstance(s, ir.Matmul | ir.Call) or not is_whole or cells.setdefault(access.buffer, lane) is not lane:
                others.add(access.buffer)
    return {buffer: lane for buffer, lane in cells.items() if buffer in local and buffer not in others}


def pack_constants(body: ir.Body) -> tuple[bytes, dict[Buffer, int]]:
    """Return the bytes of all constants that the body reads, and the offset of each."""
    read = expr.in_order({buffer for s in body for buffer in s.reads})
    data, offsets = pack({buffer: buffer.value.tobytes() for buffer in read if buffer.value is not None})
    return bytes(data), offsets


def plan_memory(body: ir.Body, local: Set[Buffer], enters_regions: bool = True) -> Arena:
    """Lay the `local` buffers out by their lifetimes. Those of a loop on threads get an arena for each thread."""
    threaded = dict(_threaded_loops(body, local))
    lives = lifetimes(body, set(local).difference(*threaded.values()), enters_regions)
    inner = {loop: plan_memory(loop.body, own) for loop, own in threaded.items()}
    return Arena(*allocate(lives, lambda buffer: buffer.nbytes), inner)


def _threaded_loops(body: ir.Body, local: Set[Buffer]) -> Iterator[tuple[ir.Loop, set[Buffer]]]:
    """Yield the outermost loops on threads, each with the buffers that only it uses."""
    for s, own in ir.with_locals(body, local):
        if isinstance(s, ir.Loop) and s.threaded:
            yield s, own
        elif isinstance(s, ir.Region):
            yield from _threaded_loops(s.body, own)

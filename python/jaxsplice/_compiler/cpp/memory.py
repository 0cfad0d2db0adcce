"""Gives each temporary a place: a variable if it is one value, or else scratch that others use before and after."""

from collections.abc import Set
from dataclasses import dataclass, field

from .. import ir
from ..ir import expr
from ..ir.expr import Buffer, Expr, Index

ALIGNMENT = 64


@dataclass
class Arena:
    """The scratch of the whole kernel, or of one thread in one loop."""

    offsets: dict[Buffer, int] = field(default_factory=dict)
    nbytes: int = 0
    inner: dict[ir.Statement, "Arena"] = field(default_factory=dict)  # by threaded loop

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
    data, offsets = bytearray(), {}
    for buffer in expr.in_order({buffer for s in body for buffer in s.reads}):
        if buffer.value is not None:
            data += bytes(-len(data) % ALIGNMENT)
            offsets[buffer] = len(data)
            data += buffer.value.tobytes()
    return bytes(data), offsets


def plan_memory(body: ir.Body, local: Set[Buffer], enters_regions: bool = True) -> Arena:
    """A buffer lives from the first to the last statement that uses it, in the innermost body that has all its uses.

    Without `enters_regions`, it lives through the whole of a loop or a branch that uses it.
    """
    arena, lives, now = Arena(), dict[Buffer, tuple[int, int]](), 0

    def visit(block: ir.Body, buffers: Set[Buffer]) -> None:
        nonlocal now
        for s, own in ir.with_locals(block, buffers):
            start = now = now + 1
            if not enters_regions:
                own = set()
            elif isinstance(s, ir.Loop) and s.threaded:
                arena.inner[s] = plan_memory(s.body, own)
            elif isinstance(s, ir.Region):
                visit(s.body, own)
            for buffer in expr.in_order((s.buffers & buffers) - (own if isinstance(s, ir.Region) else set())):
                lives[buffer] = lives.get(buffer, (start,))[0], now

    visit(body, local)
    live: list[tuple[int, int, int]] = []  # offset, end, last use
    for buffer, (first, last) in sorted(lives.items(), key=lambda item: item[1][0]):
        size, offset = -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT, 0
        live = sorted(place for place in live if place[2] >= first)
        for start, end, _ in live:
            if start - offset >= size:
                break
            offset = end
        live.append((offset, offset + size, last))
        arena.offsets[buffer] = offset
        arena.nbytes = max(arena.nbytes, offset + size)
    return arena

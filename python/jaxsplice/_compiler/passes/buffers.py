"""Gives each temporary its place: a variable of the generated code if it is a cell, or else a stretch of scratch.

A cell is a buffer that is only ever accessed whole, as one scalar or one vector. The other temporaries share scratch
wherever their lives do not overlap. Take this body:

    map i < 64
      a[i] <- neg(in[i])
    map j < 64
      b[j] <- neg(a[j])
    map k < 64
      c[k] <- neg(b[k])
    total[] <- c[0]
    out[] <- total[]

`total` is a cell, and gets no memory. `a` is dead before `c` is written, so the two share an offset, and three arrays
of 256 bytes need 512 bytes of scratch.

A buffer stays in memory if an access to it is masked or atomic, or if a Matmul or a Call needs its address.
"""

from collections.abc import Iterator, Set
from dataclasses import dataclass, field

from .. import ir
from ..analysis.liveness import lifetimes
from ..ir import Buffer, Expr, Index, expr
from .allocation import allocate, pack


@dataclass
class Arena:
    """The layout of the scratch of a whole program, or of one thread in a threaded loop."""

    offsets: dict[Buffer, int] = field(default_factory=dict)
    nbytes: int = 0
    inner: dict[ir.Loop, "Arena"] = field(default_factory=dict)  # one thread's arena, for each threaded loop

    @property
    def depth(self) -> int:
        """Return how deeply threaded loops are nested inside this arena."""
        return max((1 + arena.depth for arena in self.inner.values()), default=0)

    @property
    def task_bytes(self) -> int:
        """Return the size of the largest arena that a thread needs, at any depth inside this one."""
        return max((max(arena.nbytes, arena.task_bytes) for arena in self.inner.values()), default=0)


def find_cells(body: ir.Body, local: Set[Buffer]) -> dict[Buffer, Expr | None]:
    """Return the local buffers that are cells, each with the variable of its lanes, or with None if it is a scalar."""
    cells: dict[Buffer, Expr | None] = {}
    in_memory: set[Buffer] = set()
    for s in ir.nested(body):
        in_memory.update(x.data.buffer for x in s.nodes if x.op == "load" and expr.mask_of(x))
        in_memory.update(x.buffer for store in s.own_stores if store.mask or store.atomic for x in store.targets)
        for access in s.accesses:
            offset, size = access.offset, access.buffer.size
            lane = next((x for x in offset.terms if x.lane is x and x.data.count == size), None)
            is_whole = offset == Index(0, {lane: 1}) if lane else offset == Index() and size == 1
            if isinstance(s, ir.Matmul | ir.Call) or not is_whole or cells.setdefault(access.buffer, lane) is not lane:
                in_memory.add(access.buffer)
    return {buffer: lane for buffer, lane in cells.items() if buffer in local and buffer not in in_memory}


def pack_constants(body: ir.Body) -> tuple[bytes, dict[Buffer, int]]:
    """Return the bytes of all constants that the body reads, and the offset of each."""
    read = expr.sorted_buffers({buffer for s in body for buffer in s.reads})
    data, offsets = pack({buffer: buffer.value.tobytes() for buffer in read if buffer.value is not None})
    return bytes(data), offsets


def plan_memory(body: ir.Body, local: Set[Buffer], enters_regions: bool = True) -> Arena:
    """Lay the `local` buffers out by their lifetimes. A buffer that only a threaded loop uses goes in an inner arena.

    Without `enters_regions`, a buffer lives through the whole of any loop or branch that uses it.
    """
    threaded = dict(_threaded_loops(body, local))
    lives = lifetimes(body, set(local).difference(*threaded.values()), enters_regions)
    inner = {loop: plan_memory(loop.body, private) for loop, private in threaded.items()}
    return Arena(*allocate(lives, lambda buffer: buffer.nbytes), inner)


def _threaded_loops(body: ir.Body, local: Set[Buffer]) -> Iterator[tuple[ir.Loop, set[Buffer]]]:
    """Yield the outermost loops on threads, each with the buffers that only it uses."""
    for s, private in ir.with_locals(body, local):
        if isinstance(s, ir.Loop) and s.threaded:
            yield s, private
        elif isinstance(s, ir.Region):
            yield from _threaded_loops(s.body, private)

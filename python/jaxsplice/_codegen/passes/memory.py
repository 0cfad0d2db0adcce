"""Gives each temporary a place: the stack if it is small, or else scratch that others use before and after."""

from collections.abc import Collection
from dataclasses import dataclass, field

from .. import ir
from ..expr import Buffer

# The C++ compiler keeps a local array of this size in registers, as far as it has them.
_LOCAL_BYTES = 512
_STACK_BYTES = 32768


@dataclass
class Layout:
    local: list[Buffer] = field(default_factory=list)
    offsets: dict[Buffer, int] = field(default_factory=dict)
    scratch_bytes: int = 0


def plan_memory(body: list[ir.Statement], outside: Collection[Buffer], lasting: Collection[Buffer]) -> Layout:
    """`lasting` buffers keep their values throughout."""
    lives = _lifetimes(body)
    lives |= {buffer: (0, 2**62) for buffer in lasting if buffer in lives}
    layout, stack = Layout(), 0
    live: list[tuple[int, int, int]] = []  # offset, end, last use
    for buffer, (first, last) in sorted(lives.items(), key=lambda item: item[1][0]):
        size = -(-buffer.size * buffer.dtype.itemsize // 64) * 64
        if buffer in outside:
            continue
        if size <= _LOCAL_BYTES and stack + size <= _STACK_BYTES:
            layout.local.append(buffer)
            stack += size
            continue
        live = sorted(place for place in live if place[2] >= first)
        offset = 0
        for start, end, _ in live:
            if start - offset >= size:
                break
            offset = end
        live.append((offset, offset + size, last))
        layout.offsets[buffer] = offset
        layout.scratch_bytes = max(layout.scratch_bytes, offset + size)
    return layout


def _lifetimes(body: list[ir.Statement]) -> dict[Buffer, tuple[int, int]]:
    """What is used both inside a loop and outside it lives throughout the loop."""
    lives: dict[Buffer, tuple[int, int]] = {}
    loops: list[tuple[int, int]] = []  # inner ones first
    now = 0

    def visit(statements: list[ir.Statement]) -> None:
        nonlocal now
        for statement in statements:
            start = now = now + 1
            for buffer in (*ir.reads(statement), *ir.writes(statement)):
                lives[buffer] = (lives.get(buffer, (now,))[0], now)
            if isinstance(statement, ir.Loop | ir.If):
                visit(statement.body)
            if isinstance(statement, ir.Loop):
                loops.append((start, now))

    visit(body)
    for start, end in loops:
        for buffer, (first, last) in lives.items():
            if first <= start <= last or first <= end < last:
                lives[buffer] = min(first, start), max(last, end)
    return lives

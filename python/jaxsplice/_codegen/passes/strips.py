"""Runs a whole loop on one strip of independent lanes at a time, so that what it carries stays in registers."""

import contextlib
from collections.abc import Sequence

from .. import expr, ir
from ..builder import Builder
from ..expr import Buffer, Expr, Index
from ..rewrite import Access, Rewriter, accesses, extents, is_pointwise, is_regular, on_axes

_MIN_TRIPS = 8


def mine_strips(body: list[ir.Statement], strip_bytes: int) -> None:
    for block in ir.blocks(body):
        block[:] = [new for statement in block for new in _stripped(statement, strip_bytes) or [statement]]


def _stripped(loop: ir.Statement, strip_bytes: int) -> list[ir.Statement] | None:
    if not isinstance(loop, ir.Loop) or loop.count is None or (loop.count.bounds or (0, 0))[0] < _MIN_TRIPS:
        return None
    maps = [statement for statement in loop.body if isinstance(statement, ir.Map) and is_regular(statement)]
    lets = [statement for statement in loop.body if isinstance(statement, ir.Let)]
    if (
        not maps
        or len(maps) + len(lets) != len(loop.body)
        or not maps[0].axes
        or any(extents(m) != extents(maps[0]) for m in maps)
    ):
        return None
    axes = maps[0].axes
    body = [on_axes(statement, axes) if isinstance(statement, ir.Map) else statement for statement in loop.body]
    maps = [statement for statement in body if isinstance(statement, ir.Map)]
    carried = {store.buffer: store.offset for statement in maps for store in statement.stores}
    changing = {loop.variable, *(let.variable for let in lets)}
    (lane, count), used = axes[-1], [offset for statement in maps for _, offset in accesses(statement)]
    depends = lambda offset, variables: any(term.free() & variables for term in offset.terms)
    if (
        not is_pointwise(maps)
        or any(buffer in carried for let in lets for buffer in ir.reads(let))
        or any(store.mask for statement in maps for store in statement.stores)
        or any(x.op == "load" for offset in carried.values() for x in expr.walk(offset.terms))
        # A loop that streams through memory is better off with its long rows.
        or any(depends(offset, changing) and depends(offset, {lane}) for offset in used)
    ):
        return None
    width = strip_bytes // max(buffer.dtype.itemsize for buffer in carried)
    if len(axes) == 1 and count.constant <= width:
        return None
    b = Builder()
    with contextlib.ExitStack() as stack:
        for variable, extent in axes[:-1]:
            stack.enter_context(b.inside(ir.Loop(variable, extent.expr())))
        whole, rest = divmod(count.constant, width)
        if whole:
            with b.loop(whole) as strip:
                b.body += _one_strip(loop, body, carried, lane, strip * width, width)
        if rest:
            b.body += _one_strip(loop, body, carried, lane, Index(whole * width), rest)
    return b.body


def _one_strip(
    loop: ir.Loop, body: Sequence[ir.Statement], carried: dict[Buffer, Index], lane: Expr, first: Index, width: int
) -> list[ir.Statement]:
    variable = expr.var(bounds=(0, width - 1))
    axes, place = [(variable, Index(width))], Index(0, {variable: 1})
    local = {buffer: Buffer("strip", buffer.dtype, width) for buffer in carried}

    def move(buffer: Buffer, offset: Index) -> Access:
        return (local[buffer], place) if buffer in local else (buffer, offset)

    rewriter = Rewriter({lane: first + place}, move)
    homes = {buffer: rewriter.index(offset) for buffer, offset in carried.items()}
    inner = [rewriter.statement(statement, axes) if isinstance(statement, ir.Map) else statement for statement in body]
    return [
        ir.Map(axes, [ir.Store(local[buffer], place, expr.load(buffer, home)) for buffer, home in homes.items()]),
        ir.Loop(loop.variable, loop.count, inner),
        ir.Map(axes, [ir.Store(buffer, home, expr.load(local[buffer], place)) for buffer, home in homes.items()]),
    ]

"""Ties the stand-ins of blocks that may overhang to their arrays."""

from collections.abc import Collection, Sequence

from .._compiler import ir
from .._compiler.axes.shortening import shorten
from .._compiler.ir import expr
from .._compiler.ir.algebra import all_of, negated
from .._compiler.ir.expr import Buffer
from .._compiler.ir.rewrite import Rewriter, fresh_copy
from .._compiler.lowering.builder import Builder
from .._compiler.lowering.rules.refs import REMEDY
from .blocks import Block

_OVERHANG = " (a block of this step overhangs its array, and reads there as the least integer)"


def in_place(step: ir.Body, blocks: Sequence[Block]) -> ir.Body:
    owners = {block.stand_in: block for block in blocks if block.ragged and not block.private}
    move = lambda access: owners[access.buffer].in_array(access.point) if access.buffer in owners else access
    return Rewriter({}, move).body(step) if owners else step


def without_overhang(step: ir.Body, blocks: Sequence[Block], whole: Collection[Buffer]) -> ir.Body | None:
    """The step in place, over only what exists. None if the overhang might affect the rest, or the `whole` buffers."""
    ragged = [(block.stand_in, block) for block in blocks if block.ragged and block.stand_in]
    if any(block.is_padded or block.private for _, block in ragged):
        return None
    lengths = {(buffer, k): block.length(k) for buffer, block in ragged for k in block.ragged}
    shortened = shorten(step, lengths, [*whole, *(buffer for buffer, _ in ragged)])
    return shortened and in_place(shortened, blocks)


def on_copies(b: Builder, step: ir.Body, blocks: Sequence[Block], lasting: Collection[Buffer]) -> ir.Body:
    """The step in place where its blocks are whole, and on copies elsewhere. `lasting` buffers outlive a step."""
    written = {buffer for s in step for buffer in s.writes}

    def with_copies(body: ir.Body, copied: Sequence[Block]) -> ir.Body:
        with b.apart() as result:
            for block in copied:
                block.copy_in(b)
            result += body
            for block in copied:
                if block.stand_in in written:
                    block.copy_out(b)
        return result

    whole = with_copies(in_place(step, blocks), [block for block in blocks if block.private])
    is_whole = all_of(block.is_whole for block in blocks)
    if is_whole is expr.TRUE:
        return whole
    edge = with_copies(_explained(step), list({block.stand_in: block for block in blocks if block.stand_in}.values()))
    edge = fresh_copy(edge, {buffer for s in edge for buffer in s.writes}.difference(lasting))
    return edge if is_whole is expr.FALSE else [ir.If(is_whole, whole), ir.If(negated(is_whole), edge)]


def _explained(body: ir.Body) -> ir.Body:
    def explain(s: ir.Statement) -> ir.Statement:
        if isinstance(s, ir.Check):
            return s.replace(message=s.message.replace(REMEDY, REMEDY + _OVERHANG))
        return s.replace(body=_explained(s.body)) if isinstance(s, ir.Region) else s

    return list(map(explain, body))

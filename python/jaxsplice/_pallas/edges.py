"""Ties the stand-ins of blocks that may overhang to their arrays."""

from collections.abc import Collection, Sequence

from .._compiler import ir
from .._compiler.ir import Buffer, Rewriter, all_of, expr, negated
from .._compiler.ir.rewrite import fresh_copy
from .._compiler.lowering import Builder
from .._compiler.lowering.rules.refs import REMEDY
from .._compiler.passes.shortening import shorten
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
    written = ir.written(step)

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
    copied = {block.stand_in: block for block in blocks if block.stand_in}
    edge = with_copies(ir.transform_leaves(step, _explained), list(copied.values()))
    edge = fresh_copy(edge, ir.written(edge).difference(lasting))
    return edge if is_whole is expr.FALSE else [ir.If(is_whole, whole), ir.If(negated(is_whole), edge)]


def _explained(s: ir.Statement) -> ir.Body:
    return [s.replace(message=s.message.replace(REMEDY, REMEDY + _OVERHANG)) if isinstance(s, ir.Check) else s]

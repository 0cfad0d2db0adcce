"""Ties the stand-ins of blocks to their arrays. blocks.py says what a stand-in and an overhang are.

There are two ways. The better is to shorten the kernel's axes to the part of each block that exists, and to work in
the arrays themselves. That suits `y[...] = 2 * x[...]`, but not a kernel that sums over the overhang. The other way is
to emit the step twice: in place for the steps whose blocks are whole, and on copies for those at an array's edge.
"""

from collections.abc import Collection, Sequence

from .._compiler import ir
from .._compiler.ir import Access, Buffer, Rewriter, all_of, expr, negated
from .._compiler.ir.rewrite import fresh_copy
from .._compiler.lowering import Builder
from .._compiler.lowering.rules.refs import REMEDY
from .._compiler.passes.shortening import shorten
from .blocks import Block

_OVERHANG = " (a block of this step overhangs its array, and reads there as the least integer)"


def _in_place(step: ir.Body, blocks: Sequence[Block]) -> ir.Body:
    """Return the step with each access to a stand-in moved to the array itself, except for private blocks."""
    owners = {block.stand_in: block for block in blocks if block.ragged and not block.is_private}

    def move(access: Access) -> Access:
        return owners[access.buffer].in_array(access.point) if access.buffer in owners else access

    return Rewriter({}, move).body(step) if owners else step


def without_overhang(step: ir.Body, blocks: Sequence[Block], whole: Collection[Buffer]) -> ir.Body | None:
    """Return the step in place, over only the elements that exist.

    Return None if the overhang might affect those elements, or the `whole` buffers, which are read later.
    """
    ragged = [(block.stand_in, block) for block in blocks if block.ragged and block.stand_in]
    if any(block.is_padded or block.is_private for _, block in ragged):
        return None
    lengths = {(buffer, k): block.length(k) for buffer, block in ragged for k in block.ragged}
    shortened = shorten(step, lengths, [*whole, *(buffer for buffer, _ in ragged)])
    return shortened and _in_place(shortened, blocks)


def on_copies(b: Builder, step: ir.Body, blocks: Sequence[Block], lasting: Collection[Buffer]) -> ir.Body:
    """Return a step that works in place where its blocks are whole, and on copies elsewhere.

    The `lasting` buffers outlive a step, so both versions share them. Each version has its own of the other buffers.
    """
    written = ir.written(step)

    def with_copies(body: ir.Body, copied: Sequence[Block]) -> ir.Body:
        with b.separate_body() as result:
            for block in copied:
                block.copy_in(b)
            result += body
            for block in copied:
                if block.stand_in in written:
                    block.copy_out(b)
        return result

    interior = with_copies(_in_place(step, blocks), [block for block in blocks if block.is_private])
    is_whole = all_of(block.is_whole for block in blocks)
    if is_whole is expr.TRUE:
        return interior
    # Two blocks may share a stand-in, which is copied just once.
    copied = {block.stand_in: block for block in blocks if block.stand_in}
    edge = with_copies(ir.transform_leaves(step, _mention_overhang), list(copied.values()))
    edge = fresh_copy(edge, ir.written(edge).difference(lasting))
    return edge if is_whole is expr.FALSE else [ir.If(is_whole, interior), ir.If(negated(is_whole), edge)]


def _mention_overhang(s: ir.Statement) -> ir.Body:
    """Add to the message of an index check that the bad index may have been read from the overhang."""
    return [s.replace(message=s.message.replace(REMEDY, REMEDY + _OVERHANG)) if isinstance(s, ir.Check) else s]

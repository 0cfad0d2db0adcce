"""Has a carry that is rewritten whole take turns between two places, so that nothing is copied back.

This is a loop of twenty steps `x = x[::-1] * 2`. Before:

    loop i < 20
      map j < 1024
        tmp1[j] <- mul(tmp[j*-1 + 1023], 2.0)
      map k < 1024
        tmp[k] <- tmp1[k]

After, with both buffers in one, and a cell that says which half is the carry:

    loop i < 20
      loop j < 1024
        tmp[turn[]*-1 + 1, j] <- mul(tmp[turn[], j*-1 + 1023], 2.0)
      turn[] <- bit_xor(turn[], 1)

The two halves of one buffer would look like a conflict between trips. So the scheduler only drops the copy, and the
buffers are joined once everything is scheduled.

A copy stays if it is small, if a call sees either buffer, or if its source is used afterwards or outside the body.
"""

from collections.abc import Set
from typing import NamedTuple

from .. import ir, tuning
from ..ir import INT32, Access, Buffer, Index, Rewriter, apply, expr, located
from ..passes.copies import copied_whole


class Swap(NamedTuple):
    """The `carry` is in the half that the `turn` cell names, and its `next` value is made in the other half."""

    carry: Buffer
    next: Buffer
    turn: Buffer

    @property
    def flip(self) -> ir.Statement:
        return ir.assign(self.turn, apply("bit_xor", expr.load(self.turn), expr.const(1, INT32)))


def find_swaps(body: ir.Body, local: Set[Buffer], fixed: Set[Buffer]) -> tuple[int, list[Swap], ir.Body] | None:
    """Find the first statement of a body with copies that can be swaps. Buffers that are `fixed` cannot take part.

    Return its position, the swaps, and what is left of it.
    """
    last_use = {buffer: k for k, s in enumerate(body) for buffer in s.buffers}
    for k, s in enumerate(body):
        swaps, kept = [], []
        taken = set(fixed)
        for store in s.stores if isinstance(s, ir.Map) and s.points >= tuning.MIN_SWAPPED else ():
            source = copied_whole(s, store)
            is_spent = (
                source is not None
                and source in local
                and store.buffer not in local
                and last_use[source] == k
                and source not in s.writes
            )
            if source and is_spent and taken.isdisjoint([source, store.buffer]):
                swaps.append(Swap(store.buffer, source, Buffer("turn", INT32, ())))
                taken |= {source, store.buffer}
            else:
                kept.append(store)
        if swaps:
            return k, swaps, [s.replace(stores=kept)] if kept else []
    return None


def join_swapped(body: ir.Body, swap: Swap) -> ir.Body:
    """Return the body with the two buffers of a swap as the halves of one, and with a first value for the turn."""
    joined = swap.carry.reshaped((2, *swap.carry.shape))
    turn = Index.of(expr.load(swap.turn, bounds=(0, 1)))
    halves = {swap.carry: turn, swap.next: Index(1) - turn}
    move = lambda x: Access(joined, (halves[x.buffer], *x.point)) if x.buffer in halves else x

    def rewrite(body: ir.Body) -> ir.Body:
        first, *others = (k for k, s in enumerate(body) if not s.buffers.isdisjoint([*halves, swap.turn]))
        if not others and isinstance(region := body[first], ir.Region):
            return [*body[:first], region.replace(body=rewrite(region.body)), *body[first + 1 :]]
        with located(body[first].location):
            start = ir.assign(swap.turn, expr.const(0, INT32))
        return [*body[:first], start, *Rewriter({}, move).where_used(body[first:], halves)]

    return rewrite(body)

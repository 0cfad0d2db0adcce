"""Prepares the operands of a loop or a branch for its body."""

from collections.abc import Iterable, Sequence
from typing import Any

from .. import tuning
from ..ir import Buffer
from .builder import Builder
from .origins import origins
from .patches import Patched
from .values import LazyArray, Ref


def capture(b: Builder, eqn: Any, operands: Sequence[Any], *, repeated: bool) -> list[Any]:
    """Return the operands in the form in which the body of `eqn` may use them.

    If the body has effects, it may write any ref, so every live lazy array that reads a ref is stored first.
    `repeated` says that every trip of a loop uses all of each operand, so a costly operand is stored too.
    """

    def may_change(buffer: Buffer) -> bool:
        return bool(eqn.effects) and b.is_ref(buffer)

    def prepare(value: Any) -> Any:
        if isinstance(value, Patched):
            return value.with_arrays(prepare)
        if not isinstance(value, LazyArray):
            return value
        if any(map(may_change, value.reads)):
            return b.materialize(value)
        return b.store_if_costly(value, 0 if value.reads else tuning.RECOMPUTED_COST) if repeated else value

    if eqn.effects:
        b.settle(may_change)
    return list(map(prepare, operands))


def take_operands(
    b: Builder, eqn: Any, operands: Sequence[Any], positions: Iterable[int]
) -> tuple[list[Ref], list[Any]]:
    """Return writable memory that holds each of the equation's operands at these positions, and the other operands.

    That list has None at the positions, and writing to the memory changes none of its values.
    """
    # A view may be slower to use than a copy, so it is taken only where the copy would be made again and again.
    updated = {origin.operand for origin in origins(b, eqn).values() if origin.is_updated} if b.is_nested else set()
    refs: list[Ref] = []
    others = list(operands)
    for k in positions:
        ref, others = b.writable(others[k], [*others[:k], None, *others[k + 1 :]], as_view=k in updated)
        refs.append(ref)
    return refs, others

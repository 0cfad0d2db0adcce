"""Estimates how often each variable of a jaxpr would be computed if it stayed lazy, and so whether to store it.

A variable's *sinks* are the statements that would compute it. They are found backwards. An equation that does not fuse
is a sink of its operands. An equation that fuses passes its result's sink on to its operands. Outputs of one shape are
stored by one statement, which is their sink. With `e = exp(x)`:

    e + 1, e * 2      One sink computes `e` once, so it stays lazy.
    e + 1, e.sum()    Two sinks would each compute all of `e`, so it is stored.
    e[1:] - e[:-1]    One sink would compute it at two points, so it is stored.
    e[::2] - e[1::2]  The two points never meet. No work is repeated, and `e` is stored only if its code is long.
    e[i], e[j].sum()  Two sinks read a few elements of a large array. The same holds.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from ... import _compat
from .. import tuning
from ..ir import FAR
from .registry import fuses

# These fuse, but read their operand at another point than that of their result.
_MOVING = {"slice", "dynamic_slice", "gather", "split", "unstack", "rev", "transpose", "roll"}


class _Use(NamedTuple):
    """One way in which a variable is read: by a sink, at the point that the equation `mover` has led to."""

    sink: Hashable
    mover: Hashable = None


class Demand:
    """Knows how the equations and the outputs of one jaxpr read each variable."""

    def __init__(self, eqns: Sequence[Any], outputs: Sequence[Any]) -> None:
        # For each variable, the elements that each of its uses reads.
        self._uses: dict[Any, dict[_Use, int]] = {v: {_Use(v.aval.shape): FAR} for v in _compat.variables(outputs)}
        for i, eqn in reversed(list(enumerate(eqns))):
            uses = self._uses_by(i, eqn)
            for v in _compat.variables(eqn.invars):
                self._uses.setdefault(v, {}).update(uses)

    def _uses_by(self, i: int, eqn: Any) -> dict[_Use, int]:
        """Return the uses that an equation, which is the `i`th, makes of each of its operands."""
        if not all(map(fuses, _compat.all_equations([eqn]))):
            return {_Use(i): FAR}
        uses: dict[_Use, int] = {}
        for k, v in enumerate(eqn.outvars):
            reached = self._uses.get(v, {})
            if self.cost_limit(v) == tuning.RECOMPUTED_COST:  # It is expected to be stored, which makes this a sink.
                uses[_Use(i)] = _size(v)
            elif len(reached) > 1 or not _MOVING.isdisjoint(map(_compat.name_of, _compat.all_equations([eqn]))):
                sink, *others = {use.sink for use in reached} or [i]
                uses[_Use(i if others else sink, (i, k))] = min(sum(reached.values()), _size(v))
            else:
                uses |= {use: min(count, _size(v)) for use, count in reached.items()}
        return uses

    def is_barely_read(self, v: Any) -> bool:
        """Return whether a variable is large, and only a small part of it is read."""
        return _size(v) >= tuning.PATCHED_SIZE and sum(self._uses.get(v, {}).values()) <= tuning.SMALL_PART * _size(v)

    def cost_limit(self, v: Any) -> int | None:
        """Return the cost of an element beyond which a variable is stored, or None if it is computed only once."""
        uses = self._uses.get(v, {})
        if len(uses) <= 1:
            return None
        is_once = len({use.sink for use in uses}) == 1 and sum(uses.values()) <= _size(v)
        return tuning.REPEATED_CODE_COST if is_once or self.is_barely_read(v) else tuning.RECOMPUTED_COST


def _size(v: Any) -> int:
    size = getattr(v.aval, "size", 0)
    return size if isinstance(size, int) else FAR  # A size may be symbolic.

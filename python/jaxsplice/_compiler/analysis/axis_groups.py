"""Finds which axes of different statements are the same axis.

An *axis group* is a set of variables, at most one from each statement, that index the same dimensions of buffers. The
batch axis of a jaxpr from `jax.vmap` is a group, and so are the rows of a softmax. Here `j` and `k` are a group,
because both index the only dimension of `tmp`:

    reduce max over i < 64 for j < 4096
      tmp[j] <- in[j, i]
    map k < 4096, l < 64
      out[k, l] <- sub(in[k, l], tmp[k])

The groups come from a union-find. Its keys are the variables and the stripes of the buffers, and each access links its
variable to its stripe. Two groups that have a statement in common are never joined.

A Call has no axes, so lowering puts an independent loop around the calls for a batch. The variable of such a *loop of
calls* can be in a group too, as an axis of every statement inside the loop.
"""

import collections
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .. import ir
from ..ir import Access, Buffer, Expr, Index
from .independence import Separation, Stripe, stripes_of

_AxesOf = Callable[[ir.Statement], Sequence[ir.Axis]]


class _BufferKey(NamedTuple):
    """A key of the union-find, which stands for one way in which an axis runs over a buffer."""

    buffer: Buffer
    stripe: Stripe
    extent: Index


@dataclass(eq=False)
class AxisGroup:
    extent: Index
    variables: dict[Expr, None] = field(default_factory=dict)  # in the order that they were found
    statements: set[ir.Statement] = field(default_factory=set)
    keys: list[Hashable] = field(default_factory=list)  # the keys of the union-find that lead to this group

    def has_member(self, s: ir.Statement) -> bool:
        """Return whether a statement, or one inside it, has one of the group's axes."""
        return s in self.statements or not self.variables.keys().isdisjoint(s.defines)


def free_axes(s: ir.Statement) -> list[ir.Axis]:
    """Return the axes of a statement that it does not reduce over."""
    return list(s.axes if isinstance(s, ir.Reduce) else s.all_axes)


def is_loop_of_calls(s: ir.Statement) -> bool:
    """Return whether a statement is an independent loop with calls in it, of which none has an effect."""
    if not (isinstance(s, ir.Loop) and s.independent and s.count and not s.count.terms):
        return False
    calls = [inner for inner in ir.leaves(s.body) if isinstance(inner, ir.Call)]
    return bool(calls) and not any(call.has_effect for call in calls)


def axes_with_loops_of_calls(body: ir.Body) -> _AxesOf:
    """Return a function that gives the axes of the loops of calls around a statement, and then its own free axes."""
    around = collections.defaultdict[ir.Statement, list[ir.Axis]](list)
    for loop in ir.nested(body):
        if isinstance(loop, ir.Loop) and loop.count and is_loop_of_calls(loop):
            for s in ir.nested([loop]):
                around[s].append((loop.variable, loop.count))
    return lambda s: [*around.get(s, ()), *free_axes(s)]


class AxisGroups:
    """Finds the axis groups of one body. `axes_of` gives the axes of a statement that may be in a group.

    With `whole_only`, an access links only where its variable runs over a whole dimension, and never to a constant.
    """

    def __init__(self, body: ir.Body, axes_of: _AxesOf = free_axes, whole_only: bool = False) -> None:
        self.axes_of = axes_of
        self._written = ir.written(body)
        self._changing = {v for s in body if not isinstance(s, ir.Let) for v in s.defines}
        self._group_of: dict[Hashable, AxisGroup] = {}  # by a variable or a _BufferKey
        self._known_stripes: dict[tuple[ir.Point, Expr], list[Stripe]] = {}
        links: list[tuple[Expr, _BufferKey]] = []
        for s in ir.nested(body):
            for variable, extent in axes_of(s):
                group = self._group_of.setdefault(variable, AxisGroup(extent, {variable: None}, keys=[variable]))
                group.statements.add(s)
                for access in s.accesses:
                    stripes = self._stripes(access, variable)
                    links += [(variable, _BufferKey(access.buffer, stripe, extent)) for stripe in stripes]
        # A buffer that is only read forces nothing, so its links come last. They still suggest what belongs together.
        for variable, key in sorted(links, key=lambda link: link[1].buffer not in self._written):
            if not whole_only or (
                key == _whole_dimension(key.buffer, key.stripe.dimension) and key.buffer.value is None
            ):
                self._join(self._group_of[variable], key)

    def _stripes(self, access: Access, variable: Expr) -> list[Stripe]:
        """Return the stripes that are one element wide, since a loop over the group can drop such a dimension."""
        if (found := self._known_stripes.get((access.point, variable))) is None:
            is_invariant = lambda x: x.variables.isdisjoint(self._changing) and x.reads.isdisjoint(self._written)
            found = [stripe for stripe in stripes_of(access.point, variable, is_invariant) if stripe.stride == 1]
            self._known_stripes[access.point, variable] = found
        return found

    def _join(self, group: AxisGroup, key: Hashable) -> None:
        """Add the key to the group. If another group has the key, merge the two, unless they share a statement."""
        other = self._group_of.setdefault(key, group)
        if other is group:
            group.keys.append(key)
        elif other.statements.isdisjoint(group.statements):
            small, large = sorted((group, other), key=lambda each: len(each.keys))
            large.variables |= small.variables
            large.statements |= small.statements
            large.keys += small.keys
            self._group_of |= dict.fromkeys(small.keys, large)

    @property
    def all(self) -> list[AxisGroup]:
        return list(dict.fromkeys(self._group_of.values()))

    def along(self, buffer: Buffer, dimension: int) -> AxisGroup | None:
        """Return the group that runs over all of a buffer's dimension, if there is one."""
        return self._group_of.get(_whole_dimension(buffer, dimension))

    def variable_of(self, group: AxisGroup, s: ir.Statement) -> Expr | None:
        """Return the statement's variable in the group, or None if the statement is not in the group."""
        return next((v for v, _ in self.axes_of(s) if v in group.variables), None)

    def separation(
        self, group: AxisGroup, watched: Collection[Buffer] = (), exempt: Collection[Buffer] = ()
    ) -> Separation:
        """Return an empty Separation, which tests whether the trips along the group are independent."""
        return Separation(lambda s: self.variable_of(group, s), group.has_member, self._stripes, watched, exempt)


def _whole_dimension(buffer: Buffer, dimension: int) -> _BufferKey:
    return _BufferKey(buffer, Stripe(dimension), Index(buffer.shape[dimension]))

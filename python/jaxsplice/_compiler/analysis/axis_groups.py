"""Which axes of different statements are the same axis.

An *axis group* is a set of variables, at most one from each statement, that index the same dimensions of buffers. The
batch axis of a jaxpr from `jax.vmap` is one, and so are the rows of a softmax. Here `i` and `k` are a group, because
both index the only dimension of `tmp`:

    reduce max over j < 64 for i < 4096:  tmp[i] <- in[i, j]
    map k < 4096, l < 64:                 out[k, l] <- sub(in[k, l], tmp[k])

The groups come from a union-find. Its keys are the variables and the stripes of the buffers, and each access links its
variable to its stripe. Two groups that have a statement in common are never joined.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field

from .. import ir
from ..ir import Access, Buffer, Expr, Index
from .independence import Separation, Stripe, stripes_of

_AxesOf = Callable[[ir.Statement], Sequence[ir.Axis]]


@dataclass(eq=False)
class AxisGroup:
    extent: Index
    variables: dict[Expr, None] = field(default_factory=dict)  # in the order that they were found
    statements: set[ir.Statement] = field(default_factory=set)
    keys: list[Hashable] = field(default_factory=list)


def free_axes(s: ir.Statement) -> list[ir.Axis]:
    """Return the axes of a statement that it does not reduce over."""
    return list(s.axes if isinstance(s, ir.Reduce) else s.all_axes)


class AxisGroups:
    """The groups of one body. `axes_of` gives the axes of a statement that may be in a group.

    If `whole_only`, an access links only where its variable runs over a whole dimension, and never to a constant.
    """

    def __init__(self, body: ir.Body, axes_of: _AxesOf = free_axes, whole_only: bool = False) -> None:
        self._written, self._axes_of = ir.written(body), axes_of
        self._changing = {v for s in body if not isinstance(s, ir.Let) for v in s.defines}
        self._of: dict[Hashable, AxisGroup] = {}  # by a variable, or by a buffer with a stripe and an extent
        links: list[tuple[Expr, tuple[Buffer, Stripe, Index]]] = []
        for s in ir.nested(body):
            for variable, extent in axes_of(s):
                group = self._of.setdefault(variable, AxisGroup(extent, {variable: None}, keys=[variable]))
                group.statements.add(s)
                links += [(variable, (x.buffer, y, extent)) for x in s.accesses for y in self._stripes(x, variable)]
        # What is only read binds nothing, so it comes last, but it does suggest which axes belong together.
        for variable, key in sorted(links, key=lambda link: link[1][0] not in self._written):
            if not whole_only or (key == _whole(key[0], key[1].dimension) and key[0].value is None):
                self._join(self._of[variable], key)

    def _stripes(self, access: Access, variable: Expr) -> list[Stripe]:
        """Return the stripes that are one element wide, since a loop over the group can drop such a dimension."""
        is_invariant = lambda x: x.variables.isdisjoint(self._changing) and x.reads.isdisjoint(self._written)
        return [stripe for stripe in stripes_of(access.point, variable, is_invariant) if stripe.stride == 1]

    def _join(self, group: AxisGroup, key: Hashable) -> None:
        other = self._of.setdefault(key, group)
        if other is group:
            group.keys.append(key)
        elif other.statements.isdisjoint(group.statements):
            small, large = sorted((group, other), key=lambda each: len(each.keys))
            large.variables |= small.variables
            large.statements |= small.statements
            large.keys += small.keys
            self._of |= dict.fromkeys(small.keys, large)

    @property
    def all(self) -> list[AxisGroup]:
        return list(dict.fromkeys(self._of.values()))

    def along(self, buffer: Buffer, dimension: int) -> AxisGroup | None:
        """Return the group that runs over all of a buffer's dimension."""
        return self._of.get(_whole(buffer, dimension))

    def variable_of(self, group: AxisGroup, s: ir.Statement) -> Expr | None:
        return next((v for v, _ in self._axes_of(s) if v in group.variables), None)

    def separation(
        self, group: AxisGroup, watched: Collection[Buffer] = (), exempt: Collection[Buffer] = ()
    ) -> Separation:
        def find_stripes(s: ir.Statement, access: Access) -> list[Stripe] | None:
            variable = self.variable_of(group, s)
            return self._stripes(access, variable) if variable else None

        return Separation(find_stripes, watched, exempt)


def _whole(buffer: Buffer, dimension: int) -> tuple[Buffer, Stripe, Index]:
    return buffer, Stripe(dimension), Index(buffer.shape[dimension])

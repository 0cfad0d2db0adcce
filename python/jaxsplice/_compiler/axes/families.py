"""Which axes of different statements are the same axis, and whether the statements keep its places apart.

A *family* is a set of variables, at most one from each statement, that index the same dimensions of arrays. The batch
axis of a jaxpr from `jax.vmap` is one, and so are the rows of a softmax.
"""

from collections.abc import Collection, Hashable, Iterator, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from .. import ir
from ..ir.expr import Access, Buffer, Expr, Index


class Placement(NamedTuple):
    """An access indexes this dimension by `base` plus the family's variable."""

    dimension: int
    base: Index


@dataclass(eq=False)
class Family:
    extent: Index
    variables: dict[Expr, None] = field(default_factory=dict)  # in the order that they were found
    statements: set[ir.Statement] = field(default_factory=set)
    keys: list[Hashable] = field(default_factory=list)

    def variable_of(self, s: ir.Statement) -> Expr | None:
        return next((v for v, _ in free_axes(s) if v in self.variables), None)


def free_axes(s: ir.Statement) -> list[ir.Axis]:
    """Those that it does not sum over."""
    return list(s.axes if isinstance(s, ir.Reduce) else s.all_axes)


def _placements(access: Access, variable: Expr, changing: Set[Expr], written: Set[Buffer]) -> Iterator[Placement]:
    for dimension, index in enumerate(access.point):
        if index.terms.get(variable) == 1:
            base = index - Index(0, {variable: 1})
            if all(x.variables.isdisjoint(changing) and x.reads.isdisjoint(written) for x in base.terms):
                yield Placement(dimension, base)


class Families:
    """Those of one body."""

    def __init__(self, body: ir.Body) -> None:
        self._written = {buffer for s in body for buffer in s.writes}
        self._changing = {v for s in body if not isinstance(s, ir.Let) for v in s.defines}
        self._of: dict[Hashable, Family] = {}  # by a variable, or by a buffer with a placement and an extent
        links: dict[bool, list[tuple[Expr, Hashable]]] = {True: [], False: []}
        for s in ir.leaves(body):
            for variable, extent in free_axes(s):
                self._of[variable] = Family(extent, {variable: None}, {s}, [variable])
                for access in s.accesses:
                    for placement in _placements(access, variable, self._changing, self._written):
                        links[access.buffer in self._written].append((variable, (access.buffer, placement, extent)))
        # What is only read binds nothing, but it does suggest which axes belong together.
        for variable, key in (*links[True], *links[False]):
            self._join(self._of[variable], key)

    def _join(self, family: Family, key: Hashable) -> None:
        other = self._of.setdefault(key, family)
        if other is family:
            family.keys.append(key)
        elif other.statements.isdisjoint(family.statements):
            small, large = sorted((family, other), key=lambda each: len(each.keys))
            large.variables |= small.variables
            large.statements |= small.statements
            large.keys += small.keys
            self._of |= dict.fromkeys(small.keys, large)

    @property
    def all(self) -> list[Family]:
        return list(dict.fromkeys(self._of.values()))

    def along(self, buffer: Buffer, dimension: int) -> Family | None:
        """The one that runs over all of a dimension."""
        return self._of.get((buffer, Placement(dimension, Index()), Index(buffer.shape[dimension])))

    def separation(self, family: Family, watched: Collection[Buffer] = ()) -> "Separation":
        return Separation(family, self._changing, self._written, watched)


class Separation:
    """Follows a run of statements for as long as each place along a family keeps to elements of its own.

    `divided` has the buffers that are written along the family, and the `watched` ones. `common` has the other
    written ones, which hold the same values for every place.
    """

    def __init__(self, family: Family, changing: Set[Expr], written: Set[Buffer], watched: Collection[Buffer]) -> None:
        self._family, self._changing, self._written = family, changing, written
        self._fits: dict[Buffer, list[Placement]] = {}  # the placements that all accesses so far have had
        self.divided: set[Buffer] = set(watched)
        self.common: set[Buffer] = set()

    def placement(self, buffer: Buffer) -> Placement:
        return self._fits[buffer][0]

    def try_add(self, statement: ir.Statement) -> bool:
        fits: dict[Buffer, list[Placement]] = {}
        divided: set[Buffer] = set()
        common: set[Buffer] = set()
        for s in ir.nested([statement]):
            variable = self._family.variable_of(s)
            if isinstance(s, ir.Matmul | ir.Call) or any(store.atomic for store in s.own_stores):
                return False
            for access in s.accesses:
                own = list(_placements(access, variable, self._changing, self._written)) if variable else []
                earlier = fits.get(access.buffer, self._fits.get(access.buffer, own))
                fits[access.buffer] = [placement for placement in earlier if placement in own]
            (divided if variable else common).update(store.buffer for store in s.own_stores)
        if not all(found for buffer, found in fits.items() if buffer in divided or buffer in self.divided):
            return False
        self._fits |= fits
        self.divided |= divided
        self.common |= common
        return True

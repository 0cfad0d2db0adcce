"""Whether the trips along an axis keep to elements of their own, so that they can run in any order.

They do if each buffer that they write has a dimension that is cut into one *stripe* for each trip, and no access leaves
its trip's stripe. With `j < 8`, the trips over `i` are independent here, in stripes of 8 along dimension 0:

    out[8*i + j, 0] <- add(out[8*i + 7, 1], in[i + 1])

This one test serves the loops that the compiler finds for itself, the grid of a Pallas kernel, and the batch of a
program that is sharded. Where it fails although a user has promised independence, conflicts.py looks for two trips that
break the promise.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from .. import ir
from ..ir import Access, Buffer, Expr, Index, Point

_IsInvariant = Callable[[Expr], bool]  # says of a term of an index whether it is the same in all accesses of all trips


class Stripe(NamedTuple):
    """In trip `i`, an access stays between `low` and `high` beyond `base + stride * i`, along this dimension."""

    dimension: int
    stride: int = 1
    base: Index = Index()
    low: int = 0
    high: int = 0

    @property
    def is_apart(self) -> bool:
        return self.high - self.low < abs(self.stride)


def stripes_of(point: Point, variable: Expr, is_invariant: _IsInvariant) -> list[Stripe]:
    """Return each way in which one access keeps the trips over `variable` apart."""
    found = []
    for dimension, index in enumerate(point):
        if stride := index.terms.get(variable):
            rest = index - Index(0, {variable: stride})
            base = rest.where(is_invariant)
            found.append(Stripe(dimension, stride, base, *(rest - base).bounds))
    return [stripe for stripe in found if stripe.is_apart]


def _in_common(some: Sequence[Stripe], others: Sequence[Stripe]) -> list[Stripe]:
    """Return the stripes that hold the accesses of both."""
    pairs = ((a, b) for a in some for b in others if (a.dimension, a.stride, a.base) == (b.dimension, b.stride, b.base))
    widened = (a._replace(low=min(a.low, b.low), high=max(a.high, b.high)) for a, b in pairs)
    return [stripe for stripe in widened if stripe.is_apart]


def keep_apart(points: Sequence[Point], variable: Expr) -> bool:
    """Whether two trips over `variable` never meet at these points of one buffer, whatever other variables hold."""
    stripes = (stripes_of(point, variable, lambda _: False) for point in points)
    return not points or bool(functools.reduce(_in_common, stripes))


class Separation:
    """Follows a run of statements for as long as the trips along one axis keep to elements of their own.

    `find_stripes` gives the stripes of one access of a statement, or None if the statement is not on the axis.
    `divided` has the buffers that statements on the axis write, and the `watched` ones. `common` has the other written
    buffers, which hold the same values in every trip. The `exempt` buffers need no stripes.
    """

    def __init__(
        self,
        find_stripes: Callable[[ir.Statement, Access], list[Stripe] | None],
        watched: Collection[Buffer] = (),
        exempt: Collection[Buffer] = (),
    ) -> None:
        self._find_stripes, self._exempt = find_stripes, exempt
        self.stripes: dict[Buffer, list[Stripe]] = {}  # that all accesses so far have kept to
        self.divided, self.common = set(watched), set[Buffer]()

    def try_add(self, statement: ir.Statement) -> bool:
        """Take in one more statement and return True, unless the trips would then meet."""
        stripes: dict[Buffer, list[Stripe]] = {}
        divided, common = set[Buffer](), set[Buffer]()
        for s in ir.nested([statement]):
            stored = {store.buffer for store in s.own_stores}
            for access in s.accesses:
                own, buffer = self._find_stripes(s, access), access.buffer
                earlier = stripes.get(buffer, self.stripes.get(buffer))
                stripes[buffer] = own or [] if earlier is None else _in_common(earlier, own or [])
                if buffer in stored and buffer not in self._exempt:
                    (common if own is None else divided).add(buffer)
        if not all(found for buffer, found in stripes.items() if buffer in divided or buffer in self.divided):
            return False
        self.stripes |= stripes
        self.divided |= divided
        self.common |= common
        return True

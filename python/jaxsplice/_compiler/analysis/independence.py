"""Proves that the trips along an axis keep to elements of their own, so that they can run in any order.

They do if each buffer that they write has a dimension that is cut into one *stripe* for each trip, and no access leaves
its trip's stripe. The trips over `i` are independent here, in stripes of 8 along dimension 0 of `out`:

    loop i < 16
      map j < 8
        out[i*8 + j, 0] <- add(out[i*8 + 7, 1], in[i + 1])

This one test serves the loops that the compiler finds for itself, the grid of a Pallas kernel, and the batch of a
program that is sharded. Where it fails although a user has promised independence, conflicts.py looks for two trips that
break the promise.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from .. import ir
from ..ir import Access, Buffer, Expr, Index, Point

# Such a function says whether a term of an index has the same value in all accesses of all trips.
_IsInvariant = Callable[[Expr], bool]


class Stripe(NamedTuple):
    """In trip `i`, the index along `dimension` is `base + stride * i`, plus an offset from `low` to `high`."""

    dimension: int
    stride: int = 1
    base: Index = Index()
    low: int = 0
    high: int = 0

    @property
    def is_apart(self) -> bool:
        """This says whether the stripes of different trips are disjoint."""
        return self.high - self.low < abs(self.stride)


def stripes_of(point: Point, variable: Expr, is_invariant: _IsInvariant) -> list[Stripe]:
    """Return a stripe for each dimension along which an access at this point keeps the trips over `variable` apart."""
    stripes = []
    for dimension, index in enumerate(point):
        if stride := index.terms.get(variable):
            offset = index - Index(0, {variable: stride})
            base = offset.where(is_invariant)  # this leaves the constant to `low` and `high`
            low, high = (offset - base).bounds
            stripes.append(Stripe(dimension, stride, base, low, high))
    return [stripe for stripe in stripes if stripe.is_apart]


def _in_common(some: Sequence[Stripe], others: Sequence[Stripe]) -> list[Stripe]:
    """Given the stripes of two sets of accesses, return the stripes that hold both sets and still keep trips apart."""
    pairs = ((a, b) for a in some for b in others if (a.dimension, a.stride, a.base) == (b.dimension, b.stride, b.base))
    widened = (a._replace(low=min(a.low, b.low), high=max(a.high, b.high)) for a, b in pairs)
    return [stripe for stripe in widened if stripe.is_apart]


def are_trips_disjoint(points: Sequence[Point], variable: Expr) -> bool:
    """Return whether no two trips over `variable` meet at these points of one buffer, whatever other variables hold."""
    stripes = (stripes_of(point, variable, lambda _: False) for point in points)
    return not points or bool(functools.reduce(_in_common, stripes))


class Separation:
    """Takes in statements one by one, for as long as the trips along one axis keep to elements of their own.

    `variable_of` gives a statement's variable for the axis, or None if the statement is not on the axis. `touches_axis`
    says whether a statement or any inside it is on the axis. `find_stripes` gives the stripes of an access. The
    `watched` buffers need stripes even if they are only read. The `exempt` buffers need none even if they are written.
    Sharding watches the inputs that it cuts, and exempts its sums.

    Taking in every statement is not yet a proof. The caller must also see to the `common` buffers: each trip needs its
    own copy, or else they must be written outside the trips.
    """

    def __init__(
        self,
        variable_of: Callable[[ir.Statement], Expr | None],
        touches_axis: Callable[[ir.Statement], bool],
        find_stripes: Callable[[Access, Expr], list[Stripe]],
        watched: Collection[Buffer] = (),
        exempt: Collection[Buffer] = (),
    ) -> None:
        self._variable_of, self._touches_axis, self._find_stripes = variable_of, touches_axis, find_stripes
        self._exempt = exempt
        # These are the stripes of each buffer that all of its accesses so far have kept to.
        self.stripes: dict[Buffer, list[Stripe]] = {}
        # These buffers must have a stripe: the watched ones, and those that statements on the axis write.
        self.divided = set(watched)
        # These buffers are written by statements that are not on the axis, so they hold the same values in every trip.
        self.common: set[Buffer] = set()

    def try_add(self, statement: ir.Statement) -> bool:
        """Take in one more statement and return True. If the trips would then meet, change nothing and return False."""
        stripes: dict[Buffer, list[Stripe]] = {}
        divided, common = set[Buffer](), set[Buffer]()
        pending = [statement]
        for s in pending:
            if isinstance(s, ir.Region) and self._touches_axis(s):
                pending += s.body
                buffers, stored = {access.buffer for access in s.accesses}, frozenset[Buffer]()
            else:
                buffers, stored = set(s.buffers), s.writes
            if variable := self._touches_axis(s) and self._variable_of(s):
                for access in s.accesses:
                    own = self._find_stripes(access, variable)
                    earlier = stripes.get(access.buffer, self.stripes.get(access.buffer))
                    stripes[access.buffer] = own if earlier in (None, own) else _in_common(earlier or [], own)
            else:  # An access from off the axis keeps to no stripe.
                stripes |= {buffer: [] for buffer in buffers}
            (divided if variable else common).update(stored.difference(self._exempt))
        if any(not stripes[buffer] for buffer in stripes if buffer in divided or buffer in self.divided):
            return False
        self.stripes |= stripes
        self.divided |= divided
        self.common |= common
        return True

"""Puts a barrier between two statements of a team wherever one thread may use memory that another one changes.

    map j < 512:  tmp[j] <- exp(in[j])          map j < 512:  tmp[j] <- exp(in[j])
    map j < 512:  out[j] <- tmp[511 - j]        barrier
                                                map j < 512:  out[j] <- tmp[511 - j]

All threads of the team pass through the same loops and branches, so a barrier may stand inside those. An independent
loop is the exception: its trips are shared among the threads, so it counts as one statement.
"""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass

from .. import ir
from ..ir import Buffer


@dataclass(frozen=True)
class _Uses:
    reads: frozenset[Buffer] = frozenset()
    writes: frozenset[Buffer] = frozenset()

    def __or__(self, other: "_Uses") -> "_Uses":
        return _Uses(self.reads | other.reads, self.writes | other.writes)


def with_barriers(body: ir.Body, private: Set[Buffer], places: Mapping[Buffer, range]) -> ir.Body:
    """Each thread has its own copy of the `private` buffers. Two buffers whose `places` overlap share memory."""
    return _Barriers(private, places).block(body, _Uses())[0]


class _Barriers:
    def __init__(self, private: Set[Buffer], places: Mapping[Buffer, range]) -> None:
        self._private, self._places = private, places

    def _uses(self, body: Iterable[ir.Statement]) -> _Uses:
        uses = _Uses()
        for s in body:
            uses |= _Uses(s.reads - self._private, s.writes - self._private)
        return uses

    def _overlap(self, some: Set[Buffer], others: Set[Buffer]) -> bool:
        own, theirs = ([self._places[x] for x in side if x in self._places] for side in (some, others))
        return not some.isdisjoint(others) or any(a.start < b.stop and b.start < a.stop for a in own for b in theirs)

    def _conflict(self, earlier: _Uses, later: _Uses) -> bool:
        return self._overlap(earlier.writes, later.reads | later.writes) or self._overlap(earlier.reads, later.writes)

    def block(self, body: ir.Body, pending: _Uses) -> tuple[ir.Body, _Uses]:
        """`pending` has what other threads may still be doing. Returns the new body, and the same for its end."""
        result: ir.Body = []
        for s in body:
            uses = self._uses([s])
            if self._conflict(pending, uses):
                result.append(ir.Barrier(location=s.location))
                pending = _Uses()
            if isinstance(s, ir.If) or (isinstance(s, ir.Loop) and not s.independent):
                s = s.replace(body=self._inside(s))
            result.append(s)
            pending |= uses
        return result, pending

    def _inside(self, region: ir.Region) -> ir.Body:
        # A slow thread may still be reading the condition or the count.
        tested = frozenset(buffer for x in region.roots for buffer in x.reads) - self._private
        body, pending = self.block(region.body, _Uses(tested))
        first_barrier = next((k for k, s in enumerate(body) if isinstance(s, ir.Barrier)), len(body))
        if isinstance(region, ir.Loop) and self._conflict(pending, self._uses(body[:first_barrier])):
            body.append(ir.Barrier(location=region.location))  # before the next trip
        return body

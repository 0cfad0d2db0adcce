"""Puts a barrier between two statements of a team wherever one thread may use memory that another one changes.

This is `y[::-1] / y.sum()`, where `y = jnp.exp(x)`. Before:

    each i < 512
      tmp[i] <- exp(in[i])
    reduce add over j < 512
      tmp1[] <- tmp[j]
    each k < 512
      out[k] <- div(tmp[k*-1 + 511], tmp1[])

After:

    each i < 512
      tmp[i] <- exp(in[i])
    barrier
    reduce add over j < 512
      tmp1[] <- tmp[j]
    each k < 512
      out[k] <- div(tmp[k*-1 + 511], tmp1[])

The pass collects the buffers that were read and written since the last barrier, and adds a barrier before the first
statement that conflicts with them. It compares whole buffers, not elements. It adds no barrier for a buffer that each
thread has its own copy of, such as `tmp1`.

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


def with_barriers(body: ir.Body, private: Set[Buffer], addresses: Mapping[Buffer, range]) -> ir.Body:
    """Return a team's body with the barriers that it needs.

    Each thread has its own copy of the `private` buffers. Two buffers whose `addresses` overlap share memory.
    """
    body, _ = _Barriers(private, addresses).block(body, _Uses())
    return body


class _Barriers:
    def __init__(self, private: Set[Buffer], addresses: Mapping[Buffer, range]) -> None:
        self._private = private
        self._addresses = addresses

    def _uses(self, body: Iterable[ir.Statement]) -> _Uses:
        uses = _Uses()
        for s in body:
            uses |= _Uses(s.reads - self._private, s.writes - self._private)
        return uses

    def _overlap(self, some: Set[Buffer], others: Set[Buffer]) -> bool:
        left, right = ([self._addresses[x] for x in side if x in self._addresses] for side in (some, others))
        return not some.isdisjoint(others) or any(a.start < b.stop and b.start < a.stop for a in left for b in right)

    def _conflict(self, earlier: _Uses, later: _Uses) -> bool:
        return self._overlap(earlier.writes, later.reads | later.writes) or self._overlap(earlier.reads, later.writes)

    def block(self, body: ir.Body, pending: _Uses) -> tuple[ir.Body, _Uses]:
        """Return the body with barriers, and the uses that other threads may not have finished at its end.

        `pending` has the uses that they may not have finished at its start.
        """
        result: ir.Body = []
        for s in body:
            uses = self._uses([s])
            if self._conflict(pending, uses):
                result.append(ir.Barrier(location=s.location))
                pending = _Uses()
            if isinstance(s, ir.If) or (isinstance(s, ir.Loop) and not s.independent):
                s = s.replace(body=self._region_body(s))
            result.append(s)
            pending |= uses
        return result, pending

    def _region_body(self, region: ir.Region) -> ir.Body:
        # A slow thread may still be reading the condition or the count.
        tested = frozenset(buffer for x in region.roots for buffer in x.reads) - self._private
        body, pending = self.block(region.body, _Uses(reads=tested))
        # In a loop, the end of one trip can overlap the next trip as far as its first barrier.
        first_barrier = next((k for k, s in enumerate(body) if isinstance(s, ir.Barrier)), len(body))
        if isinstance(region, ir.Loop) and self._conflict(pending, self._uses(body[:first_barrier])):
            body.append(ir.Barrier(location=region.location))
        return body

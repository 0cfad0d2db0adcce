"""Finds what differs between the trips of an independent loop."""

import collections
from collections.abc import Iterable, Iterator, Set

from .. import ir
from ..ir import Buffer, Expr


class Divergence:
    """`varying` has the variables and the `local` buffers that differ."""

    def __init__(self, body: ir.Body, variable: Expr, local: Set[Buffer]) -> None:
        self.varying: set[Expr | Buffer] = {variable}
        self._local = local
        self._escaping: dict[ir.Statement, set[Buffer]] = {}
        self._own: dict[ir.Statement, set[Buffer]] = {}
        self._find_escaping(body, local)
        statements, is_growing = list(ir.nested(body)), True
        while is_growing:
            count = len(self.varying)
            for s in statements:
                self.varying.update(self._spread(s))
            is_growing = len(self.varying) > count

    def differs(self, roots: Iterable[Expr | None]) -> bool:
        return any(not (self.varying.isdisjoint(x.variables) and self.varying.isdisjoint(x.reads)) for x in roots if x)

    def splits(self, region: ir.Region) -> bool:
        """Whether some trips may be inside it while others are not."""
        tests = [s.condition for s in region.body if isinstance(s, ir.Break)]
        return self.differs([*region.roots, *tests])

    def escaping(self, region: ir.Region) -> set[Buffer]:
        """What it writes, and a trip that has skipped or left it may yet read."""
        return self._escaping[region]

    def own(self, region: ir.Region) -> set[Buffer]:
        """The buffers that are used only inside it."""
        return self._own[region]

    def is_common(self, s: ir.Statement) -> bool:
        """Whether a statement without a body does the same in every trip."""
        return not isinstance(s, ir.Call) and not self.differs(s.roots) and self.varying.isdisjoint(s.writes)

    def _find_escaping(self, body: ir.Body, local: Set[Buffer]) -> None:
        readers = collections.Counter(buffer for s in body for buffer in s.reads)
        for s, own in ir.with_locals(body, local):
            if isinstance(s, ir.Region):
                # A buffer that only this body uses is filled afresh at each visit.
                is_read_beside = lambda buffer, s=s: readers[buffer] > (1 if buffer in s.reads else 0)
                self._escaping[s] = {buffer for buffer in s.writes if buffer not in local or is_read_beside(buffer)}
                self._own[s] = own
                self._find_escaping(s.body, own)

    def _spread(self, s: ir.Statement) -> Iterator[Expr | Buffer]:
        if isinstance(s, ir.Let) and self.differs([s.value]):
            yield s.variable
        if isinstance(s, ir.Region) and self.splits(s):
            yield from self.escaping(s) & self._local
        if isinstance(s, ir.Call):
            yield from s.writes
        extents = [term for _, extent in s.all_axes for term in extent.terms]
        for store in s.own_stores:
            if store.buffer in self._local and self.differs(
                [store.value, store.mask, *store.targets[0].terms, *extents]
            ):
                yield store.buffer

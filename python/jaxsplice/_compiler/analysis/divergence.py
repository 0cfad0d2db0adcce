"""Finds which values differ between the trips of an independent loop.

When trips run together, as the lanes of a vector or as a tile, a *varying* value needs a copy for each trip. Any other
value is computed once. The loop's variable is varying, and so is whatever is computed from something varying. Control
flow spreads it too. Here `tmp` is varying although only constants are stored in it, because only some trips take the
branch:

    each i < 64
      tmp[] <- 0.0
      if lt(in[i], 0.0)
        tmp[] <- 1.0
      out[i] <- tmp[]

The analysis applies these rules to every statement, until the set of varying values stops growing.
"""

import collections
from collections.abc import Iterable, Iterator, Set

from .. import ir
from ..ir import Buffer, Expr


class Divergence:
    """Analyses the `body` of a loop over `variable`. `local` has the buffers of which each trip has its own copy.

    `varying` has the variables and the local buffers that may differ between trips.
    """

    def __init__(self, body: ir.Body, variable: Expr, local: Set[Buffer]) -> None:
        self.varying: set[Expr | Buffer] = {variable}
        self._local = local
        self._escaping: dict[ir.Statement, set[Buffer]] = {}
        self._used_only_inside: dict[ir.Statement, set[Buffer]] = {}
        self._classify_buffers(body, local)
        statements = list(ir.nested(body))
        previous_size = 0
        while len(self.varying) > previous_size:
            previous_size = len(self.varying)
            for s in statements:
                self.varying.update(self._made_varying_by(s))

    def differs(self, roots: Iterable[Expr | None]) -> bool:
        """Return whether any of these expressions may differ between trips. None is ignored."""
        return any(not (self.varying.isdisjoint(x.variables) and self.varying.isdisjoint(x.reads)) for x in roots if x)

    def diverges_at(self, region: ir.Region) -> bool:
        """Return whether some trips may be inside a loop or a branch while others are not."""
        break_conditions = [s.condition for s in region.body if isinstance(s, ir.Break)]
        return self.differs([*region.roots, *break_conditions])

    def escaping(self, region: ir.Region) -> set[Buffer]:
        """Return the buffers that a loop or a branch writes, and that a trip may read after skipping or leaving it."""
        return self._escaping[region]

    def local_to(self, region: ir.Region) -> set[Buffer]:
        """Return the buffers that are used only inside a loop or a branch."""
        return self._used_only_inside[region]

    def is_uniform(self, s: ir.Statement) -> bool:
        """Return whether a statement does the same in every trip. The statement must not be a loop or a branch."""
        return not isinstance(s, ir.Call) and not self.differs(s.roots) and self.varying.isdisjoint(s.writes)

    def _classify_buffers(self, body: ir.Body, local: Set[Buffer]) -> None:
        """Record `escaping` and `own` for each loop and branch of a body, at any depth."""
        readers = collections.Counter(buffer for s in body for buffer in s.reads)
        for s, inner_local in ir.with_locals(body, local):
            if isinstance(s, ir.Region):
                # A local buffer is filled afresh each time the body runs, so it escapes only to the other statements.
                read_elsewhere = {buffer for buffer in s.writes if readers[buffer] > (1 if buffer in s.reads else 0)}
                self._escaping[s] = {buffer for buffer in s.writes if buffer not in local or buffer in read_elsewhere}
                self._used_only_inside[s] = inner_local
                self._classify_buffers(s.body, inner_local)

    def _made_varying_by(self, s: ir.Statement) -> Iterator[Expr | Buffer]:
        """Yield the variables and buffers that a statement makes varying, given what is known to vary so far."""
        if isinstance(s, ir.Let) and self.differs([s.value]):
            yield s.variable
        if isinstance(s, ir.Region) and self.diverges_at(s):
            yield from self.escaping(s) & self._local
        if isinstance(s, ir.Call):
            yield from s.writes
        extents = [term for _, extent in s.all_axes for term in extent.terms]
        for store in s.own_stores:
            operands = [store.value, store.mask, *store.targets[0].terms, *extents]
            if store.buffer in self._local and self.differs(operands):
                yield store.buffer

"""Finds what differs between runs of a body that differ only in one variable."""

from collections.abc import Collection, Iterable

from .. import expr, ir
from ..expr import Buffer, Expr


class Divergence:
    """`varying` has the variables and buffers that differ. Those that are `kept` are used beyond the body."""

    def __init__(self, body: list[ir.Statement], variable: Expr, kept: Collection[Buffer]) -> None:
        self.varying: set[Expr | Buffer] = {variable, *kept}
        self._uses = {id(s): (ir.reads(s), ir.writes(s)) for s in ir.nested(body)}
        self._escaping = {
            id(region): self._seen_after(region, block, kept)
            for block in ir.blocks(body)
            for region in block
            if isinstance(region, ir.Loop | ir.If)
        }
        count = 0
        while count < (count := len(self.varying)):
            for statement in ir.nested(body):
                self.varying.update(self._spread(statement))

    def differs(self, roots: Iterable[Expr | None]) -> bool:
        nodes = expr.walk(filter(None, roots))
        return any((x.data[0] if x.op == "load" else x) in self.varying for x in nodes)

    def splits(self, region: ir.Loop | ir.If) -> bool:
        """Whether some runs may be inside it while others are not."""
        if isinstance(region, ir.If):
            return self.differs([region.condition])
        return self.differs(s.unless for s in region.body if isinstance(s, ir.Break))

    def escaping(self, region: ir.Loop | ir.If) -> set[Buffer]:
        """What it writes, and a run that has skipped or left it may yet read."""
        return self._escaping[id(region)]

    def _seen_after(self, region: ir.Loop | ir.If, block: list[ir.Statement], kept: Collection[Buffer]) -> set[Buffer]:
        inside, beside, seen = set(map(id, ir.nested(region.body))), set(map(id, block)), set(kept)
        for key, (reads, writes) in self._uses.items():
            if key not in inside:
                # A buffer is filled where it is made. If that is beside the region, each visit starts afresh.
                seen.update(reads, writes * (key not in beside))
        return seen & {buffer for key in inside for buffer in self._uses[key][1]}

    def _spread(self, statement: ir.Statement) -> Iterable[Expr | Buffer]:
        match statement:
            case ir.Map() | ir.Reduce():
                return [s.buffer for s in ir.stores(statement) if self.differs([s.value, s.mask, *s.offset.terms])]
            case ir.Matmul(_, a, b, c):
                return [c[0]] * (bool({a[0], b[0]} & self.varying) or self.differs(ir.expressions(statement)))
            case ir.Let(variable, value):
                return [variable] * self.differs([value])
            case ir.Loop() | ir.If() if self.splits(statement):
                return self.escaping(statement)
        return []

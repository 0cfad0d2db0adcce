"""Fits small temporaries to the vectors that use them. The lanes' axis goes last, and rows are padded to whole vectors.

Padding lets a row be stored without a mask. A processor hands a plain store straight to the loads that follow it, but
they must wait for a masked one to reach the cache.
"""

import collections
from collections.abc import Iterator, Set
from typing import NamedTuple

from .. import ir, tuning
from ..analysis.cost import executions
from ..ir import Access, Buffer, Expr, Index, Rewriter, apply, compare, expr
from ..passes.layouts import never_passed, with_last
from ..target import Cpu


class _Use(NamedTuple):
    access: Access
    mask: Expr | None
    times: int


class _Layout(NamedTuple):
    """The buffer that replaces another, and the other's axis that is last in it."""

    home: Buffer
    axis: int

    def moved(self, access: Access) -> Access:
        return Access(self.home, with_last(access.point, self.axis))

    def needs_mask(self, access: Access, mask: Expr | None) -> bool:
        return mask is not None and not 0 < _reach(access, mask, self.axis) <= self.home.shape[-1]

    def cost(self, use: _Use) -> int:
        if self.moved(use.access).is_spread:
            return use.times * tuning.SPREAD_ACCESS
        return use.times * (tuning.MASKED_ACCESS if self.needs_mask(use.access, use.mask) else 1)


def fit_rows(body: ir.Body, local: Set[Buffer], target: Cpu) -> ir.Body:
    with_strides = {buffer for s in ir.leaves(body) if isinstance(s, ir.Matmul) for buffer in s.buffers}
    small = {buffer for buffer in never_passed(body, local) - with_strides if buffer.nbytes <= target.l1_bytes}
    uses: dict[Buffer, list[_Use]] = collections.defaultdict(list)
    for use in _uses(body):
        if use.access.buffer in small and use.access.point:
            uses[use.access.buffer].append(use)
    layouts = {buffer: layout for buffer, found in uses.items() if (layout := _better_layout(buffer, found))}
    return ir.transform(body, _Mover(layouts).statement) if layouts else body


def _uses(body: ir.Body) -> Iterator[_Use]:
    for s, times in executions(body):
        yield from (_Use(x.data, expr.mask_of(x), times) for x in s.nodes if x.op == "load")
        yield from (_Use(target, store.mask, times) for store in s.own_stores for target in store.targets)


def _reach(access: Access, mask: Expr | None, axis: int) -> int:
    """How far along the axis a vector goes, if its mask turns off just the lanes past the end. Otherwise zero."""
    index, lanes = access.point[axis], [term for term in access.terms if term.lane]
    if mask is None or len(lanes) != 1 or lanes[0].lane is not lanes[0] or index.terms.get(lanes[0]) != 1:
        return 0
    place, shape = Index(0, {lanes[0]: 1}), access.buffer.shape
    others = [(x, size) for k, (x, size) in enumerate(zip(access.point, shape, strict=True)) if k != axis]
    if index.bounds[0] < 0 or not all(x.is_inside(size) and lanes[0] not in x.terms for x, size in others):
        return 0
    left = Index.of((Index(shape[axis]) - (index - place)).clamp(0, lanes[0].data.count).expr())
    return index.most + 1 if mask is compare("lt", place, left) else 0


def _better_layout(buffer: Buffer, uses: list[_Use]) -> _Layout | None:
    if not any(term.lane for use in uses for term in use.access.terms):
        return None
    best = present = _Layout(buffer, len(buffer.shape) - 1)
    cost = lambda layout: sum(map(layout.cost, uses))
    for axis, size in reversed(list(enumerate(buffer.shape))):
        padded = max(size, *(_reach(use.access, use.mask, axis) for use in uses))
        shape = (*with_last(buffer.shape, axis)[:-1], padded)
        best = min(best, _Layout(buffer.reshaped(shape), axis), key=cost)
    return None if best is present else best


class _Mover:
    def __init__(self, layouts: dict[Buffer, _Layout]) -> None:
        self._layouts = layouts
        self._rewriter = Rewriter({}, self._move, self._load)

    def _move(self, access: Access) -> Access:
        return self._layouts[access.buffer].moved(access) if access.buffer in self._layouts else access

    def _is_whole(self, access: Access, mask: Expr | None) -> bool:
        return bool(
            mask and access.buffer in self._layouts and not self._layouts[access.buffer].needs_mask(access, mask)
        )

    def _load(self, old: Expr, new: Expr) -> Expr:
        if old.op == new.op == "load" and self._is_whole(old.data, expr.mask_of(old)):
            return apply("select", expr.mask_of(new) or expr.TRUE, expr.load(*new.data), expr.const(0, new.dtype))
        return new

    def _store(self, old: ir.Store) -> ir.Store:
        new = self._rewriter.store(old)
        return ir.Store(new.buffer, new.point, new.value) if self._is_whole(old.targets[0], old.mask) else new

    def statement(self, s: ir.Statement) -> ir.Body:
        if s.buffers.isdisjoint(self._layouts):
            return [s]
        if isinstance(s, ir.Map):
            return [s.replace(stores=list(map(self._store, s.stores)))]
        if not isinstance(s, ir.Region):
            return self._rewriter.statement(s)
        body = ir.transform(s.body, self.statement)
        if isinstance(s, ir.Loop):
            return [s.replace(count=s.count and self._rewriter.index(s.count), body=body)]
        return [ir.If(self._rewriter.expr(s.condition), body)]

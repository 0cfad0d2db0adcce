"""Reading and writing refs. An element that is out of range, and not masked off, fails the call."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from .... import _compat
from ... import ir, tuning
from ...ir import Access, Expr, Index, Point, all_of, apply, compare, expr, is_in_range, negated
from ..builder import NUMBER, Builder
from ..registry import Refusal, Setting, rule
from ..values import LazyArray, Ref, derive, elementwise, reshaping, uniform
from .elementwise import bitcast

_GROUP = "Refs"
REMEDY = "Keep it in range, or mask it off"
Limit = tuple[Index, int, Index]  # an index, the size that it must be below, and the index as the user wrote it
Step = Callable[[Point, list[Limit]], Point]


@dataclass
class Selection:
    """The elements of a ref that a chain of views selects."""

    base: Ref
    shape: tuple[int, ...]
    steps: list[Step] = field(default_factory=list)
    sources: list[LazyArray] = field(default_factory=list)  # index arrays; with any, elements may repeat
    dynamic: dict[int, Index] = field(default_factory=dict)  # by axis: a length that `shape` only bounds

    @property
    def lengths(self) -> list[Index]:
        return [self.dynamic.get(axis, Index(size)) for axis, size in enumerate(self.shape)]

    def resolve(self, point: Point) -> tuple[Point, list[Limit]]:
        limits: list[Limit] = []
        for step in reversed(self.steps):
            point = step(point, limits)
        return point, [limit for limit in limits if not limit[0].is_inside(limit[1])]

    @property
    def ref(self) -> Ref:
        return self.base.view(self.shape, lambda point: self.resolve(point)[0])

    @property
    def may_repeat(self) -> bool:
        """Unless each axis moves along a dimension that no other axis moves along."""
        axes, point = ir.new_axes(self.shape)
        variables = {variable for variable, _ in axes}
        moving = [[x for x in index.terms if not x.variables.isdisjoint(variables)] for index in self.resolve(point)[0]]
        return bool(self.sources) and not variables <= {terms[0] for terms in moving if len(terms) == 1}

    def read(self, mask: LazyArray | None = None) -> LazyArray:
        at = lambda point: expr.load(self.base.buffer, self.ref.locate(point), mask.at(point) if mask else None)
        sources = [self.base.read(), *self.sources, *filter(None, [mask])]
        return derive(self.shape, self.base.dtype, at, sources, tuning.GATHER_COST if self.sources or mask else 0)


def _index_step(b: Builder, access: Selection, indexer: Any) -> tuple[tuple[int, ...], Step]:
    sizes, group = access.shape, tuple(indexer.int_indexer_shape)
    integers = [k for k, item in enumerate(indexer.indices) if not isinstance(item, _compat.Slice)]
    parts: list[Any] = []
    for item in indexer.indices:
        if isinstance(item, _compat.Slice):
            start = b.index(item.start) if isinstance(item.start, LazyArray) else Index(int(item.start))
            parts.append((start, item.stride))
            continue
        tile = item if isinstance(item, LazyArray) else uniform(expr.const(item, expr.INT64))
        limit = 0 if tile.reads else tuning.RECOMPUTED_INDEX_COST
        parts.append(b.index(tile) if tile.size == 1 else b.cheap(tile, limit))
        if isinstance(parts[-1], LazyArray):
            if access.base.buffer in parts[-1].reads:
                parts[-1] = b.materialize(parts[-1])
            access.sources.append(parts[-1])
    # As in NumPy, the integer indices' axes take their place if they are neighbours, and else go first.
    first = integers[0] if integers and integers[-1] - integers[0] < len(integers) else 0
    slices = [pair for pair in zip(indexer.indices, sizes, strict=True) if isinstance(pair[0], _compat.Slice)]
    sliced = [size if isinstance(item.size, LazyArray) else int(item.size) for item, size in slices]
    access.dynamic = {}
    for k, (item, size) in enumerate(slices):
        if isinstance(item.size, LazyArray):
            length, problem = b.index(item.size), f"a slice's size, {NUMBER}, does not fit an axis of {size}"
            b.check(is_in_range(length, size + 1), problem, numbers=[length.expr()])
            access.dynamic[k if k < first else k + len(group)] = length.clamp(0, size)

    def step(point: Point, limits: list[Limit]) -> Point:
        rest, source = iter((*point[:first], *point[first + len(group) :])), []
        for part, size in zip(parts, sizes, strict=True):
            if isinstance(part, LazyArray):
                part = Index.of(part.broadcast(group).at(point[first : first + len(group)]))
            source.append(part[0] + next(rest) * part[1] if isinstance(part, tuple) else _wrapped(part, size))
            limits.append((source[-1], size, source[-1] if isinstance(part, tuple) else part))
        return tuple(source)

    return (*sliced[:first], *group, *sliced[first:]), step


def _wrapped(index: Index, size: int) -> Index:
    if index.bounds[0] >= 0:
        return index
    return Index.of(apply("select", compare("lt", index, 0), (index + size).expr(), index.expr()))


def _view_step(b: Builder, access: Selection, transform: Any) -> tuple[tuple[int, ...], Step]:
    old = access.shape
    if isinstance(transform, _compat.Indexer):
        return _index_step(b, access, transform)
    if isinstance(transform, _compat.Reshape):
        return tuple(transform.shape), lambda point, _: reshaping(transform.shape, old)(point)
    order = list(transform.permutation if isinstance(transform, _compat.Transpose) else range(len(old)))
    return tuple(old[k] for k in order), lambda point, _: tuple(point[order.index(k)] for k in range(len(old)))


def check_view(transforms: Sequence[Any], may_bitcast: bool = False) -> None:
    """Refuse a view that `select` cannot follow. Its indices are variables of the jaxpr, or numbers."""
    known = _compat.Reshape, _compat.Transpose, *_compat.MEMORY_SPACE_CASTS
    is_dynamic = False
    for transform in transforms:
        if isinstance(transform, _compat.Indexer):
            is_dynamic = any(isinstance(x, _compat.Slice) and hasattr(x.size, "aval") for x in transform.indices)
        elif is_dynamic:
            raise Refusal("a further view of a slice whose size is known only at run time")
        elif not isinstance(transform, known) and not (may_bitcast and isinstance(transform, _compat.Bitcast)):
            raise Refusal(f"a view of a ref through {type(transform).__name__}")


def _check_access(setting: Setting, eqn: Any) -> None:
    if "args_tree" in eqn.params:
        check_view(eqn.params["args_tree"].unflatten(eqn.invars)[1])
    else:
        tree = eqn.params["tree"]
        indices = eqn.invars[len(eqn.invars) - tree.num_leaves :]
        check_view(tree.unflatten(indices), may_bitcast=eqn.primitive.name != "addupdate")


def select(
    b: Builder, ref: Ref, transforms: Sequence[Any], mask: LazyArray | None = None
) -> tuple[Selection, LazyArray | None]:
    access = Selection(ref, ref.shape)
    for transform in transforms:
        access.shape, step = _view_step(b, access, transform)
        access.steps.append(step)
    mask = b.cheap(mask, tuning.RECOMPUTED_INDEX_COST).broadcast(access.shape) if mask else None
    if 0 not in access.shape:
        _check_range(b, access, mask)
    return access, mask


def _check_range(b: Builder, access: Selection, mask: LazyArray | None) -> None:
    axes, point = ir.new_axes(access.lengths)
    limits, variables = access.resolve(point)[1], {variable for variable, _ in axes}
    where = f"a ref of shape {access.base.shape}" + (" or a view of it" if len(access.steps) > 1 else "")
    linear = all(term in variables or term.variables.isdisjoint(variables) for i, *_ in limits for term in i.terms)
    if linear and mask is None and not access.dynamic:  # the two ends are enough
        ends = []
        for index, size, written in limits:
            moving = index.where(variables.__contains__)
            ends += [(index - moving + end, size, written - moving + end) for end in moving.bounds]
        limits, axes = ends, []
    inside, culprit = expr.TRUE, expr.const(0, expr.INT64)
    for index, size, written in reversed(limits):
        inside = all_of([is_in_range(index, size), inside])
        culprit = apply("select", is_in_range(index, size), culprit, written.expr())
    allowed = apply("bit_or", inside, negated(mask.at(point))) if mask else inside
    b.check(allowed, f"the index {NUMBER} is out of bounds for {where}. {REMEDY}", axes, [culprit])


def _by_rows(x: LazyArray, dtype: Any) -> LazyArray:
    """Its bits as another type. As on a TPU, the last axis but one takes up any change of width."""
    old, new = map(jax.dtypes.itemsize_bits, (x.dtype, dtype))
    if old == new:
        return bitcast(x, np.dtype(dtype), x.shape)
    *outer, rows, columns = x.shape
    swapped, shape = [*range(len(outer) + 1), len(outer) + 2, len(outer) + 1], [*outer, rows * old // new, columns]
    if old < new:
        return bitcast(x.part(len(outer), 0, [shape[-2], new // old]).transpose(swapped), np.dtype(dtype), shape)
    return bitcast(x, np.dtype(dtype), [*x.shape, old // new]).transpose(swapped).reshape(shape)


@contextlib.contextmanager
def through_bitcasts(
    b: Builder, ref: Ref, transforms: Sequence[Any], writes: bool
) -> Iterator[tuple[Ref, Sequence[Any]]]:
    """The same view without a bitcast. What has one is worked on in a copy."""
    k = next((k for k, x in enumerate(transforms) if isinstance(x, _compat.Bitcast)), None)
    if k is None:
        yield ref, transforms
        return
    original = select(b, ref, transforms[:k])[0]
    copy = b.lend(b.copy(_by_rows(original.read(), transforms[k].dtype)))
    with through_bitcasts(b, copy, transforms[k + 1 :], writes) as view:
        yield view
    if writes:
        _write(b, original, _by_rows(copy.read(), ref.dtype), None)


def _write(b: Builder, access: Selection, value: LazyArray, mask: LazyArray | None) -> LazyArray:
    old = access.read(mask)
    if mask:
        old = elementwise(lambda *xs: apply("select", *xs), [mask, old, value], old.dtype)
    old = b.materialize(old)  # dead code, if nothing uses it
    b.settle(lambda buffer: buffer is access.base.buffer)
    b.store([(access.ref, value.broadcast(access.shape))], mask, ordered=access.may_repeat)
    return old


@rule("get", _GROUP, plan=_check_access)
def _get(b: Builder, eqn: Any, ref: Ref, *indices: LazyArray) -> LazyArray:
    with through_bitcasts(b, ref, eqn.params["tree"].unflatten(indices), writes=False) as view:
        return select(b, *view)[0].read()


@rule("swap", _GROUP, plan=_check_access)
def _swap(b: Builder, eqn: Any, ref: Ref, value: LazyArray, *indices: LazyArray) -> LazyArray:
    with through_bitcasts(b, ref, eqn.params["tree"].unflatten(indices), writes=True) as view:
        return _write(b, select(b, *view)[0], value, None)


@rule("masked_load", _GROUP, plan=_check_access)
def _masked_load(b: Builder, eqn: Any, *operands: Any) -> LazyArray:
    ref, transforms, mask, other = eqn.params["args_tree"].unflatten(operands)
    access, mask = select(b, ref, transforms, mask)
    if mask is None or other is None:
        return access.read(mask)
    return elementwise(lambda *xs: apply("select", *xs), [mask, access.read(mask), other.astype(ref.dtype)], ref.dtype)


@rule("masked_swap", _GROUP, plan=_check_access)
def _masked_swap(b: Builder, eqn: Any, *operands: Any) -> LazyArray:
    ref, transforms, value, mask = eqn.params["args_tree"].unflatten(operands)
    access, mask = select(b, ref, transforms, mask)
    return _write(b, access, value, mask)


def _apart(b: Builder, ref: Ref, *tiles: LazyArray | None) -> list[Any]:
    """Prepares for a write that reads the ref as it goes."""
    b.settle(lambda buffer: buffer is ref.buffer)
    return [b.materialize(tile) if tile and ref.buffer in tile.reads else tile for tile in tiles]


@rule("addupdate", _GROUP, plan=_check_access)
def _add_update(b: Builder, eqn: Any, ref: Ref, value: LazyArray, *indices: LazyArray) -> list[LazyArray]:
    access, _ = select(b, ref, eqn.params["tree"].unflatten(indices))
    value = _apart(b, ref, value)[0].broadcast(access.shape)
    stores = lambda p: [ir.Store(ref.buffer, access.ref.locate(p), apply("add", access.read().at(p), value.at(p)))]
    b.each(access.shape, stores, ordered=bool(access.sources))
    return []


def _atomic(b: Builder, access: Selection, mask: LazyArray | None, update: Callable[[Expr, Point], Expr]) -> LazyArray:
    dtype = access.base.dtype
    old, before = expr.var(dtype), b.copy(uniform(expr.const(0, dtype), access.shape))

    def stores(point: Point) -> list[ir.Store]:
        guard, old_to = mask.at(point) if mask else None, Access(before.buffer, before.locate(point))
        return [ir.Store(access.base.buffer, access.ref.locate(point), update(old, point), guard, old, old_to)]

    b.each(access.shape, stores, ordered=access.may_repeat)
    return before.read()


@rule("atomic_rmw", _GROUP, plan=_check_access)
def _atomic_rmw(b: Builder, eqn: Any, *operands: Any) -> LazyArray:
    ref, transforms, value, mask = eqn.params["args_tree"].unflatten(operands)
    value, mask = _apart(b, ref, value, mask)
    access, mask = select(b, ref, transforms, mask)
    value, op = value.astype(ref.dtype).broadcast(access.shape), eqn.params["atomic_type"].value
    op = f"bit_{op}" if op in ("and", "or", "xor") else op
    return _atomic(
        b, access, mask, lambda old, point: value.at(point) if op == "xchg" else apply(op, old, value.at(point))
    )


@rule("atomic_cas", _GROUP)
def _atomic_cas(b: Builder, eqn: Any, ref: Ref, expected: LazyArray, value: LazyArray) -> LazyArray:
    expected, value = (tile.broadcast(ref.shape) for tile in _apart(b, ref, expected, value))
    update = lambda old, point: apply("select", apply("eq", old, expected.at(point)), value.at(point), old)
    return _atomic(b, Selection(ref, ref.shape), None, update)


@rule("new_ref empty_ref", _GROUP)
def _new_ref(b: Builder, eqn: Any, *initial: LazyArray) -> Ref:
    return b.lend(b.copy(initial[0])) if initial else allocate(b, eqn.outvars[0].aval)


@rule("freeze", _GROUP)
def _freeze(b: Builder, eqn: Any, ref: Ref) -> LazyArray:
    return ref.read()


def allocate(b: Builder, aval: Any) -> Ref:
    """Zeroed, so that results cannot depend on what used the memory before."""
    return b.lend(b.copy(uniform(expr.const(0, _compat.physical(aval).dtype), aval.shape)))

"""The rules that read and write refs.

An access has a chain of transforms, each of which indexes, reshapes or transposes the view before it. `select` turns
that chain into a Selection, which maps each point of the last view back to the ref. For `ref.at[2:6][i]`, the point
`()` maps to `(i,)` in the slice, and that maps to `(2 + i,)` in the ref.

An element that is out of range at any stage, and is not masked off, fails the call. No check is generated for an index
that is known to be in range.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from .... import _compat
from ... import ir, tuning
from ...ir import INT64, Access, Expr, Index, Point, all_of, apply, compare, expr, is_in_range, negated
from ..builder import NUMBER, Builder
from ..registry import Refusal, Setting, rule
from ..values import LazyArray, Ref, Shape, derive, reshaping, uniform
from .elementwise import bitcast, where

_GROUP = "Refs"
REMEDY = "Keep it in range, or mask it off"


class _Bound(NamedTuple):
    """The condition `0 <= position < size`."""

    position: Index
    size: int
    as_written: Index  # for the message: the user's index, before a negative one was wrapped


# Takes a point of a view, and returns the point of the view before it. It appends the bounds that must hold for that.
_PointMap = Callable[[Point, list[_Bound]], Point]


@dataclass
class Selection:
    """The elements of the ref `base` that a chain of views selects. `shape` is that of the last view."""

    base: Ref
    shape: Shape
    point_maps: list[_PointMap] = field(default_factory=list)  # one for each view
    index_arrays: list[LazyArray] = field(default_factory=list)
    dynamic_lengths: dict[int, Index] = field(default_factory=dict)  # by axis, where `shape` is only an upper bound

    @property
    def lengths(self) -> list[Index]:
        return [self.dynamic_lengths.get(axis, Index(size)) for axis, size in enumerate(self.shape)]

    def resolve(self, point: Point) -> tuple[Point, list[_Bound]]:
        """Return the point of `base` for a point of the selection, and the bounds that are not known to hold."""
        bounds: list[_Bound] = []
        for point_map in reversed(self.point_maps):
            point = point_map(point, bounds)
        return point, [bound for bound in bounds if not bound.position.is_inside(bound.size)]

    @property
    def ref(self) -> Ref:
        return self.base.view(self.shape, lambda point: self.resolve(point)[0])

    @property
    def may_repeat(self) -> bool:
        """Return whether two points may select one element, so that stores to them must keep their order.

        Only an index array can cause that. It does not if each axis has an axis of `base` along which it alone moves.
        """
        axes, point = ir.new_axes(self.shape)
        variables = {variable for variable, _ in axes}
        base_point, _ = self.resolve(point)
        moving = [[x for x in index.terms if not x.variables.isdisjoint(variables)] for index in base_point]
        moving_alone = {terms[0] for terms in moving if len(terms) == 1}
        return bool(self.index_arrays) and not variables <= moving_alone

    def read(self, mask: LazyArray | None = None) -> LazyArray:
        at = lambda point: expr.load(self.base.buffer, self.ref.locate(point), mask.at(point) if mask else None)
        sources = [self.base.read(), *self.index_arrays, *filter(None, [mask])]
        return derive(self.shape, self.base.dtype, at, sources, tuning.GATHER_COST if self.index_arrays or mask else 0)


class _Slice(NamedTuple):
    start: Index
    stride: int


def _lower_index(b: Builder, item: Any, base: Ref) -> _Slice | Index | LazyArray:
    """Return what indexes one axis: a slice, a single index, or an array of indices."""
    if isinstance(item, _compat.Slice):
        return _Slice(b.index(item.start) if isinstance(item.start, LazyArray) else Index(int(item.start)), item.stride)
    indices = item if isinstance(item, LazyArray) else uniform(expr.const(item, INT64))
    if indices.size == 1:
        return b.index(indices)
    indices = b.store_if_costly(indices, 0 if indices.reads else tuning.RECOMPUTED_INDEX_COST)
    # A store to the ref must not change the indices that it is still using.
    return b.materialize(indices) if base.buffer in indices.reads else indices


def _add_indexer(b: Builder, selection: Selection, indexer: Any) -> None:
    """Narrow a selection by an index in NumPy's style, which has a slice or integers for each axis."""
    old_shape = selection.shape
    items = [_lower_index(b, item, selection.base) for item in indexer.indices]
    selection.index_arrays += [item for item in items if isinstance(item, LazyArray)]

    # The integers are broadcast to one shape. As in NumPy, its axes take their place if they are neighbours, and else
    # go first.
    integer_shape = tuple(indexer.int_indexer_shape)
    integer_axes = [k for k, item in enumerate(items) if not isinstance(item, _Slice)]
    first = integer_axes[0] if integer_axes and integer_axes[-1] - integer_axes[0] < len(integer_axes) else 0
    end = first + len(integer_shape)

    slices = [pair for pair in zip(indexer.indices, old_shape, strict=True) if isinstance(pair[0], _compat.Slice)]
    slice_sizes = [size if isinstance(item.size, LazyArray) else int(item.size) for item, size in slices]
    selection.shape = (*slice_sizes[:first], *integer_shape, *slice_sizes[first:])
    selection.dynamic_lengths = {}
    for k, (item, size) in enumerate(slices):
        if isinstance(item.size, LazyArray):
            length = b.index(item.size)
            problem = f"a slice's size, {NUMBER}, does not fit an axis of {size}"
            b.check(is_in_range(length, size + 1), problem, numbers=[length.expr()])
            selection.dynamic_lengths[k if k < first else k + len(integer_shape)] = length.clamp(0, size)

    def point_map(point: Point, bounds: list[_Bound]) -> Point:
        slice_offsets = iter((*point[:first], *point[end:]))
        source = []
        for item, size in zip(items, old_shape, strict=True):
            if isinstance(item, _Slice):
                index = as_written = item.start + next(slice_offsets) * item.stride
            else:
                if isinstance(item, LazyArray):
                    item = Index.of(item.broadcast(integer_shape).at(point[first:end]))
                index, as_written = _wrapped(item, size), item
            source.append(index)
            bounds.append(_Bound(index, size, as_written))
        return tuple(source)

    selection.point_maps.append(point_map)


def _wrapped(index: Index, size: int) -> Index:
    """Return an index that counts from the end if it is negative, as in NumPy."""
    if index.bounds[0] >= 0:
        return index
    return Index.of(apply("select", compare("lt", index, 0), (index + size).expr(), index.expr()))


def _add_transform(b: Builder, selection: Selection, transform: Any) -> None:
    old_shape = selection.shape
    if isinstance(transform, _compat.Indexer):
        _add_indexer(b, selection, transform)
    elif isinstance(transform, _compat.Reshape):
        selection.shape = tuple(transform.shape)
        selection.point_maps.append(lambda point, _: reshaping(transform.shape, old_shape)(point))
    else:  # a transpose, or a cast to another memory space, which moves nothing
        axes = range(len(old_shape))
        order = list(transform.permutation if isinstance(transform, _compat.Transpose) else axes)
        selection.shape = tuple(old_shape[k] for k in order)
        selection.point_maps.append(lambda point, _: tuple(point[order.index(k)] for k in axes))


def check_view(transforms: Sequence[Any], *, may_bitcast: bool = False) -> None:
    """Refuse a view that `select` cannot follow. The indices in `transforms` are variables of the jaxpr, or numbers."""
    supported = _compat.Reshape, _compat.Transpose, *_compat.MEMORY_SPACE_CASTS
    is_dynamic = False
    for transform in transforms:
        if isinstance(transform, _compat.Indexer):
            is_dynamic = any(isinstance(x, _compat.Slice) and hasattr(x.size, "aval") for x in transform.indices)
        elif is_dynamic:
            raise Refusal("a further view of a slice whose size is known only at run time")
        elif not isinstance(transform, supported) and not (may_bitcast and isinstance(transform, _compat.Bitcast)):
            raise Refusal(f"a view of a ref through {type(transform).__name__}")


def _check_access(setting: Setting, eqn: Any) -> None:
    if "args_tree" in eqn.params:  # Pallas's own primitives have one tree of all their operands
        _, transforms, *_ = eqn.params["args_tree"].unflatten(eqn.invars)
        check_view(transforms)
    else:
        tree = eqn.params["tree"]
        indices = eqn.invars[len(eqn.invars) - tree.num_leaves :]
        check_view(tree.unflatten(indices), may_bitcast=eqn.primitive.name != "addupdate")


def select(b: Builder, ref: Ref, transforms: Sequence[Any]) -> Selection:
    """Return the elements that the transforms select, and emit a check that all of them are in range."""
    selection, _ = _select_masked(b, ref, transforms, None)
    return selection


def _select_masked(
    b: Builder, ref: Ref, transforms: Sequence[Any], mask: LazyArray | None
) -> tuple[Selection, LazyArray | None]:
    """Do as `select` does, but check only where the mask is set. Also return the mask, in the selection's shape."""
    selection = Selection(ref, ref.shape)
    for transform in transforms:
        _add_transform(b, selection, transform)
    if mask:
        mask = b.store_if_costly(mask, tuning.RECOMPUTED_INDEX_COST).broadcast(selection.shape)
    if 0 not in selection.shape:
        _check_range(b, selection, mask)
    return selection, mask


def _check_range(b: Builder, selection: Selection, mask: LazyArray | None) -> None:
    """Emit a check that fails the call if a selected element is out of range. Its message shows the index."""
    axes, point = ir.new_axes(selection.lengths)
    _, bounds = selection.resolve(point)
    variables = {variable for variable, _ in axes}
    terms = (term for bound in bounds for term in bound.position.terms)
    is_linear = all(term in variables or term.variables.isdisjoint(variables) for term in terms)
    if is_linear and mask is None and not selection.dynamic_lengths:
        # An index that is linear in the axes is in range everywhere if its least and its greatest value are.
        ends = []
        for index, size, as_written in bounds:
            moving = index.where(variables.__contains__)
            ends += [_Bound(index - moving + end, size, as_written - moving + end) for end in moving.bounds]
        bounds = ends
        axes = []
    in_range = expr.TRUE
    culprit = expr.const(0, INT64)  # the first index that is out of range
    for index, size, as_written in reversed(bounds):
        in_range = all_of([is_in_range(index, size), in_range])
        culprit = apply("select", is_in_range(index, size), culprit, as_written.expr())
    allowed = apply("bit_or", in_range, negated(mask.at(point))) if mask else in_range
    what = f"a ref of shape {selection.base.shape}" + (" or a view of it" if len(selection.point_maps) > 1 else "")
    b.check(allowed, f"the index {NUMBER} is out of bounds for {what}. {REMEDY}", axes, [culprit])


def _bitcast_rows(x: LazyArray, dtype: Any) -> LazyArray:
    """Return the bits of `x` as another type. As on a TPU, the last axis but one takes up any change of width.

    For example, each element of an int32 array of shape (4, 128) joins two rows of an int16 array of shape (8, 128).
    """
    dtype = np.dtype(dtype)
    old_bits, new_bits = map(jax.dtypes.itemsize_bits, (x.dtype, dtype))
    if old_bits == new_bits:
        return bitcast(x, dtype, x.shape)
    *outer, rows, columns = x.shape
    row_axis = len(outer)
    new_rows = rows * old_bits // new_bits
    shape = [*outer, new_rows, columns]
    # `bitcast` has the narrow parts of an element along a further last axis, which swaps places with the columns.
    swapped = [*range(row_axis + 1), row_axis + 2, row_axis + 1]
    if old_bits < new_bits:
        return bitcast(x.part(row_axis, 0, [new_rows, new_bits // old_bits]).transpose(swapped), dtype, shape)
    return bitcast(x, dtype, [*x.shape, old_bits // new_bits]).transpose(swapped).reshape(shape)


@contextlib.contextmanager
def without_bitcasts(
    b: Builder, ref: Ref, transforms: Sequence[Any], *, writes: bool
) -> Iterator[tuple[Ref, Sequence[Any]]]:
    """Yield a ref and transforms that give the same view, but include no bitcast.

    A buffer has only one type, so what is bitcast is copied to a new buffer. If the caller `writes`, the copy is
    written back at the end.
    """
    k = next((k for k, x in enumerate(transforms) if isinstance(x, _compat.Bitcast)), None)
    if k is None:
        yield ref, transforms
        return
    original = select(b, ref, transforms[:k])
    copy = b.mark_as_ref(b.copy(_bitcast_rows(original.read(), transforms[k].dtype)))
    with without_bitcasts(b, copy, transforms[k + 1 :], writes=writes) as view:
        yield view
    if writes:
        _exchange(b, original, _bitcast_rows(copy.read(), ref.dtype))


def _exchange(b: Builder, selection: Selection, value: LazyArray, mask: LazyArray | None = None) -> LazyArray:
    """Store a value in the selected elements, and return the old ones. Where the mask is not set, return the value."""
    old = selection.read(mask)
    if mask:
        old = where(mask, old, value, old.dtype)
    old = b.materialize(old)  # this is removed as dead code if nothing uses it
    b.settle(lambda buffer: buffer is selection.base.buffer)
    b.store([(selection.ref, value.broadcast(selection.shape))], mask, ordered=selection.may_repeat)
    return old


@rule("get", _GROUP, plan=_check_access)
def _get(b: Builder, eqn: Any, ref: Ref, *indices: LazyArray) -> LazyArray:
    with without_bitcasts(b, ref, eqn.params["tree"].unflatten(indices), writes=False) as view:
        return select(b, *view).read()


@rule("swap", _GROUP, plan=_check_access)
def _swap(b: Builder, eqn: Any, ref: Ref, value: LazyArray, *indices: LazyArray) -> LazyArray:
    with without_bitcasts(b, ref, eqn.params["tree"].unflatten(indices), writes=True) as view:
        return _exchange(b, select(b, *view), value)


@rule("masked_load", _GROUP, plan=_check_access)
def _masked_load(b: Builder, eqn: Any, *operands: Any) -> LazyArray:
    ref, transforms, mask, other = eqn.params["args_tree"].unflatten(operands)
    selection, mask = _select_masked(b, ref, transforms, mask)
    if mask is None or other is None:
        return selection.read(mask)
    return where(mask, selection.read(mask), other.astype(ref.dtype), ref.dtype)


@rule("masked_swap", _GROUP, plan=_check_access)
def _masked_swap(b: Builder, eqn: Any, *operands: Any) -> LazyArray:
    ref, transforms, value, mask = eqn.params["args_tree"].unflatten(operands)
    selection, mask = _select_masked(b, ref, transforms, mask)
    return _exchange(b, selection, value, mask)


def _detach_from(b: Builder, ref: Ref, *operands: LazyArray | None) -> list[Any]:
    """Store every live value and every operand that reads a ref, and return the operands.

    This prepares for an update that reads and writes the ref element by element.
    """
    b.settle(lambda buffer: buffer is ref.buffer)
    return [b.materialize(x) if x and ref.buffer in x.reads else x for x in operands]


@rule("addupdate", _GROUP, plan=_check_access)
def _add_update(b: Builder, eqn: Any, ref: Ref, value: LazyArray, *indices: LazyArray) -> list[LazyArray]:
    selection = select(b, ref, eqn.params["tree"].unflatten(indices))
    (value,) = _detach_from(b, ref, value)
    value = value.broadcast(selection.shape)

    def stores(point: Point) -> list[ir.Store]:
        target = selection.ref.locate(point)
        return [ir.Store(ref.buffer, target, apply("add", selection.read().at(point), value.at(point)))]

    b.each(selection.shape, stores, ordered=bool(selection.index_arrays))
    return []


def _update_atomically(
    b: Builder, selection: Selection, mask: LazyArray | None, update: Callable[[Expr, Point], Expr]
) -> LazyArray:
    """Replace each selected element by `update(old, point)`. Return the old elements, with 0 where masked off."""
    base = selection.base
    old = expr.var(base.dtype)
    result = b.copy(uniform(expr.const(0, base.dtype), selection.shape))

    def stores(point: Point) -> list[ir.Store]:
        condition = mask.at(point) if mask else None
        old_to = Access(result.buffer, result.locate(point))
        return [ir.Store(base.buffer, selection.ref.locate(point), update(old, point), condition, old, old_to)]

    b.each(selection.shape, stores, ordered=selection.may_repeat)
    return result.read()


@rule("atomic_rmw", _GROUP, plan=_check_access)
def _atomic_rmw(b: Builder, eqn: Any, *operands: Any) -> LazyArray:
    ref, transforms, value, mask = eqn.params["args_tree"].unflatten(operands)
    value, mask = _detach_from(b, ref, value, mask)
    selection, mask = _select_masked(b, ref, transforms, mask)
    value = value.astype(ref.dtype).broadcast(selection.shape)
    name = eqn.params["atomic_type"].value
    op = f"bit_{name}" if name in ("and", "or", "xor") else name
    update = lambda old, point: value.at(point) if op == "xchg" else apply(op, old, value.at(point))
    return _update_atomically(b, selection, mask, update)


@rule("atomic_cas", _GROUP)
def _atomic_cas(b: Builder, eqn: Any, ref: Ref, expected: LazyArray, value: LazyArray) -> LazyArray:
    expected, value = (x.broadcast(ref.shape) for x in _detach_from(b, ref, expected, value))
    update = lambda old, point: apply("select", apply("eq", old, expected.at(point)), value.at(point), old)
    return _update_atomically(b, Selection(ref, ref.shape), None, update)


@rule("new_ref empty_ref", _GROUP)
def _new_ref(b: Builder, eqn: Any, *initial: LazyArray) -> Ref:
    return b.mark_as_ref(b.copy(initial[0])) if initial else allocate(b, eqn.outvars[0].aval)


@rule("freeze", _GROUP)
def _freeze(b: Builder, eqn: Any, ref: Ref) -> LazyArray:
    return ref.read()


def allocate(b: Builder, aval: Any) -> Ref:
    """Return a new ref that is full of zeros, so that results cannot depend on what used the memory before."""
    return b.mark_as_ref(b.copy(uniform(expr.const(0, _compat.physical(aval).dtype), aval.shape)))

"""Makes an update of k elements cost O(k), however it is spelled, by writing patches as late as that needs.

An update is written at once if its operand's memory is free. Otherwise it stays a patch (see patches.py), which moves
through the operations that follow. Each of these gives `x` with one patch, and emits nothing:

    x.reshape(-1).at[i].set(v).reshape(x.shape)     The patch is seen through the views.
    jnp.where(c, x.at[i].set(v), x)                 The patch gets the mask `c`.
    x + jnp.zeros_like(x).at[i].add(v)              The patch moves from the zeros to `x`.

A patched array ends in one of four ways:

- Its base's memory has become free, so the patches are written there.
- A loop or a branch carries it on in the memory that its base is already in. See `assign`.
- An operation that fuses reads it by selects.
- Anything else gets a copy of the base, with the patches written to that.

An update of most of a large array, as in a stencil, is read by selects from the start, and so takes one pass.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ... import _compat
from .. import ir, tuning
from ..ir import BOOL, INT32, Buffer, Point, apply, expr, located
from .builder import Builder
from .patches import Patch, Patched, count_shared
from .registry import RULES, Lower
from .values import LazyArray, Ref, elementwise, reshaping

Array = LazyArray | Patched


def is_update(eqn: Any) -> bool:
    """Return whether an equation gives its first operand with a part changed."""
    return _compat.name_of(eqn).startswith(("dynamic_update_slice", "scatter"))


def takes_patches(positions: slice) -> Callable[[Lower], Lower]:
    """Mark a Lower whose operands at these positions may be patched arrays. All others are made lazy arrays first."""

    def mark(lower: Lower) -> Lower:
        lower.patched_operands = positions  # type: ignore[attr-defined]
        return lower

    return mark


def update(b: Builder, x: Array, patch: Patch) -> Array:
    """Return the array after the patch. The arrays in the patch need not be in any frame."""
    if patch.values.size == 0:
        return x
    before = Patched.of(x)
    after = Patched(before.base, (*before.patches, patch))
    is_free = b.is_free(after.base)
    is_most = after.rows == 1 and not patch.batch_axes and patch.values.size >= tuning.LARGE_PART * x.size
    if is_most and x.size >= tuning.LAZY_PARTS and (not is_free or after.base.reads & patch.values.reads):
        return after.by_selects()
    if is_free or not _can_wait(after):
        return _commit(b, after)
    # The patch may be evaluated several times before it is written.
    patch = patch.with_arrays(lambda array: b.store_if_costly(array, tuning.RECOMPUTED_COST))
    return Patched(before.base, (*before.patches, patch))


def _can_wait(y: Patched) -> bool:
    """Return whether the patches are so much less work than a copy of the base that they are worth keeping."""
    is_small = sum(patch.values.size for patch in y.patches) <= tuning.SMALL_PART * y.size
    is_worth_it = is_small and y.size >= tuning.PATCHED_SIZE and y.base.cost <= tuning.COMPARED_COST
    return is_worth_it and len(y.patches) <= tuning.MAX_PATCHES


def _commit(b: Builder, y: Patched) -> LazyArray:
    """Write the patches to the base's own memory or to a copy, and put the result in the place of `y` in the frames."""
    places = [(frame, v) for frame in b.frames for v, value in frame.items() if value is y]
    for frame, v in places:
        frame[v] = None
    with located(y.patches[0].location):
        # The patches are settled too, as they may read the base.
        ref, arrays = b.writable(y.base, y.arrays[1:], as_view=b.is_free(y.base))
    settled = iter(arrays)
    _write(b, ref, [patch.with_arrays(lambda _: next(settled)) for patch in y.patches])
    result = ref.read()
    for frame, v in places:
        frame[v] = result
    return result


def _write(b: Builder, ref: Ref, patches: Sequence[Patch]) -> None:
    """Emit the patches' stores. None of their arrays may read the ref."""

    def stores(patch: Patch, point: Point) -> list[ir.Store]:
        target, condition = patch.target(point)
        value = patch.values.at(point)
        if patch.op:
            value = apply(patch.op, ref.read().at(target), value)
        return [ir.Store(ref.buffer, ref.locate(target), value, None if condition is expr.TRUE else condition)]

    for patch in patches:
        with located(patch.location):
            b.each(patch.values.shape, functools.partial(stores, patch), ordered=patch.rows > 1)


def unpatched(b: Builder, values: Sequence[Any]) -> list[Any]:
    """Return the values with each patched array written to memory."""
    values = list(values)
    if any(isinstance(x, Patched) for x in values):
        with b.holding(values) as held:
            for k in held:
                if isinstance(held[k], Patched):
                    _commit(b, held[k])
    return values


def assign(b: Builder, refs: Sequence[Ref], values: Sequence[Array]) -> None:
    """Store each value in its ref, as if all values were read before any ref is written.

    Values of one shape are stored by one statement, so what they have in common is computed once. Of a value that is
    its ref's own contents with patches, only the patches are stored.
    """
    patched = list(map(Patched.of, values))
    changed = [(ref, y.base) for ref, y in zip(refs, patched, strict=True) if not y.base.equals(ref.read())]
    # The patches are written last, so what they read from the refs is stored first.
    written = {ref.buffer for ref, _ in changed} | {
        ref.buffer for ref, y in zip(refs, patched, strict=True) if y.patches
    }
    safe = functools.cache(lambda x: b.materialize(x) if x.reads & written else x)
    patches = [[patch.with_arrays(safe) for patch in y.patches] for y in patched]

    # A value that reads what an earlier statement overwrites must be copied first, so large values go early.
    changed.sort(key=lambda pair: (-pair[1].size, pair[1].shape))
    groups = []
    overwritten: set[Buffer] = set()
    for _, pairs in itertools.groupby(changed, lambda pair: pair[1].shape):
        group = [(ref, b.materialize(value) if value.reads & overwritten else value) for ref, value in pairs]
        overwritten |= {ref.buffer for ref, _ in group}
        groups.append(group)
    for group in groups:
        b.store(group)
    for ref, own in zip(refs, patches, strict=True):
        _write(b, ref, own)


def lower_with_patches(b: Builder, eqn: Any, operands: list[Any], is_barely_read: bool) -> Any:
    """Lower an equation of which some operands are patched arrays, and return what its Lower would.

    `is_barely_read` says that little of its results is needed.
    """
    lower, name = b.plans[eqn], _compat.name_of(eqn)
    is_own_rule = name in RULES and RULES[name].lower is lower
    with b.holding(operands) as held:
        for k in held:
            if isinstance(y := held[k], Patched) and b.is_free(y.base, apart_from=y):
                _commit(b, y)
        is_still_patched = any(isinstance(x, Patched) for x in held.values())
        if is_still_patched and is_own_rule and name in _CARRIERS:
            result = _CARRIERS[name](b, eqn, *held.values())
        else:
            result = None
        taken = range(len(held))[getattr(lower, "patched_operands", slice(0))]
        for k in held if result is None else ():
            if isinstance(y := held[k], Patched) and k not in taken:
                # A select for each row costs less than a copy, if there is one row or few elements are read.
                is_small = is_barely_read or all(v.aval.size <= tuning.SMALL_PART * y.size for v in eqn.outvars)
                if is_own_rule and RULES[name].fuses and y.rows <= (tuning.MAX_SELECTED_ROWS if is_small else 1):
                    held[k] = y.by_selects()
                else:
                    _commit(b, y)
    return lower(b, eqn, *operands) if result is None else result


# Each of the functions below carries patches through one kind of equation, or returns None if it cannot.


def _through_identity(b: Builder, eqn: Any, *operands: Array) -> list[Array]:
    return list(operands)


def _through_cast(b: Builder, eqn: Any, y: Patched) -> Patched | None:
    return y if y.dtype == eqn.outvars[0].aval.dtype else None


def _through_view(b: Builder, eqn: Any, y: Patched) -> Patched | None:
    """Carry patches through an equation that only rearranges the elements."""
    shape, name = eqn.outvars[0].aval.shape, _compat.name_of(eqn)
    if eqn.outvars[0].aval.size != y.size or (name == "reshape" and eqn.params["dimensions"] is not None):
        return None
    if name == "transpose":
        order = eqn.params["permutation"]
        to_view = lambda point: tuple(point[k] for k in order)
        from_view = lambda point: tuple(point[k] for k in np.argsort(order))
    elif name == "rev":
        flipped = lambda k, i: i * -1 + (shape[k] - 1) if k in eqn.params["dimensions"] else i
        to_view = from_view = lambda point: tuple(itertools.starmap(flipped, enumerate(point)))
    elif sorted(axes := eqn.params.get("broadcast_dimensions", ())) == list(axes):
        to_view, from_view = reshaping(y.shape, shape), reshaping(shape, y.shape)
    else:
        return None
    return Patched(b.plans[eqn](b, eqn, y.base), tuple(patch.viewed(to_view, from_view) for patch in y.patches))


def select(conditions: Sequence[LazyArray], cases: Sequence[Array], of_bases: Callable[..., LazyArray]) -> Array:
    """Return the array that has each element from the one case whose condition holds there.

    `of_bases` makes that choice among the cases' bases, if they differ.
    """
    first, *_ = patched = list(map(Patched.of, cases))
    if all(y.base.equals(first.base) for y in patched):
        base, shared = first.base, min(count_shared(first.patches, y.patches) for y in patched)
    else:
        base, shared = of_bases(*(y.base for y in patched)), 0
    patches = list(first.patches[:shared])
    for condition, y in zip(conditions, patched, strict=True):
        patches += [patch.masked(condition.broadcast(y.shape)) for patch in y.patches[shared:]]
    return Patched(base, tuple(patches)) if patches else base


def _through_select(b: Builder, eqn: Any, which: Array, *cases: Array) -> Array | None:
    if isinstance(which, Patched) or sum(len(Patched.of(y).patches) for y in cases) > tuning.MAX_PATCHES:
        return None
    index, last = which.astype(INT32), len(cases) - 1

    def is_case(k: int) -> LazyArray:
        return elementwise(lambda i: ir.compare("eq", ir.Index.of(i).clamp(0, last), k), [index], BOOL)

    conditions = list(map(is_case, range(len(cases))))
    return select(conditions, cases, lambda *bases: b.plans[eqn](b, eqn, which, *bases))


def _as_increments(y: Array) -> list[Patch] | None:
    """If an array is zero apart from its patches, return patches that add the same to any array. Or else None."""
    if not isinstance(y, Patched) or y.base.constant is None or y.base.constant.value != 0 or y.dtype == BOOL:
        return None
    first, *others = y.patches
    if first.op == "" and first.rows == 1:  # To set a zero once is to add to it.
        first = replace(first, op="add")
    return [first, *others] if all(patch.op in ("add", "sub") for patch in (first, *others)) else None


def _through_sum(b: Builder, eqn: Any, left: Array, right: Array) -> Array | None:
    """Turn the sum of an array and a scatter into zeros into a scatter into that array, as XLA does."""
    is_difference = _compat.name_of(eqn) == "sub"
    for x, y in [(left, right)] if is_difference else [(left, right), (right, left)]:
        if x.shape == y.shape and (increments := _as_increments(y)):
            if is_difference:
                increments = [replace(patch, op="sub" if patch.op == "add" else "add") for patch in increments]
            total = Patched.of(x)
            return Patched(total.base, (*total.patches, *increments))
        if not isinstance(y, Patched) and y.constant is not None and y.constant.value == 0 and y.size <= x.size:
            return x
    return (
        _sum_of_cotangents(b, eqn, Patched.of(left), Patched.of(right)) if _compat.name_of(eqn) == "add_any" else None
    )


def _sum_of_cotangents(b: Builder, eqn: Any, left: Patched, right: Patched) -> Patched | None:
    """Return the sum of the bases, with the patches of both sides. A value that is set gets the other side added.

    The gradient of a masked update is such a sum, whose bases add up to the incoming gradient; see shortcuts.py.
    """
    patches = (*left.patches, *right.patches)
    if (
        left.shape != right.shape
        or len(patches) > tuning.MAX_PATCHES
        or any(x.op not in ("", "add", "sub") for x in patches)
    ):
        return None

    def plus(patch: Patch, other: LazyArray) -> Patch:
        total = elementwise(functools.partial(apply, "add"), [patch.values, patch.gathered(other)], other.dtype)
        return patch if patch.op else replace(patch, values=total)

    on_right = [plus(patch, left.base) for patch in right.patches]
    on_left = [plus(patch, right.by_selects()) for patch in left.patches]
    return Patched(b.plans[eqn](b, eqn, left.base, right.base), (*on_right, *on_left))


def _through_scaling(b: Builder, eqn: Any, *operands: Array) -> Patched | None:
    """Scale only the patches of an array of zeros, if the factor is a constant that leaves a zero as it is."""
    (y, *others), factors = (
        [x for x in operands if isinstance(x, Patched)],
        [x for x in operands if isinstance(x, LazyArray)],
    )
    is_harmless = lambda x: x.constant is not None and np.isfinite(x.constant.value) and x.size <= y.size
    if others or not all(map(is_harmless, factors)) or (increments := _as_increments(y)) is None:
        return None

    def scaled(values: LazyArray) -> LazyArray:
        if not factors:
            return elementwise(functools.partial(apply, "neg"), [values], y.dtype)
        return elementwise(lambda x: apply("mul", x, factors[0].scalar()), [values], y.dtype)

    # A zero may change its sign, so the base stays what the equation makes of it.
    base = b.plans[eqn](b, eqn, *(y.base if x is y else x for x in operands))
    return Patched(base, tuple(replace(patch, values=scaled(patch.values)) for patch in increments))


IDENTITIES = (
    "copy stop_gradient name stage multiple_of max_contiguous optimization_barrier pvary reshard sharding_constraint "
    "with_memory_space_constraint pallas_tangent random_wrap random_unwrap random_clone device_put"
)
VIEWS = "reshape squeeze broadcast_in_dim transpose rev"
_CARRIERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(IDENTITIES.split(), _through_identity),
    **dict.fromkeys(VIEWS.split(), _through_view),
    **dict.fromkeys(["add", "add_any", "sub"], _through_sum),
    **dict.fromkeys(["mul", "neg"], _through_scaling),
    "reduce_sum": _through_view,  # The gradient of a new axis sums over its one element.
    "convert_element_type": _through_cast,
    "select_n": _through_select,
}

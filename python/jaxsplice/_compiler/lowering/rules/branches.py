"""The rule for `cond`, whose branches each store their results in the same memory.

A large result takes over the memory of the operand that it is an update of, if that operand dies here. Otherwise, if it
is some array from outside with a few elements changed, only the changes leave the branch, as patches. The gradient of a
lookup in a branch is such a result: an array of zeros, with one element added to.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal

from .... import _compat
from ... import ir, tuning
from ...ir import compare, expr
from ..bodies import capture, take_operands
from ..builder import Builder
from ..expansion import inlined
from ..jaxprs import lower_keeping_patches
from ..origins import origins
from ..patches import Patch, Patched
from ..registry import Plan, Setting, planner
from ..updates import Array, assign, takes_patches
from ..values import LazyArray, uniform

_GROUP = "Control flow"


def _platform_branch(platforms: Sequence[Any], setting: Setting) -> int:
    """Return the index of the first branch for this platform. Each branch lists its platforms, or has None for all."""
    return next(k for k, names in enumerate(platforms) if names is None or setting.platform in names)


@planner("platform_index", _GROUP)
def _plan_platform_index(setting: Setting, eqn: Any) -> Plan:
    index = expr.const(_platform_branch(eqn.params["platforms"], setting), eqn.outvars[0].aval.dtype)
    return Plan(lambda *_: uniform(index))


@planner("cond", _GROUP, takes_keys=True)
def _plan_cond(setting: Setting, eqn: Any) -> Plan:
    """Plan only the branches that may be taken. The others may hold anything, such as another platform's primitives."""
    branches, index = eqn.params["branches"], eqn.invars[0]
    if platforms := eqn.params.get("branches_platforms"):
        return inlined(branches[_platform_branch(platforms, setting)], skipped=1)
    if isinstance(index, Literal):
        return inlined(branches[int(np.clip(index.val, 0, len(branches) - 1))], skipped=1)
    return Plan(_cond, branches, dataclasses.replace(setting, in_branch=True))


@takes_patches(slice(1, None))
def _cond(b: Builder, eqn: Any, index: LazyArray, *operands: Any) -> list[Any]:
    branches = eqn.params["branches"]
    choice = b.index(index).clamp(0, len(branches) - 1)
    if not choice.terms:
        return lower_keeping_patches(b, branches[choice.constant], operands)
    # The list starts with a place for the index, so that its positions are those of the equation's operands.
    values = [None, *capture(b, eqn, operands, repeated=False)]
    reused = _choose_reused(b, eqn, values)
    # An array may be passed several times, such as once for each branch. All of those read the memory that is taken.
    twins = {j: k for k in reused.values() for j, x in enumerate(values) if x is values[k]}
    values = [None if twins.get(j, j) != j else x for j, x in enumerate(values)]
    taken, values = take_operands(b, eqn, values, reused.values())
    refs = dict(zip(reused, taken, strict=True))  # by the result's position
    in_memory = {position: ref.read() for position, ref in zip(reused.values(), taken, strict=True)}
    values = [in_memory[twins[j]] if j in twins else x for j, x in enumerate(values)]

    bodies, outcomes = [], []
    for branch in branches:
        with b.separate_body(own=[ref.buffer for ref in taken]) as body:
            outcomes.append(lower_keeping_patches(b, branch, values[1:]))
        bodies.append(body)

    # These are the arrays that are the same after the branch as before it.
    unchanged = [x for k, x in enumerate(values) if isinstance(x, LazyArray | Patched) and k not in twins]
    results: dict[int, Array] = {}
    for k, v in enumerate(eqn.outvars):
        if k not in refs:
            if patched := _export_patches(b, [outcome[k] for outcome in outcomes], unchanged, bodies):
                results[k] = patched
            else:
                refs[k] = b.result(v.aval)
    for number, (body, outcome) in enumerate(zip(bodies, outcomes, strict=True)):
        with b.separate_body() as ending:
            assign(b, list(refs.values()), [outcome[k] for k in refs])
        b.body.append(ir.If(compare("eq", choice, number), [*body, *ending]))
    return [refs[k].read() if k in refs else results[k] for k in range(len(eqn.outvars))]


def _choose_reused(b: Builder, eqn: Any, operands: list[Any]) -> dict[int, int]:
    """Return the position of the operand whose memory each result takes over, for those results that have one."""
    avals = [_compat.physical(v.aval) for v in eqn.outvars]
    reused: dict[int, int] = {}

    def can_take(k: int, position: int, as_view: bool) -> bool:
        x = operands[position]
        if not b.can_update_in_place(x, as_view) or (x.shape, x.dtype) != (avals[k].shape, avals[k].dtype):
            return False
        with b.holding([other for other in operands if other is not x]):
            return b.is_free(x) and all(operands[taken] is not x for taken in reused.values())

    guesses = origins(b, eqn)
    for k, (position, is_updated) in sorted(guesses.items(), key=lambda item: not item[1].is_updated):
        if can_take(k, position, as_view=is_updated and b.is_nested):
            reused[k] = position
    # A result that is computed afresh can still save memory, by taking that of any operand that nothing else wants.
    spare = [position for position in range(1, len(operands)) if position not in {x.operand for x in guesses.values()}]
    for k in range(len(avals)):
        if k not in guesses and (fitting := next((x for x in spare if can_take(k, x, as_view=False)), None)):
            reused[k] = fitting
    return reused


def _export_patches(
    b: Builder, outcomes: Sequence[Array], unchanged: Sequence[Array], bodies: Sequence[ir.Body]
) -> Array | None:
    """Return a result as an array from outside with patches, or None if it is not that in every branch.

    `outcomes` has the result of each branch. Its body is extended to store its patches' arrays, which are masked off
    if the branch is not taken.
    """
    first = Patched.of(outcomes[0])
    if first.size < tuning.PATCHED_SIZE:
        return None
    for origin in map(Patched.of, [first.base] if first.base.constant is not None else unchanged):
        changes = [Patched.of(outcome).patches_since(origin) for outcome in outcomes]
        if None not in changes:
            exported = [_export(b, x, body) for own, body in zip(changes, bodies, strict=True) for x in own or ()]
            return Patched(origin.base, (*origin.patches, *exported)) if origin.patches or exported else origin.base
    return None


def _export(b: Builder, patch: Patch, body: ir.Body) -> Patch:
    """Return a patch that can be used after the branch with this body, and does nothing unless that was taken."""

    def carried_out(array: LazyArray, is_mask: bool = False) -> LazyArray:
        if array.constant is not None and not is_mask:
            return array
        ref = b.copy(uniform(expr.const(0, array.dtype), array.shape))
        with b.separate_body() as stores:
            b.store([(ref, array)])
        body.extend(stores)
        return ref.read()

    # One flag is enough for a patch that had no mask.
    mask = carried_out(patch.mask or uniform(expr.TRUE), is_mask=True).broadcast(patch.values.shape)
    return dataclasses.replace(dataclasses.replace(patch, mask=None).with_arrays(carried_out), mask=mask)

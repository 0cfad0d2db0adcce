"""Calls, branches and loops."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal

from .... import _compat
from ... import ir, tuning
from ...ir import Index, apply, compare, expr, negated
from ..builder import Builder
from ..expansion import inlined
from ..jaxprs import lower_equations, lower_jaxpr
from ..registry import InXla, Plan, Refusal, Setting, check_dtypes, planner, rule
from ..values import LazyArray, Ref, elementwise, uniform
from .refs import allocate

_GROUP = "Control flow"


@planner(_compat.CALLS, _GROUP, fuses=True, takes_keys=True)
def _call(setting: Setting, eqn: Any) -> Plan:
    return inlined(next(eqn.params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in eqn.params))


def _check_scoped(setting: Setting, eqn: Any) -> None:
    check_dtypes(v.aval for v in _compat.open_jaxpr(eqn.params["jaxpr"])[0].invars)


@rule("run_scoped", _GROUP, plan=_check_scoped)
def _run_scoped(b: Builder, eqn: Any, *captured: Any) -> list[Any]:
    jaxpr, _ = _compat.open_jaxpr(eqn.params["jaxpr"])
    fresh = [*jaxpr.constvars, *jaxpr.invars][len(captured) :]
    return lower_jaxpr(b, jaxpr, [*captured, *(allocate(b, v.aval) for v in fresh)])


@rule("run_state", _GROUP, takes_keys=True)
def _run_state(b: Builder, eqn: Any, *initial: LazyArray | Ref) -> list[LazyArray | Ref]:
    """Each value is copied to a new ref. An operand that is a ref already, captured from outside, is used as it is."""
    given = iter(initial)
    pairs = zip(eqn.params["is_initialized"], eqn.outvars, strict=True)
    starts = [next(given) if initialized else allocate(b, v.aval) for initialized, v in pairs]
    refs = [x if isinstance(x, Ref) else b.lend(b.copy(x)) for x in starts]
    lower_jaxpr(b, eqn.params["jaxpr"], refs)
    return [ref if _compat.is_ref_aval(v.aval) else ref.read() for ref, v in zip(refs, eqn.outvars, strict=True)]


@planner("program_id num_programs axis_index", "The grid", fuses=True)
def _grid(setting: Setting, eqn: Any) -> Plan:
    axis = eqn.params.get("axis", eqn.params.get("axis_name"))
    if axis not in setting.grid_axes:
        raise Refusal(f"{eqn.primitive.name} of {axis!r}, which is not an axis of the grid")

    def lower(b: Builder, eqn: Any) -> LazyArray:
        position, size = b.grid[axis]
        chosen = size if eqn.primitive.name == "num_programs" else position
        return uniform(expr.convert(chosen, eqn.outvars[0].aval.dtype))

    return Plan(lower)


@rule("dce_sink debug_barrier delay free_ref", "Without effect on a CPU", in_xla=InXla.FUSED)
def _nothing(b: Builder, eqn: Any, *operands: Any) -> list[LazyArray]:
    return []


def _place_among(platforms: Sequence[Any], setting: Setting) -> int:
    return next(k for k, names in enumerate(platforms) if names is None or setting.platform in names)


@planner("platform_index", _GROUP)
def _platform(setting: Setting, eqn: Any) -> Plan:
    index = expr.const(_place_among(eqn.params["platforms"], setting), eqn.outvars[0].aval.dtype)
    return Plan(lambda *_: uniform(index))


def _refuse_checkify(setting: Setting, eqn: Any) -> None:
    if not eqn.params["debug"]:
        raise Refusal("checkify.check")


@rule("check", "Debugging", plan=_refuse_checkify)
def _debug_check(b: Builder, eqn: Any, *operands: LazyArray) -> list[LazyArray]:
    for failed in _compat.failed_debug_checks(eqn, operands):
        b.check(negated(failed.scalar()), "a pl.debug_check failed")
    return []


def _capture(b: Builder, eqn: Any, operands: Sequence[Any], repeated: bool) -> list[Any]:
    """Readies values for a body. If that has effects, no tile may still read memory that it could change."""
    changes = lambda buffer: bool(eqn.effects) and b.is_ref(buffer)
    if eqn.effects:
        b.settle(changes)

    def ready(value: Any) -> Any:
        if not isinstance(value, LazyArray):
            return value
        if any(map(changes, value.reads)):
            return b.materialize(value)
        return b.cheap(value, 0 if value.reads else tuning.RECOMPUTED_COST) if repeated else value

    return list(map(ready, operands))


def _assign(b: Builder, refs: Sequence[Ref], tiles: Sequence[LazyArray]) -> None:
    """All at once. Those of one shape share a pass, and so their common parts."""
    changed = [(ref, tile) for ref, tile in zip(refs, tiles, strict=True) if tile.whole is not ref.buffer]
    pairs = sorted(changed, key=lambda pair: (-pair[1].size, pair[1].shape))
    groups = [list(group) for _, group in itertools.groupby(pairs, lambda pair: pair[1].shape)]
    written: set[expr.Buffer] = set()
    for group in groups:
        group[:] = [(ref, b.materialize(tile) if tile.reads & written else tile) for ref, tile in group]
        written |= {ref.buffer for ref, _ in group}
    for group in groups:
        b.store(group)


@planner("cond", _GROUP, takes_keys=True)
def _plan_cond(setting: Setting, eqn: Any) -> Plan:
    """A branch that is known not to be taken may hold anything, such as another platform's primitives."""
    branches, index = eqn.params["branches"], eqn.invars[0]
    if platforms := eqn.params.get("branches_platforms"):
        return inlined(branches[_place_among(platforms, setting)], skipped=1)
    if isinstance(index, Literal):
        return inlined(branches[int(np.clip(index.val, 0, len(branches) - 1))], skipped=1)
    return Plan(_cond, branches, dataclasses.replace(setting, in_branch=True))


def _cond(b: Builder, eqn: Any, index: LazyArray, *operands: Any) -> list[Any]:
    branches = eqn.params["branches"]
    choice = b.index(index).clamp(0, len(branches) - 1)
    if not choice.terms:
        return lower_jaxpr(b, branches[choice.constant], operands)
    values, results = _capture(b, eqn, operands, repeated=False), list[Ref]()
    taken: dict[int, Ref] = {}  # an operand that dies here lends its memory to a result
    for aval in (_compat.physical(v.aval) for v in eqn.outvars):
        is_like = lambda x, aval=aval: b.can_take(x) and (x.shape, x.dtype) == (aval.shape, aval.dtype)
        if (k := next((k for k, x in enumerate(values) if is_like(x)), None)) is None:
            results.append(b.result(aval))
        else:
            taken[k], values = b.take(values[k], [*values[:k], None, *values[k + 1 :]])
            results.append(taken[k])
    values = [taken[k].read() if k in taken else value for k, value in enumerate(values)]
    for k, branch in enumerate(branches):
        with b.when(compare("eq", choice, k), own=[ref.buffer for ref in taken.values()]):
            _assign(b, results, lower_jaxpr(b, branch, values))
    return [ref.read() for ref in results]


def _carry(b: Builder, operands: Sequence[Any], carried: Sequence[int]) -> tuple[list[Ref], list[Any]]:
    """Memory for the operands at some places, and the other operands, made safe from its changes."""
    refs, values = [], list(operands)
    for k in carried:
        ref, values = b.take(values[k], [*values[:k], None, *values[k + 1 :]])
        refs.append(ref)
    return refs, values


def _counter_step(jaxpr: Any, before: Any, after: Any) -> int | None:
    """If a carry is an integer that only has a constant added to it, that constant."""
    eqn = next((eqn for eqn in jaxpr.eqns if any(v is after for v in eqn.outvars)), None)
    if eqn is None or _compat.name_of(eqn) != "add" or before.aval.shape or before.aval.dtype.kind != "i":
        return None
    return int(eqn.invars[1].val) if eqn.invars[0] is before and isinstance(eqn.invars[1], Literal) else None


def _unchanging_results(b: Builder, closed: Any, consts: Sequence[Any], first: int) -> dict[int, LazyArray]:
    """By their places from `first` on, those that every trip would stack the same, as some residuals are."""
    jaxpr, constants = _compat.open_jaxpr(closed)
    given = {v: x for v, x in zip(jaxpr.invars, consts, strict=False) if isinstance(x, LazyArray)}
    known, eqns = {*jaxpr.constvars, *given}, []
    is_known = lambda v: isinstance(v, Literal) or v in known
    for eqn in jaxpr.eqns:
        if not eqn.effects and all(map(is_known, eqn.invars)):
            eqns.append(eqn)
            known.update(eqn.outvars)
    chosen = {k: v for k, v in enumerate(jaxpr.outvars) if k >= first and is_known(v)}
    if not chosen:
        return {}
    given |= {v: b.constant(_compat.constant_data(x, v.aval)) for v, x in zip(jaxpr.constvars, constants, strict=True)}
    with b.apart() as body:  # so that nothing that the loop needs is updated in place
        results = lower_equations(b, eqns, given, list(chosen.values()))
    b.body += body
    return dict(zip(chosen, map(b.cheap, results), strict=True))


@rule("scan", _GROUP, takes_keys=True)
def _scan(b: Builder, eqn: Any, *operands: Any) -> list[LazyArray]:
    (num_consts, num_carries), length = _compat.scan_counts(eqn), eqn.params["length"]
    jaxpr, _ = _compat.open_jaxpr(eqn.params["jaxpr"])
    initial = operands[num_consts : num_consts + num_carries]
    steps = [_counter_step(jaxpr, jaxpr.invars[num_consts + k], jaxpr.outvars[k]) for k in range(num_carries)]
    # A counter is computed from the trip's number, so that its range is known.
    origins = {
        k: b.let(initial[k].scalar()) if initial[k].reads else initial[k].scalar()
        for k, step in enumerate(steps)
        if step is not None
    }
    stored = [k for k in range(num_carries) if k not in origins]
    refs, values = _carry(b, operands, [num_consts + k for k in stored])
    carries = dict(zip(stored, refs, strict=True))
    consts = _capture(b, eqn, values[:num_consts], repeated=True)
    xs = _capture(b, eqn, values[num_consts + num_carries :], repeated=False)
    repeated = _unchanging_results(b, eqn.params["jaxpr"], consts, num_carries) if length > 1 else {}
    ys = {k: b.result(v.aval) for k, v in enumerate(eqn.outvars) if k >= num_carries and k not in repeated}

    def carried(trip: Index) -> list[LazyArray]:
        def counter(k: int) -> LazyArray:
            dtype = origins[k].dtype
            return uniform(
                apply("add", origins[k], apply("mul", expr.convert(trip.expr(), dtype), expr.const(steps[k], dtype)))
            )

        return [carries[k].read() if k in carries else counter(k) for k in range(num_carries)]

    if length > 0:
        with b.loop(length, own=[ref.buffer for ref in refs], independent=not refs and not eqn.effects) as trip:
            row = trip * -1 + (length - 1) if eqn.params["reverse"] else trip
            of_row = lambda point: (row, *point)
            rows = [(x.view if isinstance(x, Ref) else x.remap)(x.shape[1:], of_row) for x in xs]
            results = lower_jaxpr(b, eqn.params["jaxpr"], [*consts, *carried(trip), *rows])
            targets = [*carries.values(), *(y.view(y.shape[1:], of_row) for y in ys.values())]
            _assign(b, targets, [results[k] for k in (*carries, *ys)])
    stacks = {k: y.read() for k, y in ys.items()} | {k: x.broadcast((length, *x.shape)) for k, x in repeated.items()}
    return [*carried(Index(length)), *(stacks[k] for k in sorted(stacks))]


@rule("jaxsplice_each", _GROUP, takes_keys=True)
def _each(b: Builder, eqn: Any, *operands: LazyArray) -> list[LazyArray]:
    pairs = zip(operands, eqn.params["mapped"], strict=True)
    values = [_capture(b, eqn, [x], repeated=not is_mapped)[0] for x, is_mapped in pairs]
    results = [b.result(v.aval) for v in eqn.outvars]
    if eqn.params["size"] > 0:
        with b.loop(eqn.params["size"], independent=eqn.effects.isdisjoint(_compat.ORDERED_EFFECTS)) as row:
            pairs = zip(values, eqn.params["mapped"], strict=True)
            rows = [x.part(0, row, []) if is_mapped else x for x, is_mapped in pairs]
            _assign(b, [y.part(0, row, []) for y in results], lower_jaxpr(b, eqn.params["call_jaxpr"], rows))
    return [y.read() for y in results]


def _check_while(setting: Setting, eqn: Any) -> None:
    is_batched = eqn.params["cond_jaxpr"].out_avals[0].size > 1
    if is_batched and _compat.written_refs([eqn]):
        raise Refusal("a vmap of a loop that writes to a ref, and whose length differs within the batch")


@rule("while", _GROUP, plan=_check_while, takes_keys=True)
def _while(b: Builder, eqn: Any, *operands: Any) -> list[LazyArray]:
    first, second = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]
    carries, values = _carry(b, operands, range(second, len(operands)))
    consts, tiles = _capture(b, eqn, values[:second], repeated=True), [ref.read() for ref in carries]
    with b.apart() as test:
        (going,) = lower_jaxpr(b, eqn.params["cond_jaxpr"], [*consts[:first], *tiles])
        going = b.materialize(going)
        axes, point = ir.new_axes(going.shape)
        b.body.append(ir.Break(going.at(point), axes))
    # Under vmap there is a condition for each row, and a row that has finished keeps its values.
    is_batched = going.size > 1
    with b.apart(own=[] if is_batched else [ref.buffer for ref in carries]) as step:
        results = lower_jaxpr(b, eqn.params["body_jaxpr"], [*consts[first:], *tiles])
        if is_batched:
            pick = lambda *xs: apply("select", *xs)
            results = [
                elementwise(pick, [going.broadcast(old.shape, range(len(going.shape))), new, old], old.dtype)
                for new, old in zip(results, tiles, strict=True)
            ]
        _assign(b, carries, results)
    b.body.append(ir.Loop(expr.counter(expr.FAR), None, [*test, *step]))
    return tiles

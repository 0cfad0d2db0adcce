"""The rules for calls, branches and loops.

A call is inlined. A value that leaves a branch, or passes from one trip of a loop to the next, needs a buffer. If a
large operand dies at the branch or the loop, its buffer is used for that, so the body can update the operand in place.
For example, this loop copies `x` once and then writes one element in each trip:

    lax.fori_loop(0, 100, lambda i, x: x.at[i].add(1), x)
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal

from .... import _compat
from ... import ir, tuning
from ...ir import Buffer, Expr, Index, apply, compare, expr, negated
from ..builder import Builder
from ..expansion import inlined
from ..jaxprs import lower_equations, lower_jaxpr
from ..registry import InXla, Plan, Refusal, Setting, check_dtypes, planner, rule
from ..values import LazyArray, Ref, uniform
from .elementwise import where
from .refs import allocate

_GROUP = "Control flow"


@planner(_compat.CALLS, _GROUP, fuses=True, takes_keys=True)
def _plan_call(setting: Setting, eqn: Any) -> Plan:
    return inlined(_compat.called_jaxpr(eqn))


def _check_scoped(setting: Setting, eqn: Any) -> None:
    jaxpr, _ = _compat.open_jaxpr(eqn.params["jaxpr"])
    check_dtypes(v.aval for v in jaxpr.invars)


@rule("run_scoped", _GROUP, plan=_check_scoped)
def _run_scoped(b: Builder, eqn: Any, *captured: Any) -> list[Any]:
    jaxpr, _ = _compat.open_jaxpr(eqn.params["jaxpr"])
    scratch = [*jaxpr.constvars, *jaxpr.invars][len(captured) :]
    return lower_jaxpr(b, jaxpr, [*captured, *(allocate(b, v.aval) for v in scratch)])


@rule("run_state", _GROUP, takes_keys=True)
def _run_state(b: Builder, eqn: Any, *operands: LazyArray | Ref) -> list[LazyArray | Ref]:
    """Copy each value to a new ref. An operand that is a ref already, captured from outside, is used as it is."""
    remaining = iter(operands)
    pairs = zip(eqn.params["is_initialized"], eqn.outvars, strict=True)
    initial = [next(remaining) if is_initialized else allocate(b, v.aval) for is_initialized, v in pairs]
    refs = [x if isinstance(x, Ref) else b.mark_as_ref(b.copy(x)) for x in initial]
    lower_jaxpr(b, eqn.params["jaxpr"], refs)
    return [ref if _compat.is_ref_aval(v.aval) else ref.read() for ref, v in zip(refs, eqn.outvars, strict=True)]


@planner("program_id num_programs axis_index", "The grid", fuses=True)
def _plan_grid_query(setting: Setting, eqn: Any) -> Plan:
    axis = eqn.params.get("axis", eqn.params.get("axis_name"))
    if axis not in setting.grid:
        raise Refusal(f"{eqn.primitive.name} of {axis!r}, which is not an axis of the grid")

    def lower(b: Builder, eqn: Any) -> LazyArray:
        position, size = b.grid[axis]
        answer = size if eqn.primitive.name == "num_programs" else position
        return uniform(expr.convert(answer, eqn.outvars[0].aval.dtype))

    return Plan(lower)


@rule("dce_sink debug_barrier delay free_ref", "Without effect on a CPU", in_xla=InXla.FUSED)
def _nothing(b: Builder, eqn: Any, *operands: Any) -> list[LazyArray]:
    return []


def _platform_branch(platforms: Sequence[Any], setting: Setting) -> int:
    """Return the index of the first branch for this platform. Each branch lists its platforms, or has None for all."""
    return next(k for k, names in enumerate(platforms) if names is None or setting.platform in names)


@planner("platform_index", _GROUP)
def _plan_platform_index(setting: Setting, eqn: Any) -> Plan:
    index = expr.const(_platform_branch(eqn.params["platforms"], setting), eqn.outvars[0].aval.dtype)
    return Plan(lambda *_: uniform(index))


def _refuse_checkify(setting: Setting, eqn: Any) -> None:
    if not eqn.params["debug"]:
        raise Refusal("checkify.check")


@rule("check", "Debugging", plan=_refuse_checkify)
def _debug_check(b: Builder, eqn: Any, *operands: LazyArray) -> list[LazyArray]:
    for failed in _compat.failed_debug_checks(eqn, operands):
        b.check(negated(failed.scalar()), "a pl.debug_check failed")
    return []


def _capture(b: Builder, eqn: Any, operands: Sequence[Any], *, repeated: bool) -> list[Any]:
    """Return the operands in the form in which the body of `eqn` may use them.

    If the body has effects, it may write any ref, so every live lazy array that reads a ref is stored first.
    `repeated` says that every trip of a loop uses all of each operand, so a costly operand is stored too.
    """

    def may_change(buffer: Buffer) -> bool:
        return bool(eqn.effects) and b.is_ref(buffer)

    def prepare(value: Any) -> Any:
        if not isinstance(value, LazyArray):
            return value
        if any(map(may_change, value.reads)):
            return b.materialize(value)
        return b.store_if_costly(value, 0 if value.reads else tuning.RECOMPUTED_COST) if repeated else value

    if eqn.effects:
        b.settle(may_change)
    return list(map(prepare, operands))


def _assign(b: Builder, refs: Sequence[Ref], values: Sequence[LazyArray]) -> None:
    """Store each value in its ref, as if all values were read before any ref is written.

    Values of one shape are stored by one statement, so what they have in common is computed once.
    """
    changed = [(ref, value) for ref, value in zip(refs, values, strict=True) if value.whole is not ref.buffer]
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


def _take_operands(b: Builder, operands: Sequence[Any], positions: Iterable[int]) -> tuple[list[Ref], list[Any]]:
    """Return writable memory that holds each operand at these positions, and the list of the other operands.

    That list has None at the positions, and writing to the memory changes none of its values.
    """
    refs: list[Ref] = []
    others = list(operands)
    for k in positions:
        ref, others = b.writable(others[k], [*others[:k], None, *others[k + 1 :]])
        refs.append(ref)
    return refs, others


@planner("cond", _GROUP, takes_keys=True)
def _plan_cond(setting: Setting, eqn: Any) -> Plan:
    """Plan only the branches that may be taken. The others may hold anything, such as another platform's primitives."""
    branches, index = eqn.params["branches"], eqn.invars[0]
    if platforms := eqn.params.get("branches_platforms"):
        return inlined(branches[_platform_branch(platforms, setting)], skipped=1)
    if isinstance(index, Literal):
        return inlined(branches[int(np.clip(index.val, 0, len(branches) - 1))], skipped=1)
    return Plan(_cond, branches, dataclasses.replace(setting, in_branch=True))


def _find_reusable(b: Builder, values: Sequence[Any], aval: Any) -> int | None:
    """Return the position of a value that dies here and whose buffer can hold a result of this type, if any."""
    fitting = (
        k for k, x in enumerate(values) if b.can_update_in_place(x) and (x.shape, x.dtype) == (aval.shape, aval.dtype)
    )
    return next(fitting, None)


def _cond(b: Builder, eqn: Any, index: LazyArray, *operands: Any) -> list[Any]:
    branches = eqn.params["branches"]
    choice = b.index(index).clamp(0, len(branches) - 1)
    if not choice.terms:
        return lower_jaxpr(b, branches[choice.constant], operands)
    values = _capture(b, eqn, operands, repeated=False)
    results: list[Ref] = []
    reused: dict[int, Ref] = {}  # by position, the operands whose buffers hold results
    for aval in (_compat.physical(v.aval) for v in eqn.outvars):
        if (k := _find_reusable(b, values, aval)) is None:
            result = b.result(aval)
        else:
            (result,), values = _take_operands(b, values, [k])
            reused[k] = result
        results.append(result)
    values = [reused[k].read() if k in reused else value for k, value in enumerate(values)]
    for k, branch in enumerate(branches):
        with b.when(compare("eq", choice, k), own=[ref.buffer for ref in reused.values()]):
            _assign(b, results, lower_jaxpr(b, branch, values))
    return [ref.read() for ref in results]


class _Counter(NamedTuple):
    """An integer carry of a scan, to which each trip adds a constant.

    It is computed from the number of the trip and never stored, so its range is known and the trips need no order.
    """

    start: Expr
    increment: int

    def after(self, trips: Index) -> LazyArray:
        dtype = self.start.dtype
        added = apply("mul", expr.convert(trips.expr(), dtype), expr.const(self.increment, dtype))
        return uniform(apply("add", self.start, added))


def counter_increment(jaxpr: Any, before: Any, after: Any) -> int | None:
    """Return `c` if `before` is a signed scalar, and the jaxpr computes `after = before + c` for a literal `c`."""
    eqn = next((eqn for eqn in jaxpr.eqns if any(v is after for v in eqn.outvars)), None)
    if eqn is None or _compat.name_of(eqn) != "add" or before.aval.shape or before.aval.dtype.kind != "i":
        return None
    left, right = eqn.invars
    return int(right.val) if left is before and isinstance(right, Literal) else None


def _find_counters(b: Builder, eqn: Any, operands: Sequence[Any]) -> dict[int, _Counter]:
    """Return the counters of a scan, by their positions among its carries."""
    num_consts, num_carries = _compat.scan_counts(eqn)
    jaxpr, _ = _compat.open_jaxpr(eqn.params["jaxpr"])
    counters = {}
    for k in range(num_carries):
        if (increment := counter_increment(jaxpr, jaxpr.invars[num_consts + k], jaxpr.outvars[k])) is not None:
            initial = operands[num_consts + k]
            counters[k] = _Counter(b.let(initial.scalar()) if initial.reads else initial.scalar(), increment)
    return counters


def _invariant_results(b: Builder, closed: Any, consts: Sequence[Any], num_carries: int) -> dict[int, LazyArray]:
    """Compute, before a scan, the results that every trip would stack the same. Return them by their positions.

    Such a result depends only on the scan's `consts`, as some residuals of a gradient do.
    """
    jaxpr, constants = _compat.open_jaxpr(closed)
    inputs = {v: x for v, x in zip(jaxpr.invars, consts, strict=False) if isinstance(x, LazyArray)}
    invariant = {*jaxpr.constvars, *inputs}
    is_invariant = lambda v: isinstance(v, Literal) or v in invariant
    eqns = []
    for eqn in jaxpr.eqns:
        if not eqn.effects and all(map(is_invariant, eqn.invars)):
            eqns.append(eqn)
            invariant.update(eqn.outvars)
    outputs = {k: v for k, v in enumerate(jaxpr.outvars) if k >= num_carries and is_invariant(v)}
    if not outputs:
        return {}
    inputs |= {v: b.constant(_compat.constant_data(x, v.aval)) for v, x in zip(jaxpr.constvars, constants, strict=True)}
    # A separate body owns no buffer from outside, so it updates nothing in place that the loop still needs.
    with b.separate_body() as body:
        results = lower_equations(b, eqns, inputs, list(outputs.values()))
    b.body += body
    return dict(zip(outputs, map(b.store_if_costly, results), strict=True))


@rule("scan", _GROUP, takes_keys=True)
def _scan(b: Builder, eqn: Any, *operands: Any) -> list[LazyArray]:
    """Lower a scan to a loop, which is independent if it has no effects and carries nothing but counters."""
    num_consts, num_carries = _compat.scan_counts(eqn)
    body, length = eqn.params["jaxpr"], eqn.params["length"]

    # These four dicts share out the scan's results by position: counters, carries, invariants and stacks.
    counters = _find_counters(b, eqn, operands)
    stored = [k for k in range(num_carries) if k not in counters]
    refs, others = _take_operands(b, operands, [num_consts + k for k in stored])
    carries = dict(zip(stored, refs, strict=True))
    consts = _capture(b, eqn, others[:num_consts], repeated=True)
    xs = _capture(b, eqn, others[num_consts + num_carries :], repeated=False)
    invariants = _invariant_results(b, body, consts, num_carries) if length > 1 else {}
    stacks = {k: b.result(v.aval) for k, v in enumerate(eqn.outvars) if k >= num_carries and k not in invariants}

    def carried_after(trips: Index) -> list[LazyArray]:
        return [counters[k].after(trips) if k in counters else carries[k].read() for k in range(num_carries)]

    if length > 0:
        with b.loop(length, own=[ref.buffer for ref in refs], independent=not refs and not eqn.effects) as trip:
            row = trip * -1 + (length - 1) if eqn.params["reverse"] else trip
            in_row = lambda point: (row, *point)
            rows = [x.view(x.shape[1:], in_row) if isinstance(x, Ref) else x.remap(x.shape[1:], in_row) for x in xs]
            results = lower_jaxpr(b, body, [*consts, *carried_after(trip), *rows])
            targets = carries | {k: stack.view(stack.shape[1:], in_row) for k, stack in stacks.items()}
            _assign(b, list(targets.values()), [results[k] for k in targets])
    ys = {k: stack.read() for k, stack in stacks.items()}
    ys |= {k: x.broadcast((length, *x.shape)) for k, x in invariants.items()}
    return [*carried_after(Index(length)), *(ys[k] for k in sorted(ys))]


@rule("jaxsplice_each", _GROUP, takes_keys=True)
def _each(b: Builder, eqn: Any, *operands: LazyArray) -> list[LazyArray]:
    """Lower a vmap that runs its elements one by one, as a loop over the first axis of the mapped operands."""
    size, mapped = eqn.params["size"], eqn.params["mapped"]
    values = [_capture(b, eqn, [x], repeated=not is_mapped)[0] for x, is_mapped in zip(operands, mapped, strict=True)]
    results = [b.result(v.aval) for v in eqn.outvars]
    if size > 0:
        with b.loop(size, independent=eqn.effects.isdisjoint(_compat.ORDERED_EFFECTS)) as row:
            rows = [x.part(0, row, []) if is_mapped else x for x, is_mapped in zip(values, mapped, strict=True)]
            _assign(b, [y.part(0, row, []) for y in results], lower_jaxpr(b, eqn.params["call_jaxpr"], rows))
    return [y.read() for y in results]


def _check_while(setting: Setting, eqn: Any) -> None:
    is_batched = eqn.params["cond_jaxpr"].out_avals[0].size > 1
    if is_batched and _compat.written_refs([eqn]):
        raise Refusal("a vmap of a loop that writes to a ref, and whose length differs within the batch")


@rule("while", _GROUP, plan=_check_while, takes_keys=True)
def _while(b: Builder, eqn: Any, *operands: Any) -> list[LazyArray]:
    num_cond_consts = eqn.params["cond_nconsts"]
    num_consts = num_cond_consts + eqn.params["body_nconsts"]
    carries, others = _take_operands(b, operands, range(num_consts, len(operands)))
    consts = _capture(b, eqn, others[:num_consts], repeated=True)
    values = [ref.read() for ref in carries]
    with b.separate_body() as test:
        (running,) = lower_jaxpr(b, eqn.params["cond_jaxpr"], [*consts[:num_cond_consts], *values])
        running = b.materialize(running)
        axes, point = ir.new_axes(running.shape)
        b.body.append(ir.Break(running.at(point), axes))
    # Under vmap there is a condition for each row. A row that has finished keeps its old values, so the body must not
    # update the carries in place.
    is_batched = running.size > 1
    with b.separate_body(own=[] if is_batched else [ref.buffer for ref in carries]) as body:
        results = lower_jaxpr(b, eqn.params["body_jaxpr"], [*consts[num_cond_consts:], *values])
        if is_batched:
            batch_axes = range(len(running.shape))
            pairs = zip(results, values, strict=True)
            results = [where(running.broadcast(old.shape, batch_axes), new, old, old.dtype) for new, old in pairs]
        _assign(b, carries, results)
    b.body.append(ir.Loop(expr.counter(expr.FAR), None, [*test, *body]))
    return values

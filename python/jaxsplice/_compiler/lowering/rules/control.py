"""The rules for calls and loops.

A call is inlined. A value that passes from one trip of a loop to the next needs a buffer. If a large operand dies at
the loop, its buffer is used for that, so the body can update the operand in place.
For example, this loop copies `x` once and then writes one element in each trip:

    lax.fori_loop(0, 100, lambda i, x: x.at[i].add(1), x)
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal

from .... import _compat
from ... import ir
from ...ir import BOOL, Expr, Index, apply, expr, negated
from ..bodies import capture, take_operands
from ..builder import Builder
from ..expansion import inlined
from ..jaxprs import lower_equations, lower_jaxpr, lower_keeping_patches
from ..registry import InXla, Plan, Refusal, Setting, check_dtypes, planner, rule
from ..updates import Array, assign, select, unpatched
from ..values import LazyArray, Ref, elementwise, uniform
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


def _refuse_checkify(setting: Setting, eqn: Any) -> None:
    if not eqn.params["debug"]:
        raise Refusal("checkify.check")


@rule("check", "Debugging", plan=_refuse_checkify)
def _debug_check(b: Builder, eqn: Any, *operands: LazyArray) -> list[LazyArray]:
    for failed in _compat.failed_debug_checks(eqn, operands):
        b.check(negated(failed.scalar()), "a pl.debug_check failed")
    return []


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
    inputs |= {v: b.jax_constant(x, v.aval) for v, x in zip(jaxpr.constvars, constants, strict=True)}
    # A separate body owns no buffer from outside, so it updates nothing in place that the loop still needs.
    with b.separate_body() as body:
        results = unpatched(b, lower_equations(b, eqns, inputs, list(outputs.values())))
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
    refs, others = take_operands(b, eqn, operands, [num_consts + k for k in stored])
    carries = dict(zip(stored, refs, strict=True))
    consts = capture(b, eqn, others[:num_consts], repeated=True)
    xs = capture(b, eqn, others[num_consts + num_carries :], repeated=False)
    invariants = _invariant_results(b, body, consts, num_carries) if length > 1 else {}
    stacks = {k: b.result(v.aval) for k, v in enumerate(eqn.outvars) if k >= num_carries and k not in invariants}

    def carried_after(trips: Index) -> list[LazyArray]:
        return [counters[k].after(trips) if k in counters else carries[k].read() for k in range(num_carries)]

    if length > 0:
        with b.loop(length, own=[ref.buffer for ref in refs], independent=not refs and not eqn.effects) as trip:
            row = trip * -1 + (length - 1) if eqn.params["reverse"] else trip
            in_row = lambda point: (row, *point)
            rows = [x.view(x.shape[1:], in_row) if isinstance(x, Ref) else x.remap(x.shape[1:], in_row) for x in xs]
            results = lower_keeping_patches(b, body, [*consts, *carried_after(trip), *rows])
            targets = carries | {k: stack.view(stack.shape[1:], in_row) for k, stack in stacks.items()}
            assign(b, list(targets.values()), [results[k] for k in targets])
    ys = {k: stack.read() for k, stack in stacks.items()}
    ys |= {k: x.broadcast((length, *x.shape)) for k, x in invariants.items()}
    return [*carried_after(Index(length)), *(ys[k] for k in sorted(ys))]


@rule("jaxsplice_each", _GROUP, takes_keys=True)
def _each(b: Builder, eqn: Any, *operands: LazyArray) -> list[LazyArray]:
    """Lower a vmap that runs its elements one by one, as a loop over the first axis of the mapped operands."""
    size, mapped = eqn.params["size"], eqn.params["mapped"]
    values = [capture(b, eqn, [x], repeated=not is_mapped)[0] for x, is_mapped in zip(operands, mapped, strict=True)]
    results = [b.result(v.aval) for v in eqn.outvars]
    if size > 0:
        with b.loop(size, independent=eqn.effects.isdisjoint(_compat.ORDERED_EFFECTS)) as row:
            rows = [x.part(0, row, []) if is_mapped else x for x, is_mapped in zip(values, mapped, strict=True)]
            assign(b, [y.part(0, row, []) for y in results], lower_keeping_patches(b, eqn.params["call_jaxpr"], rows))
    return [y.read() for y in results]


def _check_while(setting: Setting, eqn: Any) -> None:
    is_batched = eqn.params["cond_jaxpr"].out_avals[0].size > 1
    if is_batched and _compat.written_refs([eqn]):
        raise Refusal("a vmap of a loop that writes to a ref, and whose length differs within the batch")


@rule("while", _GROUP, plan=_check_while, takes_keys=True)
def _while(b: Builder, eqn: Any, *operands: Any) -> list[LazyArray]:
    num_cond_consts = eqn.params["cond_nconsts"]
    num_consts = num_cond_consts + eqn.params["body_nconsts"]
    carries, others = take_operands(b, eqn, operands, range(num_consts, len(operands)))
    consts = capture(b, eqn, others[:num_consts], repeated=True)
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
        results = lower_keeping_patches(b, eqn.params["body_jaxpr"], [*consts[num_cond_consts:], *values])
        if is_batched:
            results = [_where_running(running, new, old) for new, old in zip(results, values, strict=True)]
        assign(b, carries, results)
    b.body.append(ir.Loop(expr.counter(expr.FAR), None, [*test, *body]))
    return values


def _where_running(running: LazyArray, new: Array, old: LazyArray) -> Array:
    """Return a carry's new value in the rows of a batch that are running, and its old value in the others."""
    is_running = running.broadcast(old.shape, range(len(running.shape)))
    has_stopped = elementwise(negated, [is_running], BOOL)
    choose: Callable[..., LazyArray] = lambda changed, kept: where(is_running, changed, kept, old.dtype)
    return select([is_running, has_stopped], [new, old], choose)

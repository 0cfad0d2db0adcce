"""The compiler's rules for code that it does not compile itself: kernels, callbacks and FFI handlers.

Each rule puts the operands in memory, describes the work as steps, and emits a Call statement. When the routine is
linked, those steps become a thunk that the generated code calls.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .. import _call, _compat, _kernels
from .._callbacks import foreign
from .._callbacks.host_op import HostOp
from .._callbacks.op import CallbackOp
from .._callbacks.streaming import ChannelOp
from .._compiler import ir, tuning
from .._compiler.ir import Buffer, Index
from .._compiler.ir.location import current_line
from .._compiler.ir.remarks import Kind, Remark
from .._compiler.lowering.builder import Builder
from .._compiler.lowering.expansion import defined_as, name_of
from .._compiler.lowering.registry import Lower, Plan, Refusal, Setting, planner, rule
from .._compiler.lowering.rules import sparse
from .._compiler.lowering.values import LazyArray, Ref
from .._module.dtypes import carrier
from .._steps import handlers, liveness, steps
from .._steps.memory import Var, View
from .._steps.steps import Block, Step, Use, launch_step
from .route import result_avals, zeros

PRINTS = ("debug_print", "debug_callback", "jaxsplice_debug_call", "jaxsplice_pinned_debug_call")
_LAPACK = ("lapack_", "blas_")  # how the names of its handlers start
_GROUP = "Calls, outside Pallas kernels"
_MakeSteps = Callable[[list[View], list[View]], Block]  # takes the views of the operands, and those of the results
# Emits a call on some operands, and returns its results. The second argument gives their shapes and dtypes.
_Call = Callable[[Sequence[LazyArray], Sequence[Any]], list[LazyArray]]


def emit_call(
    b: Builder,
    operands: Sequence[LazyArray],
    results: Sequence[Any],
    make_steps: _MakeSteps,
    aliases: Mapping[int, int] | None = None,
    operations: int = 0,
) -> list[LazyArray]:
    """Emit a call of the steps that `make_steps` returns, and return the call's results.

    Each of `results` has a shape and a dtype. `aliases` maps the index of a result to that of the operand whose memory
    it takes over. `operations` is as in ir.Call.
    """
    aliases = aliases or {}
    values: list[Any] = list(operands)
    updated: dict[int, Buffer] = {}  # by the index of the operand
    for k in aliases.values():
        # Other operands may read the memory that is taken, so they come back in a form that is safe from the call.
        ref, values = b.writable(values[k], [*values[:k], None, *values[k + 1 :]])
        updated[k] = ref.buffer
    inputs = [updated[k] if k in updated else b.in_memory(value) for k, value in enumerate(values)]
    outputs = [
        updated[aliases[k]] if k in aliases else b.temporary(x.shape, x.dtype, fixed=True).buffer
        for k, x in enumerate(results)
    ]
    passed = {buffer: Var(buffer.shape, carrier(buffer.dtype)) for buffer in (*inputs, *outputs)}
    block = make_steps([passed[buffer].whole for buffer in inputs], [passed[buffer].whole for buffer in outputs])
    arguments = [ir.Argument(buffer, is_read=buffer in inputs, is_written=buffer in outputs) for buffer in passed]

    # A callee has no memory of its own, so the generated code passes it one more buffer for all of its scratch.
    scratch = {var for var in steps.variables(block) if var.data is None}.difference(passed.values())
    if scratch:
        block, arena = _with_scratch_in_arena(block, scratch)
        buffer = b.temporary(arena.shape, arena.dtype).buffer
        passed[buffer] = arena
        arguments.append(ir.Argument(buffer, is_read=False, is_written=True))
    callee = steps.Callee(block, list(passed.values()))
    name, remark = _describe_callee(block)
    b.body.append(ir.Call(callee, arguments, bool(steps.effects(block)), name, operations, remark))
    return [Ref.dense(buffer).read() for buffer in outputs]


def _describe_callee(block: Block) -> tuple[str, Remark]:
    """Return the name of what a block runs, and the remark that tells the user of it."""
    match [step.action for step in block if not isinstance(step.action, steps.Fill)]:
        case [steps.Launch(op)]:
            return op.name, Remark(Kind.KERNEL, f"calls the kernel {op.name}")
        case [steps.Callback(name)]:
            return name, Remark(Kind.CALLBACK, f"calls the Python callback {name}")
        case [steps.Handler(name)] if name.startswith(_LAPACK):
            return name, Remark(Kind.LAPACK, f"calls LAPACK's {name.split('_')[1]}")
        case [steps.Handler(name)]:
            return name, Remark(Kind.KERNEL, f"calls the FFI handler {name}")
    return "program", Remark(Kind.KERNEL, "runs the kernels, callbacks and copies of a buffer program")


def _with_scratch_in_arena(block: Block, scratch: set[Var]) -> tuple[Block, Var]:
    """Return the block with all of its `scratch` moved into one new variable of bytes, and that variable."""
    offsets, size = liveness.lay_out(block, scratch)
    arena = Var((size,), np.dtype(np.uint8))

    def moved(view: View) -> View:
        return view._replace(var=arena, offset=offsets[view.var] + view.offset) if view.var in offsets else view

    return steps.map_views(block, moved), arena


def _one_step(action: steps.Action) -> _MakeSteps:
    def make_steps(operands: list[View], results: list[View]) -> Block:
        return [Step(action, [*map(Use, operands), *(Use(view, written=True) for view in results)])]

    return make_steps


def _plan_giving_up(setting: Setting, has_effects: bool) -> Plan | None:
    """Return a plan that gives up in place of a callback, or None if that is not allowed here.

    A pure callback in a branch may well never be reached, so code that cannot call it can give up there.
    """

    def lower(b: Builder, eqn: Any, *_: Any) -> list[LazyArray]:
        b.give_up()
        return zeros(b, eqn)

    return Plan(lower) if setting.replaces_xla and setting.in_branch and not has_effects else None


def plan_call(setting: Setting, eqn: Any, lower: Lower, is_possible: bool = True) -> Plan:
    """Return a plan for a `lower` that emits a call. Refuse unless the call `is_possible` and the setting allows it."""
    if not (is_possible and setting.can_call):
        raise Refusal(name_of(eqn), is_call=True)
    return Plan(lower)


@functools.singledispatch
def plan_op(op: _call.Op, setting: Setting, eqn: Any) -> Plan:
    """Plan the call of one of jaxsplice's own operations. Each kind that generated code can call registers itself."""
    raise Refusal(name_of(eqn), is_call=True)


planner("jaxsplice_call", _GROUP)(lambda setting, eqn: plan_op(eqn.params["op"], setting, eqn))


@plan_op.register
def _plan_derivative(op: _kernels.DerivativeOp, setting: Setting, eqn: Any) -> Plan:
    if not setting.can_call:
        raise Refusal(name_of(eqn), is_call=True)
    return defined_as(setting, eqn, functools.partial(op.compute, "cpu"))


@plan_op.register
def _plan_kernel(op: _kernels.KernelOp, setting: Setting, eqn: Any) -> Plan:
    return plan_call(setting, eqn, lambda b, eqn, *operands: _call_kernel(b, op, operands, result_avals(eqn)))


@plan_op.register
def _plan_channel(op: ChannelOp, setting: Setting, eqn: Any) -> Plan:
    make_steps = _one_step(steps.Callback(op.name, op.reference, _compat.outward_effects(eqn), waits=True))
    # The last operand is the ballast of streaming.py, which is only there for XLA's sake.
    return plan_call(setting, eqn, lambda b, eqn, *operands: emit_call(b, operands[:-1], result_avals(eqn), make_steps))


@plan_op.register(CallbackOp)
@plan_op.register(HostOp)
def _plan_callback(op: _call.Op, setting: Setting, eqn: Any) -> Plan:
    giving_up = _plan_giving_up(setting, has_effects=bool(_compat.outward_effects(eqn)))
    return giving_up or plan_call(setting, eqn, _lower_callback)


def _lower_callback(b: Builder, eqn: Any, *operands: LazyArray) -> list[LazyArray]:
    op = eqn.params["op"]
    aliases = {result: operand for operand, result in getattr(op, "aliases", ())}
    call = _one_step(steps.Callback(op.name, op.reference, _compat.outward_effects(eqn), line=current_line()))
    # A callback that is handed buffers may not write every element, so its new results are cleared first.
    may_leave_gaps = isinstance(op, CallbackOp) and op.convention.style == "buffer"

    def make_steps(inputs: list[View], outputs: list[View]) -> Block:
        cleared = [view for k, view in enumerate(outputs) if may_leave_gaps and k not in aliases]
        fills = [Step(steps.Fill(bytes(view.dtype.itemsize)), [Use(view, written=True)]) for view in cleared]
        return [*fills, *call(inputs, outputs)]

    return emit_call(b, operands, result_avals(eqn), make_steps, aliases)


def _for_each_row(
    b: Builder, operands: Sequence[LazyArray], is_mapped: Sequence[bool], results: Sequence[Any], call: _Call
) -> list[LazyArray]:
    """Emit an independent loop over the first axis of a batch, with a `call` for each row, and return the results."""
    refs = [b.temporary(x.shape, x.dtype, fixed=True) for x in results]
    with b.loop(results[0].shape[0], independent=True) as row:
        row_of = lambda x: x.part(0, row if x.shape[0] > 1 else Index(), [])  # a single row is broadcast
        rows = [row_of(x) if has_rows else x for x, has_rows in zip(operands, is_mapped, strict=True)]
        targets = [ref.part(0, row, []) for ref in refs]
        for target, value in zip(targets, call(rows, targets), strict=True):
            b.store([(target, value)])
    return [ref.read() for ref in refs]


def _call_kernel(
    b: Builder, op: _kernels.KernelOp, operands: Sequence[LazyArray], results: Sequence[Any]
) -> list[LazyArray]:
    """Emit a launch of a kernel, and return its results. Each of `results` has a shape and a dtype."""
    batch_rank = len(results[0].shape) - len(op.signature.results[0])
    # A loop over the batch can be sharded over devices, or join the loop of the code around it. A single call cannot.
    # The runtime's own loop is faster for a kernel of a few numbers, and keeps the order for one that has a state.
    batch_size = max(math.prod(results[0].shape[:batch_rank]), 1)
    row_size = max(math.prod(x.shape) for x in (*operands, *results)) // batch_size
    may_join = b.is_nested and row_size >= tuning.SEPARATE_ROWS and not (op.serial or op.states)
    if batch_rank and results[0].shape[0] and (may_join or b.may_shard(results[0].shape[0])):
        cores = zip(operands, op.signature.operands, strict=True)
        is_mapped = [len(x.shape) - len(core) == batch_rank for x, core in cores]
        return _for_each_row(b, operands, is_mapped, results, functools.partial(_call_kernel, b, op))
    # An operand that is updated in place becomes a result, so it needs the whole batch.
    shapes = {k: result.shape for k, result in zip(op.in_place, results, strict=False)}
    operands = [x.broadcast(shapes[k]) if k in shapes else x for k, x in enumerate(operands)]
    return emit_call(b, operands, results, lambda *views: [launch_step(op, *views)], dict(enumerate(op.in_place)))


@planner("jaxsplice_linear", _GROUP)
def _plan_linear(setting: Setting, eqn: Any) -> Plan:
    return defined_as(setting, eqn, functools.partial(eqn.primitive.impl, **eqn.params))


@planner("pure_callback io_callback", _GROUP)
def _plan_jax_callback(setting: Setting, eqn: Any) -> Plan:
    is_unsharded = eqn.params.get("sharding") is None and not eqn.params.get("partitioned")
    giving_up = _plan_giving_up(setting, has_effects=bool(eqn.effects))
    return giving_up or plan_call(setting, eqn, _lower_jax_callback, is_possible=is_unsharded)


def _lower_jax_callback(b: Builder, eqn: Any, *operands: LazyArray) -> list[LazyArray]:
    reference = functools.partial(foreign.reference, eqn)
    action = steps.Callback(foreign.name_in(eqn), reference, _compat.outward_effects(eqn), line=current_line())
    return emit_call(b, operands, result_avals(eqn), _one_step(action))


@planner(" ".join(PRINTS), "Debugging")
def _plan_print(setting: Setting, eqn: Any) -> Plan:
    """Plan a debug print or callback, whether JAX's or jaxsplice's. It is given the contents of any ref."""
    if setting.lower_print:
        lower = setting.lower_print
    elif "op" in eqn.params:
        lower = plan_call(setting, eqn, _lower_callback, is_possible=not eqn.params["op"].partitioned).lower
    else:
        lower = _plan_jax_callback(setting, eqn).lower
    return Plan(lambda b, eqn, *values: lower(b, eqn, *(x.read() if isinstance(x, Ref) else x for x in values)))


def _is_packed(dtype: np.dtype) -> bool:
    """Return whether XLA puts several elements of this type in a byte, where generated code puts one."""
    return dtype != np.bool_ and jax.dtypes.itemsize_bits(dtype) < 8


def _check_ffi_call(setting: Setting, eqn: Any) -> Plan | None:
    """Raise a Refusal unless generated code can call the equation's FFI handler, or do the handler's work itself."""
    name = eqn.params["target_name"]
    if name == sparse.CSR_HANDLER:
        return Plan(sparse.csr_product)
    avals = [_compat.physical(v.aval) for v in (*eqn.invars, *eqn.outvars)]
    is_typed_ffi = eqn.params["custom_call_api_version"] >= 4
    if not (setting.can_call and is_typed_ffi and len(avals) <= handlers.MAX_BUFFERS and handlers.is_stateless(name)):
        raise Refusal(f"the FFI handler {name}")
    if packed := next((aval.dtype for aval in avals if _is_packed(aval.dtype)), None):
        raise Refusal(f"the FFI handler {name} on {packed}")
    return None


@rule("ffi_call", _GROUP, plan=_check_ffi_call)
def _lower_ffi_call(b: Builder, eqn: Any, *operands: LazyArray) -> list[LazyArray]:
    return _call_handler(b, eqn, operands, result_avals(eqn))


def _call_handler(b: Builder, eqn: Any, operands: Sequence[LazyArray], results: Sequence[Any]) -> list[LazyArray]:
    """Emit a call of an equation's FFI handler. The arrays may lack some leading axes of the equation's own."""
    operations = 0
    if eqn.params["target_name"].startswith(_LAPACK) and len(operands[0].shape) >= 2:
        *batch, rows, columns = operands[0].shape
        have_batch = all(tuple(x.shape[: len(batch)]) == tuple(batch) for x in (*operands, *results))
        if batch and have_batch and operands[0].size and max(rows, columns) <= tuning.SEPARATE_MATRICES:
            call_row = functools.partial(_call_handler, b, eqn)
            return _for_each_row(b, operands, [True] * len(operands), results, call_row)
        operations = tuning.LAPACK_START + tuning.LAPACK_OPERATIONS * operands[0].size * min(rows, columns)
    attributes = handlers.encode(_compat.ffi_attributes(eqn))
    call = _one_step(steps.Handler(eqn.params["target_name"], attributes, _compat.outward_effects(eqn)))

    # Each array is stored transposed to suit its layout.
    operand_orders = list(map(_stored_order, eqn.params["input_layouts"], operands))
    result_orders = list(map(_stored_order, eqn.params["output_layouts"], results))
    stored_operands = [x.transpose(order) for x, order in zip(operands, operand_orders, strict=True)]
    stored_avals = [
        _compat.Aval(tuple(x.shape[k] for k in order), x.dtype) for x, order in zip(results, result_orders, strict=True)
    ]

    def make_steps(inputs: list[View], outputs: list[View]) -> Block:
        # The handler is told the shapes from before the transposition.
        return call(
            [view.reshape(x.shape) for view, x in zip(inputs, operands, strict=True)],
            [view.reshape(x.shape) for view, x in zip(outputs, results, strict=True)],
        )

    aliases = {result: operand for operand, result in eqn.params["input_output_aliases"]}
    stored_results = emit_call(b, stored_operands, stored_avals, make_steps, aliases, operations)
    return [x.transpose(np.argsort(order).tolist()) for x, order in zip(stored_results, result_orders, strict=True)]


def _stored_order(layout: Sequence[int], x: Any) -> list[int]:
    """Return the axes of `x` from major to minor. `layout` goes the other way, and may have further leading axes."""
    dropped = len(layout) - len(x.shape)
    return [k - dropped for k in reversed(layout) if k >= dropped]

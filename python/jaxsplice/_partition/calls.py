"""The compiler's rules for what it does not compile itself. Each becomes a thunk that the generated code calls."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .. import _call, _compat, _kernels
from .._callbacks import foreign
from .._callbacks.host_op import HostOp
from .._callbacks.op import CallbackOp
from .._callbacks.streaming import ChannelOp
from .._compiler import ir
from .._compiler.ir import Buffer
from .._compiler.ir.location import current_line
from .._compiler.lowering.builder import Builder
from .._compiler.lowering.expansion import defined_as, name_of
from .._compiler.lowering.registry import Lower, Plan, Refusal, Setting, planner, rule
from .._compiler.lowering.values import LazyArray, Ref
from .._module.dtypes import carrier
from .._steps import handlers, liveness, steps
from .._steps.memory import Var, View
from .._steps.steps import Block, Step, Use, launch_step
from .route import zeros

PRINTS = ("debug_print", "debug_callback", "jaxsplice_debug_call", "jaxsplice_pinned_debug_call")
_GROUP = "Calls, outside Pallas kernels"
_Make = Callable[[list[View], list[View]], Block]  # from the views of the operands and the results


def call_out(
    b: Builder,
    operands: Sequence[LazyArray],
    results: Sequence[Any],
    make: _Make,
    aliases: Mapping[int, int] | None = None,
) -> list[LazyArray]:
    """`results` have a shape and a dtype. `aliases` gives the operand, if any, in whose memory each one is."""
    tiles: list[Any] = list(operands)
    updated: dict[int, Buffer] = {}
    for k in (aliases or {}).values():
        ref, tiles = b.take(tiles[k], [*tiles[:k], None, *tiles[k + 1 :]])
        updated[k] = ref.buffer
    inputs = [updated[k] if k in updated else b.in_memory(tile) for k, tile in enumerate(tiles)]
    outputs = [
        updated[aliases[k]] if aliases and k in aliases else b.temporary(x.shape, x.dtype, fixed=True).buffer
        for k, x in enumerate(results)
    ]
    homes = {buffer: Var(buffer.shape, carrier(buffer.dtype)) for buffer in (*inputs, *outputs)}
    block = make([homes[buffer].whole for buffer in inputs], [homes[buffer].whole for buffer in outputs])
    arguments = [ir.Argument(buffer, buffer in inputs, buffer in outputs) for buffer in homes]

    scratch = {var for var in steps.variables(block) if var.data is None}.difference(homes.values())
    if scratch:
        offsets, size = liveness.lay_out(block, scratch)
        arguments.append(ir.Argument(b.temporary((size,), np.dtype(np.uint8)).buffer, False, True))
        homes[arguments[-1].buffer] = arena = Var((size,), np.dtype(np.uint8))
        place = lambda x: x._replace(var=arena, offset=offsets[x.var] + x.offset) if x.var in offsets else x
        block = steps.rewrite(block, place)
    b.body.append(ir.Call(steps.Callee(block, list(homes.values())), arguments, bool(steps.effects(block))))
    return [Ref.dense(buffer).read() for buffer in outputs]


def result_avals(eqn: Any) -> list[Any]:
    return [_compat.physical(v.aval) for v in eqn.outvars]


def _one_step(action: steps.Action) -> _Make:
    return lambda read, written: [Step(action, [*map(Use, read), *(Use(view, True) for view in written)])]


def _giving_up(setting: Setting, has_effects: bool) -> Plan | None:
    """A pure callback in a branch may well never be reached, so code that cannot call it can give up there."""

    def lower(b: Builder, eqn: Any, *_: Any) -> list[LazyArray]:
        b.give_up()
        return zeros(b, eqn)

    return Plan(lower) if setting.replaces_xla and setting.in_branch and not has_effects else None


def calling(setting: Setting, eqn: Any, lower: Lower, is_possible: bool = True) -> Plan:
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
    return calling(setting, eqn, lambda b, eqn, *tiles: _kernel(b, op, tiles, result_avals(eqn)))


@plan_op.register
def _plan_channel(op: ChannelOp, setting: Setting, eqn: Any) -> Plan:
    make = _one_step(steps.Callback(op.name, op.reference, _compat.outward_effects(eqn), waits=True))
    return calling(setting, eqn, lambda b, eqn, *tiles: call_out(b, tiles[:-1], result_avals(eqn), make))


@plan_op.register(CallbackOp)
@plan_op.register(HostOp)
def _plan_callback(op: _call.Op, setting: Setting, eqn: Any) -> Plan:
    return _giving_up(setting, bool(_compat.outward_effects(eqn))) or calling(setting, eqn, _callback)


def _callback(b: Builder, eqn: Any, *tiles: LazyArray) -> list[LazyArray]:
    op = eqn.params["op"]
    aliases = {result: operand for operand, result in getattr(op, "aliases", ())}
    call = _one_step(steps.Callback(op.name, op.reference, _compat.outward_effects(eqn), line=current_line()))
    may_leave_gaps = isinstance(op, CallbackOp) and op.convention.style == "buffer"

    def make(operands: list[View], results: list[View]) -> Block:
        fresh = [view for k, view in enumerate(results) if may_leave_gaps and k not in aliases]
        clearing = [Step(steps.Fill(bytes(view.dtype.itemsize)), [Use(view, True)]) for view in fresh]
        return [*clearing, *call(operands, results)]

    return call_out(b, tiles, result_avals(eqn), make, aliases)


def _kernel(b: Builder, op: _kernels.KernelOp, tiles: Sequence[LazyArray], results: Sequence[Any]) -> list[LazyArray]:
    rank = len(results[0].shape) - len(op.signature.results[0])
    if rank and b.may_shard(results[0].shape[0]):  # a loop over the batch can be cut, and a call cannot
        wholes = [b.temporary(x.shape, x.dtype, fixed=True) for x in results]
        with b.loop(results[0].shape[0], independent=True) as row:
            is_cut = (len(x.shape) - len(core) == rank for x, core in zip(tiles, op.signature.operands, strict=True))
            rows = [x.part(0, row * (x.shape[0] > 1), []) if next(is_cut) else x for x in tiles]
            targets = [whole.part(0, row, []) for whole in wholes]
            for target, value in zip(targets, _kernel(b, op, rows, targets), strict=True):
                b.store([(target, value)])
        return [whole.read() for whole in wholes]
    shapes = {i: result.shape for i, result in zip(op.in_place, results, strict=False)}
    operands = [x.broadcast(shapes[i]) if i in shapes else x for i, x in enumerate(tiles)]
    return call_out(b, operands, results, lambda *views: [launch_step(op, *views)], dict(enumerate(op.in_place)))


@planner("jaxsplice_linear", _GROUP)
def _linear(setting: Setting, eqn: Any) -> Plan:
    return defined_as(setting, eqn, functools.partial(eqn.primitive.impl, **eqn.params))


@planner("pure_callback io_callback", _GROUP)
def _plan_jax_callback(setting: Setting, eqn: Any) -> Plan:
    is_plain = eqn.params.get("sharding") is None and not eqn.params.get("partitioned")
    return _giving_up(setting, bool(eqn.effects)) or calling(setting, eqn, _jax_callback, is_plain)


def _jax_callback(b: Builder, eqn: Any, *tiles: LazyArray) -> list[LazyArray]:
    reference = functools.partial(foreign.reference, eqn)
    action = steps.Callback(foreign.name_in(eqn), reference, _compat.outward_effects(eqn), line=current_line())
    return call_out(b, tiles, result_avals(eqn), _one_step(action))


@planner(" ".join(PRINTS), "Debugging")
def _debug(setting: Setting, eqn: Any) -> Plan:
    if setting.lower_print:
        lower = setting.lower_print
    elif "op" in eqn.params:
        lower = calling(setting, eqn, _callback, not eqn.params["op"].partitioned).lower
    else:
        lower = _plan_jax_callback(setting, eqn).lower
    return Plan(lambda b, eqn, *values: lower(b, eqn, *(x.read() if isinstance(x, Ref) else x for x in values)))


def _is_packed(dtype: np.dtype) -> bool:
    """Whether XLA puts several elements in a byte, where generated code has one."""
    return dtype != np.bool_ and jax.dtypes.itemsize_bits(dtype) < 8


def _check_ffi_call(setting: Setting, eqn: Any) -> None:
    name, arrays = eqn.params["target_name"], [_compat.physical(v.aval) for v in (*eqn.invars, *eqn.outvars)]
    is_plain = eqn.params["custom_call_api_version"] >= 4 and len(arrays) <= handlers.MAX_BUFFERS
    if not (setting.can_call and is_plain and handlers.is_stateless(name)):
        raise Refusal(f"the FFI handler {name}")
    if packed := next((x.dtype for x in arrays if _is_packed(x.dtype)), None):
        raise Refusal(f"the FFI handler {name} on {packed}")


@rule("ffi_call", _GROUP, plan=_check_ffi_call)
def _ffi_call(b: Builder, eqn: Any, *tiles: LazyArray) -> list[LazyArray]:
    params, name, results = eqn.params, eqn.params["target_name"], result_avals(eqn)
    action = steps.Handler(name, handlers.encode(_compat.ffi_attributes(eqn)), _compat.outward_effects(eqn))

    # Memory has the axes in the order of a layout, but the handler is told the shapes.
    orders_in, orders_out = ([list(x)[::-1] for x in params[key]] for key in ("input_layouts", "output_layouts"))
    operands = [tile.transpose(order) for tile, order in zip(tiles, orders_in, strict=True)]
    stored = [
        x.update(shape=[x.shape[k] for k in order], sharding=None) for x, order in zip(results, orders_out, strict=True)
    ]

    def make(*sides: list[View]) -> Block:
        pairs = zip(sides, (tiles, results), strict=True)
        return _one_step(action)(*([x.reshape(like.shape) for x, like in zip(*pair, strict=True)] for pair in pairs))

    aliases = {result: operand for operand, result in params["input_output_aliases"]}
    found = call_out(b, operands, stored, make, aliases)
    return [tile.transpose(np.argsort(order).tolist()) for tile, order in zip(found, orders_out, strict=True)]

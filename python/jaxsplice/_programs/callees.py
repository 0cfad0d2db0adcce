"""The compiler's rules for what it does not compile itself. Each becomes a thunk that the generated code calls."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .. import _compat, _kernels
from .._callbacks import foreign
from .._callbacks.host_op import HostOp
from .._callbacks.op import CallbackOp
from .._callbacks.streaming import ChannelOp
from .._compiler import ir
from .._compiler.ir import expr
from .._compiler.ir.expr import Buffer
from .._compiler.lowering.builder import Builder
from .._compiler.lowering.expansion import name_of
from .._compiler.lowering.jaxprs import lower_function, rule
from .._compiler.lowering.tile import Ref, Tile, uniform
from .._module.dtypes import carrier
from . import cutting, handlers, liveness, splicing, steps
from .calls import launch_step
from .memory import Var, View
from .program import ProgramOp
from .steps import Block, Step, Use

_GROUP = "Calls, outside Pallas kernels"
_Make = Callable[[list[View], list[View]], Block]  # from the views of the operands and the results


def _call_out(
    b: Builder, operands: Sequence[Tile], results: Sequence[Any], make: _Make, aliases: Mapping[int, int] | None = None
) -> list[Tile]:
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
    return [Ref.dense(buffer).tile() for buffer in outputs]


def _results(eqn: Any) -> list[Any]:
    return [_compat.physical(v.aval) for v in eqn.outvars]


def _one_step(action: steps.Action) -> _Make:
    return lambda read, written: [Step(action, [*map(Use, read), *(Use(view, True) for view in written)])]


def _unreached(eqn: Any) -> list[Tile]:
    return [uniform(expr.const(0, aval.dtype), aval.shape) for aval in _results(eqn)]


def _require(condition: object, b: Builder, eqn: Any) -> None:
    if not (condition and b.calls):
        raise b.uncallable(name_of(eqn))


@rule("jaxsplice_call", _GROUP)
def _ours(b: Builder, eqn: Any, *tiles: Tile) -> list[Tile]:
    op, effects = eqn.params["op"], _compat.outward_effects(eqn)
    if isinstance(op, _kernels.DerivativeOp) and b.calls:
        return lower_function(b, eqn, functools.partial(op.compute, "cpu"), tiles)
    if isinstance(op, CallbackOp | HostOp) and not effects and b.give_up():
        return _unreached(eqn)
    _require(isinstance(op, _kernels.KernelOp | ProgramOp | ChannelOp | CallbackOp | HostOp), b, eqn)
    if isinstance(op, _kernels.KernelOp):
        return _kernel(b, op, tiles, _results(eqn))
    if isinstance(op, ProgramOp):
        return _program(b, op, tiles, _results(eqn))
    if isinstance(op, ChannelOp):
        action = steps.Callback(op.name, op.reference, effects, waits=True)
        return _call_out(b, tiles[:-1], _results(eqn), _one_step(action))
    aliases = {result: operand for operand, result in getattr(op, "aliases", ())}
    call = _one_step(steps.Callback(op.name, op.reference, effects, place=b.location))
    may_leave_gaps = isinstance(op, CallbackOp) and op.convention.style == "buffer"

    def make(operands: list[View], results: list[View]) -> Block:
        fresh = [view for k, view in enumerate(results) if may_leave_gaps and k not in aliases]
        return [
            *(Step(steps.Fill(bytes(view.dtype.itemsize)), [Use(view, True)]) for view in fresh),
            *call(operands, results),
        ]

    return _call_out(b, tiles, _results(eqn), make, aliases)


def _kernel(b: Builder, op: _kernels.KernelOp, tiles: Sequence[Tile], results: Sequence[Any]) -> list[Tile]:
    rank = len(results[0].shape) - len(op.signature.results[0])
    if rank and b.may_shard(results[0].shape[0]):  # a loop over the batch can be cut, and a call cannot
        wholes = [b.temporary(x.shape, x.dtype, fixed=True) for x in results]
        with b.loop(results[0].shape[0], independent=True) as row:
            is_cut = (len(x.shape) - len(core) == rank for x, core in zip(tiles, op.signature.operands, strict=True))
            rows = [x.part(0, row * (x.shape[0] > 1), []) if next(is_cut) else x for x in tiles]
            targets = [whole.part(0, row, []) for whole in wholes]
            for target, value in zip(targets, _kernel(b, op, rows, targets), strict=True):
                b.store([(target, value)])
        return [whole.tile() for whole in wholes]
    shapes = {i: result.shape for i, result in zip(op.in_place, results, strict=False)}
    operands = [x.broadcast(shapes[i]) if i in shapes else x for i, x in enumerate(tiles)]
    return _call_out(b, operands, results, lambda *views: [launch_step(op, *views)], dict(enumerate(op.in_place)))


def _program(b: Builder, op: ProgramOp, tiles: Sequence[Tile], results: Sequence[Any]) -> list[Tile]:
    assert b.calls is not None
    program, block = op.program, splicing.splice(op.program.steps, b.calls.target)
    if reasons := cutting.reasons(block):
        raise b.unsupported(f"the program {op.name}, in which {reasons[0]},")

    def make(operands: list[View], _: list[View]) -> Block:
        homes = {var: view.var for var, view in zip(program.arguments, operands, strict=True)}
        return steps.rewrite(block, lambda view: view._replace(var=homes.get(view.var, view.var)))

    return _call_out(b, tiles, results, make, dict(enumerate(map(program.arguments.index, program.written))))


@rule("jaxsplice_linear", _GROUP)
def _linear(b: Builder, eqn: Any, *tiles: Tile) -> list[Tile]:
    return lower_function(b, eqn, functools.partial(eqn.primitive.impl, **eqn.params), tiles)


@rule("pure_callback io_callback", _GROUP)
def _jax_callback(b: Builder, eqn: Any, *tiles: Tile) -> list[Tile]:
    if not eqn.effects and b.give_up():
        return _unreached(eqn)
    _require(eqn.params.get("sharding") is None and not eqn.params.get("partitioned"), b, eqn)
    action = steps.Callback(
        foreign.name_in(eqn), functools.partial(foreign.reference, eqn), _compat.outward_effects(eqn), place=b.location
    )
    return _call_out(b, tiles, _results(eqn), _one_step(action))


@rule("debug_print debug_callback jaxsplice_debug_call jaxsplice_pinned_debug_call", "Debugging")
def _debug(b: Builder, eqn: Any, *values: Any) -> list[Tile]:
    tiles = [value.tile() if isinstance(value, Ref) else value for value in values]
    if b.on_debug is not None:
        b.on_debug(eqn, tiles)
        return []
    if "op" not in eqn.params:
        return list(_jax_callback(b, eqn, *tiles))
    _require(not eqn.params["op"].partitioned, b, eqn)
    return list(_ours(b, eqn, *tiles))


def _is_packed(dtype: np.dtype) -> bool:
    """Whether XLA puts several elements in a byte, where generated code has one."""
    return dtype != np.bool_ and jax.dtypes.itemsize_bits(dtype) < 8


@rule("ffi_call", _GROUP)
def _ffi_call(b: Builder, eqn: Any, *tiles: Tile) -> list[Tile]:
    params, name, results = eqn.params, eqn.params["target_name"], _results(eqn)
    is_plain = params["custom_call_api_version"] >= 4 and len(tiles) + len(results) <= handlers.MAX_BUFFERS
    if not (b.calls and is_plain and handlers.is_stateless(name)):
        raise b.unsupported(f"the FFI handler {name}")
    if packed := next((x.dtype for x in (*tiles, *results) if _is_packed(x.dtype)), None):
        raise b.unsupported(f"the FFI handler {name} on {packed}")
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
    found = _call_out(b, operands, stored, make, aliases)
    return [tile.transpose(np.argsort(order).tolist()) for tile, order in zip(found, orders_out, strict=True)]

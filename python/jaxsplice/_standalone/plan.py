"""From a JAX function to one module, its weights, and the code that it calls."""

import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from .. import _compat, _kernels, _module, _toolchain
from .._base.errors import UnsupportedError
from .._callbacks.adapter import name_of
from .._compiler.passes.allocation import pack
from .._compiler.target import standalone, target_for
from .._partition import splicing
from .._steps import assembly, memory, steps
from .._steps.images import recipe_for
from .._steps.linking import generated_sources
from .._steps.memory import Var, View
from .._steps.steps import Block, Use

ALIGNMENT = 128
_COLLECTIVES = ("psum", "pmax", "pmin", "all_gather", "all_to_all", "ppermute", "reduce_scatter")


@dataclass(frozen=True)
class Unit:
    """Source that is compiled together, and those of its kernels that are called."""

    recipe: _toolchain.Recipe
    digest: bytes | None  # of the image that the user loaded
    kernels: list[str]


@dataclass(frozen=True)
class Plan:
    """The module's operands are the inputs and then the weights. Its outputs are the written inputs, then `outputs`."""

    inputs: list[Var]
    written: list[Var]
    outputs: list[Var]
    input_tree: Any
    output_tree: Any
    module: _module.Module
    weights: bytearray
    units: list[Unit]
    scratch_bytes: int  # the most that a derivative is likely to need


def make_plan(fn: Callable[..., Any], specs: Sequence[Any], machine: _toolchain.Target, callbacks_fail: bool) -> Plan:
    input_tree: Any
    leaves, input_tree = jax.tree.flatten(tuple(specs), is_leaf=_compat.is_ref)
    inputs = [memory.argument(f"input {i}", leaf) for i, leaf in enumerate(leaves)]
    output_tree: Any = None

    def flat(*values: Any) -> list[Any]:
        nonlocal output_tree
        results, output_tree = jax.tree.flatten(fn(*input_tree.unflatten(values)))
        return results

    avals = [_compat.buffer_aval(var.shape, var.dtype, var.writable) for var in inputs]
    jaxpr, captured, effects = _compat.trace_untyped(_compat.named_like(flat, fn), avals)
    if any(isinstance(x, jax.core.Tracer) or _compat.is_ref(x) for x in captured):
        raise TypeError(f"{name_of(fn)} captures a ref or a traced value. Pass it as an argument")
    _refuse_collectives(jaxpr)
    outputs = [Var(*memory.array_type(f"output {i}", v.aval), loops=0) for i, v in enumerate(jaxpr.outvars)]
    views = [*map(_weight, captured), *(var.whole for var in (*inputs, *outputs))]
    target = standalone(target_for(machine))
    block: Block = splicing.splice([steps.Step(steps.Jax(name_of(fn), jaxpr, effects), list(map(Use, views)))], target)
    for action in steps.actions(block):
        _check(action)
        if isinstance(action, steps.Callback) and not callbacks_fail:
            raise UnsupportedError(
                f"cannot build a standalone library: it calls the callback {action.name}. If that only reports an "
                'error, pass callbacks="fail", and a call that reaches it will fail. Or else write that part with '
                "other operations or as a C++ kernel, or use jaxsplice.export"
            )
    block, weights, blob = _gather_weights(block)
    used = steps.variables(block)
    written = [var for var in inputs if used.get(var)]
    linker = _Linker(block, machine.triple)
    module = assembly.assemble(block, assembly.Interface([*inputs, weights], [*written, *outputs]), linker)
    units = list(linker.units.values())
    return Plan(inputs, written, outputs, input_tree, output_tree, module, blob, units, linker.scratch_bytes)


def _weight(x: Any) -> View:
    return memory.constant(np.asarray(x, memory.array_type("a captured array", jax.typeof(x))[1]))


def _refusal(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"cannot build a standalone library: {what}. Write that part with other operations or as a C++ kernel, or "
        "use jaxsplice.export"
    )


def _refuse_collectives(jaxpr: Any) -> None:
    """They stand inside a shard_map, which is all that the compiler would name."""
    for eqn in _compat.all_equations(jaxpr.eqns):
        if _compat.name_of(eqn).startswith(_COLLECTIVES):
            raise _refusal(f"{eqn.primitive.name.removesuffix('_invariant')} is a collective")
        for step in steps.walk(getattr(getattr(eqn.params.get("op"), "program", None), "steps", ())):
            _check(step.action)


def _check(action: steps.Action) -> None:
    if isinstance(action, steps.Xla):
        raise _refusal(action.reason)
    if isinstance(action, steps.Launch) and action.op.tie_to_process:
        raise UnsupportedError(f"cannot build {action.op.name} into a standalone library: {action.op.tie_to_process}")
    if isinstance(action, steps.Handler) and action.name.startswith("lapack_"):
        raise _refusal(f"it calls {action.name}: eig, schur, hessenberg, tridiagonal and QR with pivoting need LAPACK")
    if isinstance(action, steps.Handler):
        raise _refusal(f"it calls the FFI handler {action.name}")
    if isinstance(action, steps.Ptx):
        raise _refusal(f"it calls the PTX kernel {action.name}")


def _failure_for(callback: steps.Callback) -> _module.Raise:
    place = (
        f", at {os.path.basename(str(callback.line))}" if callback.line else ""
    )  # the library may leave this machine
    message = f"it reached the callback {callback.name}{place}, which a standalone library cannot run"
    data = message.encode(errors="backslashreplace")
    return _module.Raise(_module.Slice(_module.constant(np.frombuffer(data, np.uint8))), has_effect=False)


def _gather_weights(block: Block) -> tuple[Block, Var, bytearray]:
    """Moves large constants out of the module, whose every byte is checked on the first call."""
    is_large = lambda var: len(var.data or b"") > ALIGNMENT and var.label != memory.ATTRIBUTE
    large = [var.data for var in steps.variables(block) if var.data and is_large(var)]
    blob, offsets = pack({data: data for data in large}, ALIGNMENT)
    weights = Var((len(blob),), np.dtype(np.uint8), writable=False)

    def place(view: View) -> View:
        if view.var.data is None or not is_large(view.var):
            return view
        return view._replace(var=weights, offset=offsets[view.var.data] + view.offset)

    return steps.rewrite(block, place), weights, blob


class _Linker:
    """The code is linked into the library, so an image holds only the index of its unit."""

    def __init__(self, block: Block, triple: str) -> None:
        self._triple, self._images = triple, dict[bytes | None, _module.Image]()
        self.units: dict[bytes | None, Unit] = {}
        self.scratch_bytes = 0
        if sources := generated_sources(block):
            recipe, names = recipe_for(sources)
            self._names: dict[Any, str] = dict(zip(sources, names, strict=True))
            self._add(Unit(recipe, None, []))

    def _add(self, unit: Unit) -> None:
        self._images[unit.digest] = _module.Image(struct.pack("<I", len(self.units)), self._triple)
        self.units[unit.digest] = unit

    def __call__(self, action: steps.Action, slices: tuple[_module.Slice, ...]) -> _module.Thunk:
        if isinstance(action, steps.Callback):
            return _failure_for(action)
        if isinstance(action, steps.Generated):
            digest, name = None, self._names[action.source]
        else:
            assert isinstance(action, steps.Launch)
            digest, name = action.op.image.digest, action.op.name
            self.scratch_bytes = max(self.scratch_bytes, action.op.scratch_bytes)
            if digest not in _kernels.recipes:
                raise UnsupportedError(
                    f"the kernel {name} came from load_library, but js.aot needs its source. Use load"
                )
            if _kernels.recipes[digest].has_fortran:
                raise _refusal(f"the kernel {name} has Fortran, which only jaxsplice.cpp.load builds")
            if digest not in self.units:
                self._add(Unit(_kernels.recipes[digest], digest, []))
        self.units[digest].kernels.extend({name} - set(self.units[digest].kernels))
        if isinstance(action, steps.Generated):
            return _module.Routine(self._images[digest], name, slices, assembly.callees(action.source, self))
        return _module.Launch(self._images[digest], name, action.op.overload, slices, action.op.serial)

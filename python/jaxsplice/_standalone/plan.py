"""Turns a JAX function into what a library is made of: one module, its weights, and the code that it calls.

The "weights" are the module's large constants, such as the arrays that the function captures, packed into one array.
"""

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
    """A Unit is source that is compiled together, with the names of those of its kernels that the module calls."""

    recipe: _toolchain.Recipe
    digest: bytes | None  # of the image that the user loaded, or None for generated code
    kernels: list[str]


@dataclass(frozen=True)
class LibraryPlan:
    """A LibraryPlan has all that goes into a library, before any of it is compiled.

    The module's operands are the `inputs` and then the `weights`. Its results are the `written` inputs, and then the
    `outputs`.
    """

    inputs: list[Var]
    written: list[Var]
    outputs: list[Var]
    input_tree: Any
    output_tree: Any
    module: _module.Module
    weights: bytearray
    units: list[Unit]
    scratch_bytes: int  # the most that a derivative is likely to need


def make_plan(
    fn: Callable[..., Any], specs: Sequence[Any], machine: _toolchain.Target, *, callbacks_fail: bool
) -> LibraryPlan:
    """Trace `fn` for these arguments, and plan its library. Raise UnsupportedError for what a library cannot run.

    With `callbacks_fail`, a callback is not refused, but fails the call that reaches it.
    """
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

    views = [*map(_captured_constant, captured), *(var.whole for var in (*inputs, *outputs))]
    step = steps.Step(steps.Jax(name_of(fn), jaxpr, effects), list(map(Use, views)))
    block: Block = splicing.splice([step], standalone(target_for(machine)))
    for action in steps.actions(block):
        _check_action(action)
        if isinstance(action, steps.Callback) and not callbacks_fail:
            raise UnsupportedError(
                f"cannot build a standalone library: it calls the callback {action.name}. If that only reports an "
                'error, pass callbacks="fail", and a call that reaches it will fail. Or else write that part with '
                "other operations or as a C++ kernel, or use jaxsplice.export"
            )

    block, weights, weight_bytes = _gather_weights(block)
    is_written = steps.variables(block)
    written = [var for var in inputs if is_written.get(var)]
    linker = _Linker(block, machine.triple)
    module = assembly.assemble(block, assembly.Interface([*inputs, weights], [*written, *outputs]), linker)
    units = list(linker.units.values())
    return LibraryPlan(
        inputs, written, outputs, input_tree, output_tree, module, weight_bytes, units, linker.scratch_bytes
    )


def _captured_constant(x: Any) -> View:
    _, dtype = memory.array_type("a captured array", jax.typeof(x))
    return memory.constant(np.asarray(x, dtype))


def _unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"cannot build a standalone library: {what}. Write that part with other operations or as a C++ kernel, or "
        "use jaxsplice.export"
    )


def _refuse_collectives(jaxpr: Any) -> None:
    """Raise an error that names any collective. The compiler would name only the shard_map around it."""
    for eqn in _compat.all_equations(jaxpr.eqns):
        if _compat.name_of(eqn).startswith(_COLLECTIVES):
            raise _unsupported(f"{eqn.primitive.name.removesuffix('_invariant')} is a collective")
        # The collectives of a buffer program are among its steps. Its class is in another front end, hence getattr.
        program = getattr(eqn.params.get("op"), "program", None)
        for step in steps.walk(getattr(program, "steps", ())):
            _check_action(step.action)


def _check_action(action: steps.Action) -> None:
    """Raise an error if an action needs XLA, this process or a GPU. Callbacks are left to the caller."""
    if isinstance(action, steps.Xla):
        raise _unsupported(action.reason)
    if isinstance(action, steps.Launch) and action.op.tie_to_process:
        raise UnsupportedError(f"cannot build {action.op.name} into a standalone library: {action.op.tie_to_process}")
    if isinstance(action, steps.Handler) and action.name.startswith("lapack_"):
        raise _unsupported(
            f"it calls {action.name}: eig, schur, hessenberg, tridiagonal and QR with pivoting need LAPACK"
        )
    if isinstance(action, steps.Handler):
        raise _unsupported(f"it calls the FFI handler {action.name}")
    if isinstance(action, steps.Ptx):
        raise _unsupported(f"it calls the PTX kernel {action.name}")


def _failure_for(callback: steps.Callback) -> _module.Raise:
    """Return a thunk that fails the call, to stand in for a callback."""
    # The library may leave this machine, so the message names the file without its folder.
    place = f", at {os.path.basename(str(callback.line))}" if callback.line else ""
    message = f"it reached the callback {callback.name}{place}, which a standalone library cannot run"
    data = message.encode(errors="backslashreplace")
    return _module.Raise(_module.Slice(_module.constant(np.frombuffer(data, np.uint8))), has_effect=False)


def _gather_weights(block: Block) -> tuple[Block, Var, bytearray]:
    """Move the large constants out of the module, whose every byte is checked on the first call.

    Return the new steps, the variable from which they read those constants, and the bytes of that variable.
    """
    is_large = lambda var: len(var.data or b"") > ALIGNMENT and var.label != memory.ATTRIBUTE
    large = [var.data for var in steps.variables(block) if var.data and is_large(var)]
    blob, offsets = pack({data: data for data in large}, ALIGNMENT)
    weights = Var((len(blob),), np.dtype(np.uint8), writable=False)

    def place(view: View) -> View:
        if view.var.data is None or not is_large(view.var):
            return view
        return view._replace(var=weights, offset=offsets[view.var.data] + view.offset)

    return steps.map_views(block, place), weights, blob


class _Linker:
    """Makes the thunk for each step that calls code, and collects the units of that code.

    The code is linked into the library, so the module's image for a unit holds only the index of that unit.
    """

    def __init__(self, block: Block, triple: str) -> None:
        self._triple = triple
        self._images: dict[bytes | None, _module.Image] = {}  # by digest, as the units are
        self.units: dict[bytes | None, Unit] = {}
        self.scratch_bytes = 0
        if sources := generated_sources(block):
            recipe, names = recipe_for(sources)
            self._routine_names: dict[Any, str] = dict(zip(sources, names, strict=True))
            self._add_unit(Unit(recipe, None, []))

    def _add_unit(self, unit: Unit) -> None:
        self._images[unit.digest] = _module.Image(struct.pack("<I", len(self.units)), self._triple)
        self.units[unit.digest] = unit

    def __call__(self, action: steps.Action, slices: tuple[_module.Slice, ...]) -> _module.Thunk:
        if isinstance(action, steps.Callback):
            return _failure_for(action)
        if isinstance(action, steps.Generated):
            name = self._routine_names[action.source]
            return _module.Routine(self._use_kernel(None, name), name, slices, assembly.callees(action.source, self))
        assert isinstance(action, steps.Launch)
        op = action.op
        digest = op.image.digest
        self.scratch_bytes = max(self.scratch_bytes, op.scratch_bytes)
        if digest not in _kernels.recipes:
            raise UnsupportedError(
                f"the kernel {op.name} came from load_library, but js.aot needs its source. Use load"
            )
        if _kernels.recipes[digest].has_fortran:
            raise _unsupported(f"the kernel {op.name} has Fortran, which only jaxsplice.cpp.load builds")
        if digest not in self.units:
            self._add_unit(Unit(_kernels.recipes[digest], digest, []))
        return _module.Launch(self._use_kernel(digest, op.name), op.name, op.overload, slices, op.serial)

    def _use_kernel(self, digest: bytes | None, name: str) -> _module.Image:
        """Note that the module calls this kernel of a unit, and return the unit's image."""
        kernels = self.units[digest].kernels
        if name not in kernels:
            kernels.append(name)
        return self._images[digest]

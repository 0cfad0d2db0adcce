"""A run of equations as one equation, which runs generated code."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import DropVar, Literal

from .. import _call, _compat, _compiler, _module
from .._callbacks.leaves import Leaf
from .._compat import Aval, Effect, LoweringContext
from .._compiler.ir.expr import Buffer
from .._module.dtypes import carrier
from . import assembly, linking, steps
from .memory import Var, View
from .routines import routine_step
from .steps import Step

_DONATED_BYTES = 1 << 14  # a smaller array is copied sooner than XLA would set up its own copy
_UPDATES = ("dynamic_update_slice", "scatter")


@dataclass(frozen=True)
class _Sharded:
    parts: _compiler.Parts
    tail: tuple[Step, assembly.Interface] | None  # which runs `parts.tail`
    results: Sequence[Buffer]


@dataclass(frozen=True, eq=False, repr=False)
class PieceOp(_call.Op):
    name: str
    code: linking.Code
    step: Step
    interface: assembly.Interface
    results: Sequence[Aval]
    sharded: _Sharded | None

    @property
    def effects(self) -> set[Effect]:
        return _compat.with_unordered_twins(steps.effects([self.step]))

    def result_avals(self, avals: Sequence[Aval]) -> Sequence[Aval]:
        return self.results

    def batch(self, operands: Sequence[Any], batched: Sequence[bool]) -> NoReturn:
        raise AssertionError("this op is made during lowering, after any vmap")

    def lower(self, ctx: LoweringContext, operands: Sequence[Any]) -> Sequence[Any]:
        link, mesh = linking.Linker(ctx, self.code), jax.sharding.get_abstract_mesh()
        run = lambda *values: linking.run_block(self.name, link, [self.step], self.interface, 0, values)
        if self.sharded:
            run, mesh = functools.partial(self._run_parts, self.sharded, link), jax.sharding.AbstractMesh((), ())

        def on_bytes(*values: Any) -> list[Any]:
            results = run(*(Leaf(x.dtype).to_carrier(x) for x in values))
            return [
                Leaf(_compat.physical(aval).dtype).from_carrier(x)
                for x, aval in zip(results, self.results, strict=True)
            ]

        return _compat.lower_untyped(ctx, mesh, on_bytes, operands)

    def _run_parts(self, sharded: _Sharded, link: linking.Linker, *values: Any) -> list[Any]:
        """The parts are a leading axis of every array, which XLA can spread over devices."""
        (_, constants), action, parts = steps.lift_constants([self.step], 0), self.step.action, sharded.parts
        arrays = dict(zip(parts.head.read, values, strict=True))
        operands = [_cut(x, parts.shares[buffer], parts.count) for buffer, x in arrays.items()]
        read, written = ([use.view for use in self.step.uses if use.written == side] for side in (False, True))
        signature = _call.Signature(*(tuple(view.shape for view in side) for side in (read, written)))  # type: ignore[arg-type]
        op = _PartsOp(self.name, signature, (), tuple(view.dtype for view in written), (), link, action)
        results = _call.bind(op, *operands, jnp.arange(parts.count, dtype=np.int32), *constants.values())
        arrays |= {x: _joined(y, parts.shares[x]) for x, y in zip(parts.head.written, results, strict=False)}
        if parts.tail and sharded.tail:
            step, interface = sharded.tail
            results = linking.run_block(self.name, link, [step], interface, 0, [arrays[x] for x in parts.tail.read])
            arrays.update(zip(parts.tail.written, results, strict=True))
        return [arrays[buffer] for buffer in sharded.results]


@dataclass(frozen=True, repr=False)
class _PartsOp(_call.GufuncOp):
    link: linking.Linker
    action: steps.Action

    def thunk(self, ctx: LoweringContext, operands: Sequence[Any], results: Sequence[Any]) -> _module.Thunk:
        routine = self.link(self.action, (*operands, *results))
        assert isinstance(routine, _module.Routine)
        return dataclasses.replace(routine, in_parts=True)


def _cut(x: Any, share: int | _compiler.Whole, count: int) -> Any:
    if isinstance(share, _compiler.Whole):
        return x
    shape = (*x.shape[:share], count, x.shape[share] // count, *x.shape[share + 1 :])
    return jnp.moveaxis(jnp.reshape(x, shape), share, 0)


def _joined(x: Any, share: int | _compiler.Whole) -> Any:
    if isinstance(share, _compiler.Whole):
        return x.sum(0, dtype=x.dtype) if share is _compiler.Whole.SUM else x[0]
    return jax.lax.collapse(jnp.moveaxis(x, 0, share), share, share + 2)


@dataclass(frozen=True)
class Run:
    """Adjacent equations of `jaxpr`, and those of their results that are needed after them.

    `known` has the values of small constants. XLA may spread the equations over so many `devices`.
    """

    jaxpr: Any
    eqns: Sequence[Any]
    outputs: Sequence[Any]
    known: Mapping[Any, np.ndarray]
    devices: int
    must_beat_xla: bool

    @property
    def used(self) -> list[Any]:
        """The variables that it takes from outside."""
        made = {v for eqn in self.eqns for v in eqn.outvars}
        atoms = (v for eqn in self.eqns for v in eqn.invars)
        return list(dict.fromkeys(v for v in atoms if not isinstance(v, Literal) and v not in made))


@dataclass(frozen=True)
class LoweredRun:
    """The program takes the `inputs` in its `operands`, and what it writes are the `results`."""

    program: _compiler.Program
    inputs: list[Any]
    operands: list[Buffer]
    results: list[Any]


def lower_run(name: str, b: _compiler.Builder, run: Run, may_donate: bool) -> LoweredRun:
    """An input that is updated in place, and is no output, becomes a result that nothing uses."""
    inputs = [v for v in run.used if v not in run.known]
    constants = {v: run.known[v] for v in run.used if v in run.known}
    donated = {v for v in _updated(run.eqns) if _nbytes(v) >= _DONATED_BYTES} if may_donate else set()
    lowered = _compiler.lower_equations(b, run.eqns, inputs, constants, run.outputs, donated)
    changed = {buffer for s in b.body for buffer in s.writes}
    spoiled = {x: v for x, v in zip(lowered.inputs, inputs, strict=True) if x in changed and x not in lowered.outputs}
    read = [buffer for buffer in lowered.inputs if buffer not in changed]
    program = _compiler.Program(name, b.body, read, [*lowered.outputs, *spoiled])
    return LoweredRun(program, inputs, lowered.inputs, [*run.outputs, *(DropVar(v.aval) for v in spoiled.values())])


def homes_of(program: _compiler.Program, operands: Sequence[Buffer]) -> tuple[dict[Buffer, View], assembly.Interface]:
    """Gives each of the program's arrays a variable."""
    homes = {x: Var(x.shape, carrier(x.dtype), loops=0) for x in (*program.read, *program.written)}
    interface = assembly.Interface([homes[x] for x in operands], [homes[x] for x in program.written])
    return {buffer: var.whole for buffer, var in homes.items()}, interface


class Pieces:
    """The pieces of one function, for a CPU."""

    def __init__(self, name: str, target: _compiler.Target) -> None:
        self._name, self._target = name, target
        self.steps: list[Step] = []
        self.count = 0  # a piece that is sharded may have two steps
        self._code = linking.Code(self.steps)

    def add(self, run: Run) -> Any:
        """Returns the equation that stands for the run, or raises UncompilableError."""
        may_shard = run.devices > 1 and not any(eqn.effects for eqn in run.eqns)
        b = _compiler.Builder(self._name, _compiler.Calls(self._target), run.devices if may_shard else 1)
        lowered = lower_run(self._name, b, run, may_donate=not may_shard)
        axes = [(x, k) for x, v in zip(lowered.operands, lowered.inputs, strict=True) for k in _sharded_axes(v)]
        if parts := _compiler.in_parts(lowered.program, run.devices, axes) if may_shard else None:
            step, interface = self._new_step(parts.program, parts.program.read)
            tail = self._new_step(parts.tail, parts.tail.read) if parts.tail else None
            sharded = _Sharded(parts, tail, lowered.program.written)
        else:
            (step, interface), sharded = self._new_step(lowered.program, lowered.operands), None
        op = PieceOp(self._name, self._code, step, interface, [v.aval for v in lowered.results], sharded)
        self.count += 1
        return _call.equation(op, lowered.inputs, lowered.results, like=run.eqns[0])

    def _new_step(self, program: _compiler.Program, operands: Sequence[Buffer]) -> tuple[Step, assembly.Interface]:
        homes, interface = homes_of(program, operands)
        self.steps.append(routine_step(program, homes, self._target))
        return self.steps[-1], interface


def _updated(eqns: Sequence[Any]) -> set[Any]:
    """The variables of which these equations, or the functions that they call, change a part."""
    found = []
    for eqn in eqns:
        if _compat.name_of(eqn).startswith(_UPDATES):
            found.append(eqn.invars[0])
        elif _compat.is_call(eqn):
            for jaxpr in _compat.jaxprs_in(eqn):
                inner = _updated(jaxpr.eqns)
                found += [x for x, v in zip(eqn.invars[::-1], jaxpr.invars[::-1], strict=False) if v in inner]
    return {v for v in found if not isinstance(v, Literal)}


def _nbytes(v: Any) -> int:
    aval = _compat.physical(v.aval)
    return int(aval.size * aval.dtype.itemsize)


def _sharded_axes(v: Any) -> list[int]:
    """As far as its type says."""
    return [axis for axis, names in enumerate(v.aval.sharding.spec.partitions) if names is not None]

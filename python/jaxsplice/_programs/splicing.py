"""Replaces each JAX function in a program by steps: generated kernels, and the kernels and programs that it calls."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from .. import _compat, _compiler, _kernels
from .._errors import UnsupportedError
from . import memory, steps
from .calls import launch_step
from .fusing import fuse
from .memory import View
from .steps import Block, Step, Use, copy_step

_CALLS = ("jit", "closed_call", "core_call", "remat2", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call")


class _ObstacleError(Exception):
    """Its text names something that only XLA can run."""


def splice(block: Block, target: _compiler.Target | None, loops: int = 0) -> list[Step]:
    """What cannot be compiled becomes an Xla step. A GPU has no `target`."""
    result = []
    for action, uses, blocks in block:
        if not isinstance(action, steps.Jax):
            inner = loops + isinstance(action, steps.While)
            result.append(Step(action, uses, [splice(body, target, inner) for body in blocks]))
            continue
        evaluate = functools.partial(_evaluate, action.jaxpr, uses)
        if target is None:
            result.append(Step(steps.Xla(f"XLA compiles {action.name} for a GPU", evaluate), uses))
            continue
        views, count = [use.view for use in uses], len(action.jaxpr.invars)
        splicer = _Splicer(action.name.rpartition(".")[2].strip("<>"), loops, target)
        try:
            splicer.into(action.jaxpr, views[:count], views[count:])
            result += splicer.steps
        except (_ObstacleError, UnsupportedError) as error:
            obstacle = error.obstacle if isinstance(error, _compiler.UncompilableError) else error
            reason = f"{action.name} holds what jaxsplice does not compile: {obstacle}"
            result.append(Step(steps.Xla(reason, evaluate), uses))
    return result


def _evaluate(jaxpr: Any, uses: Sequence[Use], *values: Any) -> list[Any]:
    results, finals = _compat.evaluate_with_refs(jaxpr, values[: len(jaxpr.invars)])
    return [*(value for value, use in zip(finals, uses, strict=False) if use.written), *results]


def _is_ordinary(eqn: Any) -> bool:
    if eqn.primitive.name.startswith("jaxsplice"):
        return False
    if eqn.primitive.name == "pallas_call":
        return True
    return all(_is_ordinary(inner) for jaxpr in _compat.jaxprs_in(eqn) for inner in jaxpr.eqns)


def _only_moves(eqn: Any) -> bool:
    """Whether it reads, writes or reshapes all of something."""
    if eqn.primitive.name in ("get", "swap"):
        return not eqn.params["tree"].unflatten(eqn.invars[1 + (eqn.primitive.name == "swap") :])
    return eqn.primitive.name in ("reshape", "squeeze") and eqn.params.get("dimensions") is None


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [v for v in atoms if not isinstance(v, Literal)]


class _Frame:
    """Where the values of one jaxpr are."""

    def __init__(self, jaxpr: Any, views: Sequence[View], targets: Sequence[View]) -> None:
        self.jaxpr = jaxpr
        self.views = dict(zip([*jaxpr.constvars, *jaxpr.invars], views, strict=True))
        self.last_use = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in _variables(eqn.invars)}
        self.last_use |= dict.fromkeys(_variables(jaxpr.outvars), len(jaxpr.eqns))
        pairs = zip(jaxpr.outvars, targets, strict=False)
        self._targets = {v: target for v, target in pairs if not isinstance(v, Literal)}

    def read(self, v: Any) -> View:
        return memory.constant(np.asarray(v.val, v.aval.dtype)) if hasattr(v, "val") else self.views[v]

    def place(self, v: Any) -> View:
        try:
            memory.array_type("", v.aval)
        except (TypeError, ValueError):
            raise _ObstacleError(f"a value of type {v.aval}") from None
        view = self.views[v] = self._targets.get(v) or memory.temporary(v.aval)
        return view


class _Splicer:
    def __init__(self, name: str, loops: int, target: _compiler.Target) -> None:
        self._name, self._loops, self._target = name, loops, target
        self.steps: list[Step] = []

    def into(self, closed: Any, operands: Sequence[View], targets: Sequence[View]) -> None:
        """Nothing else may use `targets` meanwhile."""
        for result, target in zip(self._run(closed, operands, targets), targets, strict=True):
            self._copy(result, target)

    def _copy(self, source: View, target: View) -> View:
        if source[:2] != target[:2]:
            self.steps.append(copy_step(source, target))
        return target

    def _block(self, fill: Callable[[], Any], is_loop: bool = False) -> list[Step]:
        outer, self.steps = self.steps, []
        self._loops += is_loop
        fill()
        self._loops -= is_loop
        block, self.steps = self.steps, outer
        return block

    def _run(self, closed: Any, operands: Sequence[View], targets: Sequence[View] = ()) -> list[View]:
        jaxpr, constants = _compat.open_jaxpr(closed)
        constants = constants[: len(jaxpr.constvars) + len(jaxpr.invars) - len(operands)]
        frame = _Frame(jaxpr, [*(memory.constant(np.asarray(x)) for x in constants), *operands], targets)
        for ordinary, group in itertools.groupby(enumerate(jaxpr.eqns), lambda pair: _is_ordinary(pair[1])):
            places, eqns = zip(*group, strict=True)
            if ordinary:
                self._ordinary(frame, eqns, places[-1])
            for eqn in () if ordinary else eqns:
                self._special(eqn, list(map(frame.read, eqn.invars)), list(map(frame.place, eqn.outvars)))
        return list(map(frame.read, jaxpr.outvars))

    def _ordinary(self, frame: _Frame, eqns: Sequence[Any], last: int) -> None:
        if all(map(_only_moves, eqns)):
            for eqn in eqns:
                self._move(frame, eqn)
            return
        made = {v: None for eqn in eqns for v in eqn.outvars}
        inputs = {v: frame.views[v] for eqn in eqns for v in _variables(eqn.invars) if v not in made}
        outputs = [v for v in made if frame.last_use.get(v, -1) > last]
        if (fused := fuse(self._name, eqns, inputs, outputs, frame.place, self._target)) is not None:
            self.steps += fused
        elif len(eqns) > 1:
            half = len(eqns) // 2
            self._ordinary(frame, eqns[:half], last - (len(eqns) - half))
            self._ordinary(frame, eqns[half:], last)
        elif eqns[0].primitive.name in (*_CALLS, "cond", "while", "scan"):
            self._special(eqns[0], list(map(frame.read, eqns[0].invars)), list(map(frame.place, eqns[0].outvars)))
        else:
            raise _ObstacleError(f"the primitive {eqns[0].primitive.name} with over 62 arrays")

    def _move(self, frame: _Frame, eqn: Any) -> None:
        (result,), source = eqn.outvars, frame.read(eqn.invars[0])
        is_state = eqn.primitive.name in ("get", "swap")
        if not is_state or not source.var.writable:
            frame.views[result] = source.reshape(result.aval.shape)
        elif result in frame.last_use:
            self._copy(source, frame.place(result))
        if eqn.primitive.name == "swap":
            self._copy(frame.read(eqn.invars[1]), source)

    def _special(self, eqn: Any, operands: list[View], results: list[View]) -> None:
        name, params, op = eqn.primitive.name, eqn.params, eqn.params.get("op")
        where = f", at {line}" if (line := _compat.user_line(eqn)) else ""
        if name in _CALLS:
            self.into(next(params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params), operands, results)
        elif name == "cond":
            bodies = [
                self._block(functools.partial(self.into, body, operands[1:], results)) for body in params["branches"]
            ]
            self.steps.append(Step(steps.Switch(), [Use(operands[0])], bodies))
        elif name == "while" and not _compat.open_jaxpr(params["cond_jaxpr"])[0].outvars[0].aval.shape:
            self._while(params, operands, results)
        elif name == "scan":
            self._through(functools.partial(_scan_as_while, eqn), [v.aval for v in eqn.invars], operands, results)
        elif name == "jaxsplice_linear":
            self._through(
                functools.partial(eqn.primitive.impl, **params), [v.aval for v in eqn.invars], operands, results
            )
        elif isinstance(op, _kernels.KernelOp):
            for i, result in zip(op.in_place, results, strict=False):
                spread = lambda x, shape=result.shape: [jnp.broadcast_to(x, shape)]
                self._through(spread, [eqn.invars[i].aval], [operands[i]], [result])
            self.steps.append(launch_step(op, operands, results))
        elif op is not None and hasattr(op, "program"):
            self._program(op.program, operands, results)
        else:
            raise _ObstacleError(f"{f'the callback {op.name}' if op else f'a kernel inside {name}'}{where}")

    def _through(self, fn: Callable[..., Any], avals: list[Any], operands: list[View], results: list[View]) -> None:
        avals = [_compat.buffer_aval(aval.shape, aval.dtype, _compat.is_ref_aval(aval)) for aval in avals]
        jaxpr, captured, _ = _compat.trace_untyped(fn, avals)
        self.into(jaxpr, [*(memory.constant(np.asarray(x)) for x in captured), *operands], results)

    def _while(self, params: dict[str, Any], operands: list[View], carries: list[View]) -> None:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        flag = memory.Var((), np.dtype(bool)).whole
        for initial, carry in zip(operands[second:], carries, strict=True):
            self._copy(initial, carry)

        def step() -> None:
            results, changing = (
                self._run(params["body_jaxpr"], [*operands[first:second], *carries]),
                {c.var for c in carries},
            )
            pairs = [(new, old) for new, old in zip(results, carries, strict=True) if new != old]
            pairs = [
                (self._copy(new, memory.temporary(new)) if new.var in changing else new, old) for new, old in pairs
            ]
            for new, old in pairs:
                self._copy(new, old)

        test = self._block(lambda: self.into(params["cond_jaxpr"], [*operands[:first], *carries], [flag]), True)
        self.steps.append(Step(steps.While(), [Use(flag)], [test, self._block(step, True)]))

    def _program(self, program: Any, operands: list[View], results: list[View]) -> None:
        homes = dict(zip(program.arguments, operands, strict=True))
        for var, result in zip(program.written, results, strict=True):
            homes[var] = self._copy(homes[var], result)

        def place(view: View) -> View:
            if view.var not in homes:
                homes[view.var] = dataclasses.replace(view.var, loops=view.var.loops + self._loops).whole
            return view._replace(var=homes[view.var].var, offset=homes[view.var].offset + view.offset)

        self.steps += splice(steps.rewrite(program.steps, place), self._target, self._loops)


def _scan_as_while(eqn: Any, *operands: Any) -> list[Any]:
    (num_consts, num_carries), length = _compat.scan_counts(eqn), eqn.params["length"]
    consts, rest = operands[:num_consts], operands[num_consts:]
    stacks = [jax.new_ref(jnp.zeros(v.aval.shape, v.aval.dtype)) for v in eqn.outvars[num_carries:]]

    def body(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
        trip, carries = state
        row = length - 1 - trip if eqn.params["reverse"] else trip
        rows = [x.at[row] if _compat.is_ref(x) else x[row] for x in rest[num_carries:]]
        results = _compat.evaluate(eqn.params["jaxpr"], [*consts, *carries, *rows])
        for stack, result in zip(stacks, results[num_carries:], strict=True):
            stack[row] = result
        return trip + 1, results[:num_carries]

    carries = list(rest[:num_carries])
    if length > 0:
        _, carries = lax.while_loop(lambda state: state[0] < length, body, (np.int32(0), carries))
    return [*carries, *(stack[...] for stack in stacks)]

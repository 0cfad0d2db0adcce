"""Replaces each JAX function among some steps by generated code, or by a step that XLA runs around such code."""

import functools
from collections.abc import Sequence
from typing import Any

from .. import _compat
from .._compiler import tuning
from .._compiler.ir import Location
from .._compiler.ir.location import at
from .._compiler.lowering import Piece, last_uses
from .._compiler.target import Cpu, Gpu, Target
from .._steps import steps
from .._steps.memory import View
from .._steps.steps import Block, Step, Use
from .dividing import Partition
from .route import Route


def splice(block: Block, target: Target) -> list[Step]:
    result = []
    for action, uses, blocks in block:
        if isinstance(action, steps.Jax):
            result += _spliced(action, uses, target)
        else:
            result.append(Step(action, uses, [splice(body, target) for body in blocks]))
    return result


def _spliced(action: steps.Jax, uses: Sequence[Use], target: Target) -> list[Step]:
    name = action.name.rpartition(".")[2].strip("<>")

    def in_xla(reason: str) -> list[Step]:
        return [Step(steps.Xla(reason, functools.partial(_evaluate, name, action.jaxpr, uses, target)), uses)]

    if isinstance(target, Gpu):
        return in_xla(f"XLA compiles {action.name} for a GPU")
    jaxpr, route, outer = _compat.without_dead_code(action.jaxpr), Route(target), Location(action.jaxpr)
    if refusal := route.refusal(jaxpr.eqns, last_uses(jaxpr.eqns, jaxpr.outvars), outer):
        return in_xla(f"{action.name} holds what jaxsplice does not compile: {refusal.what}{at(refusal.line)}")
    views = [use.view for use in uses]
    given = dict(zip(jaxpr.invars, views, strict=False))
    constants = {v: view.contents for v, view in given.items() if _is_folded(v, view)}
    inputs, written = [v for v in given if v not in constants], _compat.written_refs(jaxpr.eqns)
    lowered = route.lower(Piece(name, outer, jaxpr.eqns, inputs, jaxpr.outvars, constants, written))
    if not lowered.program.written and not action.effects:
        return []
    homes = zip([*lowered.inputs, *lowered.outputs], [*(given[v] for v in inputs), *views[len(given) :]], strict=True)
    return [route.generate(lowered.program, dict(homes))]


def _is_folded(v: Any, view: View) -> bool:
    return view.var.data is not None and view.nbytes <= tuning.FOLDED_BYTES and not _compat.is_ref_aval(v.aval)


def _evaluate(name: str, jaxpr: Any, uses: Sequence[Use], target: Target, *values: Any) -> list[Any]:
    """Run a step's jaxpr as a JAX function. On a CPU, what the compiler takes of it is still generated."""
    pure = _compat.discharged(jaxpr)
    if isinstance(target, Cpu):
        partition = Partition(name, pure, target)
        partition.warn(partition.cuts)
        pure = partition.jaxpr
    results, finals = _compat.evaluate_with_refs(jaxpr, values[: len(jaxpr.invars)], pure)
    return [*(value for value, use in zip(finals, uses, strict=False) if use.written), *results]

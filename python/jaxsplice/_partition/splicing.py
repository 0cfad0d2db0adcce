"""Replaces each JAX function among some steps by generated code, or by a step that XLA runs around such code."""

import functools
from collections.abc import Sequence
from typing import Any

from .. import _compat
from .._compiler import tuning
from .._compiler.ir import Location
from .._compiler.ir.location import at
from .._compiler.lowering import Piece
from .._compiler.target import Cpu, Gpu, Target
from .._steps import steps
from .._steps.memory import View
from .._steps.steps import Block, Step, Use
from .dividing import Partition
from .reachability import Nesting
from .route import Route


def splice(block: Block, target: Target) -> list[Step]:
    """Return the block with every Jax step, at any depth, replaced by a Generated or an Xla step, or by nothing."""
    result = []
    for action, uses, blocks in block:
        if isinstance(action, steps.Jax):
            result += _splice_step(action, uses, target)
        else:
            result.append(Step(action, uses, [splice(body, target) for body in blocks]))
    return result


def _splice_step(action: steps.Jax, uses: Sequence[Use], target: Target) -> list[Step]:
    """Compile the step's jaxpr as one piece if the compiler takes all of it, and otherwise leave the step to XLA."""
    name = action.name.rpartition(".")[2].strip("<>")

    def in_xla(reason: str) -> list[Step]:
        return [Step(steps.Xla(reason, functools.partial(_evaluate, name, action.jaxpr, uses, target)), uses)]

    if isinstance(target, Gpu):
        return in_xla(f"XLA compiles {action.name} for a GPU")
    jaxpr = _compat.without_dead_code(action.jaxpr)
    route = Route(target)
    outer = Location(action.jaxpr)
    if refusal := route.plan(jaxpr.eqns, Nesting(jaxpr), outer):
        return in_xla(f"{action.name} holds what jaxsplice does not compile: {refusal.what}{at(refusal.line)}")
    views = [use.view for use in uses]
    input_views = dict(zip(jaxpr.invars, views, strict=False))
    output_views = views[len(input_views) :]
    constants = {v: view.contents for v, view in input_views.items() if _is_folded(v, view)}
    inputs = [v for v in input_views if v not in constants]
    written = _compat.written_refs(jaxpr.eqns)
    lowered = route.lower(Piece(name, outer, jaxpr.eqns, inputs, jaxpr.outvars, constants, written))
    if not lowered.program.written and not action.effects:
        return []
    buffer_views = {buffer: input_views[v] for buffer, v in zip(lowered.inputs, inputs, strict=True)}
    buffer_views.update(zip(lowered.outputs, output_views, strict=True))
    return [route.generate(lowered.program, buffer_views)]


def _is_folded(v: Any, view: View) -> bool:
    """Return whether the input `v` is a constant that is small enough for the compiler to be shown its elements."""
    return view.var.data is not None and view.nbytes <= tuning.FOLDED_BYTES and not _compat.is_ref_aval(v.aval)


def _evaluate(name: str, jaxpr: Any, uses: Sequence[Use], target: Target, *values: Any) -> list[Any]:
    """Run a step's jaxpr as the function of an Xla step. On a CPU, what the compiler takes of it is still generated."""
    pure = _compat.discharged(jaxpr)
    if isinstance(target, Cpu):
        partition = Partition(name, pure, target)
        partition.warn(partition.cuts)
        pure = partition.jaxpr
    results, final_inputs = _compat.evaluate_with_refs(jaxpr, values[: len(jaxpr.invars)], pure)
    changed_inputs = [value for value, use in zip(final_inputs, uses, strict=False) if use.written]
    return [*changed_inputs, *results]

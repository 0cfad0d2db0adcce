"""Replaces each JAX function in a program by generated code, or by a step that XLA runs around such code."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _compat, _compiler
from . import steps
from .memory import View
from .partition import Partition
from .routines import FOLDED_BYTES, routine_step
from .steps import Block, Step, Use


def splice(block: Block, target: _compiler.Target | None) -> list[Step]:
    """A GPU has no `target`."""
    result = []
    for action, uses, blocks in block:
        if not isinstance(action, steps.Jax):
            result.append(Step(action, uses, [splice(body, target) for body in blocks]))
        elif target is None:
            evaluate = functools.partial(_evaluate, action, uses, None)
            result.append(Step(steps.Xla(f"XLA compiles {action.name} for a GPU", evaluate), uses))
        else:
            try:
                result += _compiled(action, [use.view for use in uses], target)
            except _compiler.UncompilableError as error:
                reason = f"{action.name} holds what jaxsplice does not compile: {error.obstacle}"
                result.append(Step(steps.Xla(reason, functools.partial(_evaluate, action, uses, target)), uses))
    return result


def _short_name(action: steps.Jax) -> str:
    return action.name.rpartition(".")[2].strip("<>")


def _compiled(action: steps.Jax, views: Sequence[View], target: _compiler.Target) -> list[Step]:
    jaxpr = _compat.open_jaxpr(_compat.without_dead_code(action.jaxpr))[0]
    given = dict(zip(jaxpr.invars, views, strict=False))
    constants = {v: _contents(view) for v, view in given.items() if _is_folded(v, view)}
    arrays = [v for v in given if v not in constants]
    b = _compiler.Builder(_short_name(action), calls=_compiler.Calls(target))
    lowered = _compiler.lower_equations(b, jaxpr.eqns, arrays, constants, jaxpr.outvars)
    places = [*map(given.get, arrays), *views[len(jaxpr.invars) :]]
    homes: Any = dict(zip([*lowered.inputs, *lowered.outputs], places, strict=True))
    read, written = [buffer for buffer in homes if buffer.fixed], [buffer for buffer in homes if not buffer.fixed]
    if not written and not action.effects:
        return []
    return [routine_step(_compiler.Program(_short_name(action), b.body, read, written), homes, target)]


def _is_folded(v: Any, view: View) -> bool:
    return view.var.data is not None and view.nbytes <= FOLDED_BYTES and not _compat.is_ref_aval(v.aval)


def _contents(view: View) -> np.ndarray:
    assert view.var.data is not None
    return np.frombuffer(view.var.data[view.offset : view.offset + view.nbytes], view.dtype).reshape(view.shape)


def _evaluate(action: steps.Jax, uses: Sequence[Use], target: _compiler.Target | None, *values: Any) -> list[Any]:
    pure = _compat.discharged(action.jaxpr)
    if target is not None:
        partition = Partition(_short_name(action), pure, target)
        partition.warn(partition.cuts)
        pure = partition.jaxpr
    results, finals = _compat.evaluate_with_refs(action.jaxpr, values[: len(action.jaxpr.invars)], pure)
    return [*(value for value, use in zip(finals, uses, strict=False) if use.written), *results]

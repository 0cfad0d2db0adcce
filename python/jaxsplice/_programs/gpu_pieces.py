"""A run of equations as one equation, which launches generated CUDA.

A kernel cannot call Python. But many libraries hold a callback in a branch that is only taken to raise an error, as
Equinox does. The kernel *gives up* if it reaches such a callback, and XLA then runs the same equations from the start.
That is safe because the callback, like all of the piece, has no effects.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from jax import lax
from jax.interpreters import mlir

from .. import _call, _compat, _compiler
from .._callbacks.foreign import with_our_pure_callbacks
from .._compat import Aval, LoweringContext
from .._compiler import ir
from .._compiler.ir.expr import INT32, Buffer
from . import linking, steps
from .pieces import PieceOp, Run, homes_of, lower_run
from .routines import uses_of
from .steps import Step

_FLAG = Aval((), np.dtype(np.int32))


class GpuPieces:
    """The pieces of one function, for a GPU."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.steps: list[Step] = []

    @property
    def count(self) -> int:
        return len(self.steps)

    def add(self, run: Run) -> Any:
        """Returns the equation that stands for the run, or raises an error of the compiler's that says why not."""
        b = _compiler.Builder(self._name, platform="cuda", matches_libraries=True)
        b.may_give_up = True
        lowered = lower_run(self._name, b, run, may_donate=True)
        program, avals = lowered.program, [v.aval for v in lowered.results]
        may_give_up = any(isinstance(s, ir.Check) and not s.message for s in ir.nested(program.body))
        gave_up = Buffer("gave_up", INT32, ()) if may_give_up else None
        if gave_up:
            program = dataclasses.replace(program, written=[*program.written, gave_up])

        most_seconds = _compiler.xla_seconds(run.eqns, run.outputs) if run.must_beat_xla else math.inf
        source = _compiler.compile_for_gpu(program, most_seconds, gave_up)
        homes, interface = homes_of(program, lowered.operands)
        self.steps.append(step := Step(steps.GeneratedCuda(source), uses_of(program, homes, source)))
        piece = PieceOp(self._name, linking.Code([]), step, interface, [*avals, _FLAG] if gave_up else avals, None)
        if not gave_up:
            return _call.equation(piece, lowered.inputs, lowered.results, like=run.eqns[0])
        inputs = list(dict.fromkeys([*lowered.inputs, *run.used]))
        original = _compat.closed_like(run.jaxpr.replace(eqns=run.eqns, outvars=run.outputs, effects=set()), [], inputs)
        return _call.equation(
            _AttemptOp(self._name, piece, with_our_pure_callbacks(original)), inputs, run.outputs, like=run.eqns[0]
        )


@dataclass(frozen=True, eq=False, repr=False)
class _AttemptOp(_call.Op):
    """Runs `piece` on the first of its operands, and if that gives up, the jaxpr `original` on all of them."""

    name: str
    piece: PieceOp
    original: Any

    def result_avals(self, avals: Sequence[Aval]) -> Sequence[Aval]:
        return list(self.original.out_avals)

    def batch(self, operands: Sequence[Any], batched: Sequence[bool]) -> NoReturn:
        raise AssertionError("this op is made during lowering, after any vmap")

    def lower(self, ctx: LoweringContext, operands: Sequence[Any]) -> Sequence[Any]:
        def attempt(*values: Any) -> Any:
            *results, gave_up = _call.bind(self.piece, *values[: len(self.piece.interface.operands)])
            again = lambda: _compat.evaluate(self.original, values)
            return lax.cond(gave_up != 0, again, lambda: results[: len(self.original.out_avals)])

        return list(mlir.lower_fun(attempt)(ctx, *operands))

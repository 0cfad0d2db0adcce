"""Has XLA run a piece again if its CUDA gives up.

A kernel cannot call Python. But many libraries hold a callback in a branch that is only taken to raise an error, as
Equinox does. The kernel *gives up* if it reaches such a callback, and XLA then runs the same equations from the start.
That is safe because the callback, like all of the piece, has no effects.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from jax import lax
from jax.interpreters import mlir

from .. import _call, _compat
from .._callbacks.foreign import with_our_pure_callbacks
from .._compat import Aval, LoweringContext
from .._compiler.lowering import Piece


def with_second_attempt(eqn: Any, piece: Piece, jaxpr: Any) -> Any:
    """Given the equation that runs a piece of `jaxpr`, return one that falls back on XLA if the piece gives up.

    If the piece's code can never give up, that is the same equation.
    """
    op = eqn.params["op"]
    if op.step.action.source.gave_up is None:
        return eqn
    inputs = [*piece.inputs, *piece.constants]
    original = _compat.closed_like(jaxpr.replace(eqns=piece.eqns, outvars=piece.outputs, effects=set()), [], inputs)
    attempt = _AttemptOp(piece.name, op, len(piece.inputs), with_our_pure_callbacks(original))
    return _call.equation(attempt, inputs, piece.outputs, like=eqn)


@dataclass(frozen=True, eq=False, repr=False)
class _AttemptOp(_call.Op):
    """Runs `piece`, and then the jaxpr `original` if the piece gave up.

    The operands are the piece's inputs, and then the constants that are folded into its code but not into `original`.
    """

    name: str
    piece: _call.Op
    input_count: int
    original: Any

    def result_avals(self, avals: Sequence[Aval]) -> Sequence[Aval]:
        return list(self.original.out_avals)

    def batch(self, operands: Sequence[Any], batched: Sequence[bool]) -> NoReturn:
        raise AssertionError("this op is made during lowering, after any vmap")

    def lower(self, ctx: LoweringContext, operands: Sequence[Any]) -> Sequence[Any]:
        def attempt(*values: Any) -> Any:
            *results, gave_up = _call.bind(self.piece, *values[: self.input_count])
            outputs = results[: len(self.original.out_avals)]
            return lax.cond(gave_up != 0, lambda: _compat.evaluate(self.original, values), lambda: outputs)

        return list(mlir.lower_fun(attempt)(ctx, *operands))

"""This is JAX's lowering rule for a pallas_call that stands among XLA's operations.

The call becomes a piece of one equation. XLA cannot run a kernel, so a refusal is an error here, and not a cut.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from .. import _call, _compat
from .._base.errors import UnsupportedError
from .._callbacks.api import io_callback
from .._callbacks.debug import debug_callback
from .._compat import Aval, LoweringContext
from .._compiler.ir import Location
from .._compiler.ir.location import at
from .._compiler.lowering import Piece
from .._compiler.target import host
from .._partition.calls import PRINTS
from .._partition.pieces import Pieces
from .._partition.reachability import Nesting
from .._partition.route import Route
from . import printing
from .arrays import symbolic_sizes, written_operands
from .rule import whole_kernel_p


def lower(ctx: LoweringContext, *operands: Any, **params: Any) -> Sequence[Any]:
    platform = _compat.platform_of(ctx)
    name = _compat.kernel_name(params)
    jaxpr = params["jaxpr"]
    log = printing.Log() if _compat.has_primitive(jaxpr, *PRINTS) else None
    symbols = symbolic_sizes(ctx.avals_in, params)
    # The kernel also takes the value of each symbolic size, and gives any log as its last result.
    avals_in = [*ctx.avals_in, *(Aval((), np.dtype(np.int32)) for _ in symbols)]
    avals_out = [*ctx.avals_out, *([printing.AVAL] if log else [])]
    eqn = _compat.new_equation(whole_kernel_p, avals_in, avals_out, {**params, "symbols": symbols, "log": log})
    alone = _compat.closed_like(jaxpr.replace(eqns=[eqn], outvars=eqn.outvars, effects=set()), [], eqn.invars)

    route = Route(host(platform), debug=params["debug"], may_call=False, lower_print=log and log.append)
    if refusal := route.plan([eqn], Nesting(alone), Location(jaxpr)):
        raise UnsupportedError(
            f"jaxsplice cannot compile {refusal.what} for {'the CPU' if platform == 'cpu' else 'a GPU'}"
            f"{at(refusal.line)}. Write it with other operations, or pass interpret=True"
        ) from refusal.__cause__
    if params["debug"]:
        print(f"The kernel {name}:\n{jaxpr}\n\nIts grid mapping:\n{params['grid_mapping']}\n")
    written = [eqn.invars[k] for k in written_operands(params)]
    piece = Piece(name, Location(jaxpr), [eqn], eqn.invars, eqn.outvars, written=written)
    op = Pieces(route).add(piece).params["op"]
    num_results = len(ctx.avals_out)
    is_ordered = bool(ctx.tokens_in.effects())

    def run(*values: Any) -> Sequence[Any]:
        results = _call.bind(op, *values, *(jnp.array(size, jnp.int32) for size in symbols))
        if log and platform == "cuda" and not is_ordered:  # JAX knows of no effect that a GPU would wait for
            io_callback(log.replay, None, results[num_results])
        elif log:
            debug_callback(log.replay, results[num_results], ordered=is_ordered)
        return results[:num_results]

    return list(mlir.lower_fun(run)(ctx, *operands))

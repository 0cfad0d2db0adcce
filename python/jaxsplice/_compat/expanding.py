"""What JAX makes of one equation."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import config
from jax._src.interpreters import mlir as private_mlir
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo as hlo
from jax.interpreters import mlir

from .avals import Aval, from_physical, to_physical
from .jaxprs import new_equation
from .names import primitive_name
from .refs import evaluate

KEPT = "jaxsplice.kept"  # a custom call that stands for a primitive; its backend_config is a place in `Lowered.kept`


class Lowered(NamedTuple):
    module: Any
    kept: Sequence[Callable[..., list[Any]]]
    callbacks: Sequence[Callable[..., Any]]  # that the module calls by number; they take and give NumPy arrays


def _untyped(aval: Any) -> Aval:
    return Aval(aval.shape, aval.dtype, aval.weak_type)


def _as_function(primitive: Any, params: Any, avals_in: Any, avals_out: Any, like: Any) -> Callable[..., list[Any]]:
    eqn = new_equation(primitive, list(map(_untyped, avals_in)), list(map(_untyped, avals_out)), params)
    jaxpr = ClosedJaxpr(Jaxpr([], eqn.invars, eqn.outvars, [eqn], debug_info=like), [])
    return lambda *values: evaluate(jaxpr, values)


def on_physical(function: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> Callable[..., list[Any]]:
    """The function, taking and giving the data of PRNG keys in place of keys."""
    return lambda *values: list(map(to_physical, function(*map(from_physical, values, avals))))


@contextlib.contextmanager
def untyped_tracing() -> Iterator[None]:
    """As if there were no mesh."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), config._check_vma(False):
        yield


def lower_alone(eqn: Any, is_kept: Container[str]) -> Lowered:
    """To StableHLO for the CPU. Other primitives with these names stay as they are.

    Raises NotImplementedError if JAX cannot lower it, or if the result needs objects that only XLA would keep alive.
    """
    kept: list[Callable[..., list[Any]]] = []
    info = jax.make_jaxpr(list)().jaxpr.debug_info.with_unknown_names()

    def keep(primitive: Any, ctx: Any, *operands: Any, **params: Any) -> Any:
        kept.append(on_physical(_as_function(primitive, params, ctx.avals_in, ctx.avals_out, info), ctx.avals_in))
        types = [private_mlir.aval_to_ir_type(ctx.module_context, aval) for aval in ctx.avals_out]
        number = mlir.ir_attribute(str(len(kept) - 1))
        return hlo.CustomCallOp(types, operands, KEPT, backend_config=number).results

    known = {*private_mlir._lowerings, *private_mlir._platform_specific_lowerings["cpu"]} - {eqn.primitive}
    rules: Any = tuple(
        (p, functools.partial(keep, p)) for p in known if primitive_name(p) in is_kept and p.name != "jit"
    )
    avals = [_untyped(v.aval) for v in eqn.invars]
    with eqn.ctx.manager, untyped_tracing():
        function = _as_function(eqn.primitive, eqn.params, avals, [v.aval for v in eqn.outvars], info)
        traced: Any = jax.jit(function, keep_unused=True).trace(*avals)
        parameters = mlir.LoweringParameters(override_lowering_rules=rules)
        lowered = traced.lower(lowering_platforms=("cpu",), _private_parameters=parameters)
    arguments = lowered._lowering.compile_args
    if arguments["keepalive"]:
        raise NotImplementedError
    return Lowered(lowered.compiler_ir(), kept, arguments["host_callbacks"])


def spell_out(module: Any) -> bool:
    """Replace special functions, and functions of complex numbers, by the formulas that XLA would use for them.

    Returns whether StableHLO has a formula for each. For floats of eight bits it lacks some.
    """
    hlo.register_stablehlo_passes()
    pipeline = "builtin.module(func.func(chlo-legalize-to-stablehlo,stablehlo-complex-math-expander))"
    try:
        passmanager.PassManager.parse(pipeline, module.context).run(module.operation)
    except ir.MLIRError:
        return False
    return True

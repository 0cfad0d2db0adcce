"""The primitive. Its rules defer to the Op that it carries."""

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, partial_eval, xla

from .. import _compat
from .._base.errors import UnsupportedError
from .op import Op
from .registration import PLATFORMS


def bind(op: Op, *operands: Any) -> Sequence[Any]:
    primitive = _PRIMITIVES[op.needs_devices, op.observes]
    results: Sequence[Any] = primitive.bind(*_compat.match_varying_axes(*operands), op=op)
    return results


def equation(op: Op, operands: Sequence[Any], results: Sequence[Any], like: Any) -> Any:
    """A call of the op between variables of a jaxpr, with the source line of another equation."""
    primitive = _PRIMITIVES[op.needs_devices, op.observes]
    return like.replace(primitive=primitive, params={"op": op}, invars=operands, outvars=results, effects=op.effects)


def _abstract_eval(*avals: _compat.Aval, op: Op) -> tuple[Sequence[_compat.Aval], set[_compat.Effect]]:
    return op.result_avals(avals), op.effects


def _lower_elsewhere(ctx: _compat.LoweringContext, *operands: Any, op: Op) -> NoReturn:
    platforms = [name for name in ctx.platforms or ctx.module_context.platforms if name not in PLATFORMS]
    raise UnsupportedError(
        f"{op.name} runs only on the CPU or a CUDA GPU, but is being compiled for {', '.join(platforms)}. Move its "
        "operands with jax.device_put(x, jax.devices('cpu')[0]), or set JAX_PLATFORMS=cpu"
    )


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, op: Op) -> tuple[Sequence[Any], list[int]]:
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    results = op.batch(moved, [axis is not None for axis in axes])
    return results, [0] * len(results)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, op: Op) -> tuple[Sequence[Any], Sequence[Any]]:
    derivatives = op.tangents(primals, tangents)
    return bind(op, *primals), derivatives


def _split_observer(saveable: Any, unknown: Sequence[bool], recomputed: Sequence[bool], eqn: Any) -> tuple[Any, ...]:
    """Under jax.checkpoint: the forward equation, the backward one, two lists about results, and residuals."""
    if any(unknown):
        return None, eqn, [], [], [var for var, present in zip(eqn.invars, recomputed, strict=True) if not present]
    saved = saveable(eqn.primitive, *(var.aval for var in eqn.invars), **eqn.params) and not all(recomputed)
    return eqn, None if saved else eqn, [], [], []


def _define(needs_devices: bool, observes: bool) -> Primitive:
    primitive = Primitive(f"jaxsplice{'_pinned' * needs_devices}{'_debug' * observes}_call")
    primitive.multiple_results = True

    def run(*operands: Any, op: Op) -> Any:
        try:
            results = op.run_eagerly(operands)
            return xla.apply_primitive(primitive, *operands, op=op) if results is None else results
        except FloatingPointError as error:  # from jax_debug_nans, which knows only the primitive's name
            error.args = (str(error).replace(primitive.name, op.name),)
            raise

    primitive.def_impl(run)
    primitive.def_effectful_abstract_eval(_abstract_eval)
    # JAX would lower once for both platforms if they had the very same rule.
    rules = {platform: lambda ctx, *operands, op: op.lower(ctx, operands) for platform in PLATFORMS}
    _compat.register_lowering(primitive, _lower_elsewhere, rules)
    batching.primitive_batchers[primitive] = _batch
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = lambda cotangents, *operands, op: op.transpose(cotangents, operands)
    if needs_devices:
        _compat.require_devices(primitive)
    if observes:
        partial_eval.partial_eval_jaxpr_custom_rules[primitive] = _split_observer
    return primitive


# JAX decides these two things for a whole primitive, so there is one for each combination.
_PRIMITIVES = {flags: _define(*flags) for flags in itertools.product([False, True], repeat=2)}

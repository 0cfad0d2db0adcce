"""Rules of our own for JAX's pallas_call. Pallas has a registry of back ends, but it ignores the CPU."""

import importlib.util
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

from jax._src.interpreters import ad as private_ad
from jax._src.interpreters import mlir as private_mlir
from jax._src.pallas import core as pallas_core
from jax._src.pallas import mpmd, pallas_call
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from .._base.errors import DerivativeError
from .jaxprs import kernel_name
from .primitives import per_platform


def has_default_gpu_back_end() -> bool:
    """Whether JAX compiles a pallas_call for a GPU even if the call names no back end, as it did until 0.12.2."""
    return importlib.util.find_spec("jax._src.pallas.triton") is not None


def names_gpu_back_end(params: dict[str, Any]) -> bool:
    """Whether a call has the parameters of Mosaic GPU, of Triton, or of a back end that a library has registered."""
    given = params["compiler_params"]
    _, platform = pallas_core._backend_lowering_rules.get(type(given), (None, None))
    imported = filter(None, (sys.modules.get(f"jax.experimental.pallas.{name}") for name in ("mosaic_gpu", "triton")))
    return platform == "gpu" or any(isinstance(given, back_end.CompilerParams) for back_end in imported)


def take_pallas_calls(
    our_platforms: Callable[[dict[str, Any]], Collection[str]],
    our_lowering: Callable[..., Any],
    over_cores: Callable[..., Any],
) -> Callable[[], None]:
    """Lowers each call on the platforms that its parameters give it, and leaves the others to JAX's rules.

    `over_cores` is a JAX function that stands for a pl.kernel on the CPU. Returns a function that undoes this.
    """
    primitive = pallas_call.pallas_call_p
    jaxs_lowering, jaxs_jvp = private_mlir._lowerings[primitive], ad.primitive_jvps[primitive]
    is_ours = lambda params: "cpu" in our_platforms(params)

    def lower(ctx: Any, *operands: Any, **params: Any) -> Any:
        rules = dict.fromkeys(our_platforms(params), our_lowering)
        rule = per_platform(primitive, jaxs_lowering.rule, rules) if rules else jaxs_lowering.rule
        return rule(ctx, *operands, **params)

    def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
        if is_ours(params):
            mark = lambda t: t if isinstance(t, ad.Zero) else _tangent_p.bind(t, kernel=kernel_name(params))
            tangents = list(map(mark, tangents))
        return jaxs_jvp(primals, tangents, **params)

    def linearize(is_vjp: bool, has_tangent: list[bool], *operands: Any, **params: Any) -> Any:
        if is_ours(params) and any(has_tangent):
            _refuse_reverse_mode(kernel_name(params))
        return private_ad.fallback_linearize_rule(primitive, is_vjp, has_tangent, *operands, **params)

    jaxs_kernels = private_mlir._lowerings[mpmd.mpmd_map_p]
    our_kernels = per_platform(mpmd.mpmd_map_p, jaxs_kernels.rule, {"cpu": mlir.lower_fun(over_cores)})

    def lower_kernel(ctx: Any, *operands: Any, **params: Any) -> Any:
        return (our_kernels if is_ours(params) else jaxs_kernels.rule)(ctx, *operands, **params)

    mlir.register_lowering(primitive, lower)
    mlir.register_lowering(mpmd.mpmd_map_p, lower_kernel)
    ad.primitive_jvps[primitive] = jvp
    private_ad.primitive_linearizations.setdefault(primitive, linearize)  # a JAX that has such a rule keeps it

    def undo() -> None:
        private_mlir._lowerings[mpmd.mpmd_map_p] = jaxs_kernels
        private_mlir._lowerings[primitive], ad.primitive_jvps[primitive] = jaxs_lowering, jaxs_jvp
        if private_ad.primitive_linearizations[primitive] is linearize:
            del private_ad.primitive_linearizations[primitive]

    return undo


def _refuse_reverse_mode(kernel: str) -> NoReturn:
    raise DerivativeError(
        f"the Pallas kernel {kernel} has no VJP rule, so JAX cannot differentiate it in reverse mode. Give the "
        "function that calls it one, which may call another kernel:\n"
        "    f = jaxsplice.with_derivatives(f, vjp=lambda primals, cotangent: (...,))\n"
        "Or use jax.jvp or jax.jacfwd, or jax.lax.stop_gradient on its operands"
    )


def _split_tangent(saveable: Any, unknown: Sequence[bool], recomputed: Sequence[bool], eqn: Any) -> tuple[Any, ...]:
    if any(unknown):
        _refuse_reverse_mode(eqn.params["kernel"])
    return eqn, None, [False], [False], []


# Passes a kernel's tangent on. Under jax.checkpoint, reverse mode goes through the JVP rule, and shows only here.
_tangent_p = Primitive("pallas_tangent")
_tangent_p.def_impl(lambda x, kernel: x)
_tangent_p.def_abstract_eval(lambda x, kernel: x)
mlir.register_lowering(_tangent_p, lambda ctx, x, kernel: [x])
ad.deflinear2(_tangent_p, lambda cotangent, x, kernel: [cotangent])
batching.defvectorized(_tangent_p)
partial_eval.partial_eval_jaxpr_custom_rules[_tangent_p] = _split_tangent

"""This is js.fuse itself, which turns a Python function into a call of the primitive in primitive.py."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from .. import _call, _compat
from .._base.errors import FallbackWarning, UnsupportedError
from .._callbacks.adapter import name_of
from .._wrapper import Wrapper
from .primitive import fuse_p

_JIT_OPTIONS = inspect.signature(jax.jit).parameters.keys()


class Fused(Wrapper):
    """A Fused is a jitted function that can be pickled. Pickles name this class and `fuse`, so neither can move."""

    __slots__ = ()

    # JAX looks for these two without calling __getattr__.
    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("lower")(*args, **kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("trace")(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in Wrapper.__slots__:
            raise AttributeError(name)
        return getattr(self._function, name)


def fuse(
    f: Callable[..., Any] | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Iterable[str] = (),
    strict: bool = False,
    platforms: Sequence[str] = ("cpu",),
    debug: bool = False,
    **jit_options: Any,
) -> Any:
    """Compiles a JAX function into one native call. It is used as `jax.jit` is, also as a decorator.

    The result's derivatives and batched forms are fused too. It has jit's `lower`, `trace`, `eval_shape` and
    `clear_cache`.

    Args:
      static_argnums: as for `jax.jit`.
      static_argnames: as for `jax.jit`.
      strict: whether all of `f` must become one module. Otherwise XLA is left what it is faster at, and with a
        `FallbackWarning`, what jaxsplice does not compile.
      platforms: where to generate code, of "cpu" and "cuda". Anywhere else, the result is `jax.jit(f)`. "cuda" needs
        the extra `cuda13` or `cuda12`.
      debug: whether to print each stage of the compiler when the function is compiled: the equations of each piece,
        the IR after each pass with your source lines beside it, the schedule, and the C++ or CUDA.
      jit_options: any other option of `jax.jit`, such as `donate_argnums` or `out_shardings`.

    Raises:
      UnsupportedError: with `strict`, when the function is compiled, if part of it would be left to XLA.
    """
    options: dict[str, Any] = {
        "strict": bool(strict),
        "platforms": _call.checked_platforms(platforms),
        "debug": bool(debug),
    }
    if unknown := sorted(jit_options.keys() - _JIT_OPTIONS):
        raise TypeError(f"neither fuse nor jax.jit has the option {unknown[0]!r}")
    if f is None:
        return lambda f: fuse(f, static_argnums, static_argnames, **options, **jit_options)
    if not callable(f):
        raise TypeError(f"fuse takes a function first, but got {type(f).__name__}. Pass its options by keyword")
    name = name_of(f).rpartition(".")[2]
    # An empty option is left out, because JAX works out either one from the other only if it is given just one.
    given = {"static_argnums": static_argnums, "static_argnames": static_argnames}
    static: Any = {key: value for key, value in given.items() if not (isinstance(value, tuple | list) and not value)}

    def like_f(function: Callable[..., Any]) -> Callable[..., Any]:
        function.__name__ = name
        return functools.wraps(f, updated=())(function)

    def fused(*args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return f(*args, **kwargs)
        # This jit only traces. It keeps the arguments' names for JAX's errors, and `f` need not be hashable.
        traced = jax.jit(like_f(lambda *args, **kwargs: f(*args, **kwargs)), **static)
        return _call_fused(_compat.named_like(lambda: traced(*args, **kwargs), f), name, **options)

    return Fused(jax.jit(like_f(fused), **static, **jit_options), fuse, f, **options, **static, **jit_options)


def _call_fused(function: Callable[[], Any], name: str, strict: bool, **options: Any) -> Any:
    """Trace a function that takes no arguments, bind the primitive on its jaxpr, and return the function's results.

    The traced values that the function captures become operands, and the other values become constants. The primitive
    takes no refs, so a captured ref is read before the call, and written after it.
    """
    result_tree: Any = None

    def flat() -> list[Any]:
        nonlocal result_tree
        leaves, result_tree = jax.tree.flatten(function())
        return leaves

    jaxpr, captured = _compat.inlined(*_compat.trace_open(_compat.named_like(flat, function), []))
    has_refs = _compat.has_refs(jaxpr) or any(map(_compat.is_ref, captured))
    if has_refs and (obstacle := _custom_rule_on_ref(jaxpr)):
        _report_unfused(name, obstacle, strict=strict)
        return result_tree.unflatten(_compat.evaluate(jaxpr, captured))
    written = _compat.written_refs(jaxpr.eqns)
    refs = [(x, v in written) for x, v in zip(captured, jaxpr.invars, strict=True) if _compat.is_ref(x)]
    values = [x[...] if _compat.is_ref(x) else x for x in captured]
    # The pure jaxpr returns the final value of each ref, after the function's own results.
    pure, constants = _compat.open_jaxpr(_compat.discharged(jaxpr)) if has_refs else (jaxpr, ())
    num_results = len(jaxpr.outvars)

    inputs = dict(zip([*pure.constvars, *pure.invars], [*constants, *values], strict=True))
    operands = {v: x for v, x in inputs.items() if isinstance(x, jax.core.Tracer)}
    concrete = {v: x for v, x in inputs.items() if v not in operands}
    closed = _compat.closed_like(pure, list(concrete.values()), [*concrete, *operands])
    results = fuse_p.bind(*operands.values(), call_jaxpr=closed, name=name, strict=strict, **options)
    for (ref, is_written), final in zip(refs, results[num_results:], strict=True):
        if is_written:
            _compat.assign(ref, final)
    return result_tree.unflatten(results[:num_results])


def _custom_rule_on_ref(jaxpr: Any) -> Any:
    """Return an equation that passes a ref to a function with a custom rule, or None if there is none.

    Such a jaxpr cannot be fused, because taking the refs out of that equation would lose its rule.
    """
    prefixes = "custom_", "call_hi_primitive"
    custom = (eqn for eqn in _compat.all_equations(jaxpr.eqns) if eqn.primitive.name.startswith(prefixes))
    return next((eqn for eqn in custom if any(_compat.is_ref_aval(v.aval) for v in eqn.invars)), None)


def _report_unfused(name: str, eqn: Any, *, strict: bool) -> None:
    file, line = next((frame[:2] for frame in _compat.frames_of(eqn)), ("jaxsplice", 0))
    message = (
        f"jaxsplice cannot fuse {name}, which passes a ref to a function with a custom rule, at "
        f"{file}:{line}. Pass that function the ref's value, or call it outside fuse"
    )
    if strict:
        raise UnsupportedError(message)
    warnings.warn_explicit(message, FallbackWarning, file, line)


# checkify adds its checks to the jaxpr, and the checked function is fused in turn.
_compat.define_checks(
    fuse_p,
    lambda *_, call_jaxpr, **__: call_jaxpr,
    lambda checked, call_jaxpr, **options: _call_fused(checked, **options),
)

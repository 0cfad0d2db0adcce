"""A NumPy-style function as a JAX operation."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _call, _compat, _module
from .._module import Slice
from .._wrapper import Wrapper, parameters
from . import eager, references, tracing
from .adapter import name_of
from .convention import Convention, Loop
from .leaves import Leaf
from .op import Identity


@dataclass(frozen=True, repr=False)
class HostOp(_call.GufuncOp):
    fn: Identity
    convention: Convention

    def reference(self, ctx: _compat.LoweringContext) -> _module.Callback:
        return references.reference(ctx, self.name, self.fn.value, self.convention, has_effect=False)

    def thunk(self, ctx: _compat.LoweringContext, operands: Sequence[Slice], results: Sequence[Slice]) -> _module.Thunk:
        return _module.Call(self.reference(ctx), (*operands, *results))

    def run_eagerly(self, operands: Sequence[Any]) -> Sequence[Any]:
        if eager.is_on_one_device(operands):
            return eager.call_directly(self, operands)
        return eager.call_compiled(self, operands)


def host_op(
    fn: Callable[..., Any],
    signature: str,
    *,
    out_dtypes: Any = None,
    vectorize: bool | None = None,
    threads: bool = False,
) -> Callable[..., Any]:
    """Makes a pure Python function a JAX operation, from a gufunc signature such as "(n,n),(n)->(n)".

    `jax.vmap` is one callback, and each device computes its own shard of a batch.

    The operation's keywords are fixed while tracing, and reach `fn` as they are. A result dimension that
    no operand fixes is such a keyword, and reaches `fn` if it has a parameter of that name.

    Args:
      out_dtypes: one dtype for all results, or one for each. By default, that of the operands together.
      vectorize: whether `fn` takes just one element of the batch, and so is called for each. By default it is,
        if the signature has dimensions and `fn` is not a gufunc. False promises that it broadcasts over leading axes.
      threads: whether parts of the batch run at once. That is faster only if `fn` releases the GIL, or waits.
    """
    tracing.check_callable(fn)
    name, parsed = name_of(fn), _call.parse_signature(signature)
    declared = None if out_dtypes is None else parsed.result_dtypes(name, out_dtypes)
    if declared is None and not parsed.operands:
        raise TypeError(f"{name} has no operands to take a dtype from, so pass out_dtypes=")
    result_tree: Any = jax.tree.structure((0,) * len(parsed.results) if len(parsed.results) > 1 else 0)
    has_dimensions, is_gufunc = any((*parsed.operands, *parsed.results)), isinstance(getattr(fn, "ufunc", fn), np.ufunc)
    by_element = has_dimensions and not is_gufunc if vectorize is None else bool(vectorize)
    loop = Loop(tuple(map(len, parsed.operands)), by_element, bool(threads)) if by_element or threads else None

    def operation(*operands: Any, **keywords: Any) -> Any:
        parsed.check_operand_count(name, len(operands))
        sizes = parsed.keyword_sizes(name, keywords)
        settled = _settle_floats(name, operands)
        missing = _call.Missing(parsed, settled)
        operands = tuple(missing.add(settled))
        tree, leaves, carriers = tracing.flatten_operands(name, (operands, {}))
        dtypes = declared or (jnp.result_type(*(leaf.dtype for leaf in leaves)),) * len(parsed.results)
        results = tuple(Leaf(tracing.result_dtype(dtype)) for dtype in dtypes)
        if any(leaf.is_key for leaf in (*leaves, *results)):
            raise TypeError(f"host_op cannot pass PRNG keys for {name}. Pass jax.random.key_data(key) instead")
        convention = Convention("gufunc", tree, leaves, result_tree, results, _compat.x64_enabled(), loop=loop)
        bound = Identity(_with_keywords(fn, parsed, {**parsed.defaults, **keywords}))
        op = HostOp(name, parsed, sizes, tuple(leaf.carrier_dtype for leaf in results), (), bound, convention)
        return result_tree.unflatten(map(Leaf.from_carrier, results, missing.remove(_call.bind(op, *carriers))))

    operation.__name__ = operation.__qualname__ = name
    operation.__doc__ = f'{name} as a JAX operation with the signature "{parsed}".\n\n{fn.__doc__ or ""}'
    operation.__module__ = getattr(fn, "__module__", None) or __name__
    return Wrapper(operation, host_op, fn, signature, out_dtypes=out_dtypes, vectorize=vectorize, threads=threads)


def _settle_floats(name: str, operands: Sequence[Any]) -> tuple[Any, ...]:
    """A Python float takes the precision of the other operands, as in jnp."""
    avals = [_call.operand_aval(name, i, x) for i, x in enumerate(operands)]
    floats = [x for x, aval in zip(operands, avals, strict=True) if jnp.issubdtype(aval.dtype, jnp.inexact)]
    return tuple(
        jnp.asarray(
            x, jnp.result_type(*floats) if aval.dtype.kind == "c" else jnp.finfo(jnp.result_type(*floats)).dtype
        )
        if aval.weak_type and aval.dtype.kind in "fc"
        else x
        for x, aval in zip(operands, avals, strict=True)
    )


def _with_keywords(fn: Callable[..., Any], signature: _call.Signature, keywords: dict[str, Any]) -> Callable[..., Any]:
    for key, value in keywords.items():
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
            raise TypeError(f"the keyword {key} of {name_of(fn)} is traced. Make it an operand in the signature")
    passed = {key: value for key, value in keywords.items() if key not in signature.keywords}
    passed.update(parameters.accepted(fn, {key: keywords[key] for key in signature.keywords}))
    return functools.partial(fn, **passed) if passed else fn

"""The inner loops of ufuncs and gufuncs, from NumPy, SciPy, numba and others."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .. import _call, _module, _native
from .._base.errors import UnsupportedError
from .._call.signature import core_shape
from .._kernels.dispatch import OperandType
from .._kernels.overload import Kind, Param
from .code import Code, needs_python, triples


def is_ufunc(fn: Any) -> bool:
    return isinstance(fn, np.ufunc) or _is_numbas(fn)


def _is_numbas(fn: Any) -> bool:
    """numba wraps its ufuncs in objects that can compile more loops."""
    return type(fn).__module__.startswith("numba.") and hasattr(fn, "ufunc")


def read(fn: Any, text: str | None, only: list[str] | None) -> Code:
    name = fn.__name__
    ufunc = fn.ufunc if _is_numbas(fn) else fn
    if _is_numbas(fn):
        _check_numbas(fn, name)
    scalars = lambda count: ",".join(["()"] * count)
    signature = _call.parse_signature(ufunc.signature or f"{scalars(ufunc.nin)}->{scalars(ufunc.nout)}")
    if text is not None and _call.parse_signature(text) != signature:
        raise ValueError(f'{name} has the signature "{signature}" and not "{text}". Leave the signature out')

    kernel = _native.NativeKernel(name, str(signature), (fn, ufunc))
    roles = [*((Kind.IN, core) for core in signature.operands), *((Kind.OUT, core) for core in signature.results)]
    overloads: list[list[Param]] = []
    for index, types in enumerate(ufunc.types):
        dtypes = [np.dtype(letter) for letter in types.replace("->", "")]
        if not all(x in _module.dtypes.NUMBERS for x in dtypes) or only not in (None, [x.name for x in dtypes]):
            continue
        params = [Param(kind, np.dtype(x.name), len(core)) for x, (kind, core) in zip(dtypes, roles, strict=True)]
        if params not in overloads and (address := _native.ufunc_loop_address(ufunc, index)):
            # A library's loop keeps NumPy's rules. numba gives its gufuncs arrays that they can write to.
            trusted = ufunc.signature is None or _native.is_in_library(address)
            kernel.add_ufunc_loop(ufunc, index, triples(params), trusted)
            overloads.append(params)
    if only and not overloads:
        raise TypeError(f"it no longer has a loop for {only}")
    if not overloads:
        raise needs_python(name, f"it has no loop over JAX's dtypes, but only {ufunc.types}")
    # Only with target="parallel" does numba give a bare ufunc. Its threads may end the process if two calls overlap.
    has_own_threads = fn is ufunc and "numba" in sys.modules and not _native.is_in_library(address)
    sizes = functools.partial(_sizes, ufunc, signature, overloads[0])
    return Code(name, signature, overloads, kernel, has_own_threads, sizes, functools.partial(_loop_of_numpy, ufunc))


def _loop_of_numpy(ufunc: np.ufunc, types: Sequence[OperandType]) -> tuple[np.dtype, ...] | None:
    """Return the operands' dtypes in the loop that NumPy picks, if it has one."""
    given = [type(operand.example()) if operand.weak else operand.dtype for operand in types]
    try:
        return tuple(ufunc.resolve_dtypes((*given, *[None] * ufunc.nout))[: ufunc.nin])
    except TypeError:
        return None


def _check_numbas(fn: Any, name: str) -> None:
    if fn.ufunc is None or not fn.ufunc.types:
        raise UnsupportedError(
            f'numba has compiled no loop of {name} yet. Give it signatures, as in numba.vectorize(["float32(float32)"])'
        )
    if getattr(getattr(fn, "gufunc_builder", None), "writable_args", None):
        raise UnsupportedError(
            f"{name} has writable_args, but JAX's arrays cannot change. Return the changed array as a result"
        )
    dispatcher = fn.gufunc_builder.nb_func if hasattr(fn, "gufunc_builder") else fn._dispatcher
    if any(compiled.objectmode for compiled in dispatcher.overloads.values()):
        raise needs_python(name, "numba compiled it in object mode")


def _sizes(
    ufunc: np.ufunc,
    signature: _call.Signature,
    params: Sequence[Param],
    shapes: Sequence[tuple[Any, ...]],
    given: dict[str, Any],
) -> dict[str, Any]:
    """A gufunc may work out or limit its sizes, and its loop then trusts them. So it is tried on an empty batch."""
    if ufunc.signature is None:
        return given
    if any(map(jax.export.is_symbolic_dim, [*(size for shape in shapes for size in shape), *given.values()])):
        if signature.keywords:
            raise UnsupportedError(f"{ufunc.__name__} must check its results' sizes, so its core cannot be symbolic")
        return given
    empty = lambda shape, param: np.empty((0, *shape), param.dtype)
    arrays = list(map(empty, shapes, params))
    if given:
        sizes = dict(zip(signature.keywords, signature.keyword_sizes(ufunc.__name__, given), strict=True))
        for core, shape in zip(signature.operands, shapes, strict=True):
            sizes.update((dim, size) for dim, size in zip(core, shape, strict=True) if isinstance(dim, str))
        arrays += map(empty, [core_shape(core, sizes) for core in signature.results], params[len(shapes) :])
    try:
        results = ufunc(*arrays)
    except ValueError as error:
        remedy = "".join(f"; pass {key}=..." for key in signature.keywords if key not in given)
        raise ValueError(f"{ufunc.__name__} refuses operands that end in {list(shapes)}: {error}{remedy}") from None
    pairs = zip(signature.results, results if ufunc.nout > 1 else [results], strict=True)
    found = {dim: size for core, result in pairs for dim, size in zip(core, result.shape[1:], strict=True)}
    return {key: found[key] for key in signature.keywords}

"""Fits a C function to a signature."""

import enum
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .. import _call, _native
from .._call.signature import format_core
from .._kernels.loader import file_at
from .._kernels.overload import Kind, Param
from . import unraisable
from .code import Code, triples
from .prototypes import Prototype


class _Way(enum.IntEnum):
    """As in c_call.h."""

    VALUE = 0
    POINTER = 1
    SIZE = 2


def read(owner: Any, prototype: Prototype, text: str | None) -> Code:
    """Its parameters are the operands, the results that it does not return, and perhaps each named dimension."""
    name, address, parameters, result = prototype
    if not address:
        raise ValueError(f"{name} is a null pointer")
    signature = _call.parse_signature(_elementwise(prototype) if text is None else text)

    def refuse(reason: str) -> ValueError:
        return ValueError(f'the signature "{signature}" does not match {name}: {reason}')

    if signature.attributes:
        raise refuse("a C function has no attributes. Make them operands")
    if result is not None and signature.results[-1]:
        raise refuse(f"it returns {result}, so the last result must be ()")
    cores = [*signature.operands, *(signature.results if result is None else signature.results[:-1])]
    names = list(dict.fromkeys(dim for core in cores for dim in core if isinstance(dim, str)))
    if len(parameters) not in (len(cores), len(cores) + len(names)):
        with_sizes = f", or {len(cores) + len(names)} with the sizes {', '.join(names)} last" * bool(names)
        returned = "; what it returns is the last result" * (result is not None)
        raise refuse(f"it has {len(parameters)} parameters, but needs {len(cores)}{with_sizes}{returned}")

    params, passed = [], list[tuple[int, int, int]]()
    for i, (core, (dtype, is_pointer, rank, shape)) in enumerate(zip(cores, parameters, strict=False)):
        kind = Kind.IN if i < len(signature.operands) else Kind.OUT
        if not is_pointer and (core or kind == Kind.OUT):
            role = "an operand" if kind == Kind.IN else "a result"
            raise refuse(f"parameter {i + 1} is {role} of shape {format_core(core)}, so it must be a pointer")
        if core and (rank not in (None, len(core)) or shape not in (None, tuple(core))):
            raise refuse(f"parameter {i + 1} is declared with {f'the shape {shape}' if shape else f'{rank} axes'}")
        params.append(Param(kind, dtype, len(core)))
        passed.append((_Way.POINTER if is_pointer else _Way.VALUE, i, 0))
    limits = {}
    for dim, size in zip(names, parameters[len(cores) :], strict=False):
        if size.is_pointer or size.dtype.kind not in "iu":
            raise refuse(f"parameter {len(passed) + 1} is the size {dim}, so it must be an integer")
        passed.append(next((_Way.SIZE, i, core.index(dim)) for i, core in enumerate(cores) if dim in core))
        limits[dim] = size
    if result is not None:
        params.append(Param(Kind.OUT, result, 0))

    def check_sizes(shapes: Sequence[tuple[Any, ...]], given: dict[str, Any]) -> dict[str, Any]:
        sizes: dict[Any, Any] = dict(zip(signature.keywords, signature.keyword_sizes(name, given), strict=True))
        for core, shape in zip(signature.operands, shapes, strict=True):
            sizes.update(zip(core, shape, strict=True))
        for dim, parameter in limits.items():
            if not jax.export.is_symbolic_dim(sizes[dim]) and sizes[dim] > np.iinfo(parameter.dtype).max:
                raise ValueError(f"{name} takes {dim} as {parameter.dtype}, which cannot hold {sizes[dim]}")
        return given

    unraisable.watch()
    kernel = _native.NativeKernel(name, str(signature), owner)
    kernel.add_function(address, triples(params), passed, result is not None)
    return Code(name, signature, [params], kernel, sizes=check_sizes, library=file_at(address))


def _elementwise(prototype: Prototype) -> str:
    if prototype.result is None or any(parameter.is_pointer for parameter in prototype.parameters):
        raise TypeError(
            f"{prototype.name} takes a pointer or returns nothing, so it needs a signature, such as "
            '"(n),()->(n)" for f(const double* x, double scale, double* y, int n)'
        )
    return ",".join(["()"] * len(prototype.parameters)) + "->()"

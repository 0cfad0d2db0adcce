"""Tells what kind of native function an object is."""

from typing import Any

from . import functions, prototypes, ufuncs
from .code import Code, needs_python


def read(fn: Any, signature: str | None, dtypes: list[str] | None = None) -> Code:
    """With `dtypes`, it has only the overload whose parameters have those."""
    code = _read(fn, signature, dtypes)
    if dtypes not in (None, [param.dtype.name for param in code.overloads[0]]):
        raise TypeError(f"it no longer takes and returns {dtypes}")
    return code


def _read(fn: Any, signature: str | None, dtypes: list[str] | None) -> Code:
    if ufuncs.is_ufunc(fn):
        return ufuncs.read(fn, signature, dtypes)
    if prototype := prototypes.read(fn):
        return functions.read(fn, prototype, signature)
    if not callable(fn):
        raise TypeError(f"native_op takes a ufunc or a C function, but got {type(fn).__name__}")
    reason = "it is not a ufunc, a numba cfunc, or a ctypes or cffi function"
    if type(fn).__module__.startswith("numba."):
        reason += ", which numba.vectorize, numba.guvectorize or numba.cfunc would make it"
    raise needs_python(getattr(fn, "__name__", type(fn).__name__), reason)

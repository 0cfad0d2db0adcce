"""The address and the C type of a ctypes or cffi function, or of a numba cfunc."""

import ctypes
import gc
import sys
from typing import Any, NamedTuple

import numpy as np

from .._base.errors import UnsupportedError
from .code import needs_python

_F_CONTIGUOUS = 2  # among an array's flags


class CType(NamedTuple):
    dtype: np.dtype
    is_pointer: bool
    rank: int | None = None  # if the declaration says
    shape: tuple[int, ...] | None = None


class Prototype(NamedTuple):
    name: str
    address: int
    parameters: list[CType]
    result: np.dtype | None


def read(fn: Any) -> Prototype | None:
    """None for any other object."""
    if isinstance(fn, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        return _from_ctypes(fn, getattr(fn, "__name__", "c_function"))
    if type(fn).__module__.startswith("numba.") and hasattr(fn, "ctypes"):
        return _from_ctypes(fn.ctypes, fn.__name__)
    backend = sys.modules.get("_cffi_backend")
    if backend is None:
        return None
    ffi, name = backend.FFI(), getattr(fn, "__name__", "<cdata>").replace("<cdata>", "c_function")
    if isinstance(getattr(fn, "__self__", None), backend.Lib):  # of a compiled module
        fn = ffi.addressof(fn.__self__, name)
    return _from_cffi(ffi, fn, name) if isinstance(fn, ffi.CData) and ffi.typeof(fn).kind == "function" else None


def _refuse(name: str, spelled: str) -> UnsupportedError:
    return UnsupportedError(
        f"native_op cannot call {name}, which has the type {spelled}. It passes real numbers, integers and typed "
        "pointers to those. For anything else, wrap the function in a C++ kernel"
    )


def _from_ctypes(fn: Any, name: str) -> Prototype:
    if fn._flags_ & ctypes._FUNCFLAG_PYTHONAPI:  # type: ignore[attr-defined]
        raise needs_python(name, "it is declared to use Python's C API")
    if _is_thunk(fn._objects):
        raise needs_python(name, "it is a ctypes callback")
    if getattr(fn, "errcheck", None) is not None:
        raise needs_python(name, "it has an errcheck")
    # A library's function reads as returning int until told otherwise, which would give wrong numbers for a double.
    # Only the references that the function holds show whether it has been told.
    has_restype = (
        hasattr(type(fn), "_argtypes_") or fn.restype is not ctypes.c_int or ctypes.c_int in gc.get_referents(fn)
    )
    if fn.argtypes is None or not has_restype:
        raise TypeError(
            f"{name} has no {'argtypes' if fn.argtypes is None else 'restype'}. Set both argtypes and restype, as in "
            f"{name}.argtypes, {name}.restype = [ctypes.c_double], ctypes.c_double"
        )

    def number(kind: Any) -> np.dtype:
        code = getattr(kind, "_type_", None)
        if not isinstance(code, str) or code not in "?bBhHiIlLqQfd":
            raise _refuse(name, getattr(kind, "__name__", repr(kind)))
        return np.dtype(np.dtype(code).name)

    def parameter(kind: Any) -> CType:
        if getattr(kind, "_dtype_", None) is not None:  # from numpy.ctypeslib.ndpointer
            _check_ndpointer(name, kind)
            return CType(np.dtype(kind._dtype_.name), True, kind._ndim_, kind._shape_)
        is_pointer = isinstance(kind, type) and issubclass(kind, ctypes._Pointer | ctypes.Array)
        return CType(number(kind._type_ if is_pointer else kind), is_pointer)

    address = ctypes.c_void_p.from_buffer(fn).value or 0
    return Prototype(name, address, list(map(parameter, fn.argtypes)), fn.restype and number(fn.restype))


def _check_ndpointer(name: str, kind: Any) -> None:
    is_column_major = (kind._flags_ or 0) & _F_CONTIGUOUS and kind._ndim_ not in (0, 1)
    if is_column_major or not kind._dtype_.isnative:
        raise UnsupportedError(
            f"{name} takes an array in Fortran's order or with swapped bytes, but native_op passes neither. Declare a "
            "plain pointer, and pass the transpose of each matrix"
        )


def _is_thunk(kept: Any) -> bool:
    return any(map(_is_thunk, kept.values())) if isinstance(kept, dict) else type(kept).__name__ == "CThunkObject"


def _from_cffi(ffi: Any, fn: Any, name: str) -> Prototype:
    kind = ffi.typeof(fn)
    if " calling " in repr(fn):
        raise needs_python(name, "it is a cffi callback")
    if kind.ellipsis:
        raise _refuse(name, kind.cname)

    def number(item: Any) -> np.dtype:
        if item.kind not in ("primitive", "enum") or item.cname.endswith(("long double", "omplex", "complex_t")):
            raise _refuse(name, item.cname)
        if item.cname == "_Bool":
            return np.dtype(bool)
        letter = "f" if item.cname in ("float", "double") else "i" if int(ffi.cast(item, -1)) < 0 else "u"
        return np.dtype(f"{letter}{ffi.sizeof(item)}")

    parameter = lambda item: CType(number(item.item), True) if item.kind == "pointer" else CType(number(item), False)
    result = None if kind.result.kind == "void" else number(kind.result)
    return Prototype(name, int(ffi.cast("uintptr_t", fn)), list(map(parameter, kind.args)), result)

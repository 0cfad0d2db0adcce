"""The dtypes that expressions may have, with their ranges and the dtypes that they are computed in."""

import functools

import ml_dtypes
import numpy as np


def _dtypes(names: str) -> frozenset[np.dtype]:
    return frozenset(np.dtype(getattr(ml_dtypes, name, name)) for name in names.split())


BOOL, INT32, INT64, FLOAT32 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.float32)
# The narrow types have eight bits or fewer, and C++ does not have them. See narrow.py.
NARROW_INTEGERS = _dtypes("int2 uint2 int4 uint4")
NARROW_FLOATS = _dtypes(
    "float4_e2m1fn float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
)
_ORDINARY_DTYPES = _dtypes(
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64 complex128"
)
DTYPES = _ORDINARY_DTYPES | NARROW_INTEGERS | NARROW_FLOATS
Bounds = tuple[int, int]  # the least and the greatest value, both inclusive


@functools.cache
def limits(dtype: np.dtype) -> Bounds | None:
    """Return the range of an integer dtype, or None for any other dtype."""
    return (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) if dtype.kind in "iu" else None


def fits_in(bounds: Bounds | None, dtype: np.dtype) -> bool:
    """Return whether there are bounds, and an integer dtype can hold every value between them."""
    ends = limits(dtype)
    return bounds is not None and ends is not None and ends[0] <= bounds[0] and bounds[1] <= ends[1]


def is_half(dtype: np.dtype) -> bool:
    """Return whether the dtype is float16 or bfloat16."""
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def is_narrow(dtype: np.dtype) -> bool:
    """Return whether the dtype is one of NARROW_INTEGERS and NARROW_FLOATS."""
    return dtype.itemsize == 1 and dtype.kind not in "iub"


def compute_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype in which arithmetic on this dtype is done. Each result is then rounded back."""
    if dtype.itemsize > 2 or dtype.kind in "iub":
        return dtype
    return INT32 if dtype in NARROW_INTEGERS else FLOAT32

"""The numbers of the element types, as in abi.h."""

from typing import Any

import ml_dtypes
import numpy as np

_TYPES: dict[int, Any] = {
    1: np.bool_,
    2: np.int8,
    3: np.int16,
    4: np.int32,
    5: np.int64,
    6: np.uint8,
    7: np.uint16,
    8: np.uint32,
    9: np.uint64,
    10: np.float16,
    11: np.float32,
    12: np.float64,
    15: np.complex64,
    16: ml_dtypes.bfloat16,
    18: np.complex128,
    19: ml_dtypes.float8_e5m2,
    20: ml_dtypes.float8_e4m3fn,
    23: ml_dtypes.float8_e4m3b11fnuz,
    24: ml_dtypes.float8_e5m2fnuz,
    25: ml_dtypes.float8_e4m3fnuz,
    28: ml_dtypes.float8_e4m3,
    29: ml_dtypes.float8_e3m4,
    33: ml_dtypes.float8_e8m0fnu,
}

DTYPES: dict[int, np.dtype] = {number: np.dtype(scalar) for number, scalar in _TYPES.items()}
NUMBERS: dict[np.dtype, int] = {dtype: number for number, dtype in DTYPES.items()}


def carrier(dtype: np.dtype) -> np.dtype:
    """A number of under eight bits is in the low bits of a byte."""
    return dtype if dtype in NUMBERS else np.dtype(np.uint8)

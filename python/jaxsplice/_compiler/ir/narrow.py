"""Floats and integers of up to eight bits. Each is kept in the low bits of a byte, as ml_dtypes does."""

import math

import ml_dtypes
import numpy as np

from .expr import FLOAT32, INT32, NARROW_INTEGERS
from .terms import Term, call, where

_FLOAT32_BIAS, _FLOAT32_FRACTION = 127, 23


class _Format:
    """Of a float. Codes are without the sign, unless their name says otherwise."""

    def __init__(self, dtype: np.dtype) -> None:
        info = ml_dtypes.finfo(dtype)
        code = lambda value: int(np.float32(value).astype(dtype).view(np.uint8))
        self.fraction, self.bias, self.sign = info.nmant, 1 - info.minexp, 1 << (info.bits - 1)
        self.largest, self.overflow, self.whole_nan = code(info.max), code(math.inf), code(math.nan)
        self.has_infinity = bool(np.isinf(np.float32(math.inf).astype(dtype).astype(np.float32)))
        self.has_negative_zero = code(-0.0) != 0
        self.dropped = _FLOAT32_FRACTION - self.fraction
        self.smallest = 2.0 ** (1 - self.bias - self.fraction)


def decode(byte: Term, dtype: np.dtype) -> Term:
    """To an int32 or a float32."""
    bits = byte.to(INT32)
    if dtype in NARROW_INTEGERS:
        least, mask = int(ml_dtypes.iinfo(dtype).min), (1 << ml_dtypes.iinfo(dtype).bits) - 1
        return ((bits - least) & mask) + least
    kind = _Format(dtype)
    code = bits & (kind.sign - 1)
    normal = ((code << kind.dropped) + ((_FLOAT32_BIAS - kind.bias) << _FLOAT32_FRACTION)).bits_as(FLOAT32)
    size = where(code < (1 << kind.fraction), code.to(FLOAT32) * kind.smallest, normal)
    size = where(code > kind.largest, math.nan, size)
    if kind.has_infinity:
        size = where(code.equals(kind.overflow), math.inf, size)
    if not kind.has_negative_zero:
        size = where(bits.equals(kind.sign), math.nan, size)
    return where((bits & kind.sign).differs(0), -size, size)


def encode(value: Term, dtype: np.dtype) -> Term:
    """From what `decode` gives. A float is rounded to the nearest, and an integer wraps."""
    if dtype in NARROW_INTEGERS:
        return (value & ((1 << int(ml_dtypes.iinfo(dtype).bits)) - 1)).to(np.uint8)
    kind, size = _Format(dtype), abs(value)
    bits = size.bits_as(INT32)
    rounded = (bits + ((bits >> kind.dropped) & 1) + (2 ** (kind.dropped - 1) - 1)) >> kind.dropped
    normal = rounded - ((_FLOAT32_BIAS - kind.bias) << kind.fraction)
    code = where(size < 2.0 ** (1 - kind.bias), call("round_to_even", size / kind.smallest).to(INT32), normal)
    code = where(code > kind.largest, kind.overflow, code)
    is_signed = value.bits_as(INT32) < 0
    if not kind.has_negative_zero:
        is_signed &= code.differs(0)
    return where(value.differs(value), kind.whole_nan, where(is_signed, code | kind.sign, code)).to(np.uint8)

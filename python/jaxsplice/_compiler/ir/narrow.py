"""Converts the narrow types, which are the floats and integers of up to eight bits that C++ does not have.

A narrow value is kept in the low bits of a byte, as ml_dtypes does. It is decoded to 32 bits for each operation, and
the result is encoded again.
"""

import math

import ml_dtypes
import numpy as np

from .dtypes import FLOAT32, INT32, NARROW_INTEGERS
from .terms import Term, call, where

_FLOAT32_BIAS, _FLOAT32_FRACTION = 127, 23


class _Format:
    """The layout of a narrow float. A *code* is a value's bits as an integer, without the sign bit."""

    def __init__(self, dtype: np.dtype) -> None:
        info = ml_dtypes.finfo(dtype)
        bits_of = lambda value: int(np.float32(value).astype(dtype).view(np.uint8))
        self.fraction_bits = info.nmant
        self.dropped_bits = _FLOAT32_FRACTION - self.fraction_bits  # of a float32's fraction
        self.bias = 1 - info.minexp
        self.sign_bit = 1 << (info.bits - 1)
        self.largest_code = bits_of(info.max)
        self.overflow_code = bits_of(math.inf)  # of infinity, or of what the format has in its place
        self.nan_bits = bits_of(math.nan)  # with the sign bit, which is all that some formats set
        self.has_infinity = bool(np.isinf(np.float32(math.inf).astype(dtype).astype(np.float32)))
        self.has_negative_zero = bits_of(-0.0) != 0
        self.smallest_subnormal = 2.0 ** (1 - self.bias - self.fraction_bits)


def decode(byte: Term, dtype: np.dtype) -> Term:
    """Return the value of a byte that holds this narrow dtype, as an int32 or a float32."""
    bits = byte.to(INT32)
    if dtype in NARROW_INTEGERS:
        info = ml_dtypes.iinfo(dtype)
        least = int(info.min)
        return ((bits - least) & ((1 << info.bits) - 1)) + least  # This extends the sign, if the dtype has one.
    form = _Format(dtype)
    code = bits & (form.sign_bit - 1)
    normal = ((code << form.dropped_bits) + ((_FLOAT32_BIAS - form.bias) << _FLOAT32_FRACTION)).bits_as(FLOAT32)
    magnitude = where(code < (1 << form.fraction_bits), code.to(FLOAT32) * form.smallest_subnormal, normal)
    magnitude = where(code > form.largest_code, math.nan, magnitude)
    if form.has_infinity:
        magnitude = where(code.equals(form.overflow_code), math.inf, magnitude)
    if not form.has_negative_zero:  # Such a format uses the bits of -0 for its NaN.
        magnitude = where(bits.equals(form.sign_bit), math.nan, magnitude)
    return where((bits & form.sign_bit).differs(0), -magnitude, magnitude)


def encode(value: Term, dtype: np.dtype) -> Term:
    """Return the byte that holds an int32 or a float32 in this narrow dtype.

    A float is rounded to the nearest, with ties to even, and an integer wraps.
    """
    if dtype in NARROW_INTEGERS:
        return (value & ((1 << int(ml_dtypes.iinfo(dtype).bits)) - 1)).to(np.uint8)
    form = _Format(dtype)
    magnitude = abs(value)
    bits = magnitude.bits_as(INT32)
    # Adding just under half of the last place, and the last bit that is kept, sends a tie to the even neighbour.
    last_kept_bit = (bits >> form.dropped_bits) & 1
    rounded = (bits + last_kept_bit + (2 ** (form.dropped_bits - 1) - 1)) >> form.dropped_bits
    normal = rounded - ((_FLOAT32_BIAS - form.bias) << form.fraction_bits)
    subnormal = call("round_to_even", magnitude / form.smallest_subnormal).to(INT32)
    code = where(magnitude < 2.0 ** (1 - form.bias), subnormal, normal)
    code = where(code > form.largest_code, form.overflow_code, code)
    is_negative = value.bits_as(INT32) < 0
    if not form.has_negative_zero:
        is_negative &= code.differs(0)
    return where(value.differs(value), form.nan_bits, where(is_negative, code | form.sign_bit, code)).to(np.uint8)

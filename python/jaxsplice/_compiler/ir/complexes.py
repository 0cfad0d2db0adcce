"""Writes functions of complex numbers in terms of their real and imaginary parts, for passes/plain_types.py.

These are the functions that XLA computes in one step, and each has XLA's result at zeros, infinities and branch cuts.
For the other functions XLA has formulas in StableHLO, which the lowering reads.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .terms import Term, call, where

Pair = tuple[Term, Term]  # the real part and the imaginary part


def _copysign(x: Term, source: Term) -> Term:
    is_negative = source.bits_as(f"i{source.x.dtype.itemsize}") < 0
    return where(is_negative, -abs(x), abs(x))


def _constant(like: Pair, real: float) -> Pair:
    return like[0].like(real), like[0].like(0)


def _where(condition: Term, chosen: Pair, other: Pair) -> Pair:
    return where(condition, chosen[0], other[0]), where(condition, chosen[1], other[1])


def _times_i(z: Pair) -> Pair:
    return -z[1], z[0]


def _over_i(z: Pair) -> Pair:
    return z[1], -z[0]


def _size_and_squared_ratio(z: Pair) -> tuple[Term, Term]:
    """Return the larger magnitude of the two parts, and the square of the smaller magnitude's ratio to it.

    Formulas in these terms do not overflow where the sum of the parts' squares would.
    """
    large, small = call("max", abs(z[0]), abs(z[1])), call("min", abs(z[0]), abs(z[1]))
    ratio = where(large.equals(small), large.like(1), small / large)
    return large, ratio * ratio


def magnitude(z: Pair) -> Term:
    large, square = _size_and_squared_ratio(z)
    return large * call("sqrt", 1 + square)


def _add(z: Pair, w: Pair) -> Pair:
    return z[0] + w[0], z[1] + w[1]


def _mul(z: Pair, w: Pair) -> Pair:
    return z[0] * w[0] - z[1] * w[1], z[0] * w[1] + z[1] * w[0]


def _is_infinite(z: Pair) -> Term:
    return abs(z[0]).equals(math.inf) | abs(z[1]).equals(math.inf)


def _is_finite(z: Pair) -> Term:
    return (abs(z[0]) < math.inf) & (abs(z[1]) < math.inf)


def _is_zero(z: Pair) -> Term:
    return z[0].equals(0) & z[1].equals(0)


def _direction(z: Pair) -> Pair:
    """Return ±1 for each part that is infinite, and ±0 for any other."""
    real, imaginary = (_copysign(abs(x).equals(math.inf).to(x.x.dtype), x) for x in z)
    return real, imaginary


def _div(z: Pair, w: Pair) -> Pair:
    """Divide by Smith's method. Where that gives two NaNs, the limits of C99's annex G take their place."""
    # The parts are swapped where needed, so that the ratio is at most 1 in magnitude.
    is_steep = abs(w[0]) < abs(w[1])
    a, b = _where(is_steep, z[::-1], z)
    c, d = _where(is_steep, w[::-1], w)
    ratio = d / c
    denominator = c + d * ratio
    real = (a + b * ratio) / denominator
    imaginary = where(is_steep, a * ratio - b, b - a * ratio) / denominator
    return _where(real.differs(real) & imaginary.differs(imaginary), _limit_of_div(z, w), (real, imaginary))


def _limit_of_div(z: Pair, w: Pair) -> Pair:
    """Return `z / w` where `w` is zero or just one of the two is infinite. Anywhere else, the result is NaN."""
    is_huge = _is_infinite(z) & _is_finite(w)
    is_tiny = _is_finite(z) & _is_infinite(w)
    a, b = _where(is_huge, _direction(z), z)
    c, d = _where(is_huge, w, _direction(w))
    scale = where(is_huge, math.inf, where(is_tiny, a.like(0), math.nan))
    infinity = _copysign(a.like(math.inf), w[0])
    return _where(_is_zero(w), (infinity * z[0], infinity * z[1]), (scale * (a * c + b * d), scale * (b * c - a * d)))


def _polar(size: Term, angle: Term) -> Pair:
    """Return the number with this magnitude and angle. An angle of zero gives a real number, even at infinity."""
    return size * call("cos", angle), where(angle.equals(0), angle, size * call("sin", angle))


def _exp(z: Pair) -> Pair:
    """Return `e**z`, with C99's limits. Unlike XLA's formula, it takes only one real exponential.

    A part of the result may be finite although the magnitude overflows. The magnitude is then applied in two halves.
    """
    x, y = z
    overflows = x > np.nextafter(np.log(np.finfo(x.x.dtype).max), x.x.dtype.type(0))
    size = call("exp", where(overflows, x * 0.5, x))
    rest = where(overflows, size, 1)
    # An infinite x with an undefined angle gives 0, or infinity plus NaN times i.
    has_no_angle = abs(x).equals(math.inf) & ~(abs(y) < math.inf)
    real = where(has_no_angle, size, size * call("cos", y) * rest)
    return real, where(y.equals(0) | (has_no_angle & ~overflows), y.like(0), size * call("sin", y) * rest)


def _exp2(z: Pair) -> Pair:
    """Return `2**z`, with C99's limits where the real part is infinite and the angle is undefined."""
    size = call("exp2", z[0])
    limit = size, where(size.equals(0), size, math.nan)
    is_at_limit = abs(z[0]).equals(math.inf) & ~(abs(z[1]) < math.inf)
    return _where(is_at_limit, limit, _polar(size, z[1] * math.log(2)))


def _zero_where_zero(source: Term, x: Term) -> Term:
    """Return `x`, or +0 where `source` is a zero of either sign."""
    return where(source.equals(0), source.like(0), x)


def _expm1(z: Pair) -> Pair:
    # cos(y) - 1 is written as -2 sin²(y / 2), which does not cancel near zero.
    half_sine = call("sin", z[1] * 0.5)
    real = call("expm1", z[0]) * call("cos", z[1]) - 2 * half_sine * half_sine
    return _zero_where_zero(real, real), _zero_where_zero(z[1], call("exp", z[0]) * call("sin", z[1]))


def _angle(z: Pair) -> Term:
    return call("atan2", z[1], z[0])


def _rsqrt(z: Pair) -> Pair:
    large, square = _size_and_squared_ratio(z)
    angle = _angle(z) * -0.5
    size = 1 / (call("sqrt", large) * call("sqrt", call("sqrt", 1 + square)))
    result = size * call("cos", angle), size * call("sin", angle)
    zero = size.like(0)
    zeros = where(z[0].equals(-math.inf), -zero, zero), _copysign(zero, -z[1])
    result = _where(_is_infinite(z), zeros, result)
    return _where(_is_zero(z), (size.like(math.inf), size.like(math.nan)), result)


def _pow(z: Pair, w: Pair) -> Pair:
    size, angle = magnitude(z), _angle(z)
    new_size = call("pow", size, w[0]) * call("exp", -w[1] * angle)
    new_angle = w[0] * angle + w[1] * call("log", size)
    result = new_size * call("cos", new_angle), new_size * call("sin", new_angle)
    # The formula can give NaNs for powers of infinity, of zero and of one, and for the exponent zero.
    is_real_power = w[1].equals(0)
    is_of_infinity = z[0].equals(math.inf) & z[1].equals(0) & is_real_power
    vanishes = (is_of_infinity & (w[0] < 0)) | (_is_zero(z) & is_real_power & (w[0] > 0))
    result = _where(is_of_infinity & (w[0] > 0), _constant(z, math.inf), result)
    result = _where(vanishes, _constant(z, 0), result)
    return _where(_is_zero(w) | (z[0].equals(1) & z[1].equals(0)), _constant(z, 1), result)


def _tanh(z: Pair) -> Pair:
    tanh, tan, sech = call("tanh", z[0]), call("tan", z[1]), 1 / call("cosh", z[0])
    denominator = 1 + (tanh * tan) * (tanh * tan)
    is_saturated = abs(z[0]).equals(math.inf)
    real = where(is_saturated, tanh, tanh * (1 + tan * tan) / denominator)
    imaginary = tan * sech * sech / denominator
    return real, _zero_where_zero(z[1], where(is_saturated & imaginary.differs(imaginary), 0, imaginary))


def _atan2(y: Pair, x: Pair) -> Pair:
    """Return -i log((x + iy) / sqrt(x² + y²)). The sign of a zero decides the root's side of the branch cut."""
    i = x[0].like(0), x[0].like(1)
    square = _add(_mul(x, x), _mul(y, y))
    root = _polar(call("sqrt", magnitude(square)), _angle(square) * 0.5)
    unit = _div(_add(x, _mul(i, y)), root)
    return _mul((i[0], -i[1]), (call("log", magnitude(unit)), _angle(unit)))


def _sign(z: Pair) -> Pair:
    size = magnitude(z)
    return _where(size.equals(0), z, (z[0] / size, z[1] / size))


def _is_before(z: Pair, w: Pair, op: str = "lt") -> Term:
    """Compare by the real parts, and then, if those are equal, by applying `op` to the imaginary parts."""
    return where(z[0].equals(w[0]), call(op, z[1], w[1]), z[0] < w[0])


# Each function takes pairs. It returns a pair, or a Term if its result is not complex.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "real": lambda z: z[0],
    "imag": lambda z: z[1],
    "abs": magnitude,
    "eq": lambda z, w: z[0].equals(w[0]) & z[1].equals(w[1]),
    "ne": lambda z, w: z[0].differs(w[0]) | z[1].differs(w[1]),
    "lt": _is_before,
    "le": lambda z, w: _is_before(z, w, "le"),
    "max": lambda z, w: _where(_is_before(w, z), z, w),
    "min": lambda z, w: _where(_is_before(z, w), z, w),
    "conj": lambda z: (z[0], -z[1]),
    "neg": lambda z: (-z[0], -z[1]),
    "sign": _sign,
    "add": _add,
    "sub": lambda z, w: (z[0] - w[0], z[1] - w[1]),
    "mul": _mul,
    "div": _div,
    "rsqrt": _rsqrt,
    "pow": _pow,
    "atan2": _atan2,
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "log2": lambda z: (call("log2", magnitude(z)), _angle(z) / math.log(2)),
    "tanh": _tanh,
    "tan": lambda z: _over_i(_tanh(_times_i(z))),
}


def part_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"f{dtype.itemsize // 2}")

"""The functions of complex numbers, in their real and imaginary parts.

They avoid needless overflow, and take the side of a branch cut from the sign of a zero, as C99's do.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .terms import Term, call, where

Pair = tuple[Term, Term]


def _with_sign(x: Term, source: Term) -> Term:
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


def _scaled(z: Pair) -> tuple[Term, Term]:
    """The larger part's size, and the square of the smaller's ratio to it."""
    large, small = call("max", abs(z[0]), abs(z[1])), call("min", abs(z[0]), abs(z[1]))
    ratio = where(large.equals(small), large.like(1), small / large)
    return large, ratio * ratio


def magnitude(z: Pair) -> Term:
    large, square = _scaled(z)
    return where(abs(z[0]).equals(math.inf) | abs(z[1]).equals(math.inf), math.inf, large * call("sqrt", 1 + square))


def _add(z: Pair, w: Pair) -> Pair:
    return z[0] + w[0], z[1] + w[1]


def _mul(z: Pair, w: Pair) -> Pair:
    return z[0] * w[0] - z[1] * w[1], z[0] * w[1] + z[1] * w[0]


def _div(z: Pair, w: Pair) -> Pair:
    """Smith's method."""
    is_flat = abs(w[0]) >= abs(w[1])
    (a, b), (c, d) = _where(is_flat, z, _over_i(z)), _where(is_flat, w, _over_i(w))
    ratio = d / c
    size = c + d * ratio
    by_zero = z[0] / w[0], z[1] / w[0]
    return _where(c.equals(0), by_zero, ((a + b * ratio) / size, (b - a * ratio) / size))


def _polar(size: Term, angle: Term) -> Pair:
    return size * call("cos", angle), where(angle.equals(0), angle, size * call("sin", angle))


def _exp(z: Pair) -> Pair:
    return _polar(call("exp", z[0]), z[1])


def _expm1(z: Pair) -> Pair:
    half = call("sin", z[1] * 0.5)
    return call("expm1", z[0]) * call("cos", z[1]) - 2 * half * half, _exp(z)[1]


def _log(z: Pair) -> Pair:
    large, square = _scaled(z)
    return call("log", large) + 0.5 * call("log1p", square), call("atan2", z[1], z[0])


def _log1p(z: Pair) -> Pair:
    real, angle = _log((z[0] + 1, z[1]))
    near = 0.5 * call("log1p", z[0] * (z[0] + 2) + z[1] * z[1])
    return where((abs(z[0]) < 0.5) & (abs(z[1]) < 0.5), near, real), angle


def _sqrt(z: Pair) -> Pair:
    large = call("sqrt", abs(z[0]) * 0.5 + magnitude(z) * 0.5)
    small = where(large.equals(0) | large.equals(math.inf), large.like(0), abs(z[1]) / large * 0.5)
    real, imaginary = _where(z[0] < 0, (small, large), (large, small))
    is_infinite = abs(z[1]).equals(math.inf)
    return where(is_infinite, math.inf, real), where(is_infinite, z[1], _with_sign(imaginary, z[1]))


def _pow(z: Pair, w: Pair) -> Pair:
    is_zero, is_flat = z[0].equals(0) & z[1].equals(0), w[1].equals(0)
    result = _where(is_zero & (w[0] > 0) & is_flat, _constant(z, 0), _exp(_mul(w, _log(z))))
    return _where(w[0].equals(0) & is_flat, _constant(z, 1), result)


def _product(x: Term, y: Term) -> Term:
    """Zero if `y` is, even where `x` has overflowed."""
    return where(y.equals(0), y, x * y)


def _sinh(z: Pair) -> Pair:
    return call("sinh", z[0]) * call("cos", z[1]), _product(call("cosh", z[0]), call("sin", z[1]))


def _cosh(z: Pair) -> Pair:
    return call("cosh", z[0]) * call("cos", z[1]), _product(call("sinh", z[0]), call("sin", z[1]))


def _tanh(z: Pair) -> Pair:
    t, u, secant = call("tanh", z[0]), call("tan", z[1]), 1 / call("cosh", z[0])
    size = 1 + (t * u) * (t * u)
    return t * (1 + u * u) / size, u * secant * secant / size


def _roots_beside_one(z: Pair) -> tuple[Pair, Pair]:
    """Kahan's formulas for the inverse functions start from the roots of 1 - z and 1 + z."""
    return _sqrt((1 - z[0], -z[1])), _sqrt((1 + z[0], z[1]))


def _asin(z: Pair) -> Pair:
    (a, b), (c, d) = _roots_beside_one(z)
    return call("atan2", z[0], a * c - b * d), call("asinh", a * d - b * c)


def _acos(z: Pair) -> Pair:
    (a, b), (c, d) = _roots_beside_one(z)
    return 2 * call("atan2", a, c), call("asinh", b * c - a * d)


def _acosh(z: Pair) -> Pair:
    (a, b), (c, d) = _sqrt((z[0] - 1, z[1])), _sqrt((z[0] + 1, z[1]))
    return call("asinh", a * c + b * d), 2 * call("atan2", b, c)


def _atanh(z: Pair) -> Pair:
    x, y = abs(z[0]), z[1]
    real = 0.25 * call("log1p", 4 * x / ((1 - x) * (1 - x) + y * y))
    return _with_sign(real, z[0]), 0.5 * call("atan2", 2 * y, (1 - x) * (1 + x) - y * y)


def _atan2(y: Pair, x: Pair) -> Pair:
    return _over_i(_log(_div(_add(x, _times_i(y)), _sqrt(_add(_mul(x, x), _mul(y, y))))))


def _sign(z: Pair) -> Pair:
    size = magnitude(z)
    return _where(size.equals(0), _constant(z, 0), (z[0] / size, z[1] / size))


def _is_before(z: Pair, w: Pair, op: str = "lt") -> Term:
    return where(z[0].equals(w[0]), call(op, z[1], w[1]), z[0] < w[0])


def _rotated(function: Callable[[Pair], Pair]) -> Callable[[Pair], Pair]:
    """The circular function from the hyperbolic one, or the reverse."""
    return lambda z: _over_i(function(_times_i(z)))


# Each takes pairs, and returns a pair, or a Term if the result is not complex.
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
    "sqrt": _sqrt,
    "pow": _pow,
    "exp": _exp,
    "exp2": lambda z: _polar(call("exp2", z[0]), z[1] * math.log(2)),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda z: tuple(part / math.log(2) for part in _log(z)),
    "log1p": _log1p,
    "logistic": lambda z: _div(_constant(z, 1), _add(_constant(z, 1), _exp((-z[0], -z[1])))),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _rotated(_sinh),
    "cos": lambda z: _cosh(_times_i(z)),
    "tan": _rotated(_tanh),
    "asin": _asin,
    "acos": _acos,
    "atan": _rotated(_atanh),
    "asinh": _rotated(_asin),
    "acosh": _acosh,
    "atanh": _atanh,
    "atan2": _atan2,
}


def part_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"f{dtype.itemsize // 2}")

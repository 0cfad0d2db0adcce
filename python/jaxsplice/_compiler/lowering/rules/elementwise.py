"""The rules for operations on single elements.

Each has a formula, which is a function from the operands' elements to an expression. Its rule composes the formula with
the operands, which are lazy arrays, and emits no statement. So all of `jnp.tanh(x) * y + 1` becomes one expression, in
whichever statement uses the result.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .... import _compat
from ... import tuning
from ...ir import BOOL, INT32, Expr, Point, apply, complexes, expr
from ...ir.dtypes import NARROW_FLOATS, NARROW_INTEGERS, compute_dtype, is_narrow
from ...ir.expr import const
from ..builder import Builder
from ..expansion import defined_as, formula_of_xla, inlined
from ..registry import InXla, Plan, Refusal, Setting, planner, rule
from ..values import LazyArray, derive, elementwise
from .shortcuts import as_cast_of, shortcut

_ARITHMETIC, _VECTOR, _SCALAR = "Arithmetic, logic and casts", "Vectorised math", "Math of one element at a time"
# These work on the bits of a number, which the IR cannot do for complex numbers, or for types such as float8.
_NEED_PLAIN_BITS = "shift_right_logical population_count clz mulhi nextafter eq_to lt_to le_to reduce_precision"
# The IR has no such operations, so they are always replaced by XLA's formulas.
_ONLY_XLA_FORMULA = ("polygamma", "zeta")
_COSTS = {_ARITHMETIC: 1, _VECTOR: tuning.VECTOR_MATH_COST, _SCALAR: tuning.SCALAR_MATH_COST}


def _define(name: str, group: str, formula: Callable[..., Expr], *parameters: str) -> None:
    """Register the rule for a primitive. Its formula takes these `parameters` of the equation by keyword."""

    def plan(setting: Setting, eqn: Any) -> Plan | None:
        dtype = _compat.physical(eqn.invars[0].aval).dtype
        if name in _NEED_PLAIN_BITS.split() and (is_narrow(dtype) or dtype.kind == "c"):
            raise Refusal(f"{name} of {dtype}")
        if _follows_xla(name, group, dtype):
            if jaxpr := formula_of_xla(setting, eqn):
                return inlined(jaxpr)
            if name in _ONLY_XLA_FORMULA or (dtype.kind == "c" and name not in complexes.FUNCTIONS):
                raise Refusal(f"{name} of {dtype}")
        return None

    @rule(name, group, plan=plan, in_xla=InXla.OTHER if group == _SCALAR else InXla.FUSED, fuses=True)
    def lower(b: Builder, eqn: Any, *operands: LazyArray) -> LazyArray:
        result = eqn.outvars[0].aval
        if all(x.dtype == result.dtype for x in operands) and (simpler := shortcut(b, name, operands, result.shape)):
            return simpler
        if name == "convert_element_type" and operands[0].dtype == result.dtype:  # Only the weak type changes.
            return as_cast_of(operands[0], operands[0])
        if name == "select_n" and all(x is operands[1] for x in operands[2:]):
            return operands[1]
        options = {key: eqn.params[key] for key in parameters}
        if eqn.params.get("out_dtype") is not None:
            operands = tuple(x.astype(result.dtype) for x in operands)
        # An operand that is broadcast would otherwise be computed again for each element of the result.
        inputs = [x if x.size == result.size else b.store_if_costly(x) for x in operands]
        cost = tuning.DIVISION_COST if name in ("div", "rem") else _COSTS[group]
        if any(x.dtype == np.float16 for x in operands):
            cost += tuning.VECTOR_MATH_COST  # for decoding the operand
        computed = elementwise(functools.partial(formula, **options), inputs, result.dtype, cost)
        return as_cast_of(operands[0], computed) if name == "convert_element_type" else computed


def _follows_xla(name: str, group: str, dtype: np.dtype) -> bool:
    """Return whether to use XLA's own formula for an operation, if XLA computes it as several simpler ones.

    For complex numbers the formula decides the side of each branch cut. In narrow floats each of its operations rounds
    visibly.
    """
    if name == "exp" and dtype.kind == "c" and _compat.COMPLEX_EXP_HAS_LIMITS:  # Ours is the same, with less work.
        return False
    is_composite = group != _ARITHMETIC or name in ("abs", "square", "one_minus_square")
    return name in _ONLY_XLA_FORMULA or (is_composite and (dtype.kind == "c" or dtype in NARROW_FLOATS))


def where(condition: LazyArray, if_true: LazyArray, if_false: LazyArray, dtype: np.dtype) -> LazyArray:
    return elementwise(functools.partial(apply, "select"), [condition, if_true, if_false], dtype)


def _number(value: float, like: Expr) -> Expr:
    return const(value, like.dtype)


def _integer_pow(x: Expr, y: int) -> Expr:
    if y < 0:
        return apply("div", _number(1, x), _integer_pow(x, -y))
    if y <= 1:
        return x if y else _number(1, x)
    square = _integer_pow(apply("mul", x, x), y // 2)
    return apply("mul", square, x) if y % 2 else square


def _divide(x: Expr, y: Expr) -> Expr:
    """Return `x / y`. Like XLA, it multiplies by the reciprocal if `y` is a constant, which may round differently."""
    if y.op == "const" and x.op != "const":
        if y.dtype.kind == "c" and np.isfinite(y.value) and y.value != 0:
            return apply("mul", x, const(1 / complex(y.value), y.dtype))
        if y.dtype in (np.float32, np.float64) and (reciprocal := apply("div", _number(1, y), y)).op == "const":
            return apply("mul", x, reciprocal)
    return apply("div", x, y)


def _clamp(low: Expr, x: Expr, high: Expr) -> Expr:
    if x.dtype.kind == "c":  # XLA compares only the real parts then
        is_in_order = lambda z, w: apply("le", apply("real", z), apply("real", w))
        raised = apply("select", is_in_order(x, low), low, x)
        return apply("select", is_in_order(raised, high), raised, high)
    return apply("min", apply("max", x, low), high)


def _is_finite(x: Expr) -> Expr:
    wide = expr.convert(x, compute_dtype(x.dtype))  # its own type may have no infinity
    return apply("lt", apply("abs", wide), _number(np.inf, wide))


def _shift_right_arithmetic(x: Expr, count: Expr) -> Expr:
    if x.dtype not in NARROW_INTEGERS:
        return apply("shift_right_arithmetic", x, count)
    wide, wide_count = expr.convert(x, INT32), expr.convert(count, INT32)
    # The top bit is extended as a sign, even if the type is unsigned.
    spare_bits = _number(32 - jnp.iinfo(x.dtype).bits, wide)
    signed = apply("shift_right_arithmetic", apply("shift_left", wide, spare_bits), spare_bits)
    return expr.convert(apply("shift_right_arithmetic", signed, wide_count), x.dtype)


def _rsqrt(x: Expr) -> Expr:
    return apply("rsqrt", x) if x.dtype.kind == "c" else apply("div", _number(1, x), apply("sqrt", x))


def _digamma(x: Expr) -> Expr:
    if _compat.DIGAMMA_OF_ZERO_IS_INFINITE:
        return apply("digamma", x)
    return apply("select", apply("eq", x, _number(0, x)), _number(np.nan, x), apply("digamma", x))


def _pow(x: Expr, y: Expr) -> Expr:
    return apply("pow", x, expr.convert(y, x.dtype))


def _select_n(which: Expr, *cases: Expr) -> Expr:
    if which.dtype == BOOL:
        return apply("select", which, cases[-1], cases[0])
    result = cases[-1]
    for k in reversed(range(len(cases) - 1)):
        result = apply("select", apply("le", which, _number(k, which)), cases[k], result)
    return result


def _total_order(x: Expr) -> Expr:
    """Return an integer that sorts as `x` does in the total order of floats: -NaN, -inf, ..., -0, +0, ..., inf, NaN."""
    if x.dtype.kind in "iub":
        return x
    bits = expr.bit_cast(x, np.dtype(f"i{x.dtype.itemsize}"))
    flipped = apply("bit_xor", bits, _number(np.iinfo(bits.dtype).max, bits))
    return apply("select", apply("lt", bits, _number(0, bits)), flipped, bits)


def _reduce_precision(x: Expr, exponent_bits: int, mantissa_bits: int) -> Expr:
    """Return `x` rounded to a float format with fewer bits, but in its own type. A NaN is kept as it is."""
    info = jnp.finfo(x.dtype)
    bits = expr.bit_cast(x, np.dtype(f"u{x.dtype.itemsize}"))
    word = lambda value: const(np.uint64(value % 2**info.bits), bits.dtype)
    if (dropped := info.nmant - mantissa_bits) > 0:
        # Adding just under half a unit, and one more if the last kept bit is odd, rounds ties to even.
        odd = apply("bit_and", apply("shift_right_logical", bits, word(dropped)), word(1))
        raised = apply("add", apply("add", bits, word(2 ** (dropped - 1) - 1)), odd)
        bits = apply("bit_and", raised, word(-(2**dropped)))
    if exponent_bits < info.nexp:
        # What is too large for the new exponent becomes an infinity, and what is too small becomes a zero.
        exponent_mask = (2**info.nexp - 1) << info.nmant
        old_bias, new_bias = 2 ** (info.nexp - 1) - 1, 2 ** (exponent_bits - 1) - 1
        sign = apply("bit_and", bits, word(2 ** (info.bits - 1)))
        exponent = apply("bit_and", bits, word(exponent_mask))
        overflows = apply("lt", word((old_bias + new_bias) << info.nmant), exponent)
        bits = apply("select", overflows, apply("bit_or", sign, word(exponent_mask)), bits)
        underflows = apply("le", exponent, word((old_bias - new_bias) << info.nmant))
        bits = apply("select", underflows, sign, bits)
    return apply("select", apply("ne", x, x), x, expr.bit_cast(bits, x.dtype))


def _round(x: Expr, rounding_method: lax.RoundingMethod) -> Expr:
    return apply("round_away" if rounding_method == lax.RoundingMethod.AWAY_FROM_ZERO else "round_to_even", x)


def _one_minus_square(x: Expr) -> Expr:
    return apply("mul", apply("sub", _number(1, x), x), apply("add", _number(1, x), x))


def _exp2m1(x: Expr) -> Expr:
    is_small = apply("lt", apply("abs", x), _number(1, x))  # then `exp2(x) - 1` would lose digits
    by_expm1 = apply("expm1", apply("mul", x, _number(math.log(2), x)))
    return apply("select", is_small, by_expm1, apply("sub", apply("exp2", x), _number(1, x)))


def _widened(formula: Callable[..., Expr]) -> Callable[..., Expr]:
    """Return a formula that computes small floats in float32, so that the result is rounded to their type once."""

    def in_float32(*xs: Expr) -> Expr:
        wide = (expr.convert(x, compute_dtype(x.dtype)) for x in xs)
        return expr.convert(formula(*wide), xs[0].dtype)

    return in_float32


def _divided(op: str, divisor: float) -> Callable[..., Expr]:
    """Return the formula `op(...) / divisor`."""
    return _widened(lambda *xs: apply("div", apply(op, *xs), _number(divisor, xs[0])))


# The formula of each of these primitives is the IR's operation of the same name.
_SAME_NAME = {
    _ARITHMETIC: "add sub mul rem neg abs sign max min eq ne lt le floor ceil shift_left shift_right_logical "
    "population_count clz mulhi nextafter complex real imag",
    _VECTOR: "exp exp2 expm1 log log1p log2 tanh logistic erf erfc sqrt cbrt sin cos tan asin acos atan atan2 "
    "sinh cosh asinh acosh atanh erf_inv polygamma zeta",
    _SCALAR: "fma bessel_i1e sinpi cospi",
}
_FORMULAS: dict[str, dict[str, Any]] = {
    _ARITHMETIC: {
        "and": functools.partial(apply, "bit_and"),
        "or": functools.partial(apply, "bit_or"),
        "xor": functools.partial(apply, "bit_xor"),
        "not": functools.partial(apply, "bit_not"),
        "div": _divide,
        "shift_right_arithmetic": _shift_right_arithmetic,
        "add_any": functools.partial(apply, "add"),
        "gt": lambda x, y: apply("lt", y, x),
        "ge": lambda x, y: apply("le", y, x),
        "eq_to": lambda *xs: apply("eq", *map(_total_order, xs)),
        "lt_to": lambda *xs: apply("lt", *map(_total_order, xs)),
        "le_to": lambda *xs: apply("le", *map(_total_order, xs)),
        "conj": lambda x: apply("conj", x) if x.dtype.kind == "c" else apply("complex", x, _number(0, x)),
        "square": lambda x: apply("mul", x, x),
        "one_minus_square": _widened(_one_minus_square),
        "fmuladd": _widened(lambda x, y, z: apply("add", apply("mul", x, y), z)),
        "reciprocal": lambda x: apply("div", _number(1, x), x),
        "clamp": _clamp,
        "is_finite": _is_finite,
        "select_n": _select_n,
    },
    _VECTOR: {
        "rsqrt": _widened(_rsqrt),
        "log2p1": _divided("log1p", math.log(2)),
        "exp2m1": _widened(_exp2m1),
        "pow": _pow,
        "lgamma": functools.partial(apply, "lgamma"),
        "digamma": _digamma,
        "asinpi": _divided("asin", math.pi),
        "acospi": _divided("acos", math.pi),
        "atanpi": _divided("atan", math.pi),
        "atan2pi": _divided("atan2", math.pi),
    },
    _SCALAR: {"tanpi": _widened(lambda x: apply("div", apply("sinpi", x), apply("cospi", x)))},
}
for _group, _formulas in _FORMULAS.items():
    for _name in [*_SAME_NAME[_group].split(), *_formulas]:
        _define(_name, _group, _formulas.get(_name, functools.partial(apply, _name)))
_define("integer_pow", _ARITHMETIC, _integer_pow, "y")
_define("convert_element_type", _ARITHMETIC, lambda x, new_dtype: expr.convert(x, new_dtype), "new_dtype")
_define("reduce_precision", _ARITHMETIC, _reduce_precision, "exponent_bits", "mantissa_bits")
_define("round", _ARITHMETIC, _round, "rounding_method")


@rule("bitcast_convert_type", _ARITHMETIC, in_xla=InXla.FUSED, fuses=True)
def _bitcast(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
    return bitcast(x, eqn.outvars[0].aval.dtype, eqn.outvars[0].aval.shape)


def bitcast(x: LazyArray, dtype: np.dtype, shape: Sequence[int]) -> LazyArray:
    """Return the bits of `x` as an array of another type and shape.

    If the widths differ, the array of the narrower type has a further last axis, with the lowest bits first.
    """
    old, new = (np.dtype(f"u{each.itemsize}") for each in (x.dtype, dtype))  # the unsigned types that hold the bits
    old_bits, new_bits = map(jax.dtypes.itemsize_bits, (x.dtype, dtype))

    def at(point: Point) -> Expr:
        if new_bits < old_bits:
            shift = expr.convert((point[-1] * new_bits).expr(), old)
            bits = expr.convert(apply("shift_right_logical", expr.bit_cast(x.at(point[:-1]), old), shift), new)
            if new_bits < 8:
                bits = apply("bit_and", bits, const(2**new_bits - 1, new))
        elif new_bits > old_bits:
            parts = [expr.convert(expr.bit_cast(x.at((*point, expr.Index(k))), old), new) for k in range(x.shape[-1])]
            shifted = (apply("shift_left", part, const(old_bits * k, new)) for k, part in enumerate(parts))
            bits = functools.reduce(functools.partial(apply, "bit_or"), shifted)
        else:
            bits = x.at(point)
        return expr.bit_cast(bits, dtype)

    return derive(shape, dtype, at, [x])


@planner(_compat.DECOMPOSED, "Math that JAX defines in simpler operations")
def _plan_decomposed(setting: Setting, eqn: Any) -> Plan:
    return defined_as(setting, eqn, _compat.decomposition(eqn))

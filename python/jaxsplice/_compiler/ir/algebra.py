"""Builds operations on expressions, and simplifies them as it does. No rule changes a result's bits.

Constants are folded. `mul(x, 1.0)` becomes `x`, but `mul(x, 0.0)` stays, since dropping it would lose a NaN.
`add(x, 0.0)` becomes `x` only if `x` cannot be -0. Integers are simplified by their bounds: with `i < 8`, `lt(i, 8)`
is true, `min(i, 7)` is `i`, and `div(i, 8)` is 0.
"""

import functools
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np

from .. import tuning
from . import expr
from .dtypes import BOOL, INT32, INT64, NARROW_INTEGERS, Bounds, compute_dtype, fits_in, is_half
from .expr import COMPARISONS, FALSE, TRUE, Expr, Index, const, convert

# This is the op of a product that goes into a fused multiply-add without being rounded. Such a product may only be one
# side of a sum or a difference, or the value that a Reduce adds up.
UNROUNDED = "unrounded_mul"
# These operations are folded, with NumPy, when their operands are constants.
NUMPY_FUNCTIONS: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "sqrt": np.sqrt,
    "neg": np.negative,
    "abs": np.abs,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "bit_not": np.invert,
}


def apply(op: str, *args: Expr) -> Expr:
    """Return the simplified result of an operation, whose operands have one dtype, apart from a select's condition.

    16-bit floats and narrow types are computed in 32 bits, and rounded after each operation.
    """
    dtype = args[-1].dtype
    if op == "select" and (args[0].op == "const" or args[1] is args[2]):
        return args[2] if args[0] is FALSE else args[1]
    if (wide := compute_dtype(dtype)) != dtype and op not in ("nextafter", "select"):
        result = apply(op, *(convert(x, wide) if x.dtype == dtype else x for x in args))
        return result if result.dtype == BOOL else convert(result, dtype)
    if dtype.kind == "c" or op == "complex":
        return _apply_to_complex(op, args)
    if all(x.op == "const" for x in args) and (folded := _fold(op, args)):
        return folded
    if dtype == BOOL:
        return _apply_to_bools(op, args)
    return _apply_to_integers(op, args) if dtype.kind in "iu" else _apply_to_floats(op, args)


def _fold(op: str, args: Sequence[Expr]) -> Expr | None:
    """Return the result of an operation on constants, or None if NumPy might not give what the generated code would."""
    dtype = args[0].dtype
    function = NUMPY_FUNCTIONS.get("mul" if op == UNROUNDED else op)
    if op == "div" and dtype.kind == "f":
        function = np.divide
    if function is None or is_half(dtype):
        return None
    with np.errstate(all="ignore"):
        result = function(*(x.value for x in args))
    if dtype.kind == "f":
        values = [float(value) for value in (*(x.value for x in args), result)]
        if not all(value == 0 or _is_normal(dtype.type(value)) for value in values):
            return None  # Subnormals are flushed when the code runs.
        if op == UNROUNDED and Fraction(values[0]) * Fraction(values[1]) != Fraction(values[2]):
            return None  # Folding would round the product.
    return const(result, result.dtype)


def _is_normal(value: np.floating) -> bool:
    return bool(np.finfo(value.dtype).tiny <= abs(value) < np.inf)


def _is_constant(x: Expr, number: int) -> bool:
    return x.op == "const" and x.value == number


def _may_be_negative_zero(x: Expr, depth: int = tuning.ZERO_SEARCH_DEPTH) -> bool:
    if x.op == "const":
        return bool(x.value == 0 and np.signbit(x.value))
    if x.op in ("abs", "exp") or (x.op == "convert" and x.args[0].dtype.kind in "iub"):
        return False
    if depth == 0 or x.op not in ("add", "sub"):
        return True
    # A sum is -0 only if both terms are, and a difference only if its first term is.
    terms = x.args if x.op == "add" else x.args[:1]
    return all(_may_be_negative_zero(term, depth - 1) for term in terms)


def _apply_to_floats(op: str, args: tuple[Expr, ...]) -> Expr:
    if op == "add":
        for zero, other in (args, args[::-1]):
            if _is_constant(zero, 0) and (np.signbit(zero.value) or not _may_be_negative_zero(other)):
                return _rounded(other)
    if op in ("mul", UNROUNDED):
        for one, other in (args, args[::-1]):
            if _is_constant(one, 1):
                return other
    if op == "sub" and _is_constant(args[1], 0) and not np.signbit(args[1].value):
        return _rounded(args[0])
    if op in ("add", "sub") and args[0].op == args[1].op == UNROUNDED:
        args = (_rounded(args[0]), args[1])  # A fused multiply-add has room for only one product.
    return expr.node(op, BOOL if op in COMPARISONS else args[-1].dtype, args)


def _apply_to_complex(op: str, args: tuple[Expr, ...]) -> Expr:
    dtype = args[-1].dtype
    if op == "complex":
        dtype = np.dtype(f"c{2 * dtype.itemsize}")
    elif op in ("real", "imag", "abs"):
        dtype = np.dtype(f"f{dtype.itemsize // 2}")
    return expr.node(op, BOOL if op in COMPARISONS else dtype, args)


def _rounded(x: Expr) -> Expr:
    """Return an ordinary product in place of an unrounded one, and any other expression as it is."""
    return apply("mul", *x.args) if x.op == UNROUNDED else x


def _apply_to_bools(op: str, args: tuple[Expr, ...]) -> Expr:
    op = {"add": "bit_or", "max": "bit_or", "mul": "bit_and", "min": "bit_and", "ne": "bit_xor"}.get(op, op)
    if op in ("eq", "lt", "le"):  # For example, a < b is (not a) and b.
        return apply({"eq": "bit_xor", "lt": "bit_and", "le": "bit_or"}[op], negated(args[0]), args[1])
    if op == "bit_not" and args[0].op == "bit_not":
        return args[0].args[0]
    if op == "bit_xor" and FALSE in args:
        return args[1] if args[0] is FALSE else args[0]
    if op == "bit_and" and (args[0].op, args[1].op) == ("lt", "ne") and args[0].args == args[1].args:
        return args[0]  # The lesser of two numbers differs from the other.
    if op in ("bit_and", "bit_or"):
        identity, absorbing = (TRUE, FALSE) if op == "bit_and" else (FALSE, TRUE)
        for x, other in (args, args[::-1]):
            if x is identity or x is other:
                return other
            if x is absorbing or (x.op == "bit_not" and x.args[0] is other):
                return absorbing
    return expr.node(op, BOOL, args)


def _apply_to_integers(op: str, args: tuple[Expr, ...]) -> Expr:
    dtype = args[-1].dtype
    if op == "sign" and args[0].op == "const":
        return const(np.sign(args[0].value), dtype)
    if op == "select" and (shifted := _floor_as_shift(*args)):
        return shifted
    bounds = (op == "select" and _bounds_of_wrap(*args)) or _exact_bounds(op, args)
    if op in COMPARISONS and (answer := _compare_by_bounds(op, *args)) is not None:
        return const(answer, BOOL)
    if fits_in(bounds, dtype) and (simpler := _simplify_exact(op, args)):
        return convert(simpler, dtype)
    # A vector holds twice as many int32s as int64s. Of a select, only the last two arguments are converted.
    result_fits = op in COMPARISONS or fits_in(bounds, INT32)
    if dtype == INT64 and result_fits and all(fits_in(x.bounds, INT32) for x in args[-2:]):
        result = apply(op, *args[:-2], *(convert(x, INT32) for x in args[-2:]))
        return result if op in COMPARISONS else convert(result, INT64)
    if op in ("eq", "ne") and args[0].op == "convert" and args[0].args[0].dtype == BOOL and args[1].op == "const":
        # The constant is 0 or 1, because the bounds have decided any other comparison.
        flag = args[0].args[0]
        return flag if _is_constant(args[1], 1) == (op == "eq") else negated(flag)
    if bounds is not None and bounds[0] == bounds[1] and fits_in(bounds, dtype):
        return const(bounds[0], dtype)
    return expr.node(op, BOOL if op in COMPARISONS else dtype, args, None, bounds)


def _floor_as_shift(condition: Expr, lower: Expr, quotient: Expr) -> Expr | None:
    """Return a shift in place of a select that rounds a quotient by a power of two down. Or else None."""
    if quotient.op != "div" or quotient.args[1].op != "const" or quotient.dtype.kind != "i":
        return None
    x, divisor = quotient.args
    size, one = int(divisor.value), const(1, x.dtype)
    if size < 2 or size.bit_count() != 1 or x.bounds is None or lower is not apply("sub", quotient, one):
        return None
    is_inexact = apply("ne", apply("rem", x, divisor), const(0, x.dtype))
    if condition is not apply("bit_and", apply("ne", apply("sign", x), one), is_inexact):
        return None
    bits, (low, high) = const(size.bit_length() - 1, x.dtype), x.bounds
    return expr.node("shift_right_arithmetic", x.dtype, (x, bits), None, (low // size, high // size))


def _bounds_of_wrap(condition: Expr, shifted: Expr, x: Expr) -> Bounds | None:
    """Return the bounds of `x + n if x < limit else x`, or None for any other select.

    That is how JAX wraps a negative index or remainder, so these bounds remove the checks that follow.
    """
    if condition.op != "lt" or not all(map(expr.is_modest, (*condition.args, shifted, x))):
        return None
    index = Index.of(x)
    shift, limit = Index.of(shifted) - index, Index.of(condition.args[1]) - Index.of(condition.args[0]) + index
    if shift.terms or limit.terms:
        return None
    low, high = index.bounds
    return min(low + shift.constant, limit.constant), max(limit.constant - 1 + shift.constant, high)


def _simplify_exact(op: str, args: Sequence[Expr]) -> Expr | None:
    """Return a simpler form of an integer operation that is known not to wrap, or None if there is no such form.

    A sum of multiples becomes an Index, whose terms cancel.
    """
    if op in ("min", "max"):
        for low, high in (args, args[::-1]):
            if _compare_by_bounds("le", low, high):
                return low if op == "min" else high
    if op not in ("add", "sub", "mul", "div", "rem") or args[0].dtype not in (INT32, INT64):
        return None
    if not all(map(expr.is_modest, args)):
        return None
    a, b = map(Index.of, args)
    if op in ("add", "sub"):
        index = a + b if op == "add" else a - b
    elif op == "mul" and not (a.terms and b.terms):
        index = a * b.constant if a.terms else b * a.constant
    elif op == "div" and not b.terms and b.constant > 0 and a.bounds[0] >= 0:
        index = a.divmod(b.constant)[0]
    elif op == "rem" and not b.terms and a.is_inside(b.constant):
        index = a
    else:
        return None
    result = index.expr()
    is_in_type = expr.is_modest(result) and fits_in(index.bounds, args[0].dtype)
    return result if is_in_type and len(index.terms) <= tuning.MAX_INDEX_TERMS else None


def _exact_bounds(op: str, args: Sequence[Expr]) -> Bounds | None:
    """Return the bounds of an operation's result if integers never wrapped, or None if they are unknown."""
    if len(args) < 2 or args[-1].bounds is None or args[-2].bounds is None:
        return None
    x_low, x_high = args[-2].bounds
    y_low, y_high = args[-1].bounds
    match op:
        case "add":
            return x_low + y_low, x_high + y_high
        case "sub":
            return x_low - y_high, x_high - y_low
        case "mul":
            products = (x_low * y_low, x_low * y_high, x_high * y_low, x_high * y_high)
            return min(products), max(products)
        case "min":
            return min(x_low, y_low), min(x_high, y_high)
        case "max":
            return max(x_low, y_low), max(x_high, y_high)
        case "select":
            return min(x_low, y_low), max(x_high, y_high)
        case "div" if y_low > 0:  # As in C, the quotient is rounded towards zero, and the remainder has the sign of x.
            low = x_low // y_high if x_low >= 0 else -(-x_low // y_low)
            return low, max(x_high, 0) // y_low
        case "rem" if y_low > 0:
            low = 0 if x_low >= 0 else 1 - y_high
            return low, min(max(x_high, 0), y_high - 1)
    return None


def _compare_by_bounds(op: str, a: Expr, b: Expr) -> bool | None:
    """Return the result of comparing two integers, or None if their bounds do not settle it."""
    assert a.bounds is not None and b.bounds is not None
    less = a.bounds[1] < b.bounds[0]
    more = a.bounds[0] > b.bounds[1]
    at_most = a is b or a.bounds[1] <= b.bounds[0]
    at_least = a is b or a.bounds[0] >= b.bounds[1]
    equal, unequal = at_most and at_least, less or more
    holds, fails = {"lt": (less, at_least), "le": (at_most, more), "eq": (equal, unequal), "ne": (unequal, equal)}[op]
    return holds if holds or fails else None


def negated(condition: Expr) -> Expr:
    return apply("bit_not", condition)


def all_of(conditions: Iterable[Expr | None]) -> Expr:
    """Return the conjunction of the conditions. None counts as true, as it does for a mask."""
    return functools.reduce(functools.partial(apply, "bit_and"), filter(None, conditions), TRUE)


def compare(op: str, a: Index | int, b: Index | int) -> Expr:
    return apply(op, (Index() + a).expr(), (Index() + b).expr())


def is_in_range(index: Index, limit: Index | int) -> Expr:
    return all_of([compare("le", 0, index), compare("lt", index, limit)])


def product_for_sum(a: Expr, b: Expr) -> Expr:
    """Return one product of a matrix product. Only the sum sees it, so a float need not be rounded."""
    return apply(UNROUNDED if a.dtype.kind == "f" else "mul", a, b)


def neutral(op: str, dtype: np.dtype) -> Expr:
    """Return the identity of an operation, which is the value that a reduction starts from."""
    if op not in ("max", "min"):
        return const({"mul": 1, "bit_and": -1}.get(op, 0), dtype)
    low, high = extremes(dtype)
    return const(low if op == "max" else high, dtype)


def extremes(dtype: np.dtype) -> tuple[float, float]:
    """Return the least and the greatest value of a type. Some floats of eight bits or fewer have no infinity."""
    if dtype == BOOL:
        return 0, 1
    if dtype.kind in "iu" or dtype in NARROW_INTEGERS:
        return int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)
    if np.isinf(np.float32(np.inf).astype(dtype)):
        return -np.inf, np.inf
    return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)

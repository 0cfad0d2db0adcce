"""Writes the C++ of each operation, for one register. The headers in detail/tile take scalars and vectors alike."""

from collections.abc import Sequence

import numpy as np

from ..ir import BOOL, Expr, Lanes
from ..ir.dtypes import is_half
from ..ir.expr import COMPARISONS, is_lane_by_lane
from .code import Text, call, text
from .types import SCALAR_TYPES, value_type

# Integers go through functions instead, because C++ leaves their overflow and division by zero undefined.
_FLOAT_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_BIT_OPERATORS = {"bit_and": "&", "bit_or": "|", "bit_xor": "^"}
_COMPARISON_OPERATORS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}


def formula(x: Expr, args: Sequence[Text], lanes: Lanes | None, *, is_called: bool) -> Text:
    """Return the C++ that applies the operation of `x` to `args`. With `is_called`, its function is not inlined."""
    type_name = value_type(x.dtype, lanes)
    if x.op in COMPARISONS:
        comparison = text(args[0], f" {_COMPARISON_OPERATORS[x.op]} ", args[1])
        return call(f"t::to_mask<{type_name}>", comparison) if lanes else comparison
    if x.op in _BIT_OPERATORS:
        return text(args[0], f" {_BIT_OPERATORS[x.op]} ", args[1])
    if x.op in _FLOAT_OPERATORS and x.dtype.kind == "f":
        return text(args[0], f" {_FLOAT_OPERATORS[x.op]} ", args[1])
    if x.op in ("min", "max") and x.dtype.kind == "f" and (limited := _with_constant_limit(x, args)):
        return limited
    if x.op == "bit_not":
        return text("!" if x.dtype == BOOL and not lanes else "~", args[0])
    if x.op == "convert":
        return _conversion(x, args[0], lanes)
    if x.op == "bit_cast":
        return call(f"t::bit_cast<{type_name}>", *args)
    if x.op in ("div", "rem") and lanes and x.dtype.kind in "iu" and x.dtype.itemsize <= 4 and x.args[1].op != "const":
        return call(f"t::{x.op}_in_doubles", *args)  # The C++ compiler multiplies for a constant divisor.
    # Both 16-bit floats have one C++ type, so the function's name must tell them apart.
    name = f"{x.op}_{x.dtype.name}" if is_half(x.dtype) and x.op == "nextafter" else x.op
    if lanes and is_lane_by_lane(x):
        return call("t::lane_by_lane", f"[](auto... xs) {{ return t::{name}(xs...); }}", *args)
    return call(f"t::not_inlined<t::{name}<{type_name}>>" if is_called else f"t::{name}", *args)


def _with_constant_limit(x: Expr, args: Sequence[Text]) -> Text | None:
    """Return the minimum or maximum of a float and a constant in one or two instructions, or None if it needs more.

    `lesser` and `greater` give their second argument if that is a NaN, or if both are zeros.
    """
    (constant, limit), (_, value) = sorted(zip(x.args, args, strict=True), key=lambda pair: pair[0].op != "const")
    if constant.op != "const" or np.isnan(constant.value) or (constant.value == 0 and np.signbit(constant.value)):
        return None
    if x.op == "min":
        return call("t::lesser", limit, value)
    result = call("t::greater", limit, value)
    return text(result, " + ", limit) if constant.value == 0 else result  # The sum makes a zero positive.


def _conversion(x: Expr, value: Text, lanes: Lanes | None) -> Text:
    source = x.args[0].dtype
    if is_half(x.dtype):
        return call(f"t::to_{x.dtype.name}", value)
    if is_half(source):
        return call(f"t::from_{source.name}", value)
    if x.dtype == BOOL:
        return _is_nonzero(value, lanes)
    if source == BOOL:
        type_name = value_type(x.dtype, lanes)
        return call(f"t::mask_to_number<{type_name}>" if lanes else type_name, value)
    return call(f"t::convert<{SCALAR_TYPES[x.dtype]}>", value)


def _is_nonzero(value: Text, lanes: Lanes | None) -> Text:
    comparison = text(value, " != 0")
    return call(f"t::to_mask<{value_type(BOOL, lanes)}>", comparison) if lanes else comparison


def loaded_bool(byte: Text, lanes: Lanes | None) -> Text:
    return call(f"t::bytes_to_mask<{value_type(BOOL, lanes)}>", byte) if lanes else text(byte, " != 0")


def broadcast(value: Text, x: Expr, lanes: Lanes) -> Text:
    """Return a vector that has the scalar `value` in every lane. A true bool becomes a lane with all bits set."""
    return call(f"t::splat<{value_type(x.dtype, lanes)}>", text("-int(", value, ")") if x.dtype == BOOL else value)

"""The C++ of each operation, for one register. The headers in detail/tile take scalars and vectors alike."""

from collections.abc import Sequence

from ..ir import BOOL, Expr, Lanes, expr
from ..ir.expr import COMPARISONS
from .code import Text, call, text
from .types import SCALAR_TYPES, value_type

_OF_FLOATS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_OF_BITS = {"bit_and": "&", "bit_or": "|", "bit_xor": "^"}
_COMPARING = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
# These have no version for vectors. They are rare, or have no instruction.
_LANE_BY_LANE = "fma lgamma digamma bessel_i1e sinpi cospi nextafter population_count clz mulhi"


def formula(x: Expr, args: Sequence[Text], lanes: Lanes | None, is_called: bool) -> Text:
    """With `is_called`, a long function is not inlined."""
    kind = value_type(x.dtype, lanes)
    if x.op in COMPARISONS:
        comparison = text(args[0], f" {_COMPARING[x.op]} ", args[1])
        return call(f"t::to_mask<{kind}>", comparison) if lanes else comparison
    if symbol := _OF_BITS.get(x.op) or (_OF_FLOATS.get(x.op) if x.dtype.kind == "f" else None):
        return text(args[0], f" {symbol} ", args[1])
    if x.op == "bit_not":
        return text("!" if x.dtype == BOOL and not lanes else "~", args[0])
    if x.op == "convert":
        return _conversion(x, args[0], lanes)
    if x.op == "bit_cast":
        return call(f"t::bit_cast<{kind}>", *args)
    name = f"{x.op}_{x.dtype.name}" if expr.is_half(x.dtype) and x.op == "nextafter" else x.op
    if lanes and (x.op in _LANE_BY_LANE.split() or (x.op == "rem" and x.dtype.kind == "f")):
        return call("t::lane_by_lane", f"[](auto... xs) {{ return t::{name}(xs...); }}", *args)
    return call(f"t::not_inlined<t::{name}<{kind}>>" if is_called else f"t::{name}", *args)


def _conversion(x: Expr, value: Text, lanes: Lanes | None) -> Text:
    source, kind = x.args[0].dtype, value_type(x.dtype, lanes)
    if expr.is_half(x.dtype):
        return call(f"t::to_{x.dtype.name}", value)
    if expr.is_half(source):
        return call(f"t::from_{source.name}", value)
    if x.dtype == BOOL:
        return is_set(value, lanes)
    if source == BOOL:
        return call("t::select", value, f"t::splat<{kind}>(1)", f"t::splat<{kind}>(0)")
    return call(f"t::convert<{SCALAR_TYPES[x.dtype]}>", value)


def is_set(value: Text, lanes: Lanes | None) -> Text:
    comparison = text(value, " != 0")
    return call(f"t::to_mask<{value_type(BOOL, lanes)}>", comparison) if lanes else comparison


def broadcast(value: Text, x: Expr, lanes: Lanes) -> Text:
    """A scalar in every lane."""
    return call(f"t::splat<{value_type(x.dtype, lanes)}>", text("-int(", value, ")") if x.dtype == BOOL else value)

"""Reads MLIR's types and attributes as NumPy's and Python's."""

from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from ..._compat import hlo, ir
from ..ir import expr

# MLIR gives NumPy arrays of these.
_NATIVE = [np.dtype(name) for name in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")]


class UnreadableError(Exception):
    """Its text names a part of a StableHLO module that cannot be read."""


def dtype_of(element_type: Any) -> np.dtype:
    for dtype in expr.DTYPES:
        if mlir.dtype_to_ir_type(dtype) == element_type:
            return dtype
    raise UnreadableError(f"a value of type {element_type}")


def spec_of(value: Any) -> jax.ShapeDtypeStruct:
    """Return the shape and the dtype of an operation's result, or of a constant."""
    if not isinstance(value.type, ir.RankedTensorType) or not value.type.has_static_shape:
        raise UnreadableError(f"a value of type {value.type}")
    return jax.ShapeDtypeStruct(value.type.shape, dtype_of(value.type.element_type))


def constant_of(op: Any) -> np.ndarray:
    """Return the elements of a stablehlo.constant. If all are the same, they may share their memory."""
    spec = spec_of(op.result)
    if spec.size == 0:
        return np.zeros(spec.shape, spec.dtype)
    if spec.dtype in _NATIVE:
        return _to_array(op.value)
    if spec.dtype.kind != "c":
        return _evaluated(op, "convert", expr.FLOAT32).astype(spec.dtype)
    result = np.empty(spec.shape, spec.dtype)
    result.real, result.imag = (_evaluated(op, part, result.real.dtype) for part in ("real", "imag"))
    return result


def _to_array(attribute: Any) -> np.ndarray:
    if not isinstance(attribute, ir.DenseElementsAttr) or spec_of(attribute).dtype not in _NATIVE:
        raise UnreadableError(f"the attribute {attribute}")
    return np.broadcast_to(np.asarray(attribute), spec_of(attribute).shape)


def _evaluated(constant: Any, operation: str, dtype: np.dtype) -> np.ndarray:
    """Have StableHLO's own interpreter turn a constant into a type that NumPy can take from MLIR."""
    old, definition = constant.result.type, str(constant).partition("=")[2]
    new = ir.RankedTensorType.get(old.shape, mlir.dtype_to_ir_type(dtype))
    body = f"%x = {definition}\n%y = stablehlo.{operation} %x : ({old}) -> {new}\nreturn %y : {new}"
    return _to_array(hlo.eval_module(ir.Module.parse(f"func.func @main() -> {new} {{ {body} }}"), [])[0])


def to_keyword(attribute: Any) -> Any:
    """Return an attribute of a custom call as jax.ffi takes it."""
    if isinstance(attribute, ir.BoolAttr):
        return attribute.value
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes
    if isinstance(attribute, ir.IntegerAttr | ir.FloatAttr):
        return dtype_of(attribute.type).type(attribute.value)
    if isinstance(attribute, ir.DictAttr):
        return {attribute[k].name: to_keyword(attribute[k].attr) for k in range(len(attribute))}
    if isinstance(attribute, ir.DenseI64ArrayAttr):
        return np.array(list(attribute), np.int64)
    return np.array(_to_array(attribute))

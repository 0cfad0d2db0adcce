"""Converts MLIR's types and attributes to NumPy and Python values, for stablehlo.py."""

from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from ..._compat import hlo, ir
from ..ir.dtypes import DTYPES, FLOAT32

# MLIR's Python bindings can give a NumPy array only for these dtypes.
_NATIVE = [np.dtype(name) for name in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")]


class UnreadableError(Exception):
    """Says that a part of a StableHLO module cannot be read. The message names that part."""


def dtype_of(element_type: Any) -> np.dtype:
    for dtype in DTYPES:
        if mlir.dtype_to_ir_type(dtype) == element_type:
            return dtype
    raise UnreadableError(f"a value of type {element_type}")


def spec_of(value: Any) -> jax.ShapeDtypeStruct:
    """Return the shape and the dtype of an operation's result, or of a constant."""
    if not isinstance(value.type, ir.RankedTensorType) or not value.type.has_static_shape:
        raise UnreadableError(f"a value of type {value.type}")
    return jax.ShapeDtypeStruct(value.type.shape, dtype_of(value.type.element_type))


def constant_of(op: Any) -> np.ndarray:
    """Return the elements of a stablehlo.constant. If all are equal, the array's strides may be zero."""
    spec = spec_of(op.result)
    if spec.size == 0:
        return np.zeros(spec.shape, spec.dtype)
    if spec.dtype in _NATIVE:
        return _to_array(op.value)
    if spec.dtype.kind != "c":
        return _interpret(op, "convert", FLOAT32).astype(spec.dtype)
    result = np.empty(spec.shape, spec.dtype)
    result.real, result.imag = (_interpret(op, part, result.real.dtype) for part in ("real", "imag"))
    return result


def _to_array(attribute: Any) -> np.ndarray:
    if not isinstance(attribute, ir.DenseElementsAttr) or spec_of(attribute).dtype not in _NATIVE:
        raise UnreadableError(f"the attribute {attribute}")
    return np.broadcast_to(np.asarray(attribute), spec_of(attribute).shape)


def _interpret(constant: Any, operation: str, dtype: np.dtype) -> np.ndarray:
    """Apply an operation to a constant in StableHLO's own interpreter, to get elements of a dtype in _NATIVE."""
    old_type = constant.result.type
    new_type = ir.RankedTensorType.get(old_type.shape, mlir.dtype_to_ir_type(dtype))
    definition = str(constant).partition("=")[2]
    body = f"%x = {definition}\n%y = stablehlo.{operation} %x : ({old_type}) -> {new_type}\nreturn %y : {new_type}"
    module = ir.Module.parse(f"func.func @main() -> {new_type} {{ {body} }}")
    return _to_array(hlo.eval_module(module, [])[0])


def to_keyword(attribute: Any) -> Any:
    """Return an attribute of a custom call as the keyword argument that jax.ffi would take for it."""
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

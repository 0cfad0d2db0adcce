"""The JAX primitive that carries modules, and its rules."""

from .gufunc import GufuncOp, ShapedOp, operand_aval
from .lowering import emit, find_modules
from .op import Op
from .pinning import ModuleOp, emit_once
from .primitive import bind, equation
from .registration import TARGET, TARGETS, register
from .signature import Signature, parse_signature

__all__ = [
    "TARGET",
    "TARGETS",
    "GufuncOp",
    "ModuleOp",
    "Op",
    "ShapedOp",
    "Signature",
    "bind",
    "emit",
    "emit_once",
    "equation",
    "find_modules",
    "operand_aval",
    "parse_signature",
    "register",
]

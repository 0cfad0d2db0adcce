"""The JAX primitive that carries modules, and its rules."""

from .gufunc import GufuncOp, ShapedOp, operand_aval
from .lowering import emit, find_modules, recording
from .op import Op
from .optional import Missing
from .parsing import parse_signature
from .pinning import ModuleOp, emit_once
from .primitive import bind, equation
from .registration import TARGET, TARGETS, checked_platforms, register
from .signature import Signature

__all__ = [
    "TARGET",
    "TARGETS",
    "GufuncOp",
    "Missing",
    "ModuleOp",
    "Op",
    "ShapedOp",
    "Signature",
    "bind",
    "checked_platforms",
    "emit",
    "emit_once",
    "equation",
    "find_modules",
    "operand_aval",
    "parse_signature",
    "recording",
    "register",
]

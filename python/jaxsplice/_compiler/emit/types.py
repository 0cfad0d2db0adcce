"""Spells the C++ types of values, and their literals."""

import re

import ml_dtypes
import numpy as np

from ..ir import BOOL, Expr, Lanes

# A 16-bit float is kept as its bits.
SCALAR_TYPES = {
    BOOL: "bool",
    **{np.dtype(f"{sign}int{bits}"): f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    np.dtype(np.float16): "uint16_t",
    np.dtype(ml_dtypes.bfloat16): "uint16_t",
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
}


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype of an element in memory. A bool is a byte there, as unwritten memory is not a valid bool."""
    return np.dtype(np.uint8) if dtype == BOOL else dtype


def stored_type(dtype: np.dtype) -> str:
    return SCALAR_TYPES[stored_dtype(dtype)]


def value_type(dtype: np.dtype, lanes: Lanes | None) -> str:
    """Return the type of one register. A vector of bools is a mask: integers with all bits set or none."""
    if lanes is None:
        return SCALAR_TYPES[dtype]
    element = f"int{8 * lanes.itemsize}_t" if dtype == BOOL else SCALAR_TYPES[dtype]
    return f"t::Vector<{element}, {lanes.width}>"


def literal(x: Expr) -> str:
    """Return a constant as C++. One that has no plain literal, such as a NaN, is made from its bits."""
    name = SCALAR_TYPES[x.dtype]
    if x.dtype.kind in "bi" and abs(int(x.value)) < 2**63:
        return f"{name}({int(x.value)})"
    if name in ("float", "double") and np.isfinite(x.value):
        return f"{name}({float(x.value)!r})"
    return f"t::bit_cast<{name}>(uint{8 * x.dtype.itemsize}_t({int.from_bytes(x.data, 'little'):#x}u))"


def quoted(text: str) -> str:
    """Return the text as a string literal that holds no brace, so that it can stand in a template."""

    def escaped(byte: int) -> str:
        is_plain = 32 <= byte < 127 and chr(byte) not in '"\\?{}'
        return chr(byte) if is_plain else f"\\{byte:03o}"

    return '"' + "".join(map(escaped, text.encode(errors="replace"))) + '"'


def identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", name)

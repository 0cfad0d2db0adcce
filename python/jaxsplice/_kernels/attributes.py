"""Converts Python values to a kernel's attribute types. A value that would not survive is refused."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .overload import Kind, Param

# An attribute's dtype, shape and bytes: hashable, and tells -0.0 from 0.0.
Encoded = tuple[np.dtype, tuple[int, ...], bytes]


def encode(array: np.ndarray) -> Encoded:
    return array.dtype, array.shape, array.tobytes()


def to_array(label: str, value: Any, param: Param) -> np.ndarray:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        raise TypeError(
            f"{label} is traced, but an attribute must be known while tracing. Make it a static argument of "
            "jax.jit, or make it an operand in the kernel's signature"
        )
    array = _string(label, value) if param.kind in (Kind.STRING, Kind.STATE) else convert(label, value, param.dtype)
    if array.ndim != param.rank:
        wanted = f"an array of rank {param.rank}" if param.rank else "a scalar"
        raise TypeError(f"{label} must be {wanted}, but has shape {array.shape}")
    return array


def _string(label: str, value: Any) -> np.ndarray:
    if not isinstance(value, str | bytes):
        raise TypeError(f"{label} must be a str or bytes, but got {value!r}")
    data = value.encode(errors="surrogateescape") if isinstance(value, str) else value
    if b"\0" in data:
        raise ValueError(f"{label} holds a NUL, which would end a C string. Pass binary data as js::In<uint8_t, 1>")
    return np.frombuffer(data + b"\0", np.uint8)


def convert(label: str, value: Any, dtype: np.dtype) -> np.ndarray:
    """Rounds as a cast does, but refuses to overflow, to flush to zero or to drop a fraction."""
    try:
        given = np.asarray(value)
    except ValueError:
        given = np.asarray(None)
    if given.dtype == dtype and hasattr(value, "dtype"):
        return given
    if given.dtype == object:
        numeric = all(isinstance(item, int | float) for item in given.flat)
    else:
        numeric = jnp.issubdtype(given.dtype, jnp.number) or given.dtype == bool
    if not numeric or (given.dtype.kind == "c" and dtype.kind != "c"):
        raise TypeError(f"{label} must hold numbers of type {dtype}, but got {value!r}")
    try:
        with np.errstate(all="ignore"):
            if dtype.kind in "biu":
                # Through Python's numbers, which compare exactly at any size.
                exact = np.array(value if isinstance(value, list | tuple) else given.tolist(), dtype=object)
                result = exact.astype(dtype).reshape(given.shape)
                fits = result.tolist() == exact.reshape(given.shape).tolist()
            else:
                wide = given.astype(np.result_type(np.float64, dtype if dtype.kind == "c" else float))
                result = wide.astype(dtype)
                fits = bool(np.all((np.isfinite(result) == np.isfinite(wide)) & ((result == 0) == (wide == 0))))
    except (OverflowError, ValueError):
        fits = False
    if not fits:
        raise ValueError(f"{label} is {value!r}, which does not fit in {dtype}")
    return result

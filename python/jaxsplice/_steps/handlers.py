"""Finds XLA FFI handlers by name, and encodes their attributes as data that a module can hold.

The encoding is a JSON list with one item for each attribute, sorted by name: [name, kind, dtype, contents]. The
contents of a dictionary are another such list, and any other contents are bytes in hexadecimal.
"""

import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from .. import _compat, _module, _native
from .._base.errors import LoadError
from .._module.dtypes import NUMBERS

MAX_BUFFERS = 256
_ARRAY, _DICTIONARY, _SCALAR, _STRING = 1, 2, 3, 4  # XLA_FFI_AttrType


def encode(attributes: Mapping[str, Any]) -> bytes:
    return json.dumps(_encode_items(attributes)).encode()


def _encode_items(attributes: Mapping[str, Any]) -> list[Any]:
    if not isinstance(attributes, Mapping) or not all(isinstance(name, str) for name in attributes):
        raise TypeError(f"backend_config must map names to values, but got {attributes!r}")
    return [[name, *_encode_value(name, attributes[name])] for name in sorted(attributes, key=str.encode)]


def _encode_value(name: str, value: Any) -> tuple[int, int, Any]:
    """Return an attribute's kind, the number of its dtype or else 0, and its contents."""
    if isinstance(value, Mapping):
        return _DICTIONARY, 0, _encode_items(value)
    if isinstance(value, str | bytes):
        return _STRING, 0, (value.encode() if isinstance(value, str) else value).hex()
    may_be_numeric = isinstance(value, int | float | complex | list | tuple | np.ndarray | np.generic)
    if not may_be_numeric or (array := np.asarray(value)).dtype not in NUMBERS:
        raise TypeError(f"the attribute {name} must be a number, a string, a list of numbers or a dict: {value!r}")
    is_array = array.ndim > 0 or isinstance(value, np.ndarray)  # XLA passes even an ndarray without axes as an array.
    return _ARRAY if is_array else _SCALAR, NUMBERS[array.dtype], array.tobytes().hex()


def _decode(items: list[Any]) -> list[tuple[bytes, int, int, Any]]:
    """Return the items with their names and contents as bytes. They may come from a file, so they are checked."""
    for _, kind, dtype, value in items:
        size = _module.DTYPES[dtype].itemsize if kind in (_ARRAY, _SCALAR) else 1
        if kind not in (_ARRAY, _DICTIONARY, _SCALAR, _STRING) or (kind == _SCALAR and len(value) != 2 * size):
            raise ValueError("a handler's attributes are damaged. Trace or export the function again")
    return [
        (name.encode(), kind, dtype, _decode(value) if kind == _DICTIONARY else bytes.fromhex(value))
        for name, kind, dtype, value in items
    ]


def as_keywords(data: bytes) -> dict[str, Any]:
    """Return encoded attributes as the keyword arguments that a `jax.ffi.ffi_call` takes."""

    def keywords(items: list[tuple[bytes, int, int, Any]]) -> dict[str, Any]:
        return {name.decode(): value(kind, dtype, contents) for name, kind, dtype, contents in items}

    def value(kind: int, dtype: int, contents: Any) -> Any:
        if kind == _DICTIONARY:
            return keywords(contents)
        if kind == _STRING:
            return contents
        array = np.frombuffer(contents, _module.DTYPES[dtype])
        return array if kind == _ARRAY else array[0]

    return keywords(_decode(json.loads(data)))


def _registered_stages(name: str) -> Any:
    """Return the functions of a CPU's handler, by stage. Anything but a dict means that no handler has the name."""
    jax.devices("cpu")  # Until a backend starts, JAX only queues its handlers.
    return _compat.ffi_handler(name)


def is_stateless(name: str) -> bool:
    """Return whether a handler has this name, and needs nothing from XLA but its buffers and attributes."""
    stages = _registered_stages(name)
    return isinstance(stages, dict) and set(stages) == {"execute"} and not name.startswith("xla_")


def find(name: str) -> Any:
    """Return the function that executes the CPU's handler of this name, or raise a LoadError."""
    stages = _registered_stages(name)
    if not isinstance(stages, dict):
        raise LoadError(f"no FFI handler is registered as {name!r} for the CPU. Call jax.ffi.register_ffi_target")
    return stages["execute"]


# The runtime calls this for the function and the attributes of a handler that a module names.
_native.set_resolver(_module.CallbackKind.HANDLER, lambda key, data: (find(key.decode()), _decode(json.loads(data))))

"""XLA FFI handlers as steps: their attributes as data, and finding them by name."""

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
    return json.dumps(_items(attributes)).encode()


def _items(attributes: Mapping[str, Any]) -> list[Any]:
    if not isinstance(attributes, Mapping) or not all(isinstance(name, str) for name in attributes):
        raise TypeError(f"backend_config must map names to values, but got {attributes!r}")
    return [[name, *_value(name, attributes[name])] for name in sorted(attributes, key=str.encode)]


def _value(name: str, value: Any) -> tuple[int, int, Any]:
    if isinstance(value, Mapping):
        return _DICTIONARY, 0, _items(value)
    if isinstance(value, str | bytes):
        return _STRING, 0, (value.encode() if isinstance(value, str) else value).hex()
    array = np.asarray(
        value if isinstance(value, int | float | complex | list | tuple | np.ndarray | np.generic) else None
    )
    if array.dtype not in NUMBERS:
        raise TypeError(f"the attribute {name} must be a number, a string, a list of numbers or a dict: {value!r}")
    is_array = array.ndim > 0 or isinstance(value, np.ndarray)  # XLA passes even one without axes as an array
    return _ARRAY if is_array else _SCALAR, NUMBERS[array.dtype], array.tobytes().hex()


def _decode(items: list[Any]) -> list[tuple[bytes, int, int, Any]]:
    for _, kind, dtype, value in items:
        size = _module.DTYPES[dtype].itemsize if kind in (_ARRAY, _SCALAR) else 1
        if kind not in range(1, 5) or (kind == _SCALAR and len(value) != 2 * size):
            raise ValueError("a handler's attributes are damaged. Trace or export the function again")
    return [
        (name.encode(), kind, dtype, _decode(value) if kind == _DICTIONARY else bytes.fromhex(value))
        for name, kind, dtype, value in items
    ]


def as_keywords(data: bytes) -> dict[str, Any]:
    """For jax.ffi.ffi_call."""

    def keywords(items: list[tuple[bytes, int, int, Any]]) -> dict[str, Any]:
        return {name.decode(): value(*rest) for name, *rest in items}

    def value(kind: Any, dtype: Any, contents: Any) -> Any:
        if kind in (_DICTIONARY, _STRING):
            return keywords(contents) if kind == _DICTIONARY else contents
        array = np.frombuffer(contents, _module.DTYPES[dtype])
        return array if kind == _ARRAY else array[0]

    return keywords(_decode(json.loads(data)))


def is_stateless(name: str) -> bool:
    """Whether a handler has the name, and needs nothing from XLA but its buffers and attributes."""
    jax.devices("cpu")
    stages = _compat.ffi_handler(name)
    return isinstance(stages, dict) and set(stages) == {"execute"} and not name.startswith("xla_")


def find(name: str) -> Any:
    jax.devices("cpu")  # until a backend starts, JAX only queues its handlers
    stages = _compat.ffi_handler(name)
    if not isinstance(stages, dict):
        raise LoadError(f"no FFI handler is registered as {name!r} for the CPU. Call jax.ffi.register_ffi_target")
    return stages["execute"]


_native.set_resolver(_module.CallbackKind.HANDLER, lambda key, data: (find(key.decode()), _decode(json.loads(data))))

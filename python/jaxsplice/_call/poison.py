"""Fills a module's fresh outputs before it runs: with zeros, or with poison to show whether it writes all of them."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

import numpy as np

from .._module import Fill, Module, Sequence, Slice

_byte: contextvars.ContextVar[int | None] = contextvars.ContextVar("poison", default=None)


@contextlib.contextmanager
def filling_with(byte: int) -> Iterator[None]:
    """Applies to what is lowered meanwhile. All ones make a NaN of any float."""
    token = _byte.set(byte)
    try:
        yield
    finally:
        _byte.reset(token)


def apply(module: Module) -> Module:
    return module if (byte := _byte.get()) is None else _filled(module, byte)


def zeroed(module: Module) -> Module:
    """For code that may leave an output unwritten, which would then hold a freed array's data."""
    return _filled(module, 0) if _byte.get() is None else module


def _filled(module: Module, byte: int) -> Module:
    fills = [
        Fill(
            Slice(buffer, written=True), bytes([byte & 1 if buffer.dtype == np.bool_ else byte]) * buffer.dtype.itemsize
        )
        for buffer in module.outputs
        if buffer.alias is None
    ]
    return dataclasses.replace(module, root=Sequence((*fills, module.root)))

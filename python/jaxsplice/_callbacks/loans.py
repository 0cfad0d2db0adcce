"""What a buffer callback is lent."""

import gc
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental.buffer_callback import ExecutionStage


class ExecutionContext:
    """The `ctx` of a buffer callback."""

    __module__ = "jaxsplice"

    stage = ExecutionStage.EXECUTE

    @property
    def stream(self) -> int:
        """On a GPU, the address of the CUDA stream. On a CPU it raises ValueError."""
        raise ValueError("a callback on the CPU has no stream")


class Buffer(np.ndarray):
    """A NumPy array over XLA's own memory, which is valid until the callback returns."""

    __module__ = "jaxsplice"
    __slots__ = ()

    @property
    def writeable(self) -> bool:
        """True for a result, and False for an operand."""
        return self.flags.writeable

    def __dlpack__(self, /, **options: Any) -> Any:  # type: ignore[override]
        # Before version 1, DLPack cannot mark memory as read-only, and NumPy then refuses to export it.
        legacy = (options.get("max_version") or (0, 0)) < (1, 0)
        return np.ndarray.__dlpack__(np.asarray(_Unguarded(self)) if legacy else self, **options)


class _Unguarded:
    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}


def views_of(loans: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The loans, and each NumPy view of them that Python's collector can reach."""
    found = {id(loan): loan for loan in loans}

    def is_view(array: Any) -> bool:
        while isinstance(array, np.ndarray) and id(array) not in found:
            array = array.base
        return id(array) in found

    gc.unfreeze()  # The collector does not list what a program has frozen, and that may hold a view too.
    holders, seen = gc.get_objects(), set()
    while holders:
        held, holders = gc.get_referents(*holders), []
        for item in held:
            kind = type(item)
            if issubclass(kind, np.ndarray) and is_view(item):
                found[id(item)] = item
            # The collector stops listing a tuple or a dict that holds only arrays and the like.
            elif (kind is tuple or kind is dict) and not gc.is_tracked(item) and id(item) not in seen:
                seen.add(id(item))
                holders.append(item)
    return list(found.values())

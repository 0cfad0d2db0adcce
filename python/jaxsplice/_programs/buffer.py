"""The body of a program sees its memory through these objects, which record a step for each copy between them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from .._steps.memory import View

NO_COMPUTING = (
    "computing with a buffer's contents is unsupported in the body of a program, which can only copy them, as in "
    "dst[...] = src[...]. Wrap array operations in thunks.call_jax, and pass it the buffers as arguments. For a C++ "
    "kernel, use thunks.kernel"
)
if TYPE_CHECKING:
    from .recorder import Recorder

_serials = itertools.count()


class _Shaped:
    """This base class shows the shape and the dtype of a view, and refuses to compute with its contents."""

    def __init__(self, recorder: Recorder, view: View, scope: object = None) -> None:
        self._recorder, self._view = recorder, view
        self._serial = next(_serials)
        self._scope = scope or recorder.scope  # the branch or loop body that it exists in

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def dtype(self) -> np.dtype:
        return self._view.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar buffer has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._view})"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(NO_COMPUTING)

    __array__ = __jax_array__ = __bool__ = __index__ = __float__ = __neg__ = __abs__ = __invert__ = astype = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = _refuse
    __floordiv__ = __mod__ = __matmul__ = __rmatmul__ = __and__ = __or__ = __xor__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = sum = _refuse
    __hash__ = object.__hash__


class Value(_Shaped):
    """A Value is what `buffer[...]` held when it was read. Later writes to the buffer do not change it."""

    reshape = __getitem__ = _Shaped._refuse


class ProgramBuffer(_Shaped):
    """This is memory in a program. `at[...]`, `reshape` and `bitcast` give contiguous views of it, as for a ref."""

    @property
    def at(self) -> _Indexer:
        return _Indexer(self)

    def reshape(self, *shape: Any) -> ProgramBuffer:
        is_one_sequence = len(shape) == 1 and isinstance(shape[0], tuple | list)
        return self._with_view(self._view.reshape(shape[0] if is_one_sequence else shape))

    def bitcast(self, dtype: Any) -> ProgramBuffer:
        return self._with_view(self._view.bitcast(np.dtype(dtype)))

    def set(self, value: Any) -> None:
        self[...] = value

    def __iter__(self) -> Iterator[ProgramBuffer]:
        return (self.at[i] for i in range(len(self)))

    def _with_view(self, view: View) -> ProgramBuffer:
        return ProgramBuffer(self._recorder, view, self._scope)

    def __getitem__(self, key: Any) -> Value:
        return self._recorder.get(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._recorder.assign(self, key, value)


class _Indexer:
    def __init__(self, buffer: ProgramBuffer) -> None:
        self._buffer = buffer

    def __getitem__(self, key: Any) -> ProgramBuffer:
        return self._buffer._with_view(self._buffer._view.select(key))

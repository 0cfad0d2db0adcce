"""What a buffer callback is lent on a GPU."""

import math
from typing import Any, NoReturn

import numpy as np

from .. import _native
from .loans import ExecutionContext

_CUDA = 2  # DLPack's number for it
# DLPack's types, by NumPy's kind, or else by name.
_KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_FLOAT8S = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_NAMED = {"bfloat16": 4, **{f"float8_{name}": code for code, name in enumerate(_FLOAT8S, 7)}}


class _NoInterfaceError(BufferError, AttributeError):
    """With this, hasattr says no, and a library goes on to DLPack."""


class DeviceContext(ExecutionContext):
    def __init__(self, stream: int) -> None:
        self._stream = stream

    @property
    def stream(self) -> int:
        return self._stream


class DeviceBuffer:
    """XLA's memory on a GPU, for CuPy, PyTorch or Numba, until the callback returns. Use it on `ctx.stream`."""

    def __init__(
        self, address: int, shape: tuple[int, ...], dtype: np.dtype, writeable: bool, stream: int, device: int
    ) -> None:
        self._address: int | None = address
        self._stream, self._device = stream, device
        self.shape, self.dtype, self.writeable = shape, dtype, writeable
        self.ndim, self.size = len(shape), math.prod(shape)

    def take_back(self) -> None:
        self._address = None

    def _pointer(self) -> int:
        if self._address is None:
            raise BufferError("this buffer was lent to a callback that has returned. Keep a copy instead")
        return self._address if self.size else 0

    @property
    def _is_numpys(self) -> bool:
        return self.dtype.type.__module__ == "numpy"

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self._is_numpys:
            raise _NoInterfaceError(f"CUDA's array interface has no {self.dtype}. Use DLPack, as in torch.from_dlpack")
        data = self._pointer(), not self.writeable
        # A consumer would wait for any stream that is named here.
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data, "stream": None}

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._device

    def __dlpack__(
        self, *, stream: int | None = None, copy: bool | None = None, dl_device: Any = None, **_: Any
    ) -> Any:
        code = _KINDS.get(self.dtype.kind) if self._is_numpys else _NAMED.get(self.dtype.name)
        if code is None or copy or dl_device not in (None, (_CUDA, self._device)):
            raise BufferError(f"DLPack can only share this buffer of {self.dtype} where it is, if it knows that dtype")
        pointer = self._pointer()
        if stream not in (self._stream, -1):  # the consumer works on another stream
            _native.synchronize_stream(self._stream)
        return _native.to_dlpack(pointer, self.shape, code, 8 * self.dtype.itemsize, self._device)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("this buffer is on a GPU, where NumPy cannot reach it. Use cupy.asarray, or js.pure_callback")

    __getitem__ = __setitem__ = __array__

    def __repr__(self) -> str:
        return f"<jaxsplice buffer of {self.dtype}{list(self.shape)} on GPU {self._device}>"

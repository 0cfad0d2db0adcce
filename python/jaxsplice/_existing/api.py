"""native_op."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _compat, _kernels, _module
from .._errors import UnsupportedError
from .._kernels.images import Entry, Function
from .._kernels.library import match_functions
from .._kernels.overload import Overload
from . import names, reading


def native_op(fn: Any, signature: str | None = None, *, serial: bool = False) -> _kernels.Kernel:
    """Makes compiled code a JAX operation that is called directly: without Python or the GIL, on XLA's threads.

    Args:
      fn: a ufunc or a gufunc, as from NumPy, SciPy or numba; a numba cfunc; or a ctypes or cffi function whose types
        are declared. The operation keeps it alive.
      signature: for a C function that takes pointers, as for a kernel. Its parameters are the operands, the results
        that it does not return, and optionally then the size of each named dimension.
      serial: for code that is not thread-safe. Of all the serial code in the process, only one call runs at a time.

    Raises:
      UnsupportedError: `fn` needs Python, and so `host_op`, or has a type that cannot be passed.
    """
    return NativeKernel(fn, signature, bool(serial))


@dataclass(frozen=True, repr=False)
class NativeOp(_kernels.KernelOp):
    owner: "NativeKernel"

    def launch(self, ctx: _compat.LoweringContext, slices: tuple[_module.Slice, ...]) -> _module.Launch:
        if _compat.platform_of(ctx) == "cuda":
            raise self.cpu_only()
        if _compat.is_exporting(ctx):
            image = names.named_image(self.owner._fn, self.owner._code, self.overload)
            return _module.Launch(image, self.name, 0, slices, self.serial)
        ctx.module_context.add_keepalive(self.owner._code)
        return super().launch(ctx, slices)

    @property
    def tie_to_process(self) -> str:
        return "it is a native_op, whose code is in this process. Call that code from a kernel of jaxsplice.cpp"

    def cpu_only(self) -> UnsupportedError:
        return UnsupportedError(
            f"{self.name} is a native_op, which runs only on the CPU, but is being compiled for cuda. Use "
            "jaxsplice.host_op, or move its operands with jax.device_put(x, jax.devices('cpu')[0])"
        )


class NativeKernel(_kernels.Kernel):
    def __init__(self, fn: Any, signature: str | None, serial: bool) -> None:
        self._fn, self._given = fn, (signature, serial)
        self._code = code = reading.read(fn, signature)
        functions = [Function(0, params) for params in code.overloads]
        entries = {code.name: Entry(str(code.signature), "", functions)}
        source = _kernels.Source(names.live_image(code), entries, code.name, serial or code.has_own_threads)
        super().__init__(source, code.name, code.signature, *match_functions(code.signature, functions))

    def _op(self, overload: Overload, keywords: Mapping[str, Any], operands: Sequence[Any]) -> NativeOp:
        name, signature = self.__name__, self._signature
        cores = signature.core_shapes(name, [np.shape(x) for x in operands])
        sizes = self._code.sizes(cores, {key: keywords[key] for key in signature.keywords if key in keywords})
        fields = (name, signature, signature.keyword_sizes(name, sizes), overload.results, (), self._image)
        return NativeOp(*fields, overload.index, (), False, self, serial=self._source.serial)

    def __reduce__(self) -> Any:
        signature, serial = self._given
        return functools.partial(native_op, serial=serial), (self._fn, signature)

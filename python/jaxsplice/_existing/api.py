"""native_op."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _compat, _kernels, _module
from .._base.errors import UnsupportedError
from .._kernels.dispatch import OperandType, is_wide
from .._kernels.images import Entry, Function
from .._kernels.library import match_functions
from .._kernels.overload import Overload
from .._kernels.threads import why_callers_are_serial
from . import names, reading
from .code import Code


def native_op(fn: Any, signature: str | None = None, *, serial: bool | None = None) -> _kernels.Kernel:
    """Makes compiled code a JAX operation that is called directly: without Python or the GIL, on XLA's threads.

    Args:
      fn: a ufunc or a gufunc, as from NumPy, SciPy or numba; a numba cfunc; or a ctypes or cffi function whose types
        are declared. The operation keeps it alive.
      signature: for a C function that takes pointers, as for a kernel. Its parameters are the operands, the results
        that it does not return, and optionally then the size of each named dimension.
      serial: whether calls take turns with all other serial code in the process. By default those of a C function do if
        its library shows global or static variables.

    Raises:
      UnsupportedError: `fn` needs Python, and so `host_op`, or has a type that cannot be passed.
    """
    return NativeKernel(fn, signature, None if serial is None else bool(serial))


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


def _why_serial(code: Code, serial: bool | None) -> str | None:
    if serial:
        return "it was made with serial=True"
    if code.has_own_threads:
        return "it has threads of its own"
    return why_callers_are_serial(code.library, set()) if serial is None else None


class NativeKernel(_kernels.Kernel):
    def __init__(self, fn: Any, signature: str | None, serial: bool | None) -> None:
        self._fn, self._given = fn, (signature, serial)
        self._code = code = reading.read(fn, signature)
        functions = [Function(0, params) for params in code.overloads]
        entries = {code.name: Entry(str(code.signature), "", functions)}
        source = _kernels.Source(names.live_image(code), entries, code.name, serial, _why_serial(code, serial))
        super().__init__(source, code.name, code.signature, *match_functions(code.signature, functions))

    def _choose(self, types: tuple[OperandType, ...], results: tuple[np.dtype, ...] | None) -> Overload:
        """A ufunc's loops may be different algorithms, so NumPy's choice comes first."""
        wanted = self._code.own_choice(types) if results is None else None
        theirs = next((overload for overload in self._overloads if overload.operands == wanted), None)
        if theirs and (_compat.x64_enabled() or not is_wide(theirs)):
            return theirs
        narrower = super()._choose(types, results)
        if theirs and any(
            a.kind in "iu" and b.kind in "fc" for a, b in zip(theirs.operands, narrower.operands, strict=True)
        ):
            raise TypeError(
                f"NumPy runs the loop {theirs} of {self.__name__} for these operands, which needs "
                f'jax.config.update("jax_enable_x64", True). Or convert the integers, to run {narrower}'
            )
        return narrower

    def _op(self, overload: Overload, keywords: Mapping[str, Any], operands: Sequence[Any]) -> NativeOp:
        name, signature = self.__name__, self._signature
        cores = signature.core_shapes(name, [np.shape(x) for x in operands])
        sizes = self._code.sizes(cores, {key: keywords[key] for key in signature.keywords if key in keywords})
        fields = (name, signature, signature.keyword_sizes(name, sizes), overload.results, (), self._image)
        return NativeOp(*fields, overload.index, (), False, self, why_serial=self._source.why_serial)

    def __reduce__(self) -> Any:
        signature, serial = self._given
        return functools.partial(native_op, serial=serial), (self._fn, signature)

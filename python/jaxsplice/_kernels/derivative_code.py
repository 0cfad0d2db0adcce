"""Finds the code for a derivative of a differentiable kernel: in its library, or by building it."""

import enum
import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .. import _module, _toolchain
from .._base.errors import CompileError, DerivativeError
from .images import Entry, Function, map_image
from .overload import Overload

SUFFIX = "__derivative"  # as in abi.h
ON_DEMAND = "JAXSPLICE_DETAIL_ON_DEMAND"  # as in autodiff.h

_ADVICE = (
    "In a derivative, T is a class. Keep every value that depends on an operand a T, and make what it is passed to a "
    "template. Write int(x) for an index, and js::value(x) for a plain float that needs no derivative. Call <cmath> "
    "as exp(x) and not std::exp(x), or include <jaxsplice/autodiff.h> before your own headers. Give a library's "
    "function its derivative with js::with_derivatives."
)


class Method(enum.IntEnum):
    """As in abi.h."""

    FORWARD = 1
    SWEEPS = 2
    TAPE = 3


class Request(NamedTuple):
    dtype: np.dtype
    method: Method
    lanes: int
    results: tuple[int, ...]  # those that have a cotangent
    slots: tuple[tuple[int, ...], ...]  # the operands in each


class Found(NamedTuple):
    image: _module.Image
    index: int  # type: ignore[assignment]
    function: Function
    slots: tuple[tuple[int, ...], ...]  # the operands that it has arrays for, which may be more than were asked
    lanes: int


class Carried(NamedTuple):
    """The derivatives that a library holds beside its functions."""

    image: _module.Image
    entry: Entry


_CARRIED_LANES = 4  # as in TwoOrders


class DerivativeCode:
    """`operands` and `results` are those of type T. `variables` are those that other kernels may set."""

    def __init__(
        self, name: str, overloads: Sequence[Overload], origin: _toolchain.Snapshot | Carried, variables: Sequence[str]
    ) -> None:
        single, double = overloads
        self.name = name
        self.operands = _differing(single.operands, double.operands)
        self.results = _differing(single.results, double.results)
        # Where each result is among the function's parameters.
        self._places = (*single.in_place, *range(len(single.operands), len(single.operands) + len(single.results)))
        self._origin = origin
        self._variables = variables
        self._built: dict[Request, Found] = {}
        self._lock = threading.Lock()

    def result_mask(self, results: Iterable[int]) -> int:
        return mask(self._places[i] for i in results)

    def find(self, request: Request) -> Found:
        if isinstance(self._origin, Carried):
            found = self._look_up(request, *self._origin)
        else:
            with self._lock:
                if request not in self._built:
                    self._built[request] = self._build(request, self._origin)
                found = self._built[request]
        if not found.function.params:
            raise DerivativeError(
                f"the derivative of order {len(request.slots)} of {self.name} would take over 64 arrays, since each "
                "order adds one for each operand. Pack its scalars into one operand, as js::In<T, 1>"
            )
        return found

    def _look_up(self, request: Request, image: _module.Image, entry: Entry) -> Found:
        order = len(request.slots)
        matches = [i for i, f in enumerate(entry.functions) if f.flags >> 8 == order << 8 | request.method]
        if not matches and self._variables:
            raise self._cannot_share(f"its library holds only two orders of derivatives, and order {order} is needed")
        if not matches:
            raise DerivativeError(
                f"{self.name} came from load_library, which has its first two derivatives, but order {order} is "
                "needed. Load its source with jaxsplice.cpp.load"
            )
        index = matches[0] if request.dtype == np.float32 else matches[1]
        return Found(image, index, entry.functions[index], (self.operands,) * order, _CARRIED_LANES)

    def _build(self, request: Request, source: _toolchain.Snapshot) -> Found:
        arguments = [
            "float" if request.dtype == np.float32 else "double",
            f"::jaxsplice::detail::autodiff::k{request.method.name.title()}",
            str(request.lanes),
            *(f"{bits}u" for bits in (self.result_mask(request.results), *map(mask, request.slots))),
        ]
        defines = [f"JAXSPLICE_DETAIL_OF={self.name}", f"JAXSPLICE_DETAIL_REQUEST={','.join(arguments)}"]
        try:
            # The function's own build has shown any warnings. OpenMP would promise what a tape cannot keep.
            data, recipe = source.build(defines, ["-w", "-fno-openmp", "-fno-openmp-simd"])
        except CompileError as error:
            # The compiler's output is long. Where no assertion has named the remedy, the advice comes first.
            needs_advice = "autodiff::Number" in str(error) and "(a kernel " not in str(error).partition("\n")[0]
            advice = f". {_ADVICE}\n\n" if needs_advice else ": "
            raise CompileError(f"cannot differentiate {self.name}{advice}{error}") from None
        if self._variables:
            raise self._cannot_share("its derivatives could not be built together with the other kernels")
        image, entries = map_image(data, f"the derivative of {self.name}", recipe=recipe)
        return Found(image, 0, entries[self.name + SUFFIX].functions[0], request.slots, request.lanes)

    def _cannot_share(self, reason: str) -> DerivativeError:
        return DerivativeError(
            f"cannot differentiate {self.name}: {reason}. A separate build would not see what other kernels write to "
            f"{', '.join(self._variables)}. Make those const, or pass them as operands or attributes"
        )


def mask(places: Iterable[int]) -> int:
    return sum(1 << place for place in places)


def _differing(single: Sequence[np.dtype], double: Sequence[np.dtype]) -> tuple[int, ...]:
    pairs = enumerate(zip(single, double, strict=True))
    return tuple(i for i, (narrow, wide) in pairs if narrow == np.float32 and wide == np.float64)

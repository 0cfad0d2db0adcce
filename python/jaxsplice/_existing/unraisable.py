"""Keeps an exception in a C function from being printed as well as raised.

A numba cfunc, or a Cython function that is `noexcept`, has no way to return an exception. It hands the exception to
`sys.unraisablehook` and returns zero. An audit hook in bindings/native.cc then fails the call.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from .. import _native


@dataclass(frozen=True)
class _Hook:
    earlier: Callable[["sys.UnraisableHookArgs"], object]

    def __call__(self, unraisable: "sys.UnraisableHookArgs") -> None:
        if not _native.fail_running_function(f"it raised {unraisable.exc_value!r}"):
            self.earlier(unraisable)


def watch() -> None:
    if not isinstance(sys.unraisablehook, _Hook):
        sys.unraisablehook = _Hook(sys.unraisablehook)

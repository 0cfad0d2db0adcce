"""Decides whether a kernel may run on several threads at once, if its user has not said."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from .. import _toolchain
from .._toolchain import elf
from .binding import SYSTEM
from .loader import file_loaded_as

_LISTED = 3  # names in a reason
# Libraries that are made for many threads, and Python with its extensions, whose variables serve Python.
_THREAD_SAFE = re.compile(r"lib(gfortran|quadmath|[gi]?omp|tbb|gsl|mkl|cu[a-z]+\.|\w*openblas)|.*(python|\.abi3\.)")


def why_serial(serial: bool | None, library: bytes, sources: Iterable[str]) -> str | None:
    """Return why all of a loaded library's kernels must take turns, or None if they need not."""
    if serial is not None:
        return "it was loaded with serial=True" if serial else None
    names = _toolchain.shared_variables(library, sources)
    if names is None:
        return "its library's symbols are stripped, so its variables cannot be seen"
    return _why_shared("its library", library, names, set())


def why_callers_are_serial(library: Path | None, seen: set[Path]) -> str | None:
    """Return why calls of a shared library that someone else built must take turns, as far as its symbols show."""
    if library is None or library in seen or SYSTEM.match(library.name) or _THREAD_SAFE.match(library.name):
        return None
    seen.add(library)
    if not library.is_file():
        return f"{library.name} has been deleted, so its variables cannot be seen"
    data = library.read_bytes()
    return _why_shared(library.name, data, _toolchain.visible_variables(data), seen)


def _why_shared(what: str, library: bytes, names: Sequence[str], seen: set[Path]) -> str | None:
    """`names` are the library's own variables. Without any, it may still reach those of the libraries that it needs."""
    if names:
        more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
        return f"all calls of {what} share the variables {', '.join(names[:_LISTED])}{more}"
    if calls := _toolchain.stateful_calls(library):
        return f"all calls of {what} share the state of {', '.join(calls)}"
    reasons = (why_callers_are_serial(file_loaded_as(name), seen) for name in elf.Library(library).needed())
    return next(filter(None, reasons), None)

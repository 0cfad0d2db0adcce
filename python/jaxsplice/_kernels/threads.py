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
    if names:
        return _sharing("its library", names)
    needed = map(file_loaded_as, elf.Library(library).needed())
    return next(filter(None, map(why_callers_are_serial, needed)), None)


def why_callers_are_serial(library: Path | None) -> str | None:
    """Return why calls of a shared library that someone else built must take turns, as far as its symbols show."""
    if library is None or SYSTEM.match(library.name) or _THREAD_SAFE.match(library.name):
        return None
    if not library.is_file():
        return f"{library.name} has been deleted, so its variables cannot be seen"
    names = _toolchain.visible_variables(library.read_bytes())
    return _sharing(library.name, names) if names else None


def _sharing(library: str, names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return f"all calls of {library} share the variables {', '.join(names[:_LISTED])}{more}"

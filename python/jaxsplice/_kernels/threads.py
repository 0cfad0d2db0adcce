"""Decides whether a kernel may run on several threads at once, if its user has not said."""

from collections.abc import Iterable

from .. import _toolchain

_LISTED = 3  # names in a reason


def why_serial(serial: bool | None, library: bytes, sources: Iterable[str]) -> str | None:
    """Return why all of a library's kernels must take turns, or None if they need not."""
    if serial is not None:
        return "it was loaded with serial=True" if serial else None
    names = _toolchain.shared_variables(library, sources)
    if names is None:
        return "its library's symbols are stripped, so its variables cannot be seen"
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return f"all calls of its library share the variables {', '.join(names[:_LISTED])}{more}" if names else None

"""Asks the system's loader about the shared libraries in this process."""

import ctypes
import os
from pathlib import Path

_process = ctypes.CDLL(None)
_LINK_MAP = 2  # what dlinfo is asked for


class _Place(ctypes.Structure):
    """The C library's Dl_info."""

    _fields_ = (("file", ctypes.c_char_p), *((name, ctypes.c_void_p) for name in ("base", "symbol", "address")))


class _LinkMap(ctypes.Structure):
    """The start of the C library's link_map."""

    _fields_ = (("base", ctypes.c_void_p), ("file", ctypes.c_char_p))


def file_at(address: int | None) -> Path | None:
    """Return the file that the code at this address came from, if any."""
    place = _Place()
    return Path(os.fsdecode(place.file)) if _process.dladdr(ctypes.c_void_p(address), ctypes.byref(place)) else None


def file_with_symbol(name: str) -> Path | None:
    """Return the file whose symbol of that name every newly loaded library would get, if any has one."""
    try:
        return file_at(ctypes.cast(_process[name], ctypes.c_void_p).value)
    except AttributeError:
        return None


def file_loaded_as(name: str) -> Path | None:
    """Return the file of the loaded library that another one needs by this name."""
    try:
        library = ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        return None
    entry = ctypes.POINTER(_LinkMap)()
    _process.dlinfo(ctypes.c_void_p(library._handle), _LINK_MAP, ctypes.byref(entry))
    return Path(os.fsdecode(entry.contents.file))

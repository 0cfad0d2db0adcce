"""Source files as editors save them."""

import codecs
import os
from pathlib import Path

from .._base.errors import CompileError

# UTF-32 stands first, since its little-endian mark starts with UTF-16's.
_WIDE_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read(source: Path) -> bytes:
    try:
        return source.read_bytes()
    except OSError as error:
        raise CompileError(f"cannot read the source file {source}: {error.strerror}") from None


def wide_encoding(data: bytes) -> str | None:
    return next((name for name, marks in _WIDE_ENCODINGS.items() if data.startswith(marks)), None)


def text_of(source: Path) -> str:
    data = read(source)
    encoding = wide_encoding(data)
    return data.decode(encoding, "replace") if encoding else data.decode("utf-8-sig", "surrogateescape")


def c_string(source: Path) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(source)) + '"'

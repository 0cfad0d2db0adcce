"""A library carries a description of itself, its "manifest", for `python -m jaxsplice inspect` to show.

The manifest is a header and some JSON, and the module follows it. It is found by searching a file for its magic bytes.
"""

import json
import struct
from typing import Any

from .._base.errors import LoadError

VERSION = 1
_MAGIC = b"\x89JXSPLICE LIBRARY\r\n\x1a"
_HEADER = struct.Struct(f"<{len(_MAGIC)}sIII")  # magic, version, bytes of JSON, bytes of module


def pack(fields: dict[str, Any], module: bytes) -> tuple[bytes, int]:
    """Return the manifest with the module after it, and the offset of the module, which is a multiple of 16."""
    text = json.dumps(fields).encode()
    text += b" " * (-(_HEADER.size + len(text)) % 16)
    return _HEADER.pack(_MAGIC, VERSION, len(text), len(module)) + text + module, _HEADER.size + len(text)


def find_all(data: bytes) -> list[tuple[dict[str, Any], bytes]]:
    """Return the fields and the module of each library that is linked into a file."""
    libraries = []
    start = data.find(_MAGIC)
    while start >= 0:
        try:
            _, version, text_size, module_size = _HEADER.unpack_from(data, start)
            if version > VERSION:
                raise LoadError(
                    f"the library has format {version}, but this jaxsplice reads up to {VERSION}. Upgrade it"
                )
            text_start = start + _HEADER.size
            module_start = text_start + text_size
            end = module_start + module_size
            libraries.append((json.loads(data[text_start:module_start]), data[module_start:end]))
        except (struct.error, ValueError, RecursionError):
            raise LoadError("the library is damaged: its description cannot be read. Build it again") from None
        start = data.find(_MAGIC, end)
    return libraries

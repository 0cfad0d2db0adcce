"""The code for GPUs that an image holds."""

import re
import struct
from collections.abc import Iterator

from .model import PTX_TRIPLE, Image

# nvcc puts a fat binary in the library for each source. It is a header, and then entries that each have their own.
_START = re.compile(re.escape(struct.pack("<IHH", 0xBA55ED50, 1, 16)))
_SIZE = struct.Struct("<Q")
_ENTRY = struct.Struct("<H2xIQ12xI")  # kind, bytes of the header, bytes after it, architecture
_KINDS = {1: "PTX for compute_", 2: "machine code for sm_"}


def device_code(image: Image) -> list[str]:
    """Such as "machine code for sm_90"."""
    if image.triple == PTX_TRIPLE and image.data.startswith(b"\x7fELF"):  # it notes the options that built it
        return [f"machine code for {name.decode()}" for name in re.findall(rb"-arch (sm_\w+)", image.data)[:1]]
    if image.triple == PTX_TRIPLE:
        return [f"PTX for {name.decode()}" for name in re.findall(rb"^\s*\.target\s+(\w+)", image.data, re.MULTILINE)]
    return list(dict.fromkeys(x for found in _START.finditer(image.data) for x in _entries(image.data, found.end())))


def _entries(data: bytes, offset: int) -> Iterator[str]:
    end = min(offset + _SIZE.size + int.from_bytes(data[offset : offset + _SIZE.size], "little"), len(data))
    offset += _SIZE.size
    while offset + _ENTRY.size <= end:
        kind, header, size, architecture = _ENTRY.unpack_from(data, offset)
        if kind in _KINDS:
            yield f"{_KINDS[kind]}{architecture}"
        offset += max(header + size, _ENTRY.size)

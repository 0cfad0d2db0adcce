"""Renames the symbols of object files, so that two builds of the same code can be linked into one program.

objcopy could do it, but a host's own cannot read objects for every target.
"""

import struct
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from .._errors import CompileError

_SYMBOL_TABLE, _GROUP = 2, 17


@dataclass(frozen=True)
class _Symbol:
    place: int  # of its record, which starts with the offset of its name
    name: bytes
    is_defined: bool
    is_shared: bool  # other objects can see it, or it names a group that the linker merges by name


class Object:
    """A little-endian relocatable ELF file."""

    def __init__(self, data: bytes) -> None:
        if data[:4] != b"\x7fELF" or data[5] != 1:
            raise CompileError("the compiler did not make an ELF object. Remove any flag such as -flto")
        self._data, self._wide = data, data[4] == 2
        table, size, count = struct.unpack_from("<40xQ10xHH" if self._wide else "<32xI10xHH", data)
        header = struct.Struct("<4xI16xQQII" if self._wide else "<4xI8xIIII")  # kind, offset, size, link, info
        count = count or header.unpack_from(data, table)[2]
        sections = [header.unpack_from(data, table + i * size) for i in range(count)]
        self._signatures = {info for kind, *_, info in sections if kind == _GROUP}
        _, self._start, self._size, link, _ = next((s for s in sections if s[0] == _SYMBOL_TABLE), (0,) * 5)
        self._names = data[sections[link][1] : sections[link][1] + sections[link][2]]
        self._names_header = table + link * size + (24 if self._wide else 16)

    def _symbols(self) -> Iterator[_Symbol]:
        record = struct.Struct("<IBxH16x" if self._wide else "<I8xBxH")  # name, binding and type, section
        for index in range(1, self._size // record.size):
            place = self._start + index * record.size
            offset, info, section = record.unpack_from(self._data, place)
            name = self._names[offset : self._names.index(0, offset)]
            yield _Symbol(place, name, section != 0, bool(name) and (info >> 4 != 0 or index in self._signatures))

    def names(self, defined: bool) -> set[bytes]:
        return {symbol.name for symbol in self._symbols() if symbol.is_shared and symbol.is_defined == defined}

    def renamed(self, chosen: Collection[bytes], prefix: bytes) -> bytes:
        """The longer table of names goes at the end of the file."""
        data, names = bytearray(self._data), bytearray(self._names)
        for symbol in self._symbols():
            if symbol.is_shared and symbol.name in chosen:
                struct.pack_into("<I", data, symbol.place, len(names))
                names += prefix + symbol.name + b"\0"
        struct.pack_into("<QQ" if self._wide else "<II", data, self._names_header, len(data), len(names))
        return bytes(data + names)

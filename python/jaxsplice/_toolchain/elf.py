"""The symbols of ELF files.

Those of an object file can be renamed, so that two builds of the same code can be linked into one program. objcopy
could do it, but a host's own cannot read objects for every target.
"""

import struct
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from .._base.errors import CompileError

_SYMBOL_TABLE, _DYNAMIC, _DYNAMIC_SYMBOLS, _GROUP = 2, 6, 11, 17  # kinds of section
_VARIABLE, _LOCAL, _GLOBAL = 1, 0, 1  # a kind of symbol, and two bindings
_WRITABLE = 1  # a section's flag
_NEEDED = 1  # a kind of entry in the dynamic section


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


class Library:
    """A 64-bit, little-endian shared library. One whose table of sections is missing or damaged has no symbols."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        table, size, count, names = struct.unpack_from("<40xQ10xHHH", data)
        header = struct.Struct("<IIQ8xQQI")  # name, kind, flags, offset, size, link
        is_whole = size >= header.size and names < count and table + size * count <= len(data)
        self._sections = [header.unpack_from(data, table + i * size) for i in range(count if is_whole else 0)]
        # The loader makes .data.rel.ro read-only once it has filled it in.
        self._writable = {
            i
            for i, (name, _, flags, *_) in enumerate(self._sections)
            if flags & _WRITABLE and not self._text(names, name).startswith(".data.rel.ro")
        }

    def _text(self, section: int, offset: int) -> str:
        start = self._sections[section][3] + offset
        return self._data[start : self._data.find(0, start)].decode(errors="replace")

    def _symbols(self, table: int) -> Iterator[tuple[str, int, int, int, int]]:
        """Yield each symbol's name, binding, kind, section and size."""
        for _, kind, _, start, size, link in self._sections:
            records = self._data[start : start + size] if kind == table else b""
            for name, info, section, length in struct.iter_unpack("<IBxH8xQ", records):
                yield self._text(link, name), info >> 4, info & 15, section, length

    def needed(self) -> Iterator[str]:
        """Yield the names of the shared libraries that it is linked with."""
        for _, kind, _, start, size, link in self._sections:
            entries = struct.iter_unpack("<qQ", self._data[start : start + size] if kind == _DYNAMIC else b"")
            yield from (self._text(link, value) for tag, value in entries if tag == _NEEDED)

    def variables(self, only_exported: bool = False) -> list[str] | None:
        """Return the names of those that can be written and are not thread-local, or None if it was stripped."""
        symbols = list(self._symbols(_DYNAMIC_SYMBOLS if only_exported else _SYMBOL_TABLE))
        found = [
            name for name, _, kind, place, size in symbols if kind == _VARIABLE and place in self._writable and size
        ]
        return found if symbols else None

    def imported(self) -> set[str]:
        return {name for name, _, _, section, _ in self._symbols(_DYNAMIC_SYMBOLS) if name and section == 0}

    def exported(self) -> dict[str, bool]:
        """Return each name, and whether it is weak: whether it may be defined elsewhere too."""
        symbols = self._symbols(_DYNAMIC_SYMBOLS)
        return {name: binding != _GLOBAL for name, binding, _, section, _ in symbols if section and binding != _LOCAL}

"""Finds the place that an instruction of generated code belongs to, from its image's DWARF debug data.

The code was built with a place's number as the line number of each of its lines; see _compiler/emit/places.py. Most
instructions, though, come from functions in jaxsplice's headers that were inlined. For those, it is the record of the
inlined call that has the number.
"""

import bisect
import functools
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ... import _module, _native
from ..._compiler.emit.places import PLACES_FILE, Place
from ..._compiler.ir.remarks import Kind, Remark

_UNKNOWN = Place((), Remark(Kind.GENERATED, "the start of generated code, or of its part on a thread"))


class AddressMap:
    """Maps addresses in loaded images to places. `numbers` has the line number that stands for each place."""

    def __init__(self, images: Sequence[_module.Image], numbers: Mapping[Any, int]) -> None:
        self._places: dict[int, Place] = {number: place for place, number in numbers.items()}
        self._images = [_Image(image) for image in images]

    def place_of(self, address: int, mark: int) -> Place | None:
        """Return a sample's place, or None if its thread was running some other program.

        An address that is not in a generated function, but in a micro-kernel or in libm, gets the place of the `mark`.
        """
        image = next((image for image in self._images if address in image.addresses), None)
        number = image.number_at(address - image.addresses.start) if image else None
        return self._places.get(number or mark, _UNKNOWN if image else None)


class _Image:
    def __init__(self, image: _module.Image) -> None:
        from elftools.elf.elffile import ELFFile  # It takes 0.1 s to import, which only a profile should pay.

        self._elf = ELFFile(io.BytesIO(image.data))
        start = _native.image_address(image.digest)
        size = max(segment["p_vaddr"] + segment["p_memsz"] for segment in self._elf.iter_segments("PT_LOAD"))
        self.addresses = range(start, start + size)

    @functools.cached_property
    def _units(self) -> list["_Unit"]:
        return list(map(_Unit, self._elf.get_dwarf_info().iter_CUs()))

    def number_at(self, offset: int) -> int | None:
        return next((unit.number_at(offset) for unit in self._units if unit.holds(offset)), None)


class _Row(NamedTuple):
    """A row of the table of lines. It holds from its address up to that of the next row."""

    address: int
    number: int | None  # None for a line of another file


class _Unit:
    """The debug data of one file of C++. Each part is read when it is first needed, since that is slow."""

    def __init__(self, unit: Any) -> None:
        self._unit = unit
        self._top = unit.get_top_DIE()
        self._ranges = self._ranges_of(self._top)
        self._program = unit.dwarfinfo.line_program_for_CU(unit)
        files = enumerate(self._program["file_entry"], start=1 if self._program["version"] < 5 else 0)
        self._files_of_places = {k for k, file in files if file.name == PLACES_FILE.encode()}
        self._scopes: dict[int, list[tuple[range, Any]]] = {}  # by the offset of the entry that they are in

    def holds(self, offset: int) -> bool:
        return any(offset in addresses for addresses in self._ranges)

    def number_at(self, offset: int) -> int | None:
        """Return the number of the instruction's own line, or else that of the innermost inlined call that has one."""
        row = self._rows[bisect.bisect_right(self._rows, offset, key=lambda row: row.address) - 1]
        if row.number:
            return row.number
        number, entry = None, self._top
        while entry := next((inner for addresses, inner in self._scopes_in(entry) if offset in addresses), None):
            attributes = entry.attributes
            if "DW_AT_call_file" in attributes and attributes["DW_AT_call_file"].value in self._files_of_places:
                number = attributes["DW_AT_call_line"].value
        return number

    @functools.cached_property
    def _rows(self) -> list[_Row]:
        states = (entry.state for entry in self._program.get_entries() if entry.state)
        rows = (
            _Row(x.address, x.line if x.file in self._files_of_places else None) for x in states if not x.end_sequence
        )
        return sorted(rows, key=lambda row: row.address)

    def _scopes_in(self, entry: Any) -> list[tuple[range, Any]]:
        """Return the functions, blocks and inlined calls directly inside an entry, once for each of their ranges."""
        if entry.offset not in self._scopes:
            scopes = _entries_with_code(entry)
            self._scopes[entry.offset] = [(addresses, x) for x in scopes for addresses in self._ranges_of(x)]
        return self._scopes[entry.offset]

    def _ranges_of(self, entry: Any) -> list[range]:
        attributes = entry.attributes
        if "DW_AT_high_pc" in attributes:
            low = attributes["DW_AT_low_pc"].value
            return [range(low, low + attributes["DW_AT_high_pc"].value)]
        if "DW_AT_ranges" not in attributes:
            return []
        base, ranges = self._top.attributes["DW_AT_low_pc"].value, []
        lists = self._unit.dwarfinfo.range_lists()
        for item in lists.get_range_list_at_offset(attributes["DW_AT_ranges"].value, cu=self._unit):
            if hasattr(item, "base_address"):
                base = item.base_address
            else:
                start = 0 if item.is_absolute else base
                ranges.append(range(start + item.begin_offset, start + item.end_offset))
        return ranges


def _entries_with_code(entry: Any) -> Iterator[Any]:
    """Yield the entries inside one that have addresses. It looks through namespaces, classes and the like."""
    for child in entry.iter_children():
        if "DW_AT_high_pc" in child.attributes or "DW_AT_ranges" in child.attributes:
            yield child
        elif child.tag != "DW_TAG_subprogram":
            yield from _entries_with_code(child)

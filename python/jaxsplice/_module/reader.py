"""Reads a serialized module back, to show or inspect it. Running one is the C++ verifier's concern."""

import struct
import zlib
from typing import Any

from .._base.errors import LoadError
from . import records
from .dtypes import DTYPES
from .model import (
    Allocation,
    Call,
    Callback,
    CallbackKind,
    Copy,
    Fill,
    Image,
    Launch,
    Module,
    Overlap,
    Ptx,
    Raise,
    Routine,
    Sequence,
    Slice,
    Switch,
    Thunk,
    Try,
    Variable,
    While,
)
from .records import Role, Section, ThunkKind


def read(data: bytes) -> Module:
    if not records.MAGIC.startswith(data[: len(records.MAGIC)]):
        raise LoadError("these bytes are not a jaxsplice module")
    try:
        return _Reader(_sections(data)).module()
    except (struct.error, LookupError, ValueError) as error:
        raise LoadError(f"the module is damaged: {error}. Trace or export the function again") from error


def count_slices(data: bytes) -> int:
    return len(_sections(data)[Section.SLICES]) // records.RECORDS[Section.SLICES].size


def _sections(data: bytes) -> dict[Section, bytes]:
    _, version, checksum, features, size, count = records.HEADER.unpack_from(data)
    if version > records.VERSION:
        raise LoadError(
            f"the module has format version {version}, but this jaxsplice reads up to version "
            f"{records.VERSION}. Upgrade jaxsplice"
        )
    if size != len(data):
        raise ValueError(f"it has {len(data)} bytes, where its header says {size}")
    if version == 0 or checksum != zlib.crc32(data[records.CHECKED_FROM :]):
        raise ValueError("its checksum does not match")
    if unknown := features & ~records.KNOWN_FEATURES:
        raise LoadError(f"the module needs features that this jaxsplice lacks (bits {unknown}). Upgrade jaxsplice")
    sections = dict.fromkeys(Section, b"")
    for i in range(count):
        kind, width, offset, length = records.SECTION.unpack_from(data, records.HEADER.size + i * records.SECTION.size)
        if kind in sections:
            sections[kind] = _span(data, offset, width * length)
    return sections


def _span(items: Any, first: int, count: int) -> Any:
    if first + count > len(items):
        raise ValueError("a reference is out of range")
    return items[first : first + count]


class _Reader:
    def __init__(self, sections: dict[Section, bytes]) -> None:
        self._sections = sections
        self._words = [word for (word,) in self._records(Section.WORDS)]
        self._buffers = [self._buffer(*fields) for fields in self._records(Section.BUFFERS)]
        self._slices = [self._slice(*fields) for fields in self._records(Section.SLICES)]
        self._images = [self._image(*fields) for fields in self._records(Section.IMAGES)]
        self._callbacks = [self._callback(*fields) for fields in self._records(Section.CALLBACKS)]
        self._orphans: dict[int, tuple[Thunk, int]] = {}  # with their depths

    def module(self) -> Module:
        for index, fields in enumerate(self._records(Section.THUNKS)):
            self._orphans[index] = self._thunk(*fields)
        ((root, _),) = self._orphans.values()
        operands, outputs, scratch = (
            tuple(buffer for role, buffer in self._buffers if role in roles)
            for roles in ([Role.OPERAND], [Role.ALIASED, Role.OUTPUT], [Role.SCRATCH])
        )
        return Module(operands, outputs, root, scratch)

    def _records(self, section: Section) -> list[tuple[Any, ...]]:
        return list(records.RECORDS[section].iter_unpack(self._sections[section]))

    def _bytes(self, first: int, count: int) -> bytes:
        return bytes(_span(self._sections[Section.BYTES], first, count))

    def _buffer(self, role: int, dtype: int, flags: int, alias: int, *ranges: int) -> tuple[Role, Allocation]:
        dims = tuple(Variable(-1 - word) if word < 0 else word for word in _span(self._words, *ranges[:2]))
        if ranges[3] % DTYPES[dtype].itemsize:
            raise ValueError("a constant has data of the wrong size")
        return Role(role), Allocation(
            DTYPES[dtype],
            dims,
            batched=bool(flags & records.BUFFER_BATCHED),
            alias=alias if role == Role.ALIASED else None,
            data=self._bytes(*ranges[2:]) if role == Role.CONSTANT else None,
        )

    def _slice(self, buffer: int, dtype: int, flags: int, first: int, rank: int, offset: int, axes: int) -> Slice:
        part = (DTYPES[dtype], tuple(_span(self._words, first, rank)), offset)
        return Slice(
            Allocation(*part[:2], passed=buffer) if flags & records.SLICE_PASSED else self._buffers[buffer][1],
            written=bool(flags & records.SLICE_WRITTEN),
            part=None if flags & records.SLICE_WHOLE else part,
            repeated_axes=frozenset(axis for axis in range(records.MAX_RANK) if axes >> axis & 1),
        )

    def _image(self, digest: bytes, *ranges: int) -> Image:
        features = tuple(filter(None, self._bytes(*ranges[2:4]).decode().split(",")))
        data = self._bytes(*ranges[4:])
        image = Image(data, self._bytes(*ranges[:2]).decode(), features, stands_for=None if data else digest)
        if image.digest != digest:
            raise ValueError("an image does not match its digest")
        return image

    def _callback(self, kind: int, flags: int, *ranges: int) -> Callback:
        key, data = self._bytes(*ranges[:2]).decode(), self._bytes(*ranges[2:])
        bits = records.CALLBACK_HAS_EFFECT, records.CALLBACK_DETACHED, records.CALLBACK_ON_DEVICE
        return Callback(CallbackKind(kind), key, data, *(bool(flags & bit) for bit in bits))

    def _thunk(self, kind: int, target: int, entry: int, flags: int, *ranges: int) -> tuple[Thunk, int]:
        slices = tuple(_span(self._slices, *ranges[:2]))
        children = [self._orphans.pop(child) for child in _span(self._words, *ranges[2:4])]
        payload = self._bytes(*ranges[4:])
        depth = 1 + max((depth for _, depth in children), default=0)
        if depth > records.MAX_DEPTH:
            raise ValueError("its thunks are nested too deep")
        match ThunkKind(kind):
            case ThunkKind.SEQUENCE:
                return Sequence(tuple(child for child, _ in children)), depth
            case ThunkKind.KERNEL:
                serial = bool(flags & records.THUNK_SERIAL)
                return Launch(self._images[target], payload.decode(), entry, slices, serial), depth
            case ThunkKind.ROUTINE:
                callees = tuple(child for child, _ in children)
                return Routine(self._images[target], payload.decode(), slices, callees, bool(entry)), depth
            case ThunkKind.CALLBACK:
                return Call(self._callbacks[target], slices), depth
            case ThunkKind.COPY:
                return Copy(slices[0], slices[1]), depth
            case ThunkKind.FILL:
                if len(payload) != (slices[0].part or [slices[0].buffer.dtype])[0].itemsize:
                    raise ValueError("a fill has a value of the wrong size")
                return Fill(slices[0], payload), depth
            case ThunkKind.TRY:
                return Try(children[0][0], slices[0]), depth
            case ThunkKind.RAISE:
                return Raise(slices[0], bool(entry)), depth
            case ThunkKind.SWITCH:
                return Switch(slices[0], tuple(child for child, _ in children)), depth
            case ThunkKind.WHILE:
                return While(slices[0], children[0][0], children[1][0]), depth
            case ThunkKind.OVERLAP:
                return Overlap(
                    tuple(child for child, _ in children), struct.unpack(f"<{len(children)}I", payload)
                ), depth
            case ThunkKind.PTX:
                name = payload[records.PTX_LAUNCH.size :].decode()
                return Ptx(self._images[target], name, records.PTX_LAUNCH.unpack_from(payload), slices), depth

"""Serializes a module. Equal modules give equal bytes."""

import struct
import zlib
from collections.abc import Iterable

from . import records
from .dtypes import NUMBERS
from .model import (
    Allocation,
    Call,
    Callback,
    CallbackKind,
    Copy,
    Dim,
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
    children,
)
from .records import Role, Section, ThunkKind

Range = tuple[int, int]
# The runtime finds an image by its digest alone, and every call has a module of its own. So a large image is left out.
_MAX_EMBEDDED_BYTES = 1 << 16
_FEATURES = dict.fromkeys([ThunkKind.SWITCH, ThunkKind.WHILE, ThunkKind.OVERLAP], records.FEATURE_PROGRAMS)
_FEATURES |= {ThunkKind.PTX: records.FEATURE_CUDA, ThunkKind.ROUTINE: records.FEATURE_ROUTINES}
_CALLBACK_FEATURES = {
    CallbackKind.HANDLER: records.FEATURE_PROGRAMS,
    CallbackKind.PICKLED: records.FEATURE_EXPORTS,
    CallbackKind.CHANNEL: records.FEATURE_EXPORTS,
}


def write(module: Module) -> bytes:
    writer = _Writer()
    for buffer in module.operands:
        writer.add_buffer(buffer, Role.OPERAND)
    for buffer in module.results[: len(module.outputs)]:
        writer.add_buffer(buffer, Role.OUTPUT if buffer.alias is None else Role.ALIASED)
    for buffer in module.scratch:
        writer.add_buffer(buffer, Role.SCRATCH)
    writer.add_thunk(module.root)
    return writer.finish()


def _pad(data: bytearray) -> None:
    data += bytes(-len(data) % records.ALIGNMENT)


class _Writer:
    def __init__(self) -> None:
        self._sections = {section: bytearray() for section in Section}
        self._buffers: dict[Allocation, int] = {}
        self._images: dict[bytes, int] = {}
        self._callbacks: dict[Callback, int] = {}
        self._features = 0
        self._blobs: dict[bytes, Range] = {}

    def _count(self, section: Section) -> int:
        return len(self._sections[section]) // records.RECORDS[section].size

    def _append(self, section: Section, *fields: int | bytes) -> int:
        self._sections[section] += records.RECORDS[section].pack(*fields)
        return self._count(section) - 1

    def _words(self, words: Iterable[int]) -> Range:
        first = self._count(Section.WORDS)
        for word in words:
            self._append(Section.WORDS, word)
        return first, self._count(Section.WORDS) - first

    def _dims(self, dims: tuple[Dim, ...]) -> Range:
        if len(dims) > records.MAX_RANK:
            raise ValueError(f"an array has {len(dims)} dimensions, over the limit of {records.MAX_RANK}; reshape it")
        if any(isinstance(dim, Variable) and dim.index >= records.MAX_VARIABLES for dim in dims):
            raise ValueError(f"a call has over {records.MAX_VARIABLES} different symbolic dimensions; fix some")
        return self._words(-1 - dim.index if isinstance(dim, Variable) else dim for dim in dims)

    def _bytes(self, blob: bytes) -> Range:
        if blob not in self._blobs:
            pool = self._sections[Section.BYTES]
            _pad(pool)
            _check_size(len(pool) + len(blob))
            self._blobs[blob] = (len(pool), len(blob))
            pool += blob
        return self._blobs[blob]

    def add_buffer(self, buffer: Allocation, role: Role) -> None:
        self._buffers[buffer] = self._append(
            Section.BUFFERS,
            role,
            NUMBERS[buffer.dtype],
            records.BUFFER_BATCHED * buffer.batched,
            records.NONE if buffer.alias is None else buffer.alias,
            *self._dims(buffer.dims),
            *self._bytes(buffer.data or b""),
        )

    def _slice(self, piece: Slice) -> None:
        if piece.buffer.data is not None and piece.buffer not in self._buffers:
            self.add_buffer(piece.buffer, Role.CONSTANT)
        dtype, dims, offset = piece.part or (piece.buffer.dtype, (), 0)
        flags = records.SLICE_WHOLE * (piece.part is None) | records.SLICE_WRITTEN * piece.written
        passed = piece.buffer.passed
        self._append(
            Section.SLICES,
            self._buffers[piece.buffer] if passed is None else passed,
            NUMBERS[dtype],
            flags if passed is None else flags | records.SLICE_PASSED,
            *self._dims(dims),
            offset,
            sum(1 << axis for axis in piece.repeated_axes),
        )

    def _image(self, image: Image) -> int:
        if image.digest not in self._images:
            data = image.data if len(image.data) <= _MAX_EMBEDDED_BYTES else b""
            if not data:
                self._features |= records.FEATURE_BARE_IMAGES
            self._images[image.digest] = self._append(
                Section.IMAGES,
                image.digest,
                *self._bytes(image.triple.encode()),
                *self._bytes(",".join(image.features).encode()),
                *self._bytes(data),
            )
        return self._images[image.digest]

    def _callback(self, callback: Callback) -> int:
        if callback not in self._callbacks:
            self._features |= _CALLBACK_FEATURES.get(callback.kind, 0)
            for_gpu = records.CALLBACK_DETACHED * callback.detached | records.CALLBACK_ON_DEVICE * callback.on_device
            self._features |= records.FEATURE_CUDA * bool(for_gpu)
            self._callbacks[callback] = self._append(
                Section.CALLBACKS,
                callback.kind,
                records.CALLBACK_HAS_EFFECT * callback.has_effect | for_gpu,
                *self._bytes(callback.key.encode()),
                *self._bytes(callback.data),
            )
        return self._callbacks[callback]

    def add_thunk(self, thunk: Thunk, depth: int = 1) -> int:
        if depth > records.MAX_DEPTH:
            raise ValueError(f"thunks are nested over {records.MAX_DEPTH} deep; flatten the program")
        target = entry = flags = 0
        slices: tuple[Slice, ...] = ()
        indices = [self.add_thunk(child, depth + 1) for child in children(thunk)]
        payload = b""
        match thunk:
            case Sequence():
                kind = ThunkKind.SEQUENCE
            case Launch(image, name, entry, slices, serial):
                if serial:
                    flags = records.THUNK_SERIAL
                    self._features |= records.FEATURE_SERIAL
                kind, target, payload = ThunkKind.KERNEL, self._image(image), name.encode()
            case Routine(image, name, slices, _, entry):
                kind, target, payload = ThunkKind.ROUTINE, self._image(image), name.encode()
            case Call(callback, slices):
                kind, target = ThunkKind.CALLBACK, self._callback(callback)
            case Copy(source, destination):
                kind, slices = ThunkKind.COPY, (source, destination)
            case Fill(destination, payload):
                kind, slices = ThunkKind.FILL, (destination,)
            case Try(_, message):
                kind, slices = ThunkKind.TRY, (message,)
            case Raise(message, entry):
                kind, slices = ThunkKind.RAISE, (message,)
            case Switch(index):
                kind, slices = ThunkKind.SWITCH, (index,)
            case While(flag):
                kind, slices = ThunkKind.WHILE, (flag,)
            case Overlap(_, deadlines):
                kind, payload = ThunkKind.OVERLAP, struct.pack(f"<{len(deadlines)}I", *deadlines)
            case Ptx(image, name, launch, slices):
                kind, target, payload = (
                    ThunkKind.PTX,
                    self._image(image),
                    records.PTX_LAUNCH.pack(*launch) + name.encode(),
                )
        self._features |= _FEATURES.get(kind, 0)
        first = self._count(Section.SLICES)
        _check_count(Section.SLICES, first + len(slices))
        for piece in slices:
            self._slice(piece)
        ranges = (first, len(slices), *self._words(indices), *self._bytes(payload))
        return self._append(Section.THUNKS, kind, target, entry, flags, *ranges)

    def finish(self) -> bytes:
        data = bytearray(records.HEADER.size + records.SECTION.size * len(Section))
        for i, (section, body) in enumerate(self._sections.items()):
            _check_count(section, self._count(section))
            _pad(data)
            entry = (section, records.RECORDS[section].size, len(data), self._count(section))
            records.SECTION.pack_into(data, records.HEADER.size + i * records.SECTION.size, *entry)
            data += body
        _check_size(len(data))
        layout = (self._features, len(data), len(Section))
        records.HEADER.pack_into(data, 0, records.MAGIC, records.VERSION, 0, *layout)
        checksum = zlib.crc32(memoryview(data)[records.CHECKED_FROM :])
        records.HEADER.pack_into(data, 0, records.MAGIC, records.VERSION, checksum, *layout)
        return bytes(data)


def _check_size(size: int) -> None:
    if size > records.MAX_BYTES:
        raise ValueError(f"the module is over the limit of {records.MAX_BYTES} bytes; pass large constants as operands")


def _check_count(section: Section, count: int) -> None:
    if count > records.MAX_RECORDS and section not in (Section.WORDS, Section.BYTES):
        raise ValueError(f"the module has over {records.MAX_RECORDS:,} {section.name.lower()}; split the program")

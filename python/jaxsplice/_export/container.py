"""The layout of an export file. docs/formats.md describes it."""

import hashlib
import json
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._base.errors import LoadError
from .._base.files import replacing
from .._module import Image

MAGIC = b"JXEXPORT"
VERSION = 1
_HEADER = struct.Struct("<8sI32sI")  # magic, version, SHA-256 of all that follows it, bytes of JSON
_CHECKED_FROM = _HEADER.size - 4


@dataclass(frozen=True)
class Contents:
    program: bytes  # from jax.export
    effects: list[list[list[str]]]  # for each order of derivative: the names of the ordered ones, and the others
    images: list[list[Image]]  # each as the modules name it, and then any that can stand in for it
    pickles: list[bytes]
    made_with: dict[str, str]  # the versions of python, jax and jaxsplice


def write(path: Path, contents: Contents) -> None:
    fields = {
        "made_with": contents.made_with,
        "program": len(contents.program),
        "effects": contents.effects,
        "images": [[[x.triple, x.features, len(x.data)] for x in variants] for variants in contents.images],
        "pickles": list(map(len, contents.pickles)),
    }
    text = json.dumps(fields).encode()
    parts = [text, contents.program, *(x.data for variants in contents.images for x in variants), *contents.pickles]
    digest = hashlib.sha256(struct.pack("<I", len(text)))
    for part in parts:
        digest.update(part)
    with replacing(path) as file:
        file.writelines([_HEADER.pack(MAGIC, VERSION, digest.digest(), len(text)), *parts])
        file.flush()
        os.fsync(file.fileno())


def read(data: bytes, what: str) -> Contents:
    """Runs and unpickles nothing."""
    if not data.startswith(MAGIC):
        raise LoadError(f"{what} is not a jaxsplice export, or is damaged. Make one with jaxsplice.export.save")
    try:
        return _parse(data, what)
    except (struct.error, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise LoadError(f"{what} is damaged or truncated ({error}). Copy or save it again") from None


def _parse(data: bytes, what: str) -> Contents:
    if len(data) < _HEADER.size:
        raise ValueError(f"it has only {len(data)} bytes")
    _, version, digest, size = _HEADER.unpack_from(data)
    if version > VERSION:
        raise LoadError(
            f"{what} has the newer export format version {version}, but this jaxsplice reads up to version "
            f"{VERSION}. Upgrade jaxsplice, unless the file is damaged"
        )
    if version == 0 or hashlib.sha256(memoryview(data)[_CHECKED_FROM:]).digest() != digest:
        raise ValueError("its checksum does not match")
    position = _HEADER.size

    def take(count: Any) -> bytes:
        nonlocal position
        if type(count) is not int or not 0 <= count <= len(data) - position:
            raise ValueError("a part is out of range")
        position += count
        return data[position - count : position]

    fields = json.loads(take(size))
    program = take(fields["program"])
    images = [
        [Image(take(count), str(triple), tuple(map(str, features))) for triple, features, count in variants]
        for variants in fields["images"]
    ]
    if not all(images):
        raise ValueError("an image is missing")
    made_with = {name: str(fields["made_with"][name]) for name in ("python", "jax", "jaxsplice")}
    return Contents(program, fields["effects"], images, list(map(take, fields["pickles"])), made_with)

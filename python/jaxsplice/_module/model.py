"""A module as Python objects. format.h says what each field means to the runtime."""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Variable:
    """A dimension that the caller fixes. It has one value throughout a call."""

    index: int


Dim = int | Variable


@dataclass(frozen=True, eq=False)
class Allocation:
    """An array. Its place in the Module gives its role, unless it has `data` and so is a constant.

    One that is `passed` is none of the module's. A routine gives it to a child, at that place in the call.
    """

    dtype: np.dtype
    dims: tuple[Dim, ...]
    batched: bool = False
    alias: int | None = None
    data: bytes | None = field(default=None, repr=False)
    passed: int | None = None


def constant(value: np.ndarray) -> Allocation:
    return Allocation(value.dtype, value.shape, data=value.tobytes())


@dataclass(frozen=True)
class Slice:
    """All of a buffer, or with `part` = (dtype, dims, byte offset), some of it."""

    buffer: Allocation
    written: bool = False
    part: tuple[np.dtype, tuple[int, ...], int] | None = None
    repeated_axes: frozenset[int] = frozenset()


@dataclass(frozen=True, eq=False)
class Image:
    data: bytes = field(repr=False)
    triple: str
    features: tuple[str, ...] = ()
    recipe: Any = field(default=None, repr=False)  # of generated code; it is not written
    stand_ins: tuple[Image, ...] = field(default=(), repr=False)  # machine code that an export keeps beside PTX
    stands_for: bytes | None = None  # the digest of data that a module left out

    @cached_property
    def digest(self) -> bytes:
        return self.stands_for or hashlib.sha256(self.data).digest()


class CallbackKind(enum.IntEnum):
    LIVE = 1
    NAMED = 2
    HANDLER = 3
    PICKLED = 4
    CHANNEL = 5


@dataclass(frozen=True)
class Callback:
    kind: CallbackKind
    key: str
    data: bytes = b""
    has_effect: bool = False
    detached: bool = False  # these two matter only on a GPU
    on_device: bool = False


@dataclass(frozen=True)
class Sequence:
    steps: tuple[Thunk, ...]


@dataclass(frozen=True)
class Launch:
    """The kernel thunk."""

    image: Image
    name: str
    overload: int
    slices: tuple[Slice, ...]
    serial: bool = False


@dataclass(frozen=True)
class Call:
    """The callback thunk."""

    callback: Callback
    slices: tuple[Slice, ...]


@dataclass(frozen=True)
class Copy:
    source: Slice
    target: Slice


@dataclass(frozen=True)
class Fill:
    target: Slice
    element: bytes


@dataclass(frozen=True)
class Try:
    body: Thunk
    message: Slice


@dataclass(frozen=True)
class Raise:
    message: Slice
    has_effect: bool


@dataclass(frozen=True)
class Switch:
    index: Slice
    branches: tuple[Thunk, ...]


@dataclass(frozen=True)
class While:
    flag: Slice
    test: Thunk
    body: Thunk


@dataclass(frozen=True)
class Overlap:
    """Each step has finished before the one whose index is its deadline starts."""

    steps: tuple[Thunk, ...]
    deadlines: tuple[int, ...]


PTX_TRIPLE = "nvptx64-nvidia-cuda"
NATIVE_TRIPLE = "native"  # the image only names code that the process has


@dataclass(frozen=True)
class Ptx:
    image: Image
    name: str
    launch: tuple[int, ...]  # three sizes of the grid, three of a block, and the bytes of shared memory
    slices: tuple[Slice, ...]


@dataclass(frozen=True)
class Routine:
    """Generated code, which may run its `callees`. It runs `in_parts` along the first axis of all slices, or once."""

    image: Image
    name: str
    slices: tuple[Slice, ...]
    callees: tuple[Thunk, ...] = ()
    in_parts: bool = False


Thunk = Sequence | Ptx | Launch | Routine | Call | Copy | Fill | Try | Raise | Switch | While | Overlap


def children(thunk: Thunk) -> tuple[Thunk, ...]:
    match thunk:
        case Sequence(steps) | Overlap(steps) | Switch(_, steps) | Routine(callees=steps):
            return steps
        case Try(body):
            return (body,)
        case While(_, test, body):
            return test, body
    return ()


def walk(thunk: Thunk) -> Iterator[Thunk]:
    yield thunk
    for child in children(thunk):
        yield from walk(child)


@dataclass(frozen=True)
class Module:
    operands: tuple[Allocation, ...]
    outputs: tuple[Allocation, ...]
    root: Thunk
    scratch: tuple[Allocation, ...] = ()

    @property
    def aliased(self) -> tuple[Allocation, ...]:
        return tuple(buffer for buffer in self.outputs if buffer.alias is not None)

    @property
    def results(self) -> tuple[Allocation, ...]:
        """The results of the custom call: aliased outputs, fresh outputs, then scratch."""
        fresh = (buffer for buffer in self.outputs if buffer.alias is None)
        return (*self.aliased, *fresh, *self.scratch)

    @property
    def has_effect(self) -> bool:
        return any(map(_has_effect, walk(self.root)))

    @property
    def is_capturable(self) -> bool:
        """In a CUDA graph. It must not wait for a value or call the host, and XLA may refuse it if it does nothing."""
        thunks = list(walk(self.root))
        targets = [thunk.target for thunk in thunks if isinstance(thunk, Copy | Fill)]
        targets += [
            piece for thunk in thunks if isinstance(thunk, Launch | Ptx) for piece in thunk.slices if piece.written
        ]
        works = any(piece.part is None or 0 not in piece.part[1] for piece in targets)
        return works and not any(isinstance(thunk, Call | Switch | While | Try | Raise) for thunk in thunks)


def _has_effect(thunk: Thunk) -> bool:
    match thunk:
        case Call(Callback(has_effect=has_effect)) | Raise(has_effect=has_effect):
            return has_effect
    return False

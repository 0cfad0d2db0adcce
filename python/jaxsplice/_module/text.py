"""A module as text for people."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from .device_code import device_code
from .model import (
    Allocation,
    Call,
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
)


def to_text(module: Module, whole: Mapping[bytes, Image] | None = None) -> str:
    """`whole` has, by digest, any images that the module leaves out."""
    printer = _Printer(module)
    thunks = list(printer.thunk(module.root))
    parts = {"buffers": list(printer.buffers()), "thunks": thunks, "images": list(printer.images(whole or {}))}
    return "\n".join(line for title, lines in parts.items() if lines for line in (f"{title}:", *_indented(lines)))


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _type(dtype: np.dtype, dims: tuple[Dim, ...], batched: bool = False) -> str:
    sizes = [f"d{dim.index}" if isinstance(dim, Variable) else str(dim) for dim in dims]
    return f"{dtype}[{','.join(['...'] * batched + sizes)}]"


def _value(dtype: np.dtype, data: bytes) -> str:
    values = np.frombuffer(data, dtype)
    if dtype == np.uint8 and data.endswith(b"\0") and (text := data[:-1].decode(errors="replace")).isprintable():
        return repr(text[:60])
    return ", ".join(map(str, values[:8])) + ", ..." * (len(values) > 8)


class _Printer:
    def __init__(self, module: Module) -> None:
        groups = {"in": module.operands, "out": module.outputs, "scratch": module.scratch}
        self._names = {buffer: f"{prefix}{i}" for prefix, group in groups.items() for i, buffer in enumerate(group)}
        self._num_arrays = len(self._names)
        self._images: dict[Image, str] = {}

    def buffers(self) -> Iterator[str]:
        for buffer, name in self._names.items():
            alias = "" if buffer.alias is None else f", aliases in{buffer.alias}"
            value = "" if buffer.data is None else f" = {_value(buffer.dtype, buffer.data)}"
            yield f"{name}: {_type(buffer.dtype, buffer.dims, buffer.batched)}{alias}{value}"

    def images(self, whole: Mapping[bytes, Image]) -> Iterator[str]:
        for listed, name in self._images.items():
            image = whole.get(listed.digest, listed)
            size = f"{len(image.data)} bytes" if image.data else "not in the module"
            yield f"{name}: {image.triple}, {size}, sha256 {image.digest.hex()[:16]}"
            if code := device_code(image):
                yield f"  for a GPU: {', '.join(code)}"
            if image.features:
                yield f"  needs {' '.join(image.features)}"

    def _name(self, buffer: Allocation) -> str:
        if buffer.passed is not None:
            return f"passed{buffer.passed}"
        return self._names.setdefault(buffer, f"const{len(self._names) - self._num_arrays}")

    def _slice(self, piece: Slice) -> str:
        if piece.part in (None, (piece.buffer.dtype, piece.buffer.dims, 0)):
            return self._name(piece.buffer)
        dtype, dims, offset = piece.part  # type: ignore[misc]
        return f"{self._name(piece.buffer)}+{offset} as {_type(dtype, dims)}"

    def _arguments(self, slices: tuple[Slice, ...]) -> str:
        read, written = ([self._slice(s) for s in slices if s.written == side] for side in (False, True))
        return f"({', '.join(read)}) -> ({', '.join(written)})"

    def thunk(self, thunk: Thunk) -> Iterator[str]:
        match thunk:
            case Sequence(steps):
                yield "sequence"
                for step in steps:
                    yield from _indented(self.thunk(step))
            case Launch(image, name, overload, slices, serial):
                label = self._images.setdefault(image, f"image{len(self._images)}")
                yield f"kernel {name}{self._arguments(slices)}, overload {overload} in {label}{', serial' * serial}"
            case Routine(image, name, slices, callees, in_parts):
                label = self._images.setdefault(image, f"image{len(self._images)}")
                how = ", for each part" * in_parts + ", which may call" * bool(callees)
                yield f"routine {name}{self._arguments(slices)}, in {label}{how}"
                for callee in callees:
                    yield from _indented(self.thunk(callee))
            case Ptx(image, name, launch, slices):
                label = self._images.setdefault(image, f"image{len(self._images)}")
                shared = f", {launch[6]} bytes of shared memory" if launch[6] else ""
                yield f"ptx {name}{self._arguments(slices)}, grid {launch[:3]}, block {launch[3:6]}{shared}, in {label}"
            case Call(callback, slices):
                effect = ", has effects" * callback.has_effect + ", not waited for" * callback.detached
                yield f"callback {callback.key}{self._arguments(slices)}, {callback.kind.name.lower()}{effect}"
            case Copy(source, target):
                yield f"copy {self._slice(source)} -> {self._slice(target)}"
            case Fill(target, element):
                dtype = target.part[0] if target.part else target.buffer.dtype
                yield f"fill {self._slice(target)} with {np.frombuffer(element, dtype)[0]}"
            case Try(body, message):
                yield f"try, with a failure's message to {self._slice(message)}"
                yield from _indented(self.thunk(body))
            case Raise(message):
                yield f"raise any message in {self._slice(message)}"
            case Switch(index, branches):
                yield f"switch on {self._slice(index)}"
                for branch in branches:
                    yield from _indented(self.thunk(branch))
            case While(flag, test, body):
                yield f"while {self._slice(flag)}, after the first of these"
                yield from _indented([*self.thunk(test), *self.thunk(body)])
            case Overlap(steps, deadlines):
                yield "overlap"
                for i, (step, deadline) in enumerate(zip(steps, deadlines, strict=True)):
                    head, *rest = self.thunk(step)
                    when = f"in the background, until before {deadline}: " * (deadline > i + 1)
                    yield from _indented([f"{i}: {when}{head}", *rest])

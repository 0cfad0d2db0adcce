"""The machine that code is built for."""

import functools
import platform
import re
import struct
from dataclasses import dataclass, field
from pathlib import Path

from .. import _native
from .._base.errors import LoadError


@dataclass(frozen=True)
class Target:
    triple: str
    features: tuple[str, ...] = ()
    gpus: tuple[int, ...] = field(default=(), repr=False)  # compute capabilities, lowest first; none for portable PTX

    @property
    def flags(self) -> list[str]:
        """Names each feature, because an old compiler's -march=native can misjudge a new CPU."""
        if self.triple.startswith("aarch64"):
            return ["+".join(["-march=armv8-a", *self.features])]
        wide = ["-mprefer-vector-width=512"] * ("avx512f" in self.features)
        return ["-march=x86-64", "-mtune=generic", *(f"-m{feature}" for feature in self.features), *wide]


@functools.cache
def host_target() -> Target:
    return Target(f"{platform.machine()}-linux-gnu", tuple(_native.cpu_features()))


@functools.cache
def host_gpus() -> tuple[int, ...]:
    return tuple(sorted(set(_native.compute_capabilities())))


def cpu_model() -> list[str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return sorted({line for line in lines if line.startswith(("model name", "flags", "Features", "CPU part"))})


def check_runs_here(target: Target, what: str) -> None:
    host = host_target()
    if target.triple != host.triple:
        raise LoadError(f"{what} is built for {target.triple}, but this machine is {host.triple}. Build it here")
    if missing := sorted(set(target.features) - set(host.features)):
        raise LoadError(f"{what} needs {', '.join(missing)}, which this CPU lacks. Build it on this machine")


def target_of(library: bytes, what: str) -> Target:
    """Reads a shared library's needs, and refuses one that the system's loader would crash on."""
    if not library.startswith(b"\x7fELF"):
        raise LoadError(f"{what} is not a shared library. For a source file, use jaxsplice.cpp.load")
    try:
        wide, kind, machine, table, size, count = struct.unpack_from("<4xB11xHH12xQ14xHH", library)
        segments = [struct.unpack_from("<8xQ16xQ", library, table + i * size) for i in range(count * (wide == 2))]
        whole = all(offset + length <= len(library) for offset, length in segments)
    except (struct.error, OverflowError):
        whole = False
    if not whole:
        raise LoadError(f"{what} is truncated. Build or copy it again")
    if kind != 3:
        raise LoadError(f"{what} is not a shared library. Link it with -shared")
    architecture = {62: "x86_64", 183: "aarch64"}.get(machine, f"elf{machine}")
    features = sorted({name.decode() for name in re.findall(rb"jaxsplice needs ([a-z0-9.]+)(?=\0)", library)})
    return Target(f"{architecture}-linux-gnu", tuple(features))

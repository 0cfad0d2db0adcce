"""Describes the processors that the compiler writes code for. Every figure that depends on the processor is here."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from .. import _toolchain

# The micro-kernels in detail/tile/matmul.h keep a block of sums in registers, which has this many rows.
PRODUCT_ROWS = 6


@dataclass(frozen=True)
class Cpu:
    """Describes a family of CPUs with the same vector instructions. Its sizes of caches are typical ones."""

    platform: ClassVar[str] = "cpu"
    name: str
    vector_bytes: int  # the size of a register, or zero if generated code has no explicit vectors
    registers: int  # the number of vector registers
    # A block of six rows by this many vectors of sums, with one row of the right side, fills the registers.
    product_vectors: int
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    # Work is divided for this many cores. It is not this machine's count, because results must not depend on that.
    cores: int = 4
    # A standalone library has no LAPACK, and nothing asks its loops to stop.
    is_standalone: bool = False

    def lanes(self, itemsize: int) -> int:
        """Return how many elements of this size a register holds, which is one if there are no vectors."""
        return max(self.vector_bytes // itemsize, 1)

    def lanes_for(self, length: int, itemsize: int) -> int:
        """Return the lanes of the narrowest vector that holds so many elements, or else those of a whole register."""
        next_power_of_two = 1 << (length - 1).bit_length()
        return min(self.lanes(itemsize), next_power_of_two)


@dataclass(frozen=True)
class Gpu:
    """Stands for any CUDA GPU. The generated source is the same for all of them."""

    platform: ClassVar[str] = "cuda"


Target = Cpu | Gpu

AVX512 = Cpu("AVX-512", vector_bytes=64, registers=32, product_vectors=4, l2_bytes=1 << 20)
AVX2 = Cpu("AVX2", vector_bytes=32, registers=16, product_vectors=2)
SSE = Cpu("SSE", vector_bytes=16, registers=16, product_vectors=2)
NEON = Cpu("NEON", vector_bytes=16, registers=32, product_vectors=4, l1_bytes=64 << 10)
# HVX has no IEEE floats, and LLVM loses lanes of its masks. So the code is scalar, and LLVM vectorises the loops over
# integers, under the checks in _toolchain/hexagon.py.
HEXAGON = Cpu("Hexagon", vector_bytes=0, registers=32, product_vectors=2, l1_bytes=16 << 10)


def standalone(target: Cpu) -> Cpu:
    """Return the same CPU as the target of a standalone library, which has one thread."""
    return dataclasses.replace(target, cores=1, is_standalone=True)


def target_for(machine: _toolchain.Target) -> Cpu:
    """Return the CPU with the widest vectors that a toolchain's target supports."""
    if machine.triple.startswith("hexagon"):
        return HEXAGON
    if machine.triple.startswith("aarch64"):
        return NEON
    if {"avx512f", "avx512dq", "avx512bw", "avx512vl"} <= set(machine.features):
        return AVX512
    return AVX2 if "avx2" in machine.features else SSE


def host(platform: str) -> Target:
    """Return the target for a platform of this machine, which is "cpu" or "cuda"."""
    return target_for(_toolchain.host_target()) if platform == "cpu" else Gpu()

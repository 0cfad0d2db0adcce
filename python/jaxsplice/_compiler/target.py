"""What the compiler knows of a processor. Every figure that depends on one is here."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from .. import _toolchain

PRODUCT_ROWS = 6  # of the block of sums that the micro-kernels in detail/tile/matmul.h keep in registers


@dataclass(frozen=True)
class Cpu:
    platform: ClassVar[str] = "cpu"
    name: str
    vector_bytes: int  # of a register; zero if generated code has no explicit vectors
    registers: int
    # A block of six rows by this many vectors of sums, with one row of the right side, fills the registers.
    product_vectors: int
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    # What work is divided for. It is not this machine's count, because results must not depend on that.
    cores: int = 4
    is_standalone: bool = False  # then there is no LAPACK, and nothing asks a loop to stop

    def lanes(self, itemsize: int) -> int:
        return max(self.vector_bytes // itemsize, 1)


@dataclass(frozen=True)
class Gpu:
    """Any CUDA GPU. The generated source is the same for all of them."""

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
    """Such a library has one thread."""
    return dataclasses.replace(target, cores=1, is_standalone=True)


def target_for(machine: _toolchain.Target) -> Cpu:
    if machine.triple.startswith("hexagon"):
        return HEXAGON
    if machine.triple.startswith("aarch64"):
        return NEON
    if {"avx512f", "avx512dq", "avx512bw", "avx512vl"} <= set(machine.features):
        return AVX512
    return AVX2 if "avx2" in machine.features else SSE


def host(platform: str) -> Target:
    """Return the target for this machine's CPU, or for "cuda"."""
    return target_for(_toolchain.host_target()) if platform == "cpu" else Gpu()

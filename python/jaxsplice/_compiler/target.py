"""What the compiler knows of a processor. Every figure that depends on one is here."""

import dataclasses
from dataclasses import dataclass

from .. import _toolchain


@dataclass(frozen=True)
class Target:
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


AVX512 = Target("AVX-512", vector_bytes=64, registers=32, product_vectors=4, l2_bytes=1 << 20)
AVX2 = Target("AVX2", vector_bytes=32, registers=16, product_vectors=2)
SSE = Target("SSE", vector_bytes=16, registers=16, product_vectors=2)
NEON = Target("NEON", vector_bytes=16, registers=32, product_vectors=4, l1_bytes=64 << 10)
# HVX has no IEEE floats, and LLVM loses lanes of its masks. So the code is scalar, and LLVM vectorises the loops over
# integers, under the checks in _toolchain/hexagon.py.
HEXAGON = Target("Hexagon", vector_bytes=0, registers=32, product_vectors=2, l1_bytes=16 << 10)


def standalone(target: Target) -> Target:
    """Such a library has one thread."""
    return dataclasses.replace(target, cores=1, is_standalone=True)


def target_for(machine: _toolchain.Target) -> Target:
    if machine.triple.startswith("hexagon"):
        return HEXAGON
    if machine.triple.startswith("aarch64"):
        return NEON
    if {"avx512f", "avx512dq", "avx512bw", "avx512vl"} <= set(machine.features):
        return AVX512
    return AVX2 if "avx2" in machine.features else SSE

"""The headers of generated code build for other CPUs with no C or C++ library, and use their vectors."""

import pytest
from support import run

import jaxsplice as js

SOURCE = """
#include <jaxsplice/detail/tile/math.h>
#include <jaxsplice/detail/tile/matmul.h>
namespace t = jaxsplice::tile;
extern "C" void apply(const float* x, float* y) {
#pragma omp simd
  for (int i = 0; i < 1024; ++i) {
    y[i] = t::exp(x[i]) + t::exp2(x[i]) + t::expm1(x[i]) + t::log1p(x[i]) + t::tanh(x[i]) + t::erf(x[i]);
  }
}
template struct t::Matmul<float>;
"""


@pytest.mark.parametrize(
    ("flags", "vector"),
    [
        ("--target=x86_64-none-elf -mavx2 -mfma", "%ymm"),
        ("--target=x86_64-none-elf -mavx512f -mprefer-vector-width=512", "%zmm"),
        ("--target=aarch64-none-elf", ".4s"),
        ("--target=hexagon-unknown-elf -mv68", None),
    ],
)
def test_headers_are_freestanding(flags, vector):
    options = ["-std=c++17", "-O2", "-ffreestanding", "-fno-exceptions", "-nostdlibinc", "-fopenmp-simd"]
    options.append("-fno-math-errno")
    options.append(f"-I{js.cpp.include_dir()}")
    assembly = run("clang++", *flags.split(), *options, "-S", "-o", "-", "-x", "c++", "-", input=SOURCE)
    math, _, matmul = assembly.partition(".Lfunc_end0")
    assert "apply" in math
    assert "Matmul" in matmul
    if vector:
        assert vector in math
        assert vector in matmul

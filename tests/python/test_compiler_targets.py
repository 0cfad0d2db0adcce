"""Each target's code gives the same results, and its headers build with no C or C++ library."""

import dataclasses
import os

import numpy as np
import pytest
import test_array_idioms
import test_math_bounds
import test_pallas_joining
import test_pallas_passes
import test_pallas_random
from support import ROOT, run, seeds

import jaxsplice as js
from jaxsplice import _toolchain
from jaxsplice._compiler import target

SOURCE = """
#include <jaxsplice/detail/tile/halves.h>
#include <jaxsplice/detail/tile/matmul.h>
#include <jaxsplice/detail/tile/trigonometry.h>
namespace t = jaxsplice::tile;
extern "C" void apply(float* y) {
  const auto x = t::load<t::Vector<float, LANES>>(y);
  t::store(y, t::exp(x) + t::log1p(x) + t::tanh(x) + t::erf(x) + t::atan(x) + t::pow(x, x));
}
template class t::Matmul<float, LANES, 2>;
"""


@pytest.mark.parametrize(
    ("flags", "lanes", "vector"),
    [
        ("--target=x86_64-none-elf -mavx2 -mfma", 8, "%ymm"),
        ("--target=x86_64-none-elf -mavx512f -mprefer-vector-width=512", 16, "%zmm"),
        ("--target=aarch64-none-elf", 4, ".4s"),
    ],
)
def test_headers_are_freestanding_and_need_no_vectoriser(flags, lanes, vector):
    options = ["-std=c++17", "-O2", "-ffreestanding", "-fno-exceptions", "-nostdlibinc", "-fno-math-errno"]
    options += ["-fno-vectorize", "-fno-slp-vectorize", f"-DLANES={lanes}", f"-I{js.cpp.include_dir()}"]
    assembly = run("clang++", *flags.split(), *options, "-S", "-o", "-", "-x", "c++", "-", input=SOURCE)
    math, _, matmul = assembly.partition(".Lfunc_end0")
    assert "apply" in math
    assert "Matmul" in matmul
    assert vector in math
    assert vector in matmul


@pytest.mark.slow
@pytest.mark.parametrize("size", [16, 32, 64])
def test_conversions_take_x86s_instructions_and_match_scalars(size, tmp_path):
    command = ["g++", "-O1", "-w", f"-I{js.cpp.include_dir()}", f"-DBYTES={size}", ROOT / "tests/python/casts.cpp"]
    run(*command, "-march=native", "-o", tmp_path / "casts")
    assert run(tmp_path / "casts") == "checked\n"
    if os.uname().machine == "x86_64" and size == 64:  # This CPU may have no AVX-512 to run them.
        run(*command, "-march=x86-64-v4", "-c", "-o", tmp_path / "casts.o")
        instructions = set(run("objdump", "-d", tmp_path / "casts.o").split())
        assert {"vpmovzxbq", "vpmovqb", "vrndscalepd"} <= instructions


@pytest.fixture(params=["at most AVX2", "no features", "NEON", "HEXAGON"])
def other_target(request, monkeypatch):
    """Fewer of this CPU's instructions, or another's vectors and schedules. test_aot.py runs on other CPUs."""
    host = _toolchain.host_target()
    if request.param.isupper():
        monkeypatch.setattr(target, "target_for", lambda _: getattr(target, request.param))
    else:
        kept = [name for name in host.features if "512" not in name and request.param != "no features"]
        monkeypatch.setattr(_toolchain, "host_target", lambda: dataclasses.replace(host, features=tuple(kept)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(2, first=100))
def test_random_kernels(other_target, seed):
    test_pallas_random.check(seed)
    test_pallas_passes.test_random_kernel(seed)
    program = test_pallas_joining.branching_kernel
    np.testing.assert_array_equal(program(js.pallas.pallas_call, seed), program(test_pallas_joining.interpreted, seed))


@pytest.mark.slow
@pytest.mark.parametrize("other_target", ["at most AVX2", "no features"], indirect=True)
def test_math(other_target, x64):
    test_math_bounds.test_stated_bounds("float32")


@pytest.mark.slow
def test_math_with_clang(monkeypatch, x64):
    monkeypatch.setitem(os.environ, "CXX", "clang++")
    test_math_bounds.test_stated_bounds("float32")
    test_array_idioms.test_gathers_on_vectors_fill_or_clip("float32", x64)
    test_array_idioms.test_gathers_on_vectors_fill_or_clip("float64", x64)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
@pytest.mark.parametrize("other_target", ["at most AVX2"], indirect=True)
def test_gathers_and_divisions(other_target, compiler, monkeypatch, x64):
    monkeypatch.setitem(os.environ, "CXX", compiler)
    for dtype in ("float32", "float64"):
        test_array_idioms.test_gathers_on_vectors_fill_or_clip(dtype, x64)
        test_array_idioms.test_remainders_of_floats_are_exact(dtype, x64)
    test_array_idioms.test_integers_are_divided_exactly("int32")

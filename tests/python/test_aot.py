"""Standalone libraries, run natively and under QEMU."""

import functools
import gzip
import os
import re
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from support import HEADER, ROOT, close, f32, mesh, offset_kernel, only_xla, random, run

import jaxsplice as js
from jaxsplice import thunks

# One worker runs these, so that it alone builds the support code.
pytestmark = pytest.mark.xdist_group("cross")
cross = lambda *values: pytest.param(*values, marks=pytest.mark.cross)
TARGETS = ["host", cross("aarch64"), cross("hexagon-v68")]
SOURCE = """
#include <algorithm>
#include <cmath>
void add_int8(int8_t a, int8_t b, int8_t& out) { out = static_cast<int8_t>(a + (b >> 1)); }
JAXSPLICE_KERNEL(add_int8, "(),()->()", add_int8);

void median_power(js::Context& context, js::In<float, 1> x, float& out, double power) {
  if (x[0] > 100) return context.fail("too large");
  float* copy = context.scratch<float>(x.size());
  std::copy(x.begin(), x.end(), copy);
  std::nth_element(copy, copy + x.size() / 2, copy + x.size());
  out = std::pow(std::abs(copy[x.size() / 2]), power);
}
JAXSPLICE_KERNEL(median_power, "(n)->(); power", median_power);
"""


@functools.cache
def kernels():
    return js.cpp.load_inline(HEADER + SOURCE)


def classifier(x):
    weights = random(20, 300), random(300, 5)
    logits = jax.nn.gelu(x @ weights[0] / 4 + 0.1) @ weights[1] / 16
    return {"probabilities": jax.nn.softmax(logits), "label": logits.argmax(-1)}


def softmax(x):
    def kernel(x_ref, o_ref):
        e = jnp.exp(x_ref[...] - x_ref[...].max(-1, keepdims=True))
        o_ref[...] = e / e.sum(-1, keepdims=True)

    rows = pl.BlockSpec((4, x.shape[1]), lambda i: (i, 0))
    return js.pallas.pallas_call(kernel, f32(*x.shape), grid=(pl.cdiv(len(x), 4),), in_specs=[rows], out_specs=rows)(x)


@thunks.jit(scratch_shapes=np.False_)
def shrink(x, going):
    test = lambda: thunks.call_jax(lambda x, going: going.set(abs(x[...]).max() > 0.01), x, going)
    step = lambda: thunks.async_done(thunks.async_start(lambda: thunks.call_jax(lambda x: x.set(x[...] / 3), x)))
    thunks.while_loop(going, test, step)


def everything(x, wide, a, b):
    shrink(ref := jax.new_ref(x))
    medians = lax.map(lambda row: kernels().median_power(row, power=1.5), x)
    special = jnp.sin(x) + jnp.arctan2(x, 2) + lax.lgamma(abs(x) + 1) + jnp.cbrt(x) + jnp.log(abs(x))
    return classifier(x), softmax(wide), medians, ref[...], special, kernels().add_int8(a, b), a // 7


def arguments():
    bytes_ = np.random.default_rng(0).integers(-128, 128, (2, 1000), np.int8)
    return random(7, 20), random(70, 3000), *bytes_


@pytest.mark.parametrize("target", TARGETS)
def test_runs_as_jax_does(target, tmp_path):
    artifact = js.aot.build(everything, *arguments(), target=target, out_dir=tmp_path / "a b'c")
    jax.tree.map(lambda *pair: close(*pair, 1e-4), artifact.run(*arguments()), jax.jit(everything)(*arguments()))
    with pytest.raises(js.Error, match="kernel 'median_power' failed: too large"):
        artifact.run(np.full((7, 20), 101, np.float32), *arguments()[1:])
    symbols = run("nm", "--dynamic", artifact.library)
    assert set(re.findall(r" [BDRTVW] (\w+?)_", symbols)) == {"model"}
    assert not re.search("malloc|_Zn[wa]|Py|XLA", symbols)
    text = run(sys.executable, "-m", "jaxsplice", "inspect", artifact.library)
    assert f"model, for {target}" in text and "kernel median_power(" in text


@pytest.mark.parametrize("target", TARGETS)
def test_too_little_scratch(target, tmp_path):
    function, x = lambda x: kernels().median_power(x, power=1), random(1000)
    with pytest.raises(js.Error, match="Build with scratch_bytes=4064"):
        js.aot.build(function, x, target=target, out_dir=tmp_path, scratch_bytes=100).run(x)


@pytest.mark.cross
@pytest.mark.parametrize("target, hvx", [("hexagon-v66", True), ("hexagon-v68", False), ("hexagon-v73", True)])
def test_hvx_and_the_size_of_the_runtime(target, hvx, tmp_path):
    a, b = arguments()[2:]
    artifact = js.aot.build(kernels().add_int8, a, b, target=js.aot.toolchain(target, hvx=hvx), out_dir=tmp_path)
    np.testing.assert_array_equal(artifact.run(a, b), a + (b >> 1))
    assert ("vmem" in run("llvm-objdump", "-d", "--mcpu=hexagonv68", "--mattr=+hvxv68", artifact.library)) == hvx
    assert int(run("llvm-size", artifact.library).split()[6]) < 64 * 1024


def test_a_c_program_links_two_libraries(tmp_path):
    for name, offset in [("first", 1), ("second", 2)]:
        kernel, weights = js.cpp.load_inline(offset_kernel(offset)).f, np.full((2, 100), offset, np.float32)
        weights[:, 0] = 0
        js.aot.build(lambda x, f=kernel, w=weights: f(x) * (w * x[:, None]).sum(1), f32(2), out_dir=tmp_path, name=name)
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "first.h"
        #include "second.h"
        int main(void) {
          static char a[FIRST_WORKSPACE_BYTES + 1], b[SECOND_WORKSPACE_BYTES];
          float x[2] = {1, 2}, y[2], z[2];
          if (first_run(a + 1, x, y) || second_run(b, x, z) || !first_run(a, NULL, y)) return 1;
          printf("%g %g %g %g %s", y[0], y[1], z[0], z[1], first_error(a));
        }
    """)
    for libraries in (["libfirst.a", "libsecond.a"], ["-L.", "-lfirst", "-lsecond", "-Wl,-rpath,$ORIGIN"]):
        run("cc", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "main.c", *libraries, cwd=tmp_path)
        assert run(tmp_path / "a.out") == "198 594 594 1584 the pointer to the array float32[2] is null or misaligned"


def test_refs_dtypes_and_wrong_arguments(tmp_path):
    def function(ref, options):
        shrink(ref)
        return options["mask"], options["half"] * 2, jnp.zeros((0, 2))

    ref, options = jax.new_ref(jnp.ones(2)), {"mask": np.array([True, False]), "half": np.ones(3, jnp.bfloat16)}
    artifact = js.aot.build(
        function, ref, options, out_dir=tmp_path, target="x86_64" if os.uname().machine == "x86_64" else "host"
    )
    mask, half, empty = artifact.run(ref, options)
    assert (mask.tolist(), half.tolist(), half.dtype, empty.shape) == ([True, False], [2] * 3, jnp.bfloat16, (0, 2))
    close(ref[...], np.full(2, 3.0**-5))
    with pytest.raises(TypeError, match=r"input 0 of model must be float32\[2\], but is float32\[3\]"):
        artifact.run(jax.new_ref(jnp.ones(3)), options)


def in_program(body):
    return lambda x: thunks.jit(body)(jax.new_ref(x))


def mapped(function):
    return lambda x: jax.shard_map(function, mesh=mesh(2), in_specs=jax.P("x"), out_specs=jax.P())(x)


@pytest.mark.parametrize(
    "match, function",
    [
        ("the callback sin", lambda x: js.pure_callback(np.sin, x, x)),
        ("the callback sin", lambda x: jax.pure_callback(np.sin, x, x)),
        ("the callback print", in_program(lambda x: thunks.callback(print, x))),
        ("psum is a collective", mapped(lambda x: lax.psum(x, "x"))),
        ("all_reduce is a collective", mapped(in_program(lambda x: thunks.all_reduce(x, x, "x")))),
        ("the primitive only_xla", only_xla),
        ("lapack_sgeev_ffi: eig, .* need LAPACK", lambda x: jnp.linalg.eigvals(x.reshape(2, 2))),
    ],
)
def test_refusals(match, function, tmp_path):
    with pytest.raises(js.UnsupportedError, match=match):
        js.aot.build(function, f32(4), out_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_source_that_has_changed_is_refused(tmp_path):
    (source := tmp_path / "f.cpp").write_text(offset_kernel(1))
    kernel = js.cpp.load(source).f
    source.write_text(offset_kernel(2))
    with pytest.raises(js.CompileError, match="has changed or gone since it was loaded"):
        js.aot.build(kernel, f32(4), out_dir=tmp_path)
    with pytest.raises(ValueError, match="C identifier"):
        js.aot.build(kernel, f32(4), out_dir=tmp_path, name='a"; b')


@pytest.mark.cross
def test_device_arrays_on_hexagon(tmp_path):
    source = """
        #include <jaxsplice/device_array.h>
        void row_sums(js::Context& context, js::In<int8_t, 3> x, js::Out<int32_t, 1> sums) {
          const js::Allocator allocator = {
              [](void* user, js::Scope, size_t bytes, size_t alignment) -> void* {
                char* memory = static_cast<js::Context*>(user)->scratch<char>(bytes + alignment);
                return memory + -reinterpret_cast<uintptr_t>(memory) % alignment;
              },
              [](void*, js::Scope, void*) {}, &context};
          js::DeviceArray<int8_t, 3> array;
          if (auto error = array.create({x.dim(0), x.dim(1), x.dim(2)}, {1}, js::Scope::kVtcm, allocator)) {
            return context.fail(error);
          }
          array.copy_from(x.data());
          for (int64_t i = 0; i < x.dim(0); ++i) {
            sums[i] = array(i, 1, 2);
            for (int8_t value : array.view<js::In, 2>(i)) sums[i] += value;
          }
        }
        JAXSPLICE_KERNEL(row_sums, "(a,b,c)->(a)", row_sums);
    """
    x, kernel = arguments()[2].reshape(5, 10, 20), js.cpp.load_inline(HEADER + source).row_sums
    artifact = js.aot.build(kernel, x, target="hexagon-v68", out_dir=tmp_path)
    np.testing.assert_array_equal(artifact.run(x), x.sum((1, 2)) + x[:, 1, 2])


def test_the_golden_library_is_described(tmp_path):
    (tmp_path / "lib.so").write_bytes(gzip.decompress((ROOT / "tests/golden/v1/standalone-hexagon.so.gz").read_bytes()))
    text = run(sys.executable, "-m", "jaxsplice", "inspect", tmp_path / "lib.so")
    assert "standalone library golden, for hexagon-v68" in text and "in0: float32[3]" in text


@pytest.mark.cross
def test_what_llvm_gets_wrong_on_hexagon(tmp_path):
    def nans(x):
        functions = jnp.exp, jnp.tanh, jax.nn.sigmoid, jax.nn.relu6, jnp.min, lambda x: jnp.where(x < 0, 0, x)
        return [function(x) for function in functions], jnp.minimum(x, 1), jnp.maximum(x, 1)

    def bools(x):
        return x.any(1), (x == 0).all(1), x[:, :32].any(1)

    x, places = np.float32([np.nan, 0.5, -2, 7]), np.eye(128, dtype=np.uint8)
    jax.tree.map(close, js.aot.build(nans, x, target="hexagon-v68", out_dir=tmp_path).run(x), nans(x))
    with pytest.warns(UserWarning, match="without HVX"):
        artifact = js.aot.build(bools, places, target="hexagon-v68", out_dir=tmp_path)
    np.testing.assert_array_equal(artifact.run(places), bools(places))
    source = "#include <vector>\nvoid f(int n, int& y) { static std::vector<int> v; v.push_back(n); y = v[0]; }\n"
    kernel = js.cpp.load_inline(HEADER + source + 'JAXSPLICE_KERNEL(f, "()->()", f);').f
    with pytest.raises(js.CompileError, match="needs a built C\\+\\+ library"):
        js.aot.build(kernel, np.int32(0), target="hexagon-v68", out_dir=tmp_path)


def test_functions_that_jax_defines_by_others(tmp_path):
    def function(x, edges):
        return jnp.interp(x, edges, edges**2), jnp.digitize(x, edges), jnp.histogram(x, edges)[0], *jnp.frexp(x)

    x, edges = random(50), np.linspace(-2, 2, 9, dtype="f4")
    expected = np.interp(x, edges, edges**2), np.digitize(x, edges), np.histogram(x, edges)[0], *np.frexp(x)
    for actual, wanted in zip(js.aot.build(function, x, edges, out_dir=tmp_path).run(x, edges), expected, strict=True):
        close(actual, wanted)


def test_a_temporary_folder_that_runs_nothing_is_named(tmp_path, monkeypatch):
    artifact = js.aot.build(jnp.negative, 1.0, out_dir=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "statvfs", lambda _: types.SimpleNamespace(f_flag=os.ST_NOEXEC))
        with pytest.raises(js.LoadError, match="mounted noexec. Set TMPDIR"):
            artifact.run(1.0)
    assert artifact.run(1.0) == -1

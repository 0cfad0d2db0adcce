"""What can be checked of the CUDA back end without a GPU."""

import dataclasses
import functools
import re
import runpy
import sys

import jax
import numpy as np
import pytest
from support import HEADER, ROOT, close, fails, random, run, run_python

import jaxsplice as js
from jaxsplice import _kernels, thunks
from jaxsplice._toolchain import nvcc

NVCC = nvcc.find_nvcc()
needs_nvcc = pytest.mark.skipif(NVCC is None, reason="a GPU test: nvcc is not installed")
pytestmark = pytest.mark.xdist_group("cuda")
X = random(4, 3)
PTX = runpy.run_path(ROOT / "tests/gpu/test_gpu_programs.py")["PTX"]


@functools.cache
def kernels():
    return js.cpp.load(ROOT / "tests/gpu/kernels.cu")


def targets(function):
    text = jax.jit(function).trace(X).lower(lowering_platforms=("cuda",)).as_text()
    return re.findall(r"custom_call @([\w.]+)", text)


def program(body):
    def function(x):
        thunks.jit(body)(ref := jax.new_ref(x))
        return ref[...]

    return function


@pytest.mark.parametrize("files", ["callbacks docs kernels programs", "pallas operations", "fuse"])
def test_the_gpu_tests_pass_on_the_simulator(files):
    paths = [ROOT / f"tests/gpu/test_gpu_{name}.py" for name in files.split()]
    text = run(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--simulate-gpu", "--seeds=2", *paths)
    assert re.search(r"\b\d\d passed, \d skipped", text)


@needs_nvcc
def test_the_same_source_runs_on_the_cpu():
    close(kernels().axpy(X, X[0], 1.0), X * X[0] + 1)
    close(kernels().positive(abs(X)), abs(X))
    with fails("it launches on a GPU, but its arrays are on the CPU"):
        kernels().reverse(X).block_until_ready()


@needs_nvcc
def test_the_ptx_assembles(tmp_path):
    recipe = _kernels.recipes[kernels().axpy._image.digest]
    recipe = dataclasses.replace(recipe, target=dataclasses.replace(recipe.target, gpus=(90,)))
    arguments = nvcc.arguments(recipe, recipe.sources[0], recipe.sources[0].read_text(), tmp_path / "k.cu")
    said = NVCC.run([*arguments, "-Xptxas=-v", "-c", "-o", tmp_path / "k.o"], "").stderr.decode()
    assert said.count("for 'sm_90'") == 2 * 11 + 2 and "warning" not in said
    (tmp_path / "k.ptx").write_text(PTX)
    NVCC.run(["-arch=sm_90", "-cubin", tmp_path / "k.ptx", "-o", tmp_path / "k.cubin"], "")


@needs_nvcc
def test_the_drivers_declarations_match_cuda_h(tmp_path):
    (tmp_path / "check.cu").write_text("""
        #include <cuda.h>
        #include <type_traits>
        #include "cuda/driver.h"
        using namespace jaxsplice::cuda;
        template <class T> using Plain = std::conditional_t<std::is_enum_v<T>, int, T>;
        template <class... P> Function<Plain<P>...> ours(CUresult (*)(P...));
        #define CHECK(name, ...) static_assert(std::is_same_v<decltype(ours(::name)), Function<__VA_ARGS__>>, #name);
        JAXSPLICE_CUDA_FUNCTIONS(CHECK)
        #define TEXT(name) #name
        #define SAME(name, ...) static_assert(sizeof(TEXT(name)) == sizeof(#name), "cuda.h renames " #name);
        JAXSPLICE_CUDA_FUNCTIONS(SAME)
        static_assert(kNotReady == CUDA_ERROR_NOT_READY && kStreamNonBlocking == CU_STREAM_NON_BLOCKING &&
                      kEventDisableTiming == CU_EVENT_DISABLE_TIMING &&
                      kHostAllocPortable == CU_MEMHOSTALLOC_PORTABLE &&
                      kCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR &&
                      kCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR &&
                      kMaxDynamicSharedBytes == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    """)
    run(*NVCC.command, "-std=c++17", "-x", "c++", "-c", f"-I{ROOT}/cpp", "check.cu", cwd=tmp_path)


@needs_nvcc
def test_paths_and_macros_reach_no_shell(tmp_path):
    (folder := tmp_path / 'a "b" $(touch x) `touch y`').mkdir()
    (header := folder / "k.h").write_text("#define K 1")
    body = "JAXSPLICE_HOST_DEVICE void f(float x, float& y) { y = x + K + sizeof TEXT; }\n"
    body += 'JAXSPLICE_KERNEL(f, "()->()", f);'
    (source := folder / "$HOME;.cu").write_text(f'\ufeff#include "k.h"\r\n{HEADER}{body}')
    load = lambda: js.cpp.load(source, defines={"TEXT": '"$(a),`b`"'}, flags=["-lineinfo", "-Wall"]).f(0.0)
    assert load() == 10
    header.write_text("#define K 2")
    assert load() == 11
    source.write_text(f'#include "k.h"\n{HEADER}{body.removeprefix("JAXSPLICE_HOST_DEVICE")}')
    with pytest.raises(js.CompileError, match="mark each kernel"):
        load()
    source.write_text(HEADER + body.replace("JAXSPLICE_HOST_DEVICE", "__device__"))
    with pytest.raises(js.CompileError, match="the kernel f is __device__"):
        load()


@needs_nvcc
@pytest.mark.parametrize("value", ["std::max(x, 0.f)", "std::atan2(x, 1.0)", "std::array<float, 2>{x, 1}[x > 0]"])
def test_a_call_that_nvcc_would_drop_is_refused(value):
    source = f"""#include <algorithm>\n#include <array>\n{HEADER}
        JAXSPLICE_HOST_DEVICE float f(float x) {{ return {value}; }} JAXSPLICE_KERNEL(f, "()->()", f);"""
    with pytest.raises(js.CompileError, match="would give wrong results on a GPU. Write min and max"):
        js.cpp.load_inline(source, cuda=True)


@needs_nvcc
def test_a_constant_and_the_default_stream_only_warn():
    source = f"""#include <limits>\n{HEADER}
        JAXSPLICE_HOST_DEVICE float f(float x) {{ return x * std::numeric_limits<float>::max(); }}
        JAXSPLICE_KERNEL(f, "()->()", f);
        __global__ void nothing() {{}}
        void launch(cudaStream_t stream) {{ nothing<<<1, 1, 0, stream>>>(); }}
        void careless() {{ nothing<<<1, 1>>>(); }}"""
    with pytest.warns(UserWarning, match="default stream|the compiler said") as said:
        assert js.cpp.load_inline(source, cuda=True).f(1.0) == np.finfo("f").max
    lines = re.findall(r":(\d+) launches on CUDA's default stream", " ".join(str(note.message) for note in said))
    assert lines == [str(len(source.splitlines()))]


def test_cuda_in_a_cpp_source():
    with pytest.raises(js.CompileError, match="give load_inline cuda=True"):
        js.cpp.load_inline(f"{HEADER} __global__ void nothing() {{}}")


@needs_nvcc
def test_a_gpu_that_is_too_old_or_too_new_for_nvcc(monkeypatch):
    source = f'{HEADER} JAXSPLICE_HOST_DEVICE float f(float x) {{ return x; }} JAXSPLICE_KERNEL(f, "()->()", f);'
    monkeypatch.setattr("jaxsplice._toolchain.host_gpus", lambda: (30, 90, 990))
    with pytest.warns(UserWarning, match="cannot build for compute capability 3.0"):
        f = js.cpp.load_inline(source, cuda=True).f
    built = re.findall(r"PTX for compute_(\d+)", js.describe(f, X, platform="cuda"))
    assert "90" in built and all(90 <= int(number) < 990 for number in built)


def test_without_nvcc(monkeypatch):
    monkeypatch.setenv("NVCC", "absent")
    with pytest.raises(js.CompileError, match="NVCC names the compiler 'absent'"):
        js.cpp.load_inline("", cuda=True)


@needs_nvcc
def test_only_modules_without_host_steps_may_be_captured():
    axpy, graph, plain = kernels().axpy, "jaxsplice.module.graph", "jaxsplice.module"
    flag = lambda x: x.bitcast(bool).at[0, 0]
    assert targets(lambda x: axpy(x, x, x)) == targets(kernels().reverse) == [graph]
    assert targets(lambda x: js.pure_callback(np.sin, x, x)) == [plain]
    assert targets(program(lambda x: thunks.memzero(x.at[:0]))) == [plain]
    assert targets(program(lambda x: thunks.async_done(thunks.async_start(lambda: thunks.memzero(x))))) == [graph]
    assert targets(program(lambda x: thunks.while_loop(flag(x), print, lambda: thunks.memzero(x)))) == [plain]
    assert targets(program(lambda x: thunks.custom_call("theirs", [x], [x], {"n": 1, "s": "a"}))) == ["theirs"]
    text = js.describe(program(lambda x: thunks.call_jax(lambda x: x.set(-x[...]), x)), X, platform="cuda")
    assert "XLA compiles" in text and "module 0" not in text


@needs_nvcc
def test_one_export_holds_every_front_end_for_both_platforms(tmp_path):
    channel, negative = js.Channel("both"), js.register_callback("negative", np.negative)
    launch = program(lambda x: thunks.ptx_kernel(x, written=[True], kernel_name="geometry", ptx=PTX))

    def function(x):
        js.send(channel, x)
        x = program(lambda x: thunks.kernel(kernels().axpy, x, x, 1, x))(js.recv(channel, x))
        return js.pure_callback(negative, x, x)

    js.export.save(tmp_path / "ptx", launch, X, platforms=["cuda"])
    assert "ptx geometry" in run(sys.executable, "-m", "jaxsplice", "inspect", tmp_path / "ptx")
    assert js.export.load(tmp_path / "ptx", trust=True).exported.platforms == ("cuda",)

    js.export.save(tmp_path / "f", function, X, platforms=["cpu", "cuda"])
    code = """
        js.register_callback("negative", np.negative)
        print(js.export.load(sys.argv[1], trust=True)(np.full((4, 3), 2, "f4")).mean())
    """
    assert run_python(code, tmp_path / "f", env={"PATH": ""}) == "-5.0\n"
    text = run(sys.executable, "-m", "jaxsplice", "inspect", tmp_path / "f")
    assert all(part in text for part in ("platforms: cpu, cuda", "kernel axpy", "not waited for"))


def test_pallas_calls_for_a_tpu_go_to_jax_without_our_parameters(tmp_path):
    """JAX's own back end needs a TPU, so a rule that notes its parameters stands in for it."""
    code = """
        from jax._src.pallas import pallas_call
        seen = []
        rule = lambda ctx, x, **params: seen.append(params["compiler_params"]) or [x]
        jax.interpreters.mlir.register_lowering(pallas_call.pallas_call_p, rule)
        options = {"grid": (1,), "compiler_params": js.pallas.CompilerParams(["parallel"])}
        call = js.pallas.pallas_call(lambda x, o: o.set(x[...] + 1), jax.ShapeDtypeStruct((), "f4"), **options)
        js.export.save(sys.argv[1], call, np.float32(0), platforms=["cpu", "cuda", "tpu"])
        print(seen, js.export.load(sys.argv[1], trust=True)(np.float32(1)))
    """
    assert run_python(code, tmp_path / "f") == "[None] 2.0\n"


@needs_nvcc
def test_the_benchmarks_kernels_compile(tmp_path):
    source = ROOT / "benchmarks/plain_ffi.cu"
    run(*NVCC.command, "-std=c++17", "-w", f"-I{jax.ffi.include_dir()}", "-c", source, cwd=tmp_path)
    assert js.cpp.load(ROOT / "benchmarks/small.cu").increment(1.0) == 2

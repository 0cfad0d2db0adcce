"""Kernels that were built ahead of time, and the command line that helps to build them."""

import gzip
import os
import platform
import subprocess
import sys

import jax
import pytest
from support import HEADER, ROOT, offset_kernel, run, run_python

import jaxsplice as js
from jaxsplice._base.locations import include_dir


def command_line(*words, **options):
    return run(sys.executable, "-m", "jaxsplice", *words, **options)


def build(folder, source, *flags):
    """With default visibility and no optimisation, as a hand-written command would."""
    folder.mkdir(exist_ok=True)
    (folder / "k.cpp").write_text(source)
    run("c++", "-std=c++17", "-shared", "-fPIC", f"-I{include_dir()}", "k.cpp", "-o", "libk.so", *flags, cwd=folder)
    return folder / "libk.so"


def test_rebuilt_library_loads_anew_and_the_old_one_lives_on(tmp_path):
    first = js.cpp.load_library(build(tmp_path, offset_kernel(21)))
    second = js.cpp.load_library(build(tmp_path, offset_kernel(22)))
    (tmp_path / "libk.so").write_bytes(b"")
    assert (jax.jit(first.f)(0.0), second.f(0.0)) == (21, 22)


def test_library_finds_its_neighbours(tmp_path):
    build(tmp_path / "lib", "float neighbour() { return 9; }", "-Wl,-soname,libneighbour.so").rename(
        tmp_path / "lib/libneighbour.so"
    )
    source = "float neighbour();\n" + offset_kernel("neighbour()")
    assert js.cpp.load_library(build(tmp_path, source, "-Llib", "-lneighbour", "-Wl,-rpath,$ORIGIN/lib")).f(0.0) == 9


def test_bad_libraries(tmp_path):
    good = build(tmp_path, offset_kernel(23)).read_bytes()
    for data, message in [
        (b"int main() {}", "not a shared library. For a source file"),
        (good[:30], "truncated"),
        (good[:5000], "truncated"),
        (good[:18] + b"\xf3\0" + good[20:], "is built for elf243-linux-gnu, but this machine is"),
        (good + b"\0jaxsplice needs quantum\0", "needs quantum, which this CPU lacks"),
        (build(tmp_path, "int x;").read_bytes(), "has no kernels"),
        (
            build(tmp_path, "float lost();\n" + offset_kernel("lost()")).read_bytes(),
            "libk.so: undefined symbol: .*lost",
        ),
        (
            build(tmp_path, offset_kernel(1) + "int v = js::detail::library.abi_version = 8;").read_bytes(),
            "ABI 8.* up to 1",
        ),
    ]:
        (tmp_path / "libk.so").write_bytes(data)
        with pytest.raises(js.LoadError, match=message):
            js.cpp.load_library(tmp_path / "libk.so")
    with pytest.raises(js.LoadError, match="cannot read the library"):
        js.cpp.load_library(tmp_path / "absent.so")


def test_library_records_the_cpu_that_it_needs(tmp_path):
    flag, feature = ("-mavx512f", "avx512f") if platform.machine() == "x86_64" else ("-march=armv8.1-a", "lse")
    library = build(tmp_path, offset_kernel(1), flag, "-s", "-Wl,--gc-sections").read_bytes()
    assert feature in js._toolchain.target_of(library, "it").features


def test_golden_library_of_abi_1(tmp_path):
    (tmp_path / "golden.so").write_bytes(
        gzip.decompress((ROOT / "tests/golden/v1/libgolden-x86_64.so.gz").read_bytes())
    )
    if platform.machine() != "x86_64":
        with pytest.raises(js.LoadError, match="built for x86_64"):
            js.cpp.load_library(tmp_path / "golden.so")
        return
    lib = js.cpp.load_library(tmp_path / "golden.so")
    assert lib.subtract(jax.numpy.arange(3), 1).tolist() == [-1, 0, 1]
    updated, length = lib.spread(jax.numpy.ones((2, 3)), weights=[1, 2, 3], label="four")
    assert (updated.tolist(), length.tolist()) == ([[3, 2, 1]] * 2, [4, 4])
    with pytest.raises(jax.errors.JaxRuntimeError, match="too few weights"):
        jax.block_until_ready(lib.spread(jax.numpy.ones(3), weights=[1], label=""))


@pytest.mark.packaging
def test_cppimport_module_holds_kernels(tmp_path):
    (tmp_path / "mine.cpp").write_text(f"""// cppimport
#include <pybind11/pybind11.h>
{HEADER}
float offset = 0;
void f(float x, float& y) {{ y = x + offset; }}
JAXSPLICE_KERNEL(f, "()->()", f);
PYBIND11_MODULE(mine, m) {{ m.def("set_offset", [](float value) {{ offset = value; }}); }}
/*
<%
import jaxsplice
setup_pybind11(cfg)
cfg["include_dirs"] += [jaxsplice.cpp.include_dir()]
cfg["extra_compile_args"] += ["-std=c++17", "-O0"]
%>
*/""")
    code = """
        import cppimport
        mine = cppimport.imp("mine")
        mine.set_offset(5)
        print(js.cpp.load_library(mine).f(1.0), js.cpp.load_library(mine.__file__).f(2.0))
    """
    assert run_python(code, cwd=tmp_path).splitlines()[-1] == "6.0 7.0"


def test_locations():
    include, cmake = command_line("--include-dir", "--cmake-dir").splitlines()
    assert os.path.isfile(f"{include}/jaxsplice/kernel.h")
    assert os.path.isfile(f"{cmake}/jaxspliceConfig.cmake")


def test_doctor_and_cache(tmp_path):
    env = {"JAXSPLICE_CACHE_DIR": tmp_path}
    report = command_line("doctor", env=env)
    assert f"jax {jax.__version__}" in report
    assert "ok       kernels" in report
    assert ": 1 entries" in command_line("cache", env=env)
    assert ": 0 entries" in command_line("cache", "--clear", env=env)
    bare = {**os.environ, "JAXSPLICE_CACHE_DIR": str(tmp_path), "PATH": "", "CXX": ""}
    done = subprocess.run([sys.executable, "-m", "jaxsplice", "doctor"], env=bare, capture_output=True, text=True)
    assert done.returncode == 1
    assert "PROBLEM  compiler     no C++ compiler" in done.stdout
    assert "apt-get install g++" in done.stdout
    assert "ok       callbacks" in done.stdout

"""Checks of indices, and what debuggers see of a kernel."""

import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from support import HEADER, PRELUDE, close, fails, random, run

import jaxsplice as js

SOURCE = """#include <jaxsplice/autodiff.h>
template <class T> T pick(js::In<T, 2> m, int32_t i, int32_t j, int32_t k) {
  T sum = m(i, j);
#pragma omp simd reduction(+ : sum)
  for (int n = 0; n < 2; ++n) sum += m[k * n];
  return sum;
}
JAXSPLICE_DIFFERENTIABLE(pick, "(m,n),(),(),()->()", pick);
"""
M = random(2, 3)


def test_a_bad_index_names_the_kernel_the_index_the_size_and_the_line():
    pick = js.cpp.load_inline(SOURCE, flags=["-Wall", "-Wextra", "-Werror"]).pick
    close(pick(M, 1, 2, 4), M[1, 2] + M[0, 0] + M[1, 1])
    for indices, message in [
        ((0, 3, 0), "'pick' failed: index 3 is out of range for axis 1 of size 3, at inline.cpp:3"),
        ((-1, 0, 0), "index -1 is out of range for axis 0 of size 2"),
        ((0, 0, 6), "index 6 is out of range for a view of size 6, at inline.cpp:5"),
    ]:
        with fails(message):
            pick(M, *indices).block_until_ready()
    with fails("index 6 is out of range"):
        jax.jit(jax.grad(pick))(M, 0, 0, 6).block_until_ready()
    with pytest.raises(ValueError, match="compute-sanitizer"):
        js.cpp.load_inline(SOURCE, cuda=True, checked=True)


def test_a_bad_index_in_a_parallel_region_or_a_bad_axis_fails_the_call():
    source = f"""{HEADER} void f(js::In<float, 1> x, int axis, int shift, js::Out<float, 1> y) {{
        const int64_t n = x.dim(axis);
        #pragma omp parallel for num_threads(2)
        for (int64_t i = 0; i < n; ++i) y[i + shift] = x[i];
        }}
        JAXSPLICE_KERNEL(f, "(n),(),()->(n)", f);"""
    f = js.cpp.load_inline(source, flags=["-fopenmp", "-Wall", "-Wextra", "-Werror"]).f
    for axis, shift, message in [(0, 1, "index 3 is out of range .* inline.cpp:6"), (1, 0, "has no axis")]:
        with fails(message):
            f(M[0], axis, shift).block_until_ready()
    close(f(M[0], 0, 0), M[0])


def test_checked_false_reads_whatever_is_there():
    close(js.cpp.load_inline(SOURCE, checked=False).pick(M, 0, 3, 0), M[1, 0] + 2 * M[0, 0])


# A type of index, a loop's test, and the farthest neighbour that the test allows.
LOOPS = [
    ("int64_t", "i < x.size()", 0),
    ("int64_t", "i < x.size() - 1", 1),
    ("int64_t", "i + 2 < x.size()", 2),
    ("int", "i < x.size() - 2", 2),
    ("int64_t", "i < x.size() - 4", 4),
    ("int", "i < int(x.size()) - 1", 1),
    ("uint64_t", "i < uint64_t(x.size()) - 1", 1),
]


def stencils(beyond):
    return HEADER + "".join(
        f"""void f{k}(js::In<float, 1> x, js::Out<float, 1> y) {{
            for ({index} i = 1; {test}; ++i) y[i] = x[i - 1] + x[i + {reach // 2}] + x[i + {reach + beyond}];
        }}
        JAXSPLICE_KERNEL(f{k}, "(n)->(n)", f{k});
        """
        for k, (index, test, reach) in enumerate(LOOPS)
    )


def test_a_stencil_that_reaches_one_too_far_fails():
    lib = js.cpp.load_inline(stencils(beyond=1))
    for name in lib:
        with fails("index 100 is out of range"):
            lib[name](random(100)).block_until_ready()
    with fails("out of range for a view of size 0"):
        js.cpp.load_inline(stencils(beyond=0) + EMPTY).empty(random(0)).block_until_ready()


EMPTY = """float empty(js::In<float, 1> x) {
    float sum = 0;
    for (uint64_t i = 0; i < uint64_t(x.size()) - 1; ++i) sum += x[i];
    return sum;
}
JAXSPLICE_KERNEL(empty, "(n)->()", empty);"""


def test_gcc_vectorises_checked_loops_over_a_views_own_range():
    source = f"""{stencils(beyond=0)}
        void grid(js::InOut<float, 2> sum, js::In<float, 1> w, js::In<float, 2> x, js::Out<float, 2> y) {{
          for (int i = 1; i < x.dim(0) - 1; ++i)
            for (int j = 1; j < x.dim(1) - 1; ++j) y(i, j) = sum(i - 1, j) + x(i + 1, j) + x(i, j - 1) * w[j + 1];
        }}
        JAXSPLICE_KERNEL(grid, "(m,n),( n ),(m,n)->(m,n),(m,n)", grid);"""
    options = ["-std=c++17", "-O3", f"-I{js.cpp.include_dir()}", "-fopt-info-vec-optimized=/dev/stdout"]
    said = run("g++", *options, "-xc++", "-", "-c", "-o", os.devnull, input=source)
    loops = {k + 1 for k, line in enumerate(source.splitlines()) if "y[i] =" in line or "y(i, j) =" in line}
    assert set(map(int, re.findall(r"<stdin>:(\d+):.*loop vectorized", said))) == loops


@pytest.mark.parametrize("wrap", [lambda f: f, js.fuse])
def test_check_op_checks_indices_first(wrap):
    source = f"""{HEADER} void f(js::In<float, 1> x, js::Out<float, 1> y) {{ y[x.size() << 40] = x[0]; }}
        JAXSPLICE_KERNEL(f, "(n)->(n)", f);"""
    with pytest.raises(AssertionError, match=r"outputs +FAILS.*out of range for a view of size 3, at inline.cpp:3"):
        js.testing.check_op(wrap(js.cpp.load_inline(source, checked=False).f), np.ones(3))


def crash(folder, statement, flags):
    """The command for a process whose kernel has `statement` on line 4."""
    (folder / "model.cpp").write_text(f"""{HEADER}__attribute__((noinline)) float look_up(int32_t i) {{
        {statement}
        }}
        JAXSPLICE_KERNEL(f, "()->()", look_up);""")
    return [sys.executable, "-c", f"{PRELUDE}print(js.cpp.load('model.cpp', flags={flags}).f(4))"]


@pytest.mark.slow
def test_gdb_shows_the_function_and_the_line(tmp_path):
    command = crash(tmp_path, "return *reinterpret_cast<volatile float*>(i);", ["-g"])
    said = run(
        "gdb", "-batch", "-nx", "-iex", "set debuginfod enabled off", "-ex", "run", "--args", *command, cwd=tmp_path
    )
    assert "look_up (i=4) at " in said and "model.cpp:4" in said


@pytest.mark.slow
def test_address_sanitizer_shows_the_function_and_the_line(tmp_path):
    command = crash(
        tmp_path, "static float* volatile table = new float[4]; return table[i];", ["-g", "-fsanitize=address"]
    )
    preload = " ".join(run("c++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so"))
    environment = {**os.environ, "LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0"}
    # Older sanitizers crash at start if the kernel randomises addresses too widely.
    plain_addresses = ["setarch", "--addr-no-randomize"]
    if subprocess.run([*plain_addresses, "true"]).returncode == 0:
        command = [*plain_addresses, *command]
    said = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200).stderr
    assert "heap-buffer-overflow" in said and "in look_up(int)" in said and "model.cpp:4" in said


def test_without_a_cache_the_code_still_loads(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXSPLICE_CACHE_DIR", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="cannot write to its cache"), pytest.warns(match="debugger will not find"):
        assert js.cpp.load_inline(SOURCE, flags=["-g"]).pick(M, 0, 0, 0) == 3 * M[0, 0]

"""Other people's code is right with no option given: its state, its operands, its declarations and its libraries."""

import ctypes
import pickle
import re
import sys

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest
import scipy.special
from jax.experimental import pallas as pl
from support import HEADER, close, fails, random, run

import jaxsplice as js

KERNEL = 'JAXSPLICE_KERNEL(f, "()->()", f);'


def shared_library(path, source, language="c"):
    run("c++", "-shared", "-fPIC", f"-x{language}", "-", "-o", path, input=source)
    return path


def c_function(folder, source, argtypes, restype):
    function = ctypes.CDLL(shared_library(folder / "libf.so", source)).f
    function.argtypes, function.restype = argtypes, restype
    return function


SHARING = {
    "_count": "float _count; float f(float x) { return _count += x; }",
    "__Count": "float __Count; float f(float x) { return __Count += x; }",
    "total": "float total; float f(float x) { return total += x; }",
    "work": "float f(float x) { static volatile float work[9]; return work[int(x)] = x; }",
    "pointer": "static float* const pointer = new float[9]; float f(float x) { return pointer[int(x)] += x; }",
    "owner": """#include <memory>
        float f(float x) { static const auto owner = std::make_unique<float>(); return *owner += x; }""",
    "cache": """#include <map>
        namespace model { struct Table { static inline std::map<float, float> cache; }; }
        float f(float x) { return model::Table::cache[x]; }""",
}
CONSTANT = """#include <iostream>
    #include <stdexcept>
    #include <Eigen/Dense>
    #include <vector>
    static const float plain[] = {1, 2};
    const std::vector<float> built(9, 1.f);
    const float* const heap = new float[9]();
    float f(float x) {
      static const std::vector<float> local = {1, 2};
      thread_local float own;
      if (x < 0) throw std::runtime_error("negative");
      const Eigen::MatrixXf a = Eigen::MatrixXf::Constant(int(x), int(x), x);
      return own += heap[0] + plain[int(x)] + built[int(x)] + local[int(x)] + (a * a).sum();
    }"""


@pytest.mark.parametrize("name", SHARING)
def test_variables_make_a_kernel_serial(name):
    source = f"{HEADER}{SHARING[name]}\n{KERNEL}"
    f = js.cpp.load_inline(source).f
    for each in f, pickle.loads(pickle.dumps(f)):
        text = js.describe(each, 1.0)
        assert ", serial" in text and f"because all calls of its library share the variables {name}\n" in text
    assert "serial" not in js.describe(js.cpp.load_inline(source, serial=False).f, 1.0)


def test_constants_and_thread_locals_cost_no_threads():
    source = f"{HEADER}{CONSTANT.replace('float f(', '__attribute__((noinline)) float f(')}\n{KERNEL}"
    assert "serial" not in js.describe(
        js.cpp.load_inline(source, include_dirs="/usr/include/eigen3", flags=["-O0"]).f, 1.0
    )


def test_prebuilt_libraries_are_examined_too(tmp_path):
    def described(name, code, *options):
        command = ["c++", "-std=c++17", "-O1", "-shared", "-fPIC", f"-I{js.cpp.include_dir()}", *options, "-xc++", "-"]
        run(*command, "-o", tmp_path / name, input=f"{HEADER}{code}\n{KERNEL}")
        return js.describe(js.cpp.load_library(tmp_path / name).f, 1.0)

    assert "share the variables total" in described("a.so", SHARING["total"])
    assert "serial" not in described("b.so", "float f(float x) { return x; }")
    assert "stripped" in described("c.so", "float f(float x) { return x; }", "-s")


STATE = """#include <jaxsplice/state.h>
    namespace js = jaxsplice;
    struct Table { js::In<float, 1> values; float last; };
    Table table(js::In<float, 1> values) { return {values, 0}; }
    JAXSPLICE_STATE(table, "values", table);
    float read_it(int i, js::State<const Table> table) { return table->values[i]; }
    float change(float x, js::State<Table> table) { return table->last = x; }
    JAXSPLICE_KERNEL(read, "()->(); table", read_it);
    JAXSPLICE_KERNEL(change, "()->(); table", change);"""


def test_the_state_of_rand_or_of_a_library_further_away_counts_too(tmp_path):
    source = f"{HEADER} #include <cstdlib>\nint f(int seed) {{ return srand(seed), rand(); }} {KERNEL}"
    assert "share the state of rand, srand" in js.describe(js.cpp.load_inline(source).f, 1)
    inner = shared_library(tmp_path / "libinner.so", "static volatile int kept; int far(int x) { return kept = x; }")
    outer = "int far(int); int near(int x) { return far(x); }"
    run("c++", "-shared", "-fPIC", "-xc", "-", "-xnone", inner, "-o", tmp_path / "libouter.so", input=outer)
    source = f'{HEADER} extern "C" int near(int); JAXSPLICE_KERNEL(f, "()->()", near);'
    f = js.cpp.load_inline(source, libraries=[tmp_path / "libouter.so"]).f
    assert "all calls of libinner.so share the variables kept" in js.describe(f, 1)


@pytest.mark.parametrize("pointer", ["const_cast<float*>(x.data())", "(float *) &x[0]"])
def test_cpp_that_casts_const_away_writes_to_a_copy(pointer):
    f = js.cpp.load_inline(f"""{HEADER} #include <algorithm>
        float f(js::In<float, 1> x) {{ float* p = {pointer}; std::sort(p, p + x.size()); return *p; }}
        JAXSPLICE_KERNEL(f, "(n)->()", f);""").f
    x = jnp.array([3.0, 1.0, 2.0])
    assert f(x) == 1 and x.tolist() == [3, 1, 2]


def test_the_variables_of_a_shared_library_count_too(tmp_path):
    common = "real function f(x)\nreal, value :: x\ncommon /work/ w\nw = x\nf = w\nend"
    run("gfortran", "-shared", "-fPIC", "-s", "-xf95", "-ffree-form", "-", "-o", tmp_path / "libold.so", input=common)
    shared_library(tmp_path / "libnew.so", "static volatile float kept; float g_(float x) { return kept = x; }")
    shared_library(tmp_path / "libpure.so", "static const float t[] = {1, 2}; float h_(float x) { return t[x > 0]; }")
    for name, symbol, variable in [("old", "f_", "work_"), ("new", "g_", "kept"), ("pure", "h_", None)]:
        function = ctypes.CDLL(path := tmp_path / f"lib{name}.so")[symbol]
        function.argtypes, function.restype = [ctypes.c_float], ctypes.c_float
        source = f'{HEADER} extern "C" float {symbol}(float); JAXSPLICE_KERNEL(f, "()->()", {symbol});'
        for op in (js.native_op(function), js.cpp.load_inline(source, libraries=[path]).f):
            reasons = re.findall("serial, because (.*)", js.describe(op, 1.0))
            assert reasons == ([f"all calls of lib{name}.so share the variables {variable}"] if variable else [])
        assert "serial" not in js.describe(js.native_op(function, serial=False), 1.0)


@pytest.mark.parametrize("compile", [jax.jit, js.fuse])
def test_outputs_of_callbacks_and_pallas_kernels_start_as_zeros(compile):
    def copy(x, y):
        y[...] = x[...]

    def add(x, y):
        y[...] += x[...]

    x, block = np.ones(4096, np.float32), pl.BlockSpec((1024,), lambda i: i)
    on_blocks = lambda kernel, steps: js.pallas.pallas_call(kernel, x, grid=steps, in_specs=[block], out_specs=block)
    for f, written in [
        (js.buffer_callback(lambda *_: None, x), 0),
        (on_blocks(copy, 3), 3072),
        (on_blocks(add, 4), 4096),
    ]:
        # XLA gives the output the memory of the sort's result, which is dead by then.
        looped = compile(lambda x, f=f: jax.lax.fori_loop(0, 3, lambda _, y: f(jnp.sort(y + 7) * 0 + x), x))
        close(looped(x), np.arange(4096) < written)


def test_a_state_keeps_its_arrays_and_changing_it_is_serial():
    lib, values = js.cpp.load_inline(STATE), np.ones(100, np.float32)
    table = lib.table(values)
    values[:] = 7
    assert lib.read(np.arange(3), table=table).tolist() == [1, 1, 1]
    assert "serial" not in js.describe(lambda i: lib.read(i, table=table), 1)
    assert "because it can change its state" in js.describe(lambda x: lib.change(x, table=table), 1.0)


def test_results_start_as_zeros_and_enums_are_checked():
    lib = js.cpp.load_inline(f"""{HEADER}
        void count(js::In<int, 1> bins, js::Out<float, 1> counts, int& total) {{
          for (int bin : bins) counts[bin] += 1, total += 1;
        }}
        JAXSPLICE_KERNEL(count, "(n)->(k),()", count);
        void positive(float x, float& y) {{ if (x > 0) y = x; }}
        JAXSPLICE_KERNEL(positive, "()->()", positive);
        enum class Unit : int8_t {{ metre = -1, kilometre = 3 }};
        JAXSPLICE_ENUM(Unit, Unit::metre, Unit::kilometre);
        float metres(float x, Unit unit) {{ return unit == Unit::metre ? x : 1000 * x; }}
        JAXSPLICE_KERNEL(metres, "(),()->()", metres);""")
    x = random(1000)
    f = lambda x: (*lib.count(jnp.array([[0, 2, 2], [1, 1, 1]]), k=3), lib.positive(x))
    assert js.testing.check_op(f, x)["outputs"]  # which fills the results with other bytes first
    counts, totals, kept = f(x)
    assert counts.tolist() == [[1, 0, 2], [0, 3, 0]] and totals.tolist() == [3, 3] and (kept == np.maximum(x, 0)).all()
    assert lib.metres(1.0, jnp.int8([-1, 3])).tolist() == [1, 1000]
    with fails("got 0 for an enum that has only Unit::metre, Unit::kilometre"):
        lib.metres(1.0, jnp.int8([-1, 3, 0])).block_until_ready()


@pytest.mark.parametrize("length", [3, 1000])
def test_native_code_writes_only_to_copies(tmp_path, length):
    floats, source = ctypes.POINTER(ctypes.c_float), "float f(float* x, float step) { return x[0] += step; }"

    @numba.guvectorize(["void(float32[:], float32, float32[:])"], "(n),()->()")
    def of_numba(x, step, out):
        x[0] += step
        out[0] += x[0]

    of_c = c_function(tmp_path, source, [floats, ctypes.c_float], ctypes.c_float)
    for op in js.native_op(of_c, "(n),()->()"), js.native_op(of_numba):
        for x in jnp.ones(length), jnp.ones((5, length)):
            assert op(x, jnp.arange(5.0)).tolist() == [1, 2, 3, 4, 5] and (x + 0 == 1).all()


def test_declarations_of_ctypes_are_honoured_or_refused(tmp_path, x64):
    source = """#include <stdarg.h>
        double f(double first, ...) { va_list more; va_start(more, first); return first + va_arg(more, double); }"""
    f, x = c_function(tmp_path, source, [ctypes.c_double] * 2, ctypes.c_double), np.arange(1.0, 300)
    np.testing.assert_array_equal(js.native_op(f)(x, x), 2 * x)
    for declared, error, message in [
        ({"flags": "F_CONTIGUOUS"}, js.UnsupportedError, "Fortran's order"),
        ({"ndim": 1}, ValueError, "declared with 1 axes"),
        ({"shape": (3, 3)}, ValueError, r"declared with the shape \(3, 3\)"),
    ]:
        f.argtypes = [np.ctypeslib.ndpointer(np.float64, **declared)]
        with pytest.raises(error, match=message):
            js.native_op(f, "(m,n)->()")
    f.argtypes, f.errcheck = [ctypes.c_double], lambda result, *_: result
    with pytest.raises(js.UnsupportedError, match="errcheck"):
        js.native_op(f)


def test_a_ufunc_takes_the_loop_that_numpy_picks():
    laguerre = js.native_op(scipy.special.eval_laguerre)
    with jax.enable_x64():
        for n in 60, np.int32(60), np.int64(60):
            assert laguerre(n, 20.0) == scipy.special.eval_laguerre(n, 20.0)
    with pytest.raises(TypeError, match="jax_enable_x64"):
        laguerre(np.int32(60), 20.0)


def test_an_exception_in_a_cfunc_fails_the_call_under_any_hook(monkeypatch):
    @numba.cfunc("float32(float32)")
    def root(x):
        if x < 0:
            raise ValueError("negative")
        return x**0.5

    op = js.native_op(root)
    monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: None)
    with fails("ValueError.*negative"):
        op(-1.0).block_until_ready()


def test_a_host_op_with_dimensions_sees_one_element_at_a_time():
    x, ranks = np.float32([[1, 1], [2, 6]]), []
    normalise = lambda x: (ranks.append(x.ndim), x / x.sum())[1]
    close(jax.vmap(js.host_op(normalise, "(n)->(n)"))(x), x / x.sum(1, keepdims=True))
    js.host_op(normalise, "(n)->(n)", vectorize=False)(x).block_until_ready()
    assert ranks == [1, 1, 2]


def test_c_computes_as_outside_jax(tmp_path):
    (tmp_path / "leg.c").write_text("float f(float c, float a) { return c * c - a * a + c * 1e-40f / (a * 1e-40f); }")
    (tmp_path / "k.cpp").write_text(f'{HEADER} extern "C" float f(float, float); JAXSPLICE_KERNEL(f, "(),()->()", f);')
    x = np.linspace(10, 100, 999, dtype=np.float32)
    np.testing.assert_array_equal(js.cpp.load([tmp_path / "k.cpp", tmp_path / "leg.c"]).f(x, x), 1)


def test_a_library_is_the_one_that_was_named(tmp_path):
    calling = lambda name: f'{HEADER} extern "C" float {name}(float) noexcept; JAXSPLICE_KERNEL(f, "()->()", {name});'
    path = shared_library(tmp_path / "libscale.so", "float scale(float x) { return 2 * x; }")
    assert js.cpp.load_inline(calling("scale"), libraries=[path]).f(1.0) == 2
    path.unlink()
    shared_library(path, "float scale(float x) { return 3 * x; }")
    with pytest.raises(js.LoadError, match="libscale.so has changed.*Restart Python"):
        js.cpp.load_inline(calling("scale"), libraries=[path])

    path = shared_library(tmp_path / "libshadowed.so", "float gammaf(float x) { return x; }")
    with pytest.raises(js.LoadError, match="calls gammaf in .*libshadowed.so, but this process has a gammaf in .*libm"):
        js.cpp.load_inline(calling("gammaf"), libraries=[path])

    header = "inline float& gain() { static float one = 1; return one; } float amplify(float);"
    path = shared_library(tmp_path / "libgain.so", header + "float amplify(float x) { return gain() * x; }", "c++")
    with pytest.raises(js.LoadError, match="own copy of the inline variable"):
        js.cpp.load_inline(
            f"{HEADER}{header} float f(float x) {{ gain() = 5; return amplify(x); }} {KERNEL}", libraries=[path]
        )

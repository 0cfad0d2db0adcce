"""Ufuncs and C functions, called directly."""

import ctypes
import ctypes.util
import gc
import gzip
import importlib
import math
import sys
import weakref

import cffi
import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest
import scipy.special
from numpy.linalg import _umath_linalg
from numpy.testing import assert_array_equal
from support import ROOT, close, f32, fails, mesh, random, run, run_python, sharded

import jaxsplice as js

X = abs(random(8, 5)) + 0.1
C_SOURCE = """
    #include <stdbool.h>
    double many(float a, signed char b, double c, unsigned short d, long e, float f, double g, double h, double i,
                int j, float k, double l, int m, int n, short o, float p, bool q, double r, signed char s) {
      return a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + 8 * h + 9 * i + 10 * j + 11 * k + 12 * l + 13 * m +
             14 * n + 15 * o + 16 * p + 17 * q + 18 * r + 19 * s;
    }
    bool negative(float x) { return x < 0; }
    int scale(const float* x, float by, float* y, short n) { for (int i = 0; i < n; ++i) y[i] = x[i] * by; return n; }
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    run("cc", "-x", "c", "-O2", "-shared", "-fPIC", "-", "-o", folder / "libc_functions.so", input=C_SOURCE)
    return str(folder / "libc_functions.so")


def typed(function, result, *parameters):
    function.restype, function.argtypes = result, parameters
    return function


def test_as_any_kernel():
    kv = js.native_op(scipy.special.kv)
    assert_array_equal(kv(1.5, X), scipy.special.kv(np.float32(1.5), X))
    slope = lambda v, x: -(kv(v - 1, x) + kv(v + 1, x)) / 2
    f = js.with_derivatives(kv, jvp=lambda primals, tangents: slope(*primals) * tangents[1], no_derivative=0)
    report = js.testing.check_op(lambda x: f(1.5, x), X + 1, reference=lambda x: scipy.special.kv(1.5, x))
    assert all(report.values()), report
    loop = lambda x: jax.lax.scan(lambda total, row: (total + jax.grad(f, 1)(0.5, row), None), 0.0, x)[0]
    close(js.fuse(loop, strict=True)(X[0]), scipy.special.kvp(0.5, X[0]).sum(), 1e-4)
    close(jax.jit(kv)(X[0], sharded(X, mesh(4), "x")), scipy.special.kv(X[0], X))


@pytest.mark.filterwarnings("ignore:non-integer arg", "ignore:floating point number truncated")
@pytest.mark.parametrize("module", [np, scipy.special], ids=lambda module: module.__name__)
def test_a_sample_of_every_ufunc_gives_the_same_bits(module, x64):
    found = {item.__name__: item for item in vars(module).values() if isinstance(item, np.ufunc)}
    ufuncs = [found[name] for name in sorted(found) if found[name].signature is None]
    calls = []
    for ufunc in ufuncs[:: len(ufuncs) // 40]:
        letters = [types[: ufunc.nin] for types in ufunc.types if set(types) <= set("dDlp?->")][-1:]
        calls += [(ufunc, [(X[k % 8] * 2 + 1).astype(c) for k, c in enumerate(each)]) for each in letters]
    results = jax.jit(lambda operands: [js.native_op(f)(*xs) for (f, _), xs in zip(calls, operands, strict=True)])(
        [operands for _, operands in calls]
    )
    assert len(calls) > 30
    for (ufunc, operands), result in zip(calls, results, strict=True):
        with np.errstate(all="ignore"):
            assert_array_equal(result, ufunc(*operands), ufunc.__name__)


def test_subnormals_are_kept(x64):
    assert_array_equal(js.native_op(np.exp)(np.full(100_000, -720.0)), np.exp(-720.0))


def test_gufuncs():
    a, b = random(6, 1, 4, 4) + 3 * np.eye(4, dtype="f"), random(3, 4)
    close(js.native_op(_umath_linalg.solve1)(a, b), np.linalg.solve(a, b[..., None])[..., 0])
    sign, logarithm = js.native_op(_umath_linalg.slogdet)(a)
    close(sign * jnp.exp(logarithm), np.linalg.det(a))
    singular = js.native_op(_umath_linalg.svd)  # "(m,n)->(p)", where only its own code knows p
    close(singular(b), np.linalg.svdvals(b))
    with pytest.raises(ValueError, match="svd refuses operands"):
        singular(b, p=2)
    with pytest.raises(ValueError, match="at least 2 dimensions"):
        singular(b[0])


def test_an_error_in_a_loop_fails_the_call():
    power, exponents = jax.jit(js.native_op(np.power)), np.ones(1_000_000, np.int32)
    for place in (0, -1, 500_000):
        with fails("negative integer powers"):
            power(2, jnp.asarray(exponents).at[place].set(-1)).block_until_ready()
    assert power(2, exponents).sum() == 2_000_000


def test_numba():
    @numba.vectorize(["float32(float32, int32)"])
    def power(x, n):
        if n < 0:
            raise ValueError("n is negative")
        return x**n

    @numba.guvectorize(["float32[:], float32[:], float32[:]"], "(n),(k)->(k)")
    def first(x, like, out):
        out[:] = x[: len(out)]

    decay = numba.cfunc("float32(float32)")(lambda x: math.exp(-x))
    parallel = numba.vectorize(["float32(float32)"], target="parallel")(lambda x: x + 1)
    close(js.native_op(power)(X, 3), X**3)
    close(js.native_op(first)(X, np.ones(2)), X[:, :2])
    close(js.native_op(decay)(X), np.exp(-X))
    assert "serial" in js.describe(js.native_op(parallel), X)
    close(js.native_op(parallel)(X), X + 1)
    with fails("n is negative"):
        js.native_op(power)(X, -1).block_until_ready()
    for refused, remedy in [
        (numba.vectorize(lambda x: x), "Give it signatures"),
        (numba.njit(lambda x: x), "numba.cfunc"),
        (numba.vectorize(["float32(float32)"], forceobj=True)(lambda x: x), "object mode.*host_op"),
    ]:
        with pytest.raises(js.UnsupportedError, match=remedy):
            js.native_op(refused)


def test_an_exception_in_a_cfunc_fails_the_call(monkeypatch):
    others = []
    monkeypatch.setattr(sys, "unraisablehook", others.append)
    owner, x = numba.cfunc("float32(float32)")(lambda x: 1 / x), jnp.full(1_000_000, 2.0)
    for fn in (owner, owner.ctypes):
        inverse = jax.jit(js.native_op(fn))
        for place in (0, -1):
            with fails("it raised ZeroDivisionError.*division by zero"):
                inverse(x.at[place].set(0)).block_until_ready()
        assert_array_equal(inverse(x), 0.5)
    assert others == []
    assert owner.ctypes(0) == 0
    assert [other.exc_type for other in others] == [ZeroDivisionError]


def test_a_gufunc_that_writes_to_its_operand():
    def median(x, out):
        x[0], x[1] = x[1], x[0]
        out[0] = x[1]

    make = lambda **options: numba.guvectorize(["float32[:], float32[:]"], "(n)->()", **options)(median)
    with pytest.raises(js.UnsupportedError, match="writable_args"):
        js.native_op(make(writable_args=(0,)))
    assert js.testing.check_op(js.native_op(make()), X[0].copy())["outputs"]


def test_it_keeps_its_owner_for_as_long_as_it_is_needed():
    owner = numba.cfunc("float32(float32)")(lambda x: 2 * x)
    watched, compiled = weakref.ref(owner), jax.jit(js.native_op(owner)).lower(X).compile()
    del owner
    gc.collect()
    assert watched() is not None
    close(compiled(X), 2 * X)
    del compiled
    jax.clear_caches()
    gc.collect()
    assert watched() is None


def test_more_arguments_than_registers(path, x64):
    dtypes = list(map(np.dtype, "fbdHlfdddifdiihf?db"))
    operands = [(random(7, seed=k) * 40).astype(int).astype(dtype) for k, dtype in enumerate(dtypes)]
    expected = sum((k + 1) * x.astype(float) for k, x in enumerate(operands))
    many = typed(ctypes.CDLL(path).many, ctypes.c_double, *map(np.ctypeslib.as_ctypes_type, dtypes))
    (ffi := cffi.FFI()).cdef(C_SOURCE[C_SOURCE.index("double") : C_SOURCE.index("{")] + ";")
    for function in (many, ffi.dlopen(path).many):
        assert_array_equal(js.native_op(function)(*operands), expected)


def test_functions_of_a_few_floats(x64):
    libm, x, y = ctypes.CDLL(ctypes.util.find_library("m")), X.astype(float), X[0].astype(float)
    close(js.native_op(typed(libm.atan2, *[ctypes.c_double] * 3))(x, y), np.atan2(x, y), 1e-14)
    close(js.native_op(typed(libm.fmaf, *[ctypes.c_float] * 4))(X, X[0], -1), X * X[0] - 1)
    close(js.native_op(typed(libm.jn, ctypes.c_double, ctypes.c_int, ctypes.c_double))(2, x), scipy.special.jv(2, x))


def test_pointers_and_sizes(path):
    library, floats = ctypes.CDLL(path), ctypes.POINTER(ctypes.c_float)
    assert_array_equal(js.native_op(typed(library.negative, ctypes.c_bool, ctypes.c_float))(X - 1), X < 1)
    array = np.ctypeslib.ndpointer(np.float32)
    function = typed(library.scale, ctypes.c_int, floats, ctypes.c_float, array, ctypes.c_short)
    scale = js.native_op(function, "(n),()->(n),()")
    scaled, count = scale(X, X[:, 0])
    close(scaled, X * X[:, :1])
    assert_array_equal(count, [5] * 8)
    with pytest.raises(ValueError, match="takes n as int16, which cannot hold 40000"):
        scale(np.ones(40_000), 1.0)
    for signature, reason in [
        ("(n),()->(n)", r"the last result must be \(\)"),
        ("(n)->(n),()", "it has 4 parameters, but needs 2, or 3 with the sizes n last"),
        ("(n),(n)->(n),()", "parameter 2 is an operand of shape .n., so it must be a pointer"),
    ]:
        with pytest.raises(ValueError, match=reason):
            js.native_op(function, signature)
    with pytest.raises(TypeError, match="needs a signature"):
        js.native_op(function)


def test_a_library_that_cffi_has_closed(path):
    code = """
        import cffi
        (ffi := cffi.FFI()).cdef("bool negative(float);")
        f = js.native_op((library := ffi.dlopen(sys.argv[1])).negative)
        ffi.dlclose(library)
        print(f(-1.0))
    """
    assert run_python(code, path) == "True\n"


def test_what_needs_python_or_has_no_types_is_refused(path):
    ffi, single = cffi.FFI(), ctypes.c_float
    for function in (
        np.frompyfunc(abs, 1, 1),
        np.vectorize(abs),
        scipy.special.logsumexp,
        ctypes.CFUNCTYPE(single, single)(abs),
        ffi.callback("float(float)", abs),
        typed(ctypes.PyDLL(path).negative, ctypes.c_bool, single),
    ):
        with pytest.raises(js.UnsupportedError, match="needs Python.*host_op"):
            js.native_op(function)
    function = ctypes.CDLL(path).negative
    with pytest.raises(TypeError, match="negative has no argtypes"):
        js.native_op(function)
    function.argtypes = [single]
    with pytest.raises(TypeError, match="negative has no restype"):
        js.native_op(function)
    with pytest.raises(js.UnsupportedError, match="has the type c_void_p"):
        js.native_op(typed(function, single, ctypes.c_void_p))
    with pytest.raises(ValueError, match="null pointer"):
        js.native_op(ffi.cast("float(*)(float)", 0))
    with pytest.raises(ValueError, match="Leave the signature out"):
        js.native_op(np.sin, "(n)->(n)")


def test_export_goes_by_name(tmp_path, monkeypatch, path):
    (tmp_path / "my_numba.py").write_text("import numba\n@numba.cfunc('float32(float32)')\ndef half(x): return x / 2")
    monkeypatch.syspath_prepend(tmp_path)
    half, j0 = js.native_op(importlib.import_module("my_numba").half), js.native_op(scipy.special.j0)
    js.export.save(tmp_path / "f", js.fuse(lambda x: j0(half(x)) + 1), f32())
    code = "print(js.export.load('f', trust=True)(np.float32(3)))"
    close(float(run_python(code, cwd=tmp_path)), scipy.special.j0(1.5) + 1)
    assert b"scipy.special:j0" in (tmp_path / "f").read_bytes()
    with pytest.raises(js.LoadError, match="trust=True"):
        js.export.load(tmp_path / "f")
    monkeypatch.delattr("my_numba.half")
    with pytest.raises(js.LoadError, match="cannot use my_numba:half"):
        js.export.load(tmp_path / "f", trust=True)

    negative = js.native_op(typed(ctypes.CDLL(path).negative, ctypes.c_bool, ctypes.c_float))
    with pytest.raises(js.UnsupportedError, match="another process could not import it"):
        js.export.save(tmp_path / "g", negative, f32())
    with pytest.raises(js.UnsupportedError, match="it is a native_op"):
        js.aot.build(j0, f32(), out_dir=tmp_path)
    with pytest.raises(js.UnsupportedError, match="runs only on the CPU.*host_op"):
        js.export.save(tmp_path / "g", j0, f32(), platforms=["cuda"])


def test_the_golden_export(tmp_path):
    """It has a serial native_op and a host_op that loops, and was saved under JAX 0.10.2."""
    (tmp_path / "f").write_bytes(gzip.decompress((ROOT / "tests/golden/v1/existing.gz").read_bytes()))
    js.register_callback("gamma", math.gamma)
    close(js.export.load(tmp_path / "f", trust=True)(X[0, :3]), np.sin(scipy.special.gamma(X[0, :3])))

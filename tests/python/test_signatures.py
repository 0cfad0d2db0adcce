"""Returned results, formulas, optional dimensions, defaults, enums, structs and keys."""

import dataclasses
import enum
import gzip
import inspect
import platform
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from support import HEADER, ROOT, close, mesh, random, sharded

import jaxsplice as js

pytestmark = pytest.mark.xdist_group("signatures")


@pytest.fixture(scope="module")
def lib():
    return js.cpp.load(ROOT / "tests/python/signatures.cpp", flags=["-Wall", "-Wextra", "-Wshadow", "-Werror"])


def test_a_returned_result(lib):
    x = random(3, 7)
    close(lib.bessel(x), scipy.special.j0(x))
    best, place = lib.argmax(x)
    np.testing.assert_array_equal([best, place], [x.max(1), x.argmax(1)])
    assert (lib.argmax(np.ones(4, "f"))[1], lib.argmax(np.ones(4, "f"), last=True)[1]) == (0, 3)


def test_formulas(lib):
    a, b = random(4, 12), random(3)
    twin = jnp.vectorize(jnp.convolve, signature="(n),(m)->(k)")
    for transform in (lambda f: f, js.fuse, lambda f: jax.jacfwd(f, 1), lambda f: jax.jacrev(f)):
        close(transform(lib.convolve)(a, b), transform(twin)(a, b))
    close(jax.jit(lib.convolve)(sharded(a, mesh(4), "x"), b), twin(a, b))
    woven, even = lib.weave(np.arange(3.0), -np.ones(2))
    assert (woven.tolist(), even.tolist()) == ([0, -1, 1, -1, 2], [0, 2])
    with pytest.raises(ValueError, match=r"operand 1 must end in \(2,\)"):
        lib.weave(np.ones(3), np.ones(3))
    with pytest.raises(ValueError, match=r"n\+m-1 is -1, which is negative"):
        lib.convolve(np.ones(0), np.ones(0))


def test_symbolic_formulas(lib, tmp_path):
    n, m = jax.export.symbolic_shape("n, m")
    specs = (jax.ShapeDtypeStruct((size,), np.float32) for size in (n, m))
    js.export.save(tmp_path / "f", lambda a, b: (lib.convolve(a, b), lib.weave(a, a[1:])[1]), *specs)
    for size in (1, 6):
        convolved, even = js.export.load(tmp_path / "f", trust=True)(a := random(size), b := random(3))
        close(convolved, np.convolve(a, b))
        close(even, a[::2])


def test_formulas_in_host_op():
    spectrum = js.host_op(np.fft.rfft, "(n)->(n/2+1)", out_dtypes=np.complex64)
    signal = js.host_op(np.fft.irfft, "(n/2+1)->(n)", out_dtypes=np.float32)
    close(signal(spectrum(x := random(2, 9)), n=9), x)
    singular = js.host_op(np.linalg.svdvals, "(m,n)->(min(m,n))")
    assert singular(random(5, 3)).shape == (3,)
    with pytest.raises(ValueError, match="divides by zero"):
        js.host_op(np.sin, "(n)->(4/n)")(np.ones(0))


@pytest.mark.parametrize("shapes", [[(2, 3), (3, 4)], [(3,), (3, 4)], [(5, 2, 3), (3,)], [(3,), (3,)]])
def test_optional_dimensions(lib, shapes):
    a, b = (random(*shape) for shape in shapes)
    for matmul in (lib.matmul, js.host_op(np.matmul, "(n?,k),(k,m?)->(n?,m?)"), js.native_op(np.matmul)):
        close(matmul(a, b), a @ b)
        close(jax.vmap(matmul, (0, None))(np.stack([a, -a]), b), np.stack([a @ b, -a @ b]))


def test_defaults_and_enums(lib):
    x, edge = np.arange(1.0, 4.0), enum.Enum("Edge", "wrap clip")
    assert lib.take(x, 4) == 3
    assert [lib.take(x, 4, edge=way) for way in ("wrap", 7, edge.wrap, edge.clip)] == [2, 2, 2, 3]
    assert lib.take(x, 0, terms=[2, 10]) == 2 + 10 * len("a, (b")
    assert inspect.signature(lib.take).parameters["edge"].default == "clip"
    assert "edge: 'clip' | 'wrap'" in lib.take.__doc__
    for wrong in ("reflect", 1):
        with pytest.raises(ValueError, match="edge of take must be one of 'clip', 'wrap'"):
            lib.take(x, 4, edge=wrong)
    with pytest.raises(ValueError, match="in C.. that is 7"):
        lib.take(x, 4, edge=enum.IntEnum("Edge", "wrap clip").wrap)
    close(js.host_op(np.round, "()->(); decimals=1")(1.26), 1.3)


class Pulse(NamedTuple):
    width: float
    power: int
    height: float


def test_structs(lib):
    spring = {"stiffness": np.array([2.0, 3.0]), "coils": 4, "edge": "clip"}
    close(lib.force(spring, np.array([1.0, 10.0])), np.array([6, 10]) + 75 + 100)
    fixed = dataclasses.make_dataclass("Fixed", ["coils", "stiffness", "edge"])(2, 1.5, "clip")
    close(lib.force(spring, np.array([0.0, 1.0]), fixed=fixed, offset=-100), np.ones(2))
    with pytest.raises(TypeError, match="operand 0 of force lacks coils and has 'coil'; the struct's fields are"):
        lib.force({"stiffness": 1, "coil": 1, "edge": 7}, np.ones(2))
    with pytest.raises(TypeError, match="in this order: x0, x1.height, x1.width, x1.power"):
        lib.pulse(1.0, Pulse(1.0, 2.5, 1.0))
    with pytest.raises(TypeError, match="must be a dict or a named tuple of height, width, power"):
        lib.pulse(1.0, (1.0, 2.0, 2))


def test_a_struct_is_traced_and_differentiated(lib):
    t, twin = np.linspace(0.1, 2, 9, dtype="f"), lambda t, p: p.height * jnp.exp(-((t / p.width) ** p.power))
    fit = lambda f: jax.vmap(jax.grad(lambda p: f(t, Pulse(power=3, **p)).sum()))
    start = {"width": jnp.array([1.0, 2.0]), "height": jnp.array([3.0, 0.5])}
    jax.tree.map(close, js.fuse(fit(lib.pulse))(start), fit(twin)(start))
    assert "differentiable in x0, x1.height, x1.width." in lib.pulse.__doc__


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_keys_give_the_bits_of_jax(lib, dtype, x64):
    keys = jax.random.split(jax.random.key(2026), (2, 3))
    uniform, normal, bits = jax.jit(lambda k: lib.draw(k, n=5000, out_dtypes=[dtype, dtype, "u4"]))(keys)
    each = lambda draw: jax.vmap(jax.vmap(draw))(keys)
    np.testing.assert_array_equal(uniform, each(lambda key: jax.random.uniform(key, (5000,), dtype)))
    np.testing.assert_array_equal(bits, each(lambda key: jax.random.bits(jax.random.fold_in(key, 5), (5000,), "u4")))
    close(normal, each(lambda key: jax.random.normal(key, (5000,), dtype)), 2e-5 if dtype == np.float32 else 1e-11)


def test_a_key_in_a_differentiable_kernel(lib):
    key = jax.random.key(1)
    close(jax.grad(lib.noisy, 2)(0.0, key, 2.0), jax.random.normal(key))
    assert js.testing.check_op(lib.noisy, 1.0, key, 2.0)["vmap"]
    with pytest.raises(TypeError, match="wrap_key_data"):
        lib.noisy(0.0, jax.random.PRNGKey(1), 1.0)
    with pytest.raises(TypeError, match="must be a Threefry key"):
        lib.noisy(0.0, jax.random.key(1, impl="rbg"), 1.0)


def test_in_a_standalone_library(lib, tmp_path):
    f = lambda x: (
        lib.take(lib.weave(x, x[1:] * 2)[0], 8, edge="wrap")
        + lib.force({"stiffness": x[0], "coils": 1, "edge": "clip"}, x[:2])
    )
    close(js.aot.build(f, x := random(4), out_dir=tmp_path).run(x), f(x))


@pytest.mark.parametrize(
    ("signature", "reason"),
    [
        ("(n)->(n**2)", "nor a formula"),
        ("(n)->(n+0.5)", "nor a formula"),
        ("(n)->(abs(n))", "nor a formula"),
        ("(n?)->(n)", "needs its . everywhere"),
        ("(n?)->(n?,n+1)", "cannot be in a formula"),
        ("()->(k?)", "no operand has it"),
        ("()->(); a=", "the default of a"),
        ("()->(); a=1+b", "the default of a"),
    ],
)
def test_bad_signatures(signature, reason):
    with pytest.raises(ValueError, match=reason):
        js.host_op(np.sin, signature)


def test_a_struct_of_the_wrong_shape():
    source = f"""{HEADER} struct P {{ float a; JAXSPLICE_FIELDS(a); }};
        float f(P p) {{ return p.a; }}
        JAXSPLICE_KERNEL(f, "(n)->()", f);"""
    with pytest.raises(js.LoadError, match=r"its shape is \(\) and not \(n\)"):
        js.cpp.load_inline(source)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the golden library has code for x86-64")
def test_the_golden_library(tmp_path):
    (tmp_path / "lib.so").write_bytes(gzip.decompress((ROOT / "tests/golden/v1/libmeanings-x86_64.so.gz").read_bytes()))
    golden, key = js.cpp.load_library(tmp_path / "lib.so"), jax.random.key(3)
    kept = golden.keep({"slope": 10, "sign": "plus"})
    close(golden.draw(key, {"slope": 2.0, "sign": "minus"}, kept=kept), jax.random.uniform(key) - 12)

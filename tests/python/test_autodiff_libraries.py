"""The derivatives that a prebuilt library carries."""

import functools
import gzip
import platform

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from autodiff_support import agree, along_itself, gradient, loss, positive
from support import ROOT, run

import jaxsplice as js

GOLDEN = ROOT / "tests/golden/v1"
pytestmark = pytest.mark.xdist_group("carried")


@pytest.fixture(scope="module", params=["golden", pytest.param("built", marks=pytest.mark.slow)])
def carried(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "libderivatives.so"
    if request.param == "built":
        flags = [
            "-std=c++17",
            "-O1",
            "-fopenmp-simd",
            "-shared",
            "-fPIC",
            "-Wall",
            "-Wextra",
            "-Wpedantic",
            "-Wshadow",
            "-Werror",
        ]
        run("c++", *flags, f"-I{js.cpp.include_dir()}", GOLDEN / "derivatives.cpp", "-o", path)
    elif platform.machine() == "x86_64":
        path.write_bytes(gzip.decompress((GOLDEN / "libderivatives-x86_64.so.gz").read_bytes()))
    else:
        pytest.skip("the golden library has code for x86-64")
    return js.cpp.load_library(path)


@pytest.fixture(autouse=True)
def _no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "false")


@functools.partial(jnp.vectorize, signature="(n),()->(n),()")
def drift(x, rate):
    return jnp.sin(rate * x + 0.25), jnp.sum(x * x) * x[1]


@pytest.mark.parametrize(("size", "dtype"), [(2, np.float32), (6, np.float64), (12, np.float64)])
def test_two_orders(carried, size, dtype, x64):
    """The sizes take one sweep of forward mode, two, and the tape."""
    ours = lambda x, rate: carried.drift(x, np.int32(1), rate, offset=0.25)
    args = positive(size, dtype=dtype) / 2, positive(9, dtype=dtype)
    energy_alone = lambda f: gradient(0)(lambda *xs: f(*xs)[1])
    for transform in (gradient(0, 1), gradient(1), energy_alone, along_itself, lambda f: jax.hessian(loss(f))):
        agree(transform, ours, drift, *args)
    agree(lambda f: along_itself(along_itself(f)), ours, drift, *args)


def test_an_operand_that_is_not_asked_about_spoils_nothing(carried):
    """The slope in the first operand is infinite."""
    assert jax.grad(carried.ratio, 1)(0.0, 2.0) == 0
    assert jax.jacfwd(carried.ratio, 1)(0.0, 2.0) == 0
    assert jax.grad(carried.ratio, 0)(0.0, 2.0) == np.inf
    agree(gradient(0, 1), carried.ratio, lambda a, b: jnp.sqrt(a) / b, positive(50), positive(3, 1))


def test_a_third_order_names_the_remedy(carried):
    with pytest.raises(js.DerivativeError, match="first two derivatives, but order 3.*cpp.load"):
        jax.grad(jax.grad(jax.grad(carried.ratio)))(1.0, 2.0)

"""Operations travel to other processes, and later releases."""

import copy
import functools
import gzip
import math
import multiprocessing
import pickle
import platform
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from support import ROOT, close, random, run

import jaxsplice as js

X = abs(random(5)) + 0.5
SOURCE = """#include <jaxsplice/autodiff.h>
    #include "rate.h"
    template <class T> T decay(T x, float scale) { return scale * exp(-kRate * x); }
    JAXSPLICE_DIFFERENTIABLE(decay, "()->(); scale=1", decay);"""


@js.fuse
def decorated(x):
    return jnp.cumsum(x)


def power(x, n=2):
    return x**n


def slope_of_j0(primals, tangents):
    return -js.native_op(scipy.special.j1)(*primals) * tangents[0]


class Model(eqx.Module):
    weight: jax.Array
    kernel: js.cpp.Kernel

    def __call__(self, x):
        return self.kernel(self.weight * x)


def value_and_gradient(f):
    return np.stack([f(X), jax.jit(jax.grad(lambda x: f(x).sum()))(X)])


def gradient_in_weight(model):
    return np.asarray(eqx.filter_jit(eqx.filter_grad(lambda m: m(X).sum()))(model).weight)


def load(folder, **options):
    folder.mkdir()
    (folder / "rate.h").write_text("constexpr int kRate = 3;\n")
    (folder / "decay.cpp").write_text(SOURCE)
    return js.cpp.load(folder / "decay.cpp", **options)


def operations(lib):
    """Each with its twin in plain JAX."""
    cumsum, reverse = js.host_op(np.cumsum, "(n)->(n)"), functools.partial(jax.lax.cumsum, reverse=True)
    return {
        "kernel": (lib.decay, lambda x: jnp.exp(-3 * x)),
        "fused": (js.fuse(lib.decay, strict=True), lambda x: jnp.exp(-3 * x)),
        "linear": (js.linear(cumsum, reverse), jnp.cumsum),
        "static": (functools.partial(js.fuse(power, static_argnames="n"), n=3), lambda x: x**3),
        "decorated": (decorated, jnp.cumsum),
        "rules": (js.with_derivatives(js.native_op(scipy.special.j0), slope_of_j0), None),
    }


def test_in_a_spawned_worker_with_an_empty_cache_and_no_source(tmp_path, monkeypatch):
    lib = load(tmp_path / "source")
    cases, model = operations(lib), Model(jnp.array(0.5), lib.decay)
    shutil.rmtree(tmp_path / "source")
    monkeypatch.setenv("JAXSPLICE_CACHE_DIR", str(tmp_path / "empty"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = pool.map(value_and_gradient, [f for f, _ in cases.values()])
        for (_, twin), result in zip(cases.values(), found, strict=True):
            close(result, value_and_gradient(twin) if twin else np.stack([scipy.special.j0(X), -scipy.special.j1(X)]))
        close(pool.submit(gradient_in_weight, model).result(), np.sum(-3 * X * np.exp(-1.5 * X)))
        gamma = js.host_op(math.gamma, "()->()", vectorize=True)
        close(pool.submit(gamma, X).result(), scipy.special.gamma(X))


def test_options_and_identity(tmp_path):
    lib = load(tmp_path / "source", serial=True)
    again, kernel = pickle.loads(pickle.dumps([lib, lib.decay]))
    assert again.decay is kernel and "serial" in js.describe(kernel, X)
    assert "serial" in js.describe(pickle.loads(pickle.dumps(js.native_op(np.sin, serial=True))), X)
    assert pickle.loads(pickle.dumps(decorated)) is decorated is copy.deepcopy(decorated)
    assert copy.deepcopy(lib.decay) is lib.decay


def test_on_an_older_cpu_it_is_built_again(tmp_path, monkeypatch):
    saved = pickle.dumps(load(tmp_path / "source").decay)
    shutil.rmtree(tmp_path / "source")
    oldest = js._toolchain.Target(js._toolchain.host_target().triple)
    monkeypatch.setattr("jaxsplice._toolchain.host_target", lambda: oldest)
    kernel = pickle.loads(saved)
    assert "needs" not in js.describe(jax.grad(kernel), 1.0)
    close(value_and_gradient(kernel)[1], -3 * np.exp(-3 * X))


def test_a_rule_that_calls_its_own_function():
    exp = js.with_derivatives(js.native_op(np.exp), lambda primals, tangents: exp(*primals) * tangents[0])
    close(jax.hessian(pickle.loads(cloudpickle.dumps(exp)))(1.0), np.e)
    with pytest.raises((pickle.PicklingError, AttributeError), match="lambda"):
        pickle.dumps(exp)


def test_decorated_functions_and_methods_of_a_script(tmp_path):
    (tmp_path / "script.py").write_text("""
import multiprocessing, jaxsplice as js
@js.fuse
def twice(x): return 2 * x
class Scale:
    factor = 3
    times = js.fuse(lambda self, x: self.factor * x, static_argnums=0)
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.map(twice, [1, 2]), Scale().times(2))
""")
    assert run(sys.executable, "script.py", cwd=tmp_path) == "2 4 6\n"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the golden pickle has code for x86-64")
def test_golden_pickle():
    saved = pickle.loads(gzip.decompress((ROOT / "tests/golden/v1/operations-x86_64.pickle.gz").read_bytes()))
    close(value_and_gradient(saved["fused"]), value_and_gradient(lambda x: jnp.exp(-3 * x)))
    close(value_and_gradient(saved["linear"]), value_and_gradient(jnp.negative))
    close(saved["rules"](X), np.sin(X))

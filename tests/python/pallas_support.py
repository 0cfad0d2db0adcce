"""Runs plain JAX functions as Pallas kernels, and compares them with XLA."""

import os
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from support import run, run_python

import jaxsplice as js


def as_kernel(function, *args, **options):
    """`function` applied to whole arrays inside one kernel. It returns a list."""

    def kernel(*refs):
        results = function(*(ref[...] for ref in refs[: len(args)]))
        for ref, result in zip(refs[len(args) :], results, strict=True):
            ref[...] = result

    return js.pallas.pallas_call(kernel, list(jax.eval_shape(function, *args)), **options)(*args)


def assert_like(actual, expected, ulps=0, label="", scale=0):
    """Integers must be equal. Floats may differ by `ulps` units of the larger of their own size and `scale`."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    if not jnp.issubdtype(expected.dtype, jnp.floating):
        return np.testing.assert_array_equal(actual, expected, label)
    info = jnp.finfo(expected.dtype)
    a, b, tolerance = actual.astype("f8"), expected.astype("f8"), ulps * float(info.eps)
    np.testing.assert_allclose(a, b, tolerance, tolerance * scale + 4 * float(info.tiny) * bool(ulps), err_msg=label)
    if not ulps:
        np.testing.assert_array_equal(np.signbit(a)[b == 0], np.signbit(b)[b == 0], label)


def check_all(functions, *args, ulps=0, scale=0):
    """Many functions in one kernel, since each kernel takes a run of the compiler."""
    names = list(functions)
    for first in range(0, len(names), 40):
        some = names[first : first + 40]
        together = lambda *xs: [functions[name](*xs) for name in some]  # noqa: B023
        for name, actual, expected in zip(some, as_kernel(together, *args), jax.jit(together)(*args), strict=True):
            assert_like(actual, expected, ulps, name, scale)


def check_with_clang(check, count):
    """Runs `check` for each seed below `count`. A warning from the compiler fails it."""
    with mock.patch.dict(os.environ, CXX="clang++"), warnings.catch_warnings(action="error", category=UserWarning):
        for seed in range(count):
            check(seed)


def check_under_sanitizers(module, count):
    """Runs a module's `check` for each seed below `count`, in a process whose kernels have ASan and UBSan."""
    env = {
        "CXX": "g++",
        "JAXSPLICE_PALLAS_FLAGS": "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all",
        "LD_PRELOAD": " ".join(run("g++", f"-print-file-name={name}.so").strip() for name in ("libasan", "libstdc++")),
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0",
    }
    code = f"from {module} import check; print(len([check(seed) for seed in range({count})]))"
    assert run_python(code, env=env, cwd=os.path.dirname(__file__), timeout=300 * count) == f"{count}\n"

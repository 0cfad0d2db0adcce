"""Helpers for the tests of js.fuse."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxsplice as js


def plain(x):
    return np.asarray(jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x)


def assert_same(actual, expected, tolerance=1e-5):
    """The same tree and types. Floats may differ by a share of their array's largest."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = plain(got), plain(wanted)
        if jnp.issubdtype(wanted.dtype, jnp.inexact):
            got, wanted = (x.astype(np.complex128 if wanted.dtype.kind == "c" else np.float64) for x in (got, wanted))
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * max(scale, 1e-2))
        else:
            np.testing.assert_array_equal(got, wanted)


def operations(function, *args):
    """The names of what XLA is left with, apart from plumbing. Each call of a module is a "module"."""
    text = jax.jit(function).lower(*args).as_text()
    text = re.sub(r"stablehlo\.custom_call @jaxsplice\.module", "stablehlo.module", text)
    names = re.findall(r"(?<![!#])stablehlo\.(\w+)", text)
    return [name for name in names if name not in ("constant", "return", "broadcast_in_dim", "reshape", "transpose")]


def check(function, *args, under=lambda f: f, tolerance=1e-5, strict=True):
    """Compares the fused function with XLA's, under a transformation."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", js.FallbackWarning)
        actual = jax.jit(under(js.fuse(function, strict=strict)))(*args)
    assert_same(actual, jax.jit(under(lambda *xs: function(*xs)))(*args), tolerance)
    return actual


def recurrence(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(w @ h + x), h.sum()), xs[0], xs)[1].sum()

"""Helpers for the tests of js.fuse."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import rounding
from jax import lax

import jaxsplice as js


def plain(x):
    return np.asarray(jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x)


def leaves_of_equal_types(actual, expected):
    """Return the pairs of leaves as NumPy arrays. Shapes, dtypes and the weak types of JAX's arrays must agree."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = list(zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True))
    for got, wanted in pairs:
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if isinstance(got, jax.Array) and isinstance(wanted, jax.Array):
            assert jax.typeof(got).weak_type == jax.typeof(wanted).weak_type
    return [(plain(got), plain(wanted)) for got, wanted in pairs]


def assert_same(actual, expected, ulps=4, terms=0):
    """Compare element by element, as `rounding.differs` does."""
    for k, (got, wanted) in enumerate(leaves_of_equal_types(actual, expected)):
        wrong = rounding.differs(got, wanted, ulps, terms)
        assert not wrong.any(), f"result {k}: {rounding.report(wrong, got, wanted)}"


def assert_computes(actual, function, *args):
    """Compare with what XLA makes of the function. An element may differ as far as rounding can move that element."""
    pairs = leaves_of_equal_types(actual, jax.jit(lambda *xs: function(*xs))(*args))
    wrongs = [rounding.differs(got, wanted, ulps=1) for got, wanted in pairs]
    if not any(map(np.any, wrongs)):
        return
    paths, reports = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(actual)], []
    for k, samples in enumerate(rounding.samples(function, *args)):
        (got, wanted), samples = pairs[k], np.stack([pairs[k][1], *map(plain, samples)])
        if (wrong := wrongs[k] & rounding.is_outside(got, samples)).any():
            reports.append(f"result{paths[k]}: {rounding.report(wrong, got, wanted)}")
    assert not reports, "\n".join(reports)


def operations(function, *args):
    """The names of what XLA is left with, apart from plumbing. Each call of a module is a "module"."""
    text = jax.jit(function).lower(*args).as_text()
    text = re.sub(r"stablehlo\.custom_call @jaxsplice\.module", "stablehlo.module", text)
    names = re.findall(r"(?<![!#])stablehlo\.(\w+)", text)
    return [name for name in names if name not in ("constant", "return", "broadcast_in_dim", "reshape", "transpose")]


def check(function, *args, under=lambda f: f, strict=True):
    """Compares the fused function with XLA's, under a transformation."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", js.FallbackWarning)
        actual = jax.jit(under(js.fuse(function, strict=strict)))(*args)
    assert_computes(actual, under(lambda *xs: function(*xs)), *args)
    return actual


def recurrence(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(w @ h + x), h.sum()), xs[0], xs)[1].sum()

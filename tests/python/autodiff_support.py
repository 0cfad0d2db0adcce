"""The kernels of differentiable.cpp in plain JAX, and comparisons of derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from support import ROOT

SOURCE = ROOT / "tests/python/differentiable.cpp"
HEADER = "#include <jaxsplice/autodiff.h>\n"
BIAS = (0.25, -0.5)


def decay(p, t):
    return jnp.sum(p[..., 0::2] * jnp.exp(-p[..., 1::2] * jnp.asarray(t)[..., None]), -1)


def wave(a, b, c):
    return jnp.where(a > 0, a * jnp.sin(b * c), 0.25 * a * a / (1 + c * c))


def rosenbrock(x):
    return jnp.sum(100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2, -1)


@functools.partial(jnp.vectorize, signature="(n),(n,n),(),()->(n),(k),(),()")
def medley(before, matrix, pick, weight):
    state = before + 0.5 * jnp.tanh(jnp.resize(jnp.array(BIAS), before.shape) + matrix @ before)
    powers = jnp.stack([state[pick] ** k for k in range(4)]) * weight * before[0]
    energy = 0.5 * state[pick] ** 2 + 3
    trips = jnp.ceil(jnp.log2(energy)).astype(jnp.int32)
    return state, powers, trips, energy / 2.0**trips


def interpolate(table, x):
    return jnp.interp(x, jnp.arange(table.shape[0], dtype=x.dtype), table)


def positive(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(0.3, 1.5, shape).astype(dtype)


def agree(transform, ours, theirs, *args, tolerance=None):
    """The transformed functions give the same pytree."""
    actual, expected = (jax.jit(transform(f))(*args) for f in (ours, theirs))
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if a.dtype != jax.float0:
            bound = tolerance or (1e-10 if a.dtype == np.float64 else 1e-4)
            np.testing.assert_allclose(a, b, rtol=bound, atol=bound * float(np.abs(b).max(initial=0)))


def loss(f):
    """A scalar that is not linear in any float that `f` returns."""
    floats = lambda tree: [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
    return lambda *args: sum(jnp.sum(jnp.sin(y + k)) for k, y in enumerate(floats(f(*args))))


def gradient(*argnums):
    return lambda f: jax.value_and_grad(loss(f), argnums or 0)


def along_itself(f):
    return lambda *args: jax.jvp(f, args, tuple(jnp.cos(x) for x in args))

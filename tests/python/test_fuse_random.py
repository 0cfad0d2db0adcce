"""Random programs under random transformations, fused, against XLA.

Branches and trip counts depend on integers alone, so rounding cannot send the two down different paths.
"""

import random as chance

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_support import assert_computes
from jax import lax
from support import only_xla, seeds

import jaxsplice as js


class Programs:
    """Each step maps a float matrix and an integer vector to a matrix of that shape, with elements of modest size."""

    def __init__(self, seed, reverses):
        self.rng, self.reverses = chance.Random(seed), reverses
        self.rows, self.columns = self.rng.choice([1, 2, 3, 5, 9, 17, 66]), self.rng.choice([1, 2, 4, 7, 8, 19, 33])
        self.dtype = self.rng.choice([np.float32, np.float32, np.float64])

    def block(self, depth):
        steps = [self.step(depth) for _ in range(self.rng.randint(1, 3))]

        def run(x, i):
            for step in steps:
                x = step(x, i)
            return x

        return run

    def step(self, depth):
        rng, rows = self.rng, self.rows
        mode, k, axis = rng.choice(["clip", "fill", "drop"]), rng.randrange(4), rng.randrange(2)
        weights = np.random.default_rng(rng.randrange(99)).standard_normal((self.columns,) * 2, self.dtype) / 3
        simple = [
            lambda x, i: jnp.sin(x) + 0.3 * x[::-1],
            lambda x, i: x * jax.nn.sigmoid(x.sum(axis, keepdims=True)),
            lambda x, i: jax.nn.softmax(x, axis) + 0.5 * x,
            lambda x, i: jnp.tanh(x @ weights),
            lambda x, i: jnp.tanh(x @ x.T @ x / 4),
            lambda x, i: x + jnp.tanh(x.at[i].get(mode=mode, fill_value=0.5).sum(0)),
            lambda x, i: x + jnp.take_along_axis(x, jnp.resize(i, (rows, 1)), 1, mode="clip") / 2,
            lambda x, i: x.at[i].add(jnp.cos(x[0]), mode=mode),
            lambda x, i: x.at[i[k], i[0]].set(x.mean(), mode=mode),
            lambda x, i: x.at[:, i[k]].multiply(0.5, mode=mode, unique_indices=True),
            lambda x, i: lax.dynamic_update_slice(x, -lax.dynamic_slice(x, i[:2], (1, 1)), i[2:]),
            lambda x, i: jnp.tanh(jnp.cumsum(x, axis)),
            lambda x, i: jnp.concatenate([x[1:], jnp.pad(x[:1, 1:], ((0, 0), (1, 0)))]),
            lambda x, i: jnp.where(i[k] > jnp.arange(rows)[:, None], x.T.reshape(x.shape), x / 2),
            lambda x, i: x + jax.random.uniform(jax.random.key(i[k]), x.shape, x.dtype),
            lambda x, i: only_xla(x) if k == 0 else jnp.roll(x, i[k], axis),
        ]
        if depth == 0 or rng.random() < 0.45:
            return rng.choice(simple)
        inner, other, backwards = self.block(depth - 1), self.block(depth - 1), rng.random() < 0.5

        def scanned(x, i):
            step = lambda c, j: (inner(c, i + j), c[0])
            last, firsts = lax.scan(step, x, i[:3], reverse=backwards)
            return last + firsts[k % 3] / 2

        def through_a_ref(x, i):
            ref = jax.new_ref(x)
            ref[k % rows] = inner(ref[...], i)[0]
            return jax.freeze(ref)

        def uneven(x, i):
            return lax.while_loop(
                lambda s: s[0] < i[k] % 4, lambda s: (s[0] + 1, inner(s[1], i + s[0])), (0 * i[0], x)
            )[1]

        nested = [
            lambda x, i: lax.cond(i[k] % 2 == 0, inner, other, x, i),
            lambda x, i: lax.switch(i[k], [inner, lambda x, i: x, other], x, i),
            lambda x, i: lax.map(lambda j: inner(x, i * j), i[:2]).mean(0),
            lambda x, i: jax.vmap(inner, (0, None))(jnp.stack([x, -x]), i).mean(0) + x / 2,
            jax.checkpoint(inner),
            scanned,
            *([] if self.reverses else [uneven, uneven]),
        ]
        return rng.choice(nested + [through_a_ref] * (depth == 3))


def batched(size, axes):
    def transform(f):
        spread = lambda x, axis: x if axis is None else jnp.stack([x + k for k in range(size)], axis)
        return lambda *xs: jax.vmap(f, axes)(*map(spread, xs, axes)).mean(0)

    return transform


FORWARD = [
    lambda f: lambda x, i: sum(jax.jvp(lambda x: f(x, i), (x,), (jnp.cos(x),))),
    lambda f: lambda x, i: lax.fori_loop(0, 2, lambda k, x: f(x, i + jnp.int32(k)), x),
    batched(3, (0, 0)),
    batched(17, (None, 0)),
    batched(9, (1, None)),
]
REVERSE = [
    lambda f: jax.grad(lambda x, i: jnp.sin(f(x, i)).sum()),
    lambda f: jax.grad(jax.checkpoint(lambda x, i: (f(x, i) ** 2).mean())),
]


def check(seed):
    rng = chance.Random(seed)
    transforms = rng.choices([*FORWARD, *REVERSE], k=rng.randrange(3))
    programs = Programs(seed, reverses=any(t in REVERSE for t in transforms))
    f, place = programs.block(3 if seed % 2 else 2), rng.randint(0, len(transforms))
    fused = f
    for transform in [*transforms[:place], js.fuse, *transforms[place:]]:
        fused = transform(fused)
    for transform in transforms:
        f = transform(f)
    numbers = np.random.default_rng(seed)
    x, i = (
        numbers.standard_normal((programs.rows, programs.columns), programs.dtype),
        numbers.integers(-3, 9, 4, np.int32),
    )
    with jax.enable_x64(programs.dtype == np.float64):
        assert_computes(jax.jit(fused)(x, i), f, x, i)


@pytest.mark.filterwarnings("ignore::jaxsplice.FallbackWarning")
@pytest.mark.parametrize("seed", seeds(20))
def test_random_program(seed):
    check(seed)

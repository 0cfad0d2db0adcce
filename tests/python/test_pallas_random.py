"""Seeded random kernels, most under a random legal schedule, against XLA through Pallas's interpreter.

JAXSPLICE_RANDOM_KERNELS sets how many. CONTRIBUTING.md says how to run them under sanitizers.
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from pallas_support import at_random, check_under_sanitizers, check_with_clang
from support import seeds

import jaxsplice as js


class Program:
    """Draws operations on square tiles. Floats hold small integers, so that they must be exact too."""

    def __init__(self, seed, size, ids, refs, values):
        self.ids = ids  # the interpreter finds program_id only at the top of a kernel
        self.rng, self.size, self.refs, self.values = np.random.default_rng(seed), size, refs, list(values)

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def value(self):
        return self.pick(self.values[-6:] if self.rng.random() < 0.7 else self.values)

    def position(self, limit):
        static = int(self.rng.integers(limit))
        return self.pick([static, self.value()[0, static].astype(jnp.int32) % limit, self.ids[0] % limit])

    def step(self, depth):
        a, b, ref, n, axis = self.value(), self.value(), self.pick(self.refs), self.size, int(self.rng.integers(2))
        length = int(self.rng.integers(1, n + 1))
        rows = lambda: pl.ds(self.position(n - length + 1), length)
        child = functools.partial(self.child, int(self.rng.integers(2**31)), depth)
        operations = [
            lambda: a + b,
            lambda: a * b - self.value(),
            lambda: jnp.where(a > b, a, self.value()),
            lambda: a.T,
            lambda: a.reshape(-1)[::-1].reshape(n, n),
            lambda: a - a.max(axis, keepdims=True) + b.sum(1 - axis),
            lambda: a @ b,
            lambda: jnp.cumsum(a, axis),
            lambda: jnp.roll(a, length, axis),
            lambda: a[jnp.argmin(b, axis)],
            lambda: a.at[self.position(n)].add(b[0]),
            lambda: a + lax.broadcasted_iota(a.dtype, (n, n), axis) * self.ids[1].astype(a.dtype),
            lambda: ref[...],
            lambda: ref[...],
            lambda: a + ref[self.position(n)],
            lambda: ref.__setitem__(..., a),
            lambda: ref.__setitem__(rows(), ref[rows()] + a[:length]),
            lambda: jax.ref.addupdate(ref, (slice(None), rows()), b[:, :length]),
            lambda: jax.ref.addupdate(ref, self.pick([jnp.argmax(a, axis), jnp.full(n, length - 1)]), b),
            lambda: jax.ref.swap(ref, ..., a),
            lambda: lax.cond(a[0, 0] > b[0, 0], lambda: child(a)[0], lambda: b),
            lambda: sum(lax.fori_loop(0, 2, lambda _, c: child(*c), (a, b))),
            lambda: lax.fori_loop(0, self.position(min(n, 3)), lambda _, c: child(*c), (a, b))[1],
            lambda: jax.jit(child)(a, b)[0],
        ]
        result = self.pick(operations[: -4 if depth > 1 else None])()
        if result is not None:
            # Integers may wrap, and so stay bare loads and views. A float must not grow past its precision.
            self.values.append(result if result.dtype == jnp.int32 else jnp.clip(result, -30, 30))

    def child(self, seed, depth, *carried):
        program = Program(seed, self.size, self.ids, self.refs, [*self.values, *carried])
        for _ in range(3):
            program.step(depth + 1)
        return program.values[-1], program.values[-2]


def run_random_kernel(call, seed):
    rng = np.random.default_rng(seed)
    n, dtype = int(rng.choice([1, 2, 5, 8, 13, 33])), str(rng.choice(["int32", "int32", "float32"]))
    # An overhang reads as NaN, which would make a poor index, so only integers have one.
    overhang = int(rng.integers(n)) if dtype == "int32" and seed % 4 == 0 else 0
    x = jnp.asarray(rng.integers(-4, 5, (3 * n - overhang, 2 * n)), dtype)
    out_index = [lambda i, j: (i, j), lambda i, j: (i, 0), lambda i, j: (2 - i, j), lambda i, j: (0, 0)][seed % 4]

    def kernel(x_ref, _, o_ref, scratch_ref):
        first = [True, pl.program_id(1) == 0, pl.program_id(0) + pl.program_id(1) == 0][seed % 3]
        pl.when(first)(lambda: scratch_ref.__setitem__(..., x_ref[...]))
        program = Program(
            seed, n, [pl.program_id(0), pl.program_id(1)], [o_ref, scratch_ref], [x_ref[...], x_ref[...].T]
        )
        for _ in range(14):
            program.step(0)
        o_ref[...] += program.values[-1] + program.value()

    specs = [pl.BlockSpec((n, n), index) for index in (lambda i, j: (i, j), out_index)]
    options = {"scratch_shapes": [pltpu.VMEM((n, n), dtype)], "input_output_aliases": {1: 0}}
    return call(kernel, x, grid=(3, 2), in_specs=specs, out_specs=specs[1], **options)(x, x + 1)


def check(seed):
    expected = run_random_kernel(functools.partial(pl.pallas_call, interpret=True), seed)
    with at_random(seed) if seed % 5 in (1, 2, 3) else contextlib.nullcontext():
        np.testing.assert_array_equal(run_random_kernel(js.pallas.pallas_call, seed), expected)


@pytest.mark.parametrize("seed", seeds(40))
def test_random_kernel(seed):
    check(seed)


@pytest.mark.slow
def test_random_kernels_with_clang():
    check_with_clang(check, seeds(8))


@pytest.mark.slow
def test_random_kernels_under_sanitizers():
    check_under_sanitizers(__name__, seeds(4))

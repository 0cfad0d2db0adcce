"""Random programs that mix every dtype, on arrays with special values, fused, against XLA.

JAXSPLICE_RANDOM_KERNELS says how many, and JAXSPLICE_FIRST_SEED where to start.
"""

import os
import random as chance

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_support import check
from jax import lax
from special_values import COMPLEXES, DTYPES, FLOATS, INTEGERS, NARROW_FLOATS, is_inexact, special_values
from support import seeds

FIRST = int(os.environ.get("JAXSPLICE_FIRST_SEED", "0"))
# On both sides of the sizes at which the compiler changes its method: for Jacobi's rotations (4), unrolling (7, 16),
# lanes (8, 16), LAPACK (12), runs of a sum (32, 64), sorting by rank (128), and FFTs (32, 128).
SHORT = [1, 2, 3, 4, 5, 7, 8, 9, 12, 13, 16, 17, 31, 32, 33, 64, 65, 96, 97, 131]
# For unrolled statements (512), the stack and parts of a sum (4096, 16384), and threads.
LONG = [511, 513, 4095, 4097, 16384, 16385, 70_001]
MAX_ELEMENTS = 300_000
WORDS = [dtype for dtype in INTEGERS if dtype.kind in "iu"]
WIDE = [*FLOATS[2:], *COMPLEXES]


class Program:
    """Each step makes a new matrix from earlier ones. All have one shape, and each has its own dtype."""

    def __init__(self, seed):
        self.rng, self.numbers = chance.Random(seed), np.random.default_rng(seed)
        sizes = [self.rng.choice(SHORT), self.rng.choice(SHORT if self.rng.random() < 0.6 else LONG)]
        sizes[0] = min(sizes[0], MAX_ELEMENTS // sizes[1])
        self.shape = tuple(self.rng.sample(sizes, 2))
        self.inputs = [self.array(self.dtype()) for _ in range(3)]
        self.steps = [(self.step(), self.rng.random(), self.rng.random()) for _ in range(self.rng.randint(6, 12))]
        self.kept = [k for k in range(len(self.steps)) if self.rng.random() < 0.5 or k == len(self.steps) - 1]

    def __call__(self, *values):
        results = {}
        for k, ((name, step), *places) in enumerate(self.steps):
            values = (*values, step(*(values[int(place**0.5 * len(values))] for place in places)))
            if k in self.kept:
                results[f"{k:02} {name}"] = values[-1]
        return results

    def dtype(self):
        return self.rng.choice(self.rng.choice([DTYPES, FLOATS, WIDE]))

    def array(self, dtype):
        x = self.numbers.standard_normal((2, *self.shape)) * 3
        x = x[0] + 1j * x[1] if dtype.kind == "c" else x[0] if is_inexact(dtype) else (x[0] ** 3).astype(int)
        x, special = x.astype(dtype), special_values(dtype, few=True)
        if self.rng.random() < 0.5:
            x.flat[self.numbers.integers(x.size, size=4)] = self.numbers.choice(special, 4)
        return x

    def step(self):
        """Return a name, and a function of two matrices."""
        kind = self.rng.choice([self.cast, self.arithmetic, self.math, self.fold, self.move, self.algebra, self.loop])
        dtypes, functions = kind(self.rng.randrange(2))
        dtype, name = self.rng.choice(dtypes), self.rng.choice(list(functions))
        return f"{name} {dtype}", lambda x, y: functions[name](cast(x, dtype), cast(y, dtype))

    def cast(self, axis):
        other, third = self.dtype(), self.dtype()
        return DTYPES, {
            "cast": lambda x, y: x,
            f"via {other} and {third}": lambda x, y: cast(cast(x, other), "f4") - cast(cast(x, third), "f4"),
            "where": lambda x, y: jnp.where(x == y, x, y[::-1]),
            "weak": lambda x, y: jnp.where(x != y, 1, 2.5),
        }

    def arithmetic(self, axis):
        if self.rng.random() < 0.3:
            names = "bitwise_xor div rem shift_left shift_right_arithmetic mul sub max"
            # XLA takes x / x for one, even where x is zero.
            return INTEGERS, {name: lambda x, y, name=name: getattr(lax, name)(x, ~y) for name in names.split()}
        functions = {name: getattr(jnp, name) for name in ["add", "subtract", "multiply", "maximum", "minimum", "less"]}
        return [*FLOATS, *FLOATS, *WIDE, *NARROW_FLOATS[1:], *WORDS], functions | {"axpy": lambda x, y: 3 * x + y}

    def math(self, axis):
        names = "exp expm1 log log1p sqrt sin cos tanh arctan abs sign square conj reciprocal"
        functions = {name: lambda x, y, name=name: getattr(jnp, name)(x) for name in names.split()}
        return [*FLOATS, *WIDE], functions | {"divide": jnp.divide, "rsqrt": lambda x, y: lax.rsqrt(x)}

    def fold(self, axis):
        spread = lambda total: jnp.broadcast_to(jnp.expand_dims(total, axis), self.shape)
        window, zero = ((3, 1), (1, 3))[axis], lambda x: np.zeros((), x.dtype)
        if self.rng.random() < 0.4:  # XLA may drop a NaN from an extreme, so there is none
            ordered = {
                "max": lambda x: spread(x.max(axis)),
                "argmin": lambda x: spread(x.argmin(axis)),
                "cummin": lambda x: lax.cummin(x, axis),
                "pool": lambda x: lax.reduce_window(x, x.min(), lax.max, window, (1, 1), "SAME"),
            }
            return [*FLOATS, *WORDS], {name: lambda x, y, f=f: f(without_nan(x)) for name, f in ordered.items()}
        return [*FLOATS, *WIDE, *WORDS[2:]], {
            "sum": lambda x, y: spread(x.sum(axis)),
            "total": lambda x, y: x - (x * y).mean(),
            "prod": lambda x, y: spread((1 + x / 1024).prod(axis)),
            "cumsum": lambda x, y: lax.cumsum(x, axis, reverse=len(x) % 2 == 0),
            "reduce": lambda x, y: spread(lax.reduce(x, zero(x), lambda a, b: a + b, [axis])),
            "window": lambda x, y: lax.reduce_window(x, zero(x), lax.add, window, (1, 1), "SAME"),
        }

    def move(self, axis):
        size = self.shape[axis]
        places, shift = self.numbers.integers(-size, size + 2, size), self.rng.randrange(size)
        at = lambda index: (slice(None),) * axis + (index,)
        # The oldest supported XLA aborts on some of these, for types of under a byte.
        return [dtype for dtype in DTYPES if jax.dtypes.itemsize_bits(dtype) >= 8], {
            "transpose": lambda x, y: x.T.reshape(self.shape),
            "roll": lambda x, y: jnp.roll(x, shift, axis),
            "join": lambda x, y: jnp.concatenate([x[at(slice(shift, None))], y[at(slice(shift))]], axis),
            "take": lambda x, y: x.at[at(places)].get(mode="clip"),
            "put": lambda x, y: x.at[at(np.argsort(places)[::2])].set(y[at(slice(None, None, 2))]),
            "scatter": lambda x, y: cast(x, "f4").at[at(places)].add(cast(y, "f4")),
            "sort": lambda x, y: jnp.argsort(cast(x, "f4"), axis),
        }

    def algebra(self, axis):
        size = min(self.shape[1], self.rng.choice([2, 4, 5, 12, 13]))
        weights = self.numbers.standard_normal((min(self.shape[1], 131),) * 2).astype(np.float32)

        def on_matrices(function):
            def run(x, y):
                vectors = jnp.sin(jnp.nan_to_num(x[:, :size].real, posinf=0, neginf=0).clip(-9, 9)).astype(x.dtype)
                a = vectors[:, :, None] * vectors[:, None, :] + jnp.diag(jnp.arange(2, size + 2).astype(x.dtype))
                return jnp.resize(function(a, vectors), self.shape)

            return run

        if self.rng.random() < 0.5 or self.shape[0] > 5000:
            return [*FLOATS, *WIDE, *WORDS[4:]], {
                "dot": lambda x, y: jnp.resize(tame(x[:, : len(weights)]) @ cast(3 * weights, x.dtype), self.shape),
                "gram": lambda x, y: jnp.resize(tame(x[:, :33].T) @ tame(y[:, :9]), self.shape),
                "fft": lambda x, y: jnp.fft.fft(jnp.nan_to_num(cast(x, "f4")).clip(-99, 99), axis=axis),
            }
        functions = {
            "solve": lambda a, b: jnp.linalg.solve(a, b[..., None]),
            "cholesky": lambda a, b: jnp.linalg.cholesky(a),
            "qr": lambda a, b: jnp.abs(jnp.linalg.qr(a)[1]),
            "slogdet": lambda a, b: jnp.linalg.slogdet(a)[1],
            "eigvalsh": lambda a, b: jnp.linalg.eigvalsh(a),
            "svdvals": lambda a, b: jnp.linalg.svdvals(a),
        }
        return WIDE, {name: on_matrices(function) for name, function in functions.items()}

    def loop(self, axis):
        (name, inner), counts = self.step(), self.numbers.integers(0, 4, self.shape[0])
        same_type = lambda x, y: cast(inner(x, y), x.dtype)

        def repeated(x, y, count):
            return lax.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, s[1] * y - x), (0, x))[1]

        return [*FLOATS, *WIDE, *WORDS], {
            "scan": lambda x, y: lax.scan(
                lambda total, row: (row - total / 2 if is_inexact(x.dtype) else row - total, total), y[0], x
            )[1],
            "while": lambda x, y: jax.vmap(repeated)(x, y, counts),
            f"fori of {name}": lambda x, y: lax.fori_loop(0, 2, lambda _, x: same_type(x, y), x),
            f"cond of {name}": lambda x, y: lax.cond(x[0, 0] != y[0, 0], same_type, lambda x, y: y, x, y),
        }


def cast(x, dtype):
    x, dtype = jnp.asarray(x), jnp.dtype(dtype)
    if x.dtype == NARROW_FLOATS[0]:  # XLA takes the largest float4 for an infinity when it makes an integer
        x = x.astype(np.float32) / 2
    return lax.convert_element_type(x if dtype.kind == "c" else jnp.real(x), dtype)


def tame(x):
    """XLA multiplies a complex product of matrices by 1 + 0j, which makes a NaN of an infinity."""
    return jnp.where(abs(x) < 1e15, x, 1) if x.dtype.kind == "c" else x


def without_nan(x):
    return jnp.where(x != x, jnp.ones_like(x), x)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", seeds(40, FIRST))
def test_random_program(seed, x64):
    program = Program(seed)
    check(program, *program.inputs)

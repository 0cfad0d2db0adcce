"""Programs on large arrays, at which XLA is good. Fusing them must not lose."""

import jax
import jax.numpy as jnp
from jax import lax


def attention(q, k, v):
    return jax.nn.softmax(q @ k.mT / 8) @ v


def network_loss(first, second, x):
    return (jax.nn.relu(x @ first) @ second).var()


def convolutions(w, x):
    for _ in range(2):
        x = jax.nn.relu(lax.conv_general_dilated(x, w / 17, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")))
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID").mean()


def heat(u):
    inner = lambda u: (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4
    return lax.fori_loop(0, 20, lambda _, u: u.at[1:-1, 1:-1].set(inner(u)), u)


def waves(u):
    return lax.fori_loop(0, 20, lambda _, u: sum(jnp.roll(u, k, axis) for k in (-1, 1) for axis in (0, 1)) / 4, u)


def power_iteration(a, x):
    return lax.fori_loop(0, 20, lambda _, x: (y := a @ x) / jnp.linalg.norm(y), x)


def recurrent(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w / 16 + x), None), xs[0], xs)[0].sum()


def places(x, count):
    return (jnp.abs(x) * 9973).astype(int) % count


def regression(x, y):
    return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(x.T @ x), x.T @ y)


# By name: the function, and the shapes of its arguments, which are standard normal.
PROGRAMS = {
    "elementwise": (lambda x, y: jnp.tanh(x) * y + jnp.exp(-x * x), [(2000, 2000)] * 2),
    "sums along each axis": (lambda x: x.sum(0) + x.max(1), [(2000, 2000)]),
    "layer norm's gradient": (jax.grad(lambda x: jnp.sin(jax.nn.standardize(x)).sum()), [(4000, 512)]),
    "a transpose": (lambda x: x.T + x, [(1500, 1500)]),
    "a square product": (jnp.matmul, [(768, 768)] * 2),
    "a thin product": (jnp.matmul, [(500_000, 16), (16, 2)]),
    "a batch of products": (jnp.matmul, [(512, 32, 32)] * 2),
    "attention": (attention, [(8, 512, 64)] * 3),
    "a network's gradient": (jax.grad(network_loss, (0, 1)), [(784, 256), (256, 10), (512, 784)]),
    "convolutions' gradient": (jax.grad(convolutions), [(3, 3, 32, 32), (16, 32, 32, 32)]),
    "a recurrent network's gradient": (jax.grad(recurrent), [(256, 256), (50, 32, 256)]),
    "a stencil": (heat, [(1000, 1000)]),
    "a periodic stencil": (waves, [(1000, 1000)]),
    "power iteration": (power_iteration, [(1500, 1500), (1500,)]),
    "pairwise distances": (lambda x: jnp.linalg.norm(x[:, None] - x, axis=-1).sum(1), [(2000, 3)]),
    "rows gathered and summed": (lambda t, x: t[places(x, len(t))].sum(1), [(10_000, 64), (2000, 30)]),
    "a segment sum": (lambda x, v: jax.ops.segment_sum(v, places(x, 1000), 1000), [(200_000,), (200_000, 8)]),
    "a running sum": (jnp.cumsum, [(2_000_000,)]),
    "argmax of rows": (lambda x: x.argmax(1).astype(float), [(4000, 1000)]),
    "a sort": (jnp.sort, [(200_000,)]),
    "rows sorted": (jnp.argsort, [(2000, 200)]),
    "the ten largest": (lambda x: lax.top_k(x, 10)[0], [(200, 10_000)]),
    "a spectral filter": (lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x) ** 2), [(512, 512)]),
    "complex arithmetic": (lambda x, y: jnp.abs(jnp.exp(1j * x) * lax.complex(x, y)), [(1_000_000,)] * 2),
    "random numbers": (lambda x: x + jax.random.normal(jax.random.key(0), x.shape), [(2_000_000,)]),
    "a regression": (regression, [(2000, 400), (2000,)]),
    "a batch of inverses": (lambda a: jnp.linalg.inv(a + 20 * jnp.eye(40)), [(200, 40, 40)]),
}

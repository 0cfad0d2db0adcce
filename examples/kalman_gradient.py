"""Fits a Kalman filter's noise levels by gradient descent, and times its gradient before and after js.fuse."""

import timeit

import jax
import jax.numpy as jnp
import numpy as np

import jaxsplice as js

MOVE = np.float32([[1, 0, 0.1, 0], [0, 1, 0, 0.1], [0, 0, 1, 0], [0, 0, 0, 1]])  # position and velocity in a plane
SEE = np.eye(2, 4, dtype=np.float32)
Belief = tuple[jax.Array, jax.Array]


def surprise(log_noise: jax.Array, sightings: jax.Array) -> jax.Array:
    """The mean negative log likelihood, but for a constant."""
    drift, blur = jnp.exp(2 * log_noise)

    def step(belief: Belief, seen: jax.Array) -> tuple[Belief, jax.Array]:
        mean, covariance = MOVE @ belief[0], MOVE @ belief[1] @ MOVE.T + drift * jnp.eye(4)
        error, spread = seen - SEE @ mean, SEE @ covariance @ SEE.T + blur * jnp.eye(2)
        gain = jnp.linalg.solve(spread, SEE @ covariance).T
        cost = error @ jnp.linalg.solve(spread, error) + jnp.linalg.slogdet(spread)[1]
        return (mean + gain @ error, covariance - gain @ spread @ gain.T), cost / 2

    return jax.lax.scan(step, (jnp.zeros(4), jnp.eye(4)), sightings)[1].mean()


rng, state, track = np.random.default_rng(0), np.zeros(4), []
for _ in range(2000):
    state = MOVE @ state + 0.1 * rng.standard_normal(4)
    track.append(SEE @ state + 0.5 * rng.standard_normal(2))
sightings, log_noise = jnp.float32(np.stack(track)), jnp.zeros(2)

before = jax.jit(jax.grad(surprise))
after = jax.jit(jax.grad(js.fuse(surprise)))

np.testing.assert_allclose(after(log_noise, sightings), before(log_noise, sightings), rtol=1e-3)
for name, gradient in ("jax.jit", before), ("js.fuse", after):
    times = timeit.repeat(lambda gradient=gradient: gradient(log_noise, sightings).block_until_ready(), number=1)
    print(f"{name}: {min(times) * 1e3:.2f} ms for a gradient")

for _ in range(300):
    log_noise -= 0.2 * after(log_noise, sightings)
np.testing.assert_allclose(np.exp(log_noise), [0.1, 0.5], rtol=0.15)
print(f"The fitted noise levels, {np.exp(log_noise)}, match the true ones, 0.1 and 0.5.")

"""A whole training run as one scan. One channel feeds it batches, and another drives a progress bar."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import jaxsplice as js

STEPS, BATCH, FEATURES = 2000, 32, 8
TRUE_WEIGHTS = np.linspace(-1, 1, FEATURES)

batches = js.Channel("batches", capacity=16)
losses = js.Channel("losses")


@jax.jit
def train(weights: jax.Array) -> jax.Array:
    def step(weights: jax.Array, _: None) -> tuple[jax.Array, None]:
        x, y = js.recv(batches, (jnp.zeros((BATCH, FEATURES)), jnp.zeros(BATCH)))
        loss, gradient = jax.value_and_grad(lambda w: jnp.mean((x @ w - y) ** 2))(weights)
        js.send(losses, loss)
        return weights - 0.01 * gradient, None

    return jax.lax.scan(step, weights, length=STEPS)[0]


def load_batches() -> None:
    rng = np.random.default_rng(0)
    with batches:  # if this thread fails, closing the channel fails the training too
        for _ in range(STEPS):
            x = rng.standard_normal((BATCH, FEATURES))
            batches.put((x, x @ TRUE_WEIGHTS + rng.normal(0, 0.01, BATCH)))


def show_progress() -> None:
    for loss in (bar := tqdm(losses, total=STEPS)):
        bar.set_postfix(loss=float(loss), refresh=False)


def main() -> None:
    # Both channels are served by threads, because on a GPU the call does not return until it has ended.
    with ThreadPoolExecutor() as pool, batches, losses:
        loading = pool.submit(load_batches)
        pool.submit(show_progress)
        weights = train(jnp.zeros(FEATURES)).block_until_ready()
    loading.result()
    np.testing.assert_allclose(weights, TRUE_WEIGHTS, atol=5e-3)
    print("The weights match those that made the data")


if __name__ == "__main__":
    main()

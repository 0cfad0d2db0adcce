"""Fits a supernova's light curve with BlackJAX's NUTS. The model is C++, and nobody wrote its derivatives."""

from pathlib import Path
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate

import jaxsplice as js

jax.config.update("jax_enable_x64", True)
luminosity = js.cpp.load(Path(__file__).with_name("supernova.cpp")).luminosity
TRUTH = {"nickel": 0.6, "diffusion": 14.0, "explosion": 3.0}  # solar masses, days, and a date
NOISE = 0.02


def simulate(days: np.ndarray, nickel: float, diffusion: float, explosion: float) -> np.ndarray:
    """The same model as a differential equation, for SciPy."""
    heating = lambda age: nickel * (6.45 * np.exp(-age / 8.8) + 1.45 * np.exp(-age / 111.3))
    change = lambda age, light: 2 * age / diffusion**2 * (heating(age) - light)
    solution = scipy.integrate.solve_ivp(change, (0, days.max()), [0.0], dense_output=True, rtol=1e-8)
    return solution.sol(np.maximum(days - explosion, 0))[0]


rng = np.random.default_rng(0)
days = np.sort(rng.uniform(0, 60, 40))
observed = simulate(days, **TRUTH) + NOISE * rng.standard_normal(days.size)


def log_density(logs: jax.Array) -> jax.Array:
    misfit = (luminosity(days, *jnp.exp(logs)) - observed) / NOISE
    return -jnp.sum(misfit**2) / 2 - jnp.sum((logs / 3) ** 2) / 2


warm_key, key = jax.random.split(jax.random.key(0))
warm_up = blackjax.window_adaptation(blackjax.nuts, log_density)
(state, tuning), _ = warm_up.run(warm_key, jnp.log(jnp.array([0.3, 20.0, 1.0])), num_steps=300)
sampler = blackjax.nuts(log_density, **tuning)


def draw(state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
    state, _ = sampler.step(key, state)
    return state, jnp.exp(state.position)


samples = np.asarray(jax.lax.scan(draw, state, jax.random.split(key, 500))[1])
for (name, truth), mean, spread in zip(TRUTH.items(), samples.mean(0), samples.std(0), strict=True):
    print(f"{name:10} {mean:7.3f} ± {spread:.3f}   (truly {truth})")
    assert abs(mean - truth) < 4 * spread < truth / 2
print("The samples match the true parameters.")

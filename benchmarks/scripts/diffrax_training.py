"""diffrax and Equinox: training a neural ODE on 64 damped oscillations. Prints the loss as a signal-to-noise ratio."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

times = jnp.linspace(0, 5, 30)
rng = np.random.default_rng(0)
spirals = (rng.normal(size=(64, 1)) + 1j * rng.normal(size=(64, 1))) * np.exp((1.5j - 0.2) * np.asarray(times))
paths = jnp.asarray(np.stack([spirals.real, spirals.imag], -1) + rng.normal(0, 0.1, (64, 30, 2)))


def solve(field, start):
    term, saving = diffrax.ODETerm(lambda t, y, _: field(y)), diffrax.SaveAt(ts=times)
    control = diffrax.PIDController(rtol=1e-3, atol=1e-6)
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 5, 0.1, start, stepsize_controller=control, saveat=saving).ys


@eqx.filter_value_and_grad
def loss(field, paths):
    return jnp.mean((jax.vmap(lambda path: solve(field, path[0]))(paths) - paths) ** 2)


@eqx.filter_jit
def step(field, state, paths):
    value, gradient = loss(field, paths)
    updates, state = optimiser.update(gradient, state)
    return eqx.apply_updates(field, updates), state, value


STEPS = 6000
field = eqx.nn.MLP(2, 2, 32, 2, jax.nn.softplus, key=jax.random.key(0))
optimiser = optax.adam(optax.cosine_decay_schedule(5e-3, STEPS))
state = optimiser.init(eqx.filter(field, eqx.is_inexact_array))
for _ in range(STEPS):
    field, state, value = step(field, state, paths)
print(-10 * jnp.log10(value))

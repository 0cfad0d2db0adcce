"""Programs from public libraries, in their documented style. Each returns a function and its arguments."""

import blackjax
import diffrax
import equinox as eqx
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import optimistix
import tinygp
from jax import lax
from numpyro import distributions

PROGRAMS = {}


def program(make):
    PROGRAMS[make.__doc__.rstrip(".")] = make
    return make


def normal(*shape):
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32))


def adaptive(field, solver, end, start, rates, tolerance=1e-5):
    options = {
        "stepsize_controller": diffrax.PIDController(tolerance, tolerance / 100),
        "saveat": diffrax.SaveAt(ts=jnp.linspace(0, end, 50)),
    }
    return diffrax.diffeqsolve(diffrax.ODETerm(field), solver, 0, end, 0.01, start, rates, **options).ys


def predators(rates):
    field = lambda t, y, k: jnp.stack([k[0] * y[0] - y[0] * y[1], y[0] * y[1] - k[1] * y[1]])
    return adaptive(field, diffrax.Tsit5(), 100.0, jnp.float32([1, 2]), 1 + rates**2 / 4)


@program
def adaptive_ode():
    """diffrax: an adaptive ODE."""
    return predators, [normal(2)]


@program
def ode_batch():
    """diffrax: 256 of those."""
    return jax.vmap(predators), [normal(256, 2)]


@program
def ode_gradient():
    """diffrax: its gradient."""
    return jax.grad(lambda rates: predators(rates).mean()), [normal(2)]


@program
def stiff_ode():
    """diffrax: Robertson's stiff system."""

    def field(t, y, k):
        a, b, c = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
        return jnp.stack([c - a, a - b - c, b])

    solve = lambda k: adaptive(field, diffrax.Kvaerno5(), 100.0, jnp.float32([1, 0, 0]), k)
    return solve, [jnp.float32([0.04, 3e7, 1e4])]


@program
def neurons():
    """diffrax: 64 Hodgkin-Huxley neurons."""

    def field(t, y, current):
        v, m, h, n = y
        gate = lambda x, opening, closing: opening * (1 - x) - closing * x
        ramp = lambda u: u / -jnp.expm1(-u)
        return (
            current - 120 * m**3 * h * (v - 50) - 36 * n**4 * (v + 77) - 0.3 * (v + 54.4),
            gate(m, ramp((v + 40) / 10), 4 * jnp.exp(-(v + 65) / 18)),
            gate(h, 0.07 * jnp.exp(-(v + 65) / 20), jax.nn.sigmoid((v + 35) / 10)),
            gate(n, 0.1 * ramp((v + 55) / 10), 0.125 * jnp.exp(-(v + 65) / 80)),
        )

    def solve(current):
        term, start = diffrax.ODETerm(field), tuple(jnp.float32([-65, 0.05, 0.6, 0.32]))
        return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 30, 0.01, start, 10 + current).ys

    return jax.vmap(solve), [normal(64)]


def chain(sampler, start, key, length):
    step = lambda state, key: (new := sampler.step(key, state)[0], new.position)
    return lax.scan(step, sampler.init(start), jax.random.split(key, length))[1]


@program
def logistic_regression():
    """BlackJAX: NUTS for a logistic regression."""
    signs = jnp.sign(normal(200))

    def sample(features, key):
        density = lambda w: jax.nn.log_sigmoid(signs * (features @ w)).sum() - (w**2).sum() / 2
        return chain(blackjax.nuts(density, 0.03, jnp.ones(8)), jnp.zeros(8), key, 300)[:5]

    return sample, [normal(200, 8), jax.random.key(0)]


@program
def many_chains():
    """BlackJAX: 64 chains of HMC."""
    density = lambda x: -(x[0] ** 2 + (x[1:] - x[0]) @ (x[1:] - x[0])) / 2
    sample = lambda start, key: chain(blackjax.hmc(density, 0.1, jnp.ones(5), 16), start, key, 300)[:5]
    return jax.vmap(sample), [normal(64, 5), jax.random.split(jax.random.key(0), 64)]


@program
def eight_schools():
    """NumPyro: NUTS for eight schools."""

    def model(effects):
        mean = numpyro.sample("mean", distributions.Normal(0, 5))
        spread = numpyro.sample("spread", distributions.HalfCauchy(5))
        with numpyro.plate("schools", 8):
            offsets = numpyro.sample("offsets", distributions.Normal(0, 1))
            numpyro.sample("effects", distributions.Normal(mean + spread * offsets, 12), obs=effects)

    nuts, effects = numpyro.infer.NUTS(model, step_size=0.2, adapt_step_size=False), 9 + 10 * normal(8)
    step = lambda state, _: (new := nuts.sample(state, (effects,), {}), new.z["mean"])
    return lambda state: lax.scan(step, state, length=500)[1][:5], [
        nuts.init(jax.random.key(0), 0, model_args=(effects,))
    ]


@program
def curve_fits():
    """Optimistix: 1,000 least-squares fits."""
    times = jnp.linspace(0, 2, 20)
    residuals = lambda p, data: p[0] * jnp.exp(-p[1] * times) + p[2] - data
    solver = optimistix.LevenbergMarquardt(1e-3, 1e-4)
    fit = lambda data: optimistix.least_squares(residuals, solver, jnp.float32([2, 1, 0]), data, throw=False).value
    return jax.vmap(fit), [3 * jnp.exp(-2 * times) + 0.01 * normal(1000, 20)]


@program
def gaussian_process():
    """tinygp: a quasiseparable likelihood's gradient."""

    def likelihood(logs, times, values):
        kernel = tinygp.kernels.quasisep.Matern52(*jnp.exp(logs))
        return tinygp.GaussianProcess(kernel, times, diag=0.5, assume_sorted=True).log_probability(values)

    return jax.grad(likelihood), [jnp.zeros(2), jnp.cumsum(0.1 + jnp.abs(normal(5000))), normal(5000)]


@program
def cart_pole():
    """gymnax: 128 CartPole episodes under a policy."""
    environment, settings = gymnax.make("CartPole-v1")

    def episode(key, first, second):
        def step(seen, key):
            action = jax.random.categorical(key, jnp.tanh(seen[0] @ first) @ second)
            observation, state, reward = environment.step(key, seen[1], action, settings)[:3]
            return (observation, state), reward

        return lax.scan(step, environment.reset(key, settings), jax.random.split(key, 500))[1].sum()

    return jax.vmap(episode, (0, None, None)), [jax.random.split(jax.random.key(0), 128), normal(4, 16), normal(16, 2)]


@program
def small_network():
    """Equinox and Optax: 500 steps of training a small network."""
    weights, rest = eqx.partition(eqx.nn.MLP(2, 1, 16, 2, jnp.tanh, key=jax.random.key(0)), eqx.is_array)
    loss = lambda weights, x: ((jax.vmap(eqx.combine(weights, rest))(x)[:, 0] - x.prod(1)) ** 2).mean()
    adam = optax.adam(1e-3)

    def step(state, x):
        value, gradient = jax.value_and_grad(loss)(state[0], x)
        updates, moments = adam.update(gradient, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    return lambda weights, xs: lax.scan(step, (weights, adam.init(weights)), xs)[1], [weights, normal(500, 32, 2)]

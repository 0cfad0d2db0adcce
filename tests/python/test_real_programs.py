"""Other people's solvers, samplers and networks, each as one module."""

import blackjax
import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optimistix
import pytest
from flax import linen as nn
from fuse_support import assert_computes, check
from jax import lax
from support import random

import jaxsplice as js

KEY = jax.random.key(0)


def solve(field, solver, rates, start):
    controller, times = diffrax.PIDController(1e-4, 1e-7), diffrax.SaveAt(ts=jnp.linspace(0, 3, 4))
    options = {"stepsize_controller": controller, "saveat": times, "max_steps": 256}
    return diffrax.diffeqsolve(diffrax.ODETerm(field), solver, 0, 3, 0.01, start, rates, **options).ys


def predators(rates):
    field = lambda t, y, k: jnp.stack([k[0] * y[0] - y[0] * y[1], y[0] * y[1] - k[1] * y[1]])
    return solve(field, diffrax.Tsit5(), rates, jnp.float32([1, 2]))


def test_diffrax_adaptive_batched_and_differentiated():
    rates = 1 + np.abs(random(19, 2))
    check(predators, rates, under=jax.vmap)
    check(lambda k: predators(k).sum(), rates[0], under=jax.grad)


def test_diffrax_stiff():
    field = lambda t, y, k: jnp.stack([y[1], k * ((1 - y[0] ** 2) * y[1] - y[0])])
    f = lambda k: solve(field, diffrax.Kvaerno3(), k, jnp.float32([2, 0]))
    # Rounding changes which steps the solver accepts, so the two agree only as far as its own accuracy goes.
    np.testing.assert_allclose(js.fuse(f, strict=True)(3.0), jax.jit(f)(3.0), rtol=1e-2)


def log_density(x):
    return -0.5 * (x[0] ** 2 + (x[1] - x[0]) ** 2 / 0.25 + x[2] ** 2 / 4)


def test_blackjax_nuts():
    nuts = blackjax.nuts(log_density, 0.3, jnp.ones(3))
    step = lambda state, key: (new := nuts.step(key, state)[0], new.position)
    check(lambda key: lax.scan(step, nuts.init(jnp.ones(3)), jax.random.split(key, 8))[1], KEY)


def test_numpyro_nuts():
    def model(data):
        centre = numpyro.sample("centre", numpyro.distributions.Normal(0, 3))
        spread = numpyro.sample("spread", numpyro.distributions.HalfNormal(2))
        numpyro.sample("data", numpyro.distributions.Normal(centre, spread), obs=data)

    nuts, data = numpyro.infer.NUTS(model, step_size=0.2, adapt_step_size=False), random(20)
    step = lambda state, _: (new := nuts.sample(state, (data,), {}), new.z)
    check(lambda state: lax.scan(step, state, length=6)[1], nuts.init(KEY, 3, model_args=(data,)))


def test_optimistix_least_squares():
    times = np.linspace(0, 2, 30, dtype=np.float32)
    residuals = lambda p, data: p[0] * jnp.exp(-p[1] * times) - data
    fit = lambda data: optimistix.least_squares(residuals, optimistix.LevenbergMarquardt(1e-5, 1e-5), jnp.ones(2), data)
    check(lambda data: fit(data).value, 3 * np.exp(-0.7 * times) + 0.01 * random(30))


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        for features in 8, 16:
            x = nn.relu(nn.BatchNorm(not train)(nn.Conv(features, (3, 3))(x)))
            x = nn.max_pool(x, (2, 2), (2, 2))
        return nn.Dense(10)(nn.avg_pool(x, (2, 2)).reshape(len(x), -1))


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4)(nn.RNN(nn.OptimizedLSTMCell(16))(x)[:, -1])


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, x):
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
        return x + nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(32)(nn.LayerNorm()(x))))


MODELS = {Convolutional: random(1, 12, 12, 3), Recurrent: random(1, 9, 5), Transformer: random(1, 10, 16)}


def weights_of(model, x):
    shapes = jax.eval_shape(model.init, KEY, x)
    return jax.tree.map(
        lambda spec: np.abs(random(*spec.shape)) / 9 if spec.ndim == 1 else random(*spec.shape) / 4, shapes
    )


@pytest.mark.parametrize("kind", MODELS)
def test_flax_training(kind):
    model, x = kind(), np.concatenate([MODELS[kind], 1 - MODELS[kind]])
    training = {"train": True, "mutable": ["batch_stats"]} if kind is Convolutional else {"mutable": []}
    loss = lambda weights: jnp.sin(model.apply(weights, x, **training)[0]).mean()
    check(loss, weights_of(model, x), under=jax.grad)


def log_mel(samples):
    frames = samples[np.arange(6)[:, None] * 160 + np.arange(400)] * np.hanning(400).astype(np.float32)
    filters = np.maximum(0, 1 - np.abs(np.arange(201)[:, None] - np.geomspace(4, 180, 12)) / 9).astype(np.float32)
    return jnp.log(jnp.abs(jnp.fft.rfft(frames)) ** 2 @ filters + 1e-6)


@pytest.mark.cross
@pytest.mark.parametrize("target", ["aarch64", "hexagon-v68"])
def test_models_as_standalone_libraries(target, tmp_path):
    weights = [weights_of(kind(), x) for kind, x in MODELS.items()]

    def everything(xs, samples):
        outputs = [kind().apply(w, x) for kind, w, x in zip(MODELS, weights, xs, strict=True)]
        return outputs, log_mel(samples), jnp.linalg.svdvals(jnp.linalg.inv(samples[:169].reshape(13, 13)))

    arguments = list(MODELS.values()), random(1200)
    artifact = js.aot.build(everything, *arguments, target=target, out_dir=tmp_path)
    assert_computes(artifact.run(*arguments), everything, *arguments)
    assert not {b"malloc", b"calloc", b"_Znwm", b"_Znwj"} & set((tmp_path / "libmodel.so").read_bytes().split(b"\0"))

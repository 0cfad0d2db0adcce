"""Whole jobs at realistic sizes. Each returns a function and its arguments, and may switch on float64.

Those with a `scale` also run at ten times the size.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _radon(n, groups=45, k=8):
    r = np.random.default_rng(0)
    g, X = r.integers(0, groups, n), r.normal(size=(n, k))
    a, b = r.normal(1, 0.7, groups), r.normal(-0.5, 0.3, groups)
    t = r.normal(size=n)
    y = a[g] + b[g] * t + X @ r.normal(size=k) + r.normal(0, 0.8, n)
    return g, t, X, y


def _numpyro_model(g, t, X, y):
    import numpyro
    from numpyro import distributions

    mu_a, mu_b = numpyro.sample("mu_a", distributions.Normal(0, 5)), numpyro.sample("mu_b", distributions.Normal(0, 5))
    s_a, s_b = numpyro.sample("s_a", distributions.HalfNormal(2)), numpyro.sample("s_b", distributions.HalfNormal(2))
    with numpyro.plate("groups", 45):
        a, b = (
            numpyro.sample("a", distributions.Normal(mu_a, s_a)),
            numpyro.sample("b", distributions.Normal(mu_b, s_b)),
        )
    beta = numpyro.sample("beta", distributions.Normal(0, 2).expand([X.shape[1]]).to_event(1))
    sigma = numpyro.sample("sigma", distributions.HalfNormal(2))
    with numpyro.plate("rows", len(g)):
        numpyro.sample("y", distributions.Normal(a[g] + b[g] * t + X @ beta, sigma), obs=y)


def _nuts(rows, n=60):
    from numpyro.infer import MCMC, NUTS

    def f(key, *data):
        # A small fixed step, so that both sides take the same leapfrogs (they return the count).
        kernel = NUTS(_numpyro_model, max_tree_depth=5, step_size=1e-4, adapt_step_size=False, adapt_mass_matrix=False)
        m = MCMC(kernel, num_warmup=n, num_samples=n, progress_bar=False)
        m.run(key, *data, extra_fields=("num_steps",))
        return {k: v.mean(0) for k, v in m.get_samples().items()}, m.get_extra_fields()["num_steps"].sum()

    return f, (jax.random.key(0), *map(jnp.asarray, _radon(rows)))


def numpyro_nuts(scale=1):
    """Hierarchical regression, 5,000 rows, 103 parameters, one chain."""
    return _nuts(5000 * scale)


def _pymc_model(rows):
    import pymc as pm

    g, _, X, y = _radon(rows)
    with pm.Model() as model:
        mu, s = pm.Normal("mu", 0, 2), pm.HalfNormal("s", 1)
        a = pm.Normal("a", mu, s, shape=45)
        beta, phi = pm.Normal("beta", 0, 1, shape=8), pm.Exponential("phi", 1)
        counts = np.random.default_rng(1).negative_binomial(4, 4 / (4 + np.exp(0.4 * y)))
        pm.NegativeBinomial("y", mu=pm.math.exp(a[g] + X @ beta), alpha=phi, observed=counts)
    return model


def pymc_nuts(scale=1):
    """A PyMC negative binomial regression (2,000 rows, float64), sampled as its numpyro back end does."""
    jax.config.update("jax_enable_x64", True)
    from numpyro.infer import MCMC, NUTS
    from pymc.sampling.jax import get_jaxified_logp

    model = _pymc_model(2000 * scale)
    potential, point = get_jaxified_logp(model, negative_logp=False), model.initial_point()

    def f(key, init):
        m = MCMC(NUTS(potential_fn=potential, max_tree_depth=5), num_warmup=50, num_samples=50, progress_bar=False)
        m.run(key, init_params=init, extra_fields=("num_steps",))
        return [v.mean(0) for v in m.get_samples()], m.get_extra_fields()["num_steps"].sum()

    return f, (jax.random.key(0), [jnp.asarray(point[v.name]) for v in model.value_vars])


def lgssm_em(scale=1):
    """dynamax: 16 states, 24 outputs, 500 steps, 3 EM iterations."""
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    r = np.random.default_rng(0)
    A, x, xs = 0.95 * np.linalg.qr(r.normal(size=(16, 16)))[0], np.zeros(16), []
    for _ in range(500 * scale):
        xs.append(x := A @ x + 0.3 * r.normal(size=16))
    y = np.array(xs) @ r.normal(size=(16, 24)) + 0.5 * r.normal(size=(len(xs), 24))
    m = LinearGaussianSSM(16, 24)
    params, props = m.initialize(jax.random.key(1))
    return (lambda p, y: m.fit_em(p, props, y, num_iters=3, verbose=False)), (params, jnp.asarray(y))


def gray_scott(scale=1):
    """Reaction and diffusion on 128 by 128 points, periodic (jnp.roll), 1,000 steps."""
    lap = lambda u: jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) + jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1) - 4 * u

    def f(u, v, feed):
        def step(s, _):
            u, v = s
            r = u * v * v
            return (u + 0.16 * lap(u) - r + feed * (1 - u), v + 0.08 * lap(v) + r - (feed + 0.06) * v), None

        return lax.scan(step, (u, v), length=1000)[0]

    v = np.zeros((round(128 * scale**0.5),) * 2, "f")
    v[54:74, 54:74] = 0.25 + 0.02 * np.random.default_rng(0).random((20, 20))
    return f, (jnp.asarray(1 - 2 * v), jnp.asarray(v), jnp.float32(0.035))


def _mjx(batch, steps):
    import pathlib

    import mujoco
    from mujoco import mjx

    m = mujoco.MjModel.from_xml_path(str(pathlib.Path(mjx.__file__).parent / "test_data/humanoid/humanoid.xml"))
    model, data = mjx.put_model(m), mjx.make_data(m)

    def rollout(qpos, controls):
        d = lax.scan(lambda d, u: (mjx.step(model, d.replace(ctrl=u)), None), data.replace(qpos=qpos), controls)[0]
        return d.qpos, d.qvel

    r = np.random.default_rng(0)
    qpos = np.tile(m.key_qpos[0], (batch, 1))
    qpos[:, 7:] += 0.01 * r.normal(size=(batch, m.nq - 7))
    return jax.vmap(rollout), (jnp.asarray(qpos), jnp.asarray(r.uniform(-0.3, 0.3, (batch, steps, m.nu))))


def mjx_humanoid(scale=1):
    """MJX's humanoid, squatting on the floor: 64 worlds, 10 steps."""
    return _mjx(64 * scale, 10)


def lj_md(scale=1):
    """Lennard-Jones, 512 particles in a periodic box; a list of 80 neighbours, rebuilt 5 times in 100 steps."""
    side = round(8 * scale ** (1 / 3))
    n, box = side**3, 1.1 * side
    wrap = lambda d: d - box * jnp.round(d / box)

    def neighbours(x):  # as jax-md prunes its list: a mask, a cumsum and a scatter
        near = (jnp.sum(wrap(x[:, None] - x) ** 2, -1) < 2.8**2) & ~jnp.eye(n, dtype=bool)
        slot = jnp.where(near, jnp.cumsum(near, 1) - 1, 80)
        return jnp.full((n, 80), n).at[jnp.arange(n)[:, None], slot].set(jnp.arange(n)[None], mode="drop")

    def energy(x, idx):
        r2 = jnp.sum(wrap(x[:, None] - x[idx]) ** 2, -1)
        ok = (idx < n) & (r2 < 2.5**2)
        s = jnp.where(ok, r2, 1.0) ** -3
        return jnp.sum(jnp.where(ok, 2 * (s * s - s), 0))

    def f(x, v):
        def block(s, _):
            idx = neighbours(s[0])

            def step(_, s):
                x, v = s
                v = v - 0.002 * jax.grad(energy)(x, idx)
                return (x + 0.002 * v), v

            s = lax.fori_loop(0, 20, step, s)
            return s, energy(s[0], idx)

        return lax.scan(block, (x, v), length=5)

    x = np.stack(np.meshgrid(*[np.arange(side) * 1.1] * 3), -1).reshape(-1, 3)
    return f, (jnp.asarray(x), jnp.asarray(np.random.default_rng(0).normal(size=(n, 3))))


def _ppo(envs, updates):
    import flax.linen as nn
    import gymnax
    import optax

    env, cfg = gymnax.make("CartPole-v1")

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            mlp = lambda n: nn.Dense(n)(nn.tanh(nn.Dense(64)(nn.tanh(nn.Dense(64)(x)))))
            return jax.nn.log_softmax(mlp(2)), mlp(1)[..., 0]

    net, opt = Net(), optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2.5e-4, eps=1e-5))
    pick = lambda lp, a: jnp.take_along_axis(lp, a[:, None], 1)[:, 0]

    def loss(p, obs, a, old, adv, target):
        lp, v = net.apply(p, obs)
        ratio, adv = jnp.exp(pick(lp, a) - old), (adv - adv.mean()) / (adv.std() + 1e-8)
        return (
            -jnp.minimum(ratio * adv, ratio.clip(0.8, 1.2) * adv).mean()
            + 0.25 * jnp.mean((v - target) ** 2)
            + 0.01 * (jnp.exp(lp) * lp).sum(1).mean()
        )

    def update(s, key):
        p, o, obs, state = s
        k1, k2 = jax.random.split(key)

        def act(s, key):
            obs, state = s
            ka, ks = jax.random.split(key)
            lp, v = net.apply(p, obs)
            a = jax.random.categorical(ka, lp)
            new, state, r, *done, _ = jax.vmap(env.step, (0, 0, 0, None))(jax.random.split(ks, envs), state, a, cfg)
            return (new, state), (obs, a, pick(lp, a), v, r, done[0] | done[-1])

        (obs, state), (seen, actions, logs, values, rewards, ends) = lax.scan(
            act, (obs, state), jax.random.split(k1, 128)
        )

        def gae(s, x):
            v, r, d = x
            g = r + 0.99 * s[1] * (1 - d) - v + 0.99 * 0.95 * (1 - d) * s[0]
            return (g, v), g

        adv = lax.scan(gae, (jnp.zeros(envs), net.apply(p, obs)[1]), (values, rewards, ends), reverse=True)[1]
        flat = [x.reshape(-1, *x.shape[2:]) for x in (seen, actions, logs, adv, adv + values)]

        def sgd(s, batch):
            value, g = jax.value_and_grad(loss)(s[0], *batch)
            u, o = opt.update(g, s[1])
            return (optax.apply_updates(s[0], u), o), value

        def epoch(s, key):
            order = jax.random.permutation(key, 128 * envs)
            return lax.scan(sgd, s, [x[order].reshape(4, -1, *x.shape[1:]) for x in flat])

        (p, o), losses = lax.scan(epoch, (p, o), jax.random.split(k2, 4))
        return (p, o, obs, state), (losses.mean(), ends.sum())

    def f(p, key):
        k1, k2 = jax.random.split(key)
        obs, state = jax.vmap(env.reset, (0, None))(jax.random.split(k1, envs), cfg)
        s, log = lax.scan(update, (p, opt.init(p), obs, state), jax.random.split(k2, updates))
        return s[0], log

    return f, (net.init(jax.random.key(0), jnp.zeros(4)), jax.random.key(1))


def ppo64(scale=1):
    """PPO with Flax on 64 of gymnax's CartPoles, for 3 updates."""
    return _ppo(64 * scale, 3)


def sparse_cg(scale=1):
    """Poisson's equation, 16,384 unknowns, float64, BCOO."""
    import scipy.sparse as sp
    from jax.experimental import sparse

    jax.config.update("jax_enable_x64", True)
    side = round(128 * scale**0.5)
    T = sp.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (side, side))
    A = sparse.BCOO.from_scipy_sparse(sp.kronsum(T, T).tocsr())
    f = lambda A, b: jax.scipy.sparse.linalg.cg(lambda x: A @ x, b, tol=1e-8, maxiter=1000)[0]
    return f, (A, jnp.asarray(np.random.default_rng(0).normal(size=side * side)))


def gnn(scale=1):
    """Five Adam steps of a two-layer graph attention network of Cora's size: 2,708 nodes, 13,000 edges, width 64."""
    import optax

    r, n, e = np.random.default_rng(0), 2708 * scale, 13000 * scale
    w = lambda *s: jnp.asarray(r.normal(size=s) / np.sqrt(s[0]))
    params, opt = [(w(128, 64), w(64), w(64)), (w(64, 7), w(7), w(7))], optax.adam(1e-2)

    def loss(params, x, src, dst, labels):
        for i, (W, a, b) in enumerate(params):
            h = (jax.nn.elu(x) if i else x) @ W
            s = jax.nn.leaky_relu((h @ a)[src] + (h @ b)[dst])
            s = jnp.exp(s - lax.stop_gradient(jax.ops.segment_max(s, dst, n))[dst])
            s = s / jax.ops.segment_sum(s, dst, n)[dst]
            x = jax.ops.segment_sum(s[:, None] * h[src], dst, n)
        return optax.softmax_cross_entropy_with_integer_labels(x, labels).mean()

    def f(params, *graph):
        def step(s, _):
            value, g = jax.value_and_grad(loss)(s[0], *graph)
            u, o = opt.update(g, s[1])
            return (optax.apply_updates(s[0], u), o), value

        return lax.scan(step, (params, opt.init(params)), length=5)[1]

    ints = lambda hi, m: jnp.asarray(r.integers(0, hi, m))
    return f, (params, w(n, 128) * 50, ints(n, e), ints(n, e), ints(7, n))


def _decoder(d):
    r, H, T = np.random.default_rng(0), 4, 128
    w = lambda *s: jnp.asarray(r.normal(size=s) / np.sqrt(s[-2]))
    params = w(2000, d) * 10, w(T, d), [(w(d, 3 * d), w(d, d), w(d, 4 * d), w(4 * d, d)) for _ in range(4)]

    def f(params, key):
        emb, pos, layers = params

        def step(s, t):
            token, cache = s
            x, out = emb[token] + pos[t], []
            for (qkv, proj, up, down), (K, V) in zip(layers, cache, strict=True):
                q, k, v = (jax.nn.standardize(x) @ qkv).reshape(3, H, -1)
                K, V = K.at[t].set(k), V.at[t].set(v)
                a = jax.nn.softmax(jnp.where(jnp.arange(T) <= t, jnp.einsum("hd,thd->ht", q, K) / 32**0.5, -1e30))
                x = x + jnp.einsum("ht,thd->hd", a, V).reshape(d) @ proj
                x = x + jax.nn.gelu(jax.nn.standardize(x) @ up) @ down
                out.append((K, V))
            top, ids = lax.top_k(emb @ jax.nn.standardize(x), 40)
            token = ids[jax.random.categorical(jax.random.fold_in(key, t), top)]
            return (token, out), token

        return lax.scan(step, (jnp.int32(0), [(jnp.zeros((T, H, d // H)),) * 2] * 4), jnp.arange(T))[1]

    return f, (params, jax.random.key(0))


def transformer_decode256(scale=1):
    """Sampling 128 tokens from a transformer of four layers at width 256, with a cache of keys and values."""
    return _decoder(32 * round(8 * scale**0.5))


JOBS = numpyro_nuts, pymc_nuts, lgssm_em, gray_scott, mjx_humanoid, lj_md, ppo64, sparse_cg, gnn, transformer_decode256
# These amplify rounding, so their paths may part from XLA's.
CHAOTIC = numpyro_nuts, pymc_nuts, mjx_humanoid, ppo64

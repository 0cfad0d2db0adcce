"""Further jobs of the kinds in job_programs.py, from other libraries. Each returns a function and its arguments."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), float)


def blackjax_logistic():
    """BlackJAX: four chains of HMC on a logistic regression with 30 groups, 3,000 rows and 20 features."""
    import blackjax

    def f(key, features, groups, outcomes):
        def log_density(p):
            logits = features @ p[:20] + jnp.exp(p[20]) * p[21:][groups]
            return jnp.sum(outcomes * logits - jax.nn.softplus(logits)) - p @ p / 2

        sampler = blackjax.hmc(log_density, 0.01, jnp.ones(51), 10)

        def chain(key):
            step = lambda state, key: (new := sampler.step(key, state)[0], new.position)
            return lax.scan(step, sampler.init(jnp.zeros(51)), jax.random.split(key, 50))[1].mean(0)

        return jax.vmap(chain)(jax.random.split(key, 4))

    groups = jnp.asarray(np.random.default_rng(0).integers(0, 30, 3000))
    return f, (jax.random.key(0), _normal(3000, 20), groups, (_normal(3000, seed=1) > 0) * 1.0)


def exponax_turbulence():
    """Exponax: the Kuramoto-Sivashinsky equation by a spectral method, on 256 points for 500 steps."""
    import exponax

    stepper = exponax.stepper.KuramotoSivashinsky(1, 60.0, 256, 0.02)
    return exponax.repeat(stepper, 500), (jnp.sin(jnp.arange(256) * 6 * jnp.pi / 256)[None],)


def diffrax_waves():
    """diffrax: a damped wave equation on 96 by 96 points with reflecting walls, by 200 steps of Tsit5."""
    import diffrax

    def slope(t, state, _):
        height, speed = state
        u = jnp.pad(height, 1, "edge")
        return speed, u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * height - 0.01 * speed

    def f(height):
        return diffrax.diffeqsolve(diffrax.ODETerm(slope), diffrax.Tsit5(), 0, 20, 0.1, (height, 0 * height)).ys

    return f, (_normal(96, 96),)


def jaxley_neurons():
    """Jaxley: a branched Hodgkin-Huxley neuron of 28 compartments, for 2,000 steps."""
    import jaxley
    from jaxley.channels import HH

    cell = jaxley.Cell(jaxley.Branch(jaxley.Compartment(), ncomp=4), parents=[-1, 0, 0, 1, 1, 2, 2])
    cell.insert(HH())
    cell.branch(0).loc(0.0).record(verbose=False)
    current = jaxley.step_current(5.0, 30.0, 0.1, 0.025, 50.0)
    f = lambda current: jaxley.integrate(cell, data_stimuli=cell.branch(0).loc(0.0).data_stimulate(current, None))
    return f, (current,)


def lineax_poisson():
    """Lineax: BiCGStab on a BCSR matrix of advection and diffusion, with 10,000 unknowns."""
    import lineax
    import scipy.sparse
    from jax.experimental import sparse

    jax.config.update("jax_enable_x64", True)
    line = scipy.sparse.diags([-1.1, 2.02, -0.9], [-1, 0, 1], (100, 100))

    def f(matrix, b):
        operator = lineax.FunctionLinearOperator(lambda x: matrix @ x, jax.eval_shape(lambda: b))
        return lineax.linear_solve(operator, b, lineax.BiCGStab(1e-8, 1e-8, max_steps=2000)).value

    return f, (sparse.BCSR.from_scipy_sparse(scipy.sparse.kronsum(line, line).tocsr()), _normal(10_000))


def jraph_molecules():
    """Jraph: the gradient of three rounds of message passing, on 1,000 nodes and 4,000 edges of width 32."""
    import jraph

    def network(edge_weights, node_weights):
        update_edge = lambda edge, sent, received, _: jnp.tanh((edge + sent - received) @ edge_weights)
        update_node = lambda node, _, received, __: jnp.tanh((node + received) @ node_weights)
        return jraph.GraphNetwork(update_edge, update_node)

    def loss(weights, graph):
        for layer in weights:
            graph = network(*layer)(graph)
        return jnp.mean(graph.nodes**2)

    senders, receivers = jnp.asarray(np.random.default_rng(0).integers(0, 1000, (2, 4000)))
    counts = jnp.array([1000]), jnp.array([4000])
    graph = jraph.GraphsTuple(_normal(1000, 32), _normal(4000, 32), receivers, senders, None, *counts)
    return jax.grad(loss), ([(_normal(32, 32, seed=k) / 8, _normal(32, 32, seed=9 + k) / 8) for k in range(3)], graph)


def equinox_attention():
    """Equinox: five Adam steps of a transformer block of width 64, on 8 sequences of 32 tokens."""
    import equinox as eqx
    import optax

    keys = jax.random.split(jax.random.key(0))
    model = eqx.nn.MultiheadAttention(4, 64, key=keys[0]), eqx.nn.MLP(64, 64, 256, 1, jax.nn.gelu, key=keys[1])
    (parameters, static), optimiser = eqx.partition(model, eqx.is_inexact_array), optax.adam(1e-3)

    def loss(parameters, tokens):
        attention, mlp = eqx.combine(parameters, static)
        block = lambda x: jax.vmap(mlp)(jax.nn.standardize(x + attention(x, x, x)))
        return jnp.mean((jax.vmap(block)(tokens)[:, :-1] - tokens[:, 1:]) ** 2)

    def step(state, tokens):
        value, gradient = jax.value_and_grad(loss)(state[0], tokens)
        updates, moments = optimiser.update(gradient, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    return lambda p, batches: lax.scan(step, (p, optimiser.init(p)), batches)[1], (parameters, _normal(5, 8, 32, 64))


def gymnax_evolution():
    """gymnax and evolution strategies: 5 generations of 128 policies, each with 100 steps of a swinging pendulum."""
    import gymnax

    env, settings = gymnax.make("Pendulum-v1")

    def reward(weights, key):
        def step(state, key):
            observation, state, gain, *_ = env.step(
                key, state[1], jnp.tanh(state[0] @ weights[:3]) @ weights[3], settings
            )
            return (observation, state), gain

        return lax.scan(step, env.reset(key, settings), jax.random.split(key, 100))[1].mean()

    def generation(weights, key):
        noise = jax.random.normal(key, (128, *weights.shape))
        rewards = jax.vmap(reward, (0, None))(weights + 0.05 * noise, key)
        return weights + 0.001 * jnp.tensordot(jax.nn.standardize(rewards), noise, 1), rewards.mean()

    return lambda w, key: lax.scan(generation, w, jax.random.split(key, 5))[1], (_normal(4, 32) / 9, jax.random.key(0))


def dynamax_hmm():
    """dynamax: 3 EM iterations of a hidden Markov model with 8 states, and 2,000 Gaussian emissions of 16 numbers."""
    from dynamax.hidden_markov_model import GaussianHMM

    model = GaussianHMM(8, 16)
    start, properties = model.initialize(
        jax.random.key(0), emission_means=_normal(8, 16), emission_covariances=jnp.tile(4 * jnp.eye(16), (8, 1, 1))
    )
    return lambda p, y: model.fit_em(p, properties, y, num_iters=3, verbose=False)[1], (start, 2 * _normal(2000, 16))


def jax2d_walkers():
    """Jax2D: 16 worlds of 8 boxes and 8 wheels, with a motor between each pair, for 20 steps."""
    from jax2d import engine, scene, sim_state

    sizes = sim_state.StaticSimParams()
    physics, world = engine.PhysicsEngine(sizes), engine.create_empty_sim(sizes)
    for k in range(8):
        place = jnp.array([0.7 + 1.1 * (k % 4), 0.45 + 0.6 * (k // 4)])
        world, (_, box) = scene.add_rectangle_to_scene(world, sizes, place, jnp.array([0.6, 0.2]))
        world, (_, wheel) = scene.add_circle_to_scene(world, sizes, place + jnp.array([0.3, 0]), 0.2)
        world, _ = scene.add_revolute_joint_to_scene(world, sizes, box, wheel, jnp.array([0.3, 0]), jnp.zeros(2), True)

    def rollout(actions):
        step = lambda state, action: (physics.step(state, sim_state.SimParams(), action)[0], None)
        return lax.scan(step, world, actions)[0].circle.position

    return jax.vmap(rollout), (_normal(16, 20, 24),)


def jax_md_liquid():
    """JAX MD: 1,000 Lennard-Jones particles with a neighbour list and a Nose-Hoover thermostat, for 100 steps."""
    from jax_md import energy, simulate, space

    displacement, shift = space.periodic(11.5)
    lists, potential = energy.lennard_jones_neighbor_list(displacement, 11.5, dr_threshold=0.3)
    start, advance = simulate.nvt_nose_hoover(potential, shift, 0.002, 1.0)

    def step(_, carry):
        state = advance(carry[0], neighbor=carry[1])
        return state, carry[1].update(state.position)

    positions = jnp.asarray(np.indices((10, 10, 10)).reshape(3, -1).T * 1.15 + 0.5, float)
    neighbours = lists.allocate(positions, extra_capacity=20)
    state = start(jax.random.key(0), positions, neighbor=neighbours)
    return lambda *carry: lax.fori_loop(0, 100, step, carry)[0].position, (state, neighbours)


JOBS = (
    blackjax_logistic,
    dynamax_hmm,
    exponax_turbulence,
    diffrax_waves,
    jaxley_neurons,
    gymnax_evolution,
    lineax_poisson,
    jraph_molecules,
    equinox_attention,
)
# These two libraries do not run on JAX 0.12.
JOBS_FOR_OLDER_JAX = (jax2d_walkers, jax_md_liquid)

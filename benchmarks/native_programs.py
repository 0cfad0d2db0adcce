"""JAX programs, each beside the specialised native tool that its users would otherwise leave JAX for.

Each case returns a function, its arguments, and a function of no arguments that gives the native tool's answer.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

THREADS = 2

# Rigid bodies: MJX against MuJoCo's C engine.

CART = """
<mujoco>
  <option timestep="0.002"><flag contact="disable"/></option>
  <default><joint damping="0.05"/><geom type="capsule" size="0.04"/></default>
  <worldbody>
    <body>
      <joint name="rail" type="slide" axis="1 0 0"/><geom type="box" size="0.2 0.1 0.1"/>
      <body>
        <joint axis="0 1 0"/><geom fromto="0 0 0 0 0 -0.5"/>
        <body pos="0 0 -0.5"><joint axis="0 1 0"/><geom fromto="0 0 0 0 0 -0.5"/></body>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="rail" gear="50"/></actuator>
</mujoco>"""


def quadruped_xml():
    """Return a free torso on four legs of three joints each: 18 degrees of freedom, and four feet on the floor."""
    corners = [(x, y) for x in (-0.2, 0.2) for y in (-0.12, 0.12)]
    legs = "".join(
        f"""<body pos="{x} {y} 0">
              <joint name="roll{k}" axis="1 0 0"/><joint name="hip{k}" axis="0 1 0"/><geom fromto="0 0 0 -0.1 0 -0.15"/>
              <body pos="-0.1 0 -0.15">
                <joint name="knee{k}" axis="0 1 0"/><geom fromto="0 0 0 0.1 0 -0.15"/>
                <geom type="sphere" size="0.03" pos="0.1 0 -0.15" contype="1"/>
              </body>
            </body>"""
        for k, (x, y) in enumerate(corners)
    )
    servos = "".join(f'<position joint="{name}{k}" kp="40"/>' for k in range(4) for name in ("roll", "hip", "knee"))
    return f"""
    <mujoco>
      <option timestep="0.002" iterations="8" ls_iterations="12"><flag eulerdamp="disable"/></option>
      <default>
        <joint damping="1" armature="0.02" range="-50 50"/>
        <geom type="capsule" size="0.02" contype="0" conaffinity="0"/>
      </default>
      <worldbody>
        <geom type="plane" size="5 5 0.1" conaffinity="1"/>
        <body pos="0 0 0.335"><freejoint/><geom type="box" size="0.22 0.1 0.04"/>{legs}</body>
      </worldbody>
      <actuator>{servos}</actuator>
    </mujoco>"""


def rigid_bodies(xml, batch, steps=200):
    """Roll a model out under random controls. The answer is its joint positions at every step."""
    import mujoco
    from mujoco import mjx, rollout

    model = mujoco.MjModel.from_xml_string(xml)
    rng = np.random.default_rng(0)
    speeds, controls = 0.2 * rng.standard_normal((batch, model.nv)), 0.3 * rng.standard_normal((batch, steps, model.nu))
    mjx_model, rest = mjx.put_model(model, impl="jax"), mjx.make_data(model, impl="jax")

    def simulate(speed, controls):
        def step(data, control):
            data = mjx.step(mjx_model, data.replace(ctrl=control))
            return data, data.qpos

        return lax.scan(step, rest.replace(qvel=speed), controls)[1]

    threads = min(batch, THREADS)
    pool = rollout.Rollout(nthread=threads if threads > 1 else 0)
    scratch = [mujoco.MjData(model) for _ in range(threads)]
    starts = np.hstack([np.zeros((batch, 1)), np.tile(model.qpos0, (batch, 1)), speeds])

    def native():
        positions = pool.rollout(model, scratch, starts, controls)[0][..., 1 : 1 + model.nq]
        return positions if batch > 1 else positions[0]

    if batch > 1:
        return jax.vmap(simulate), (speeds, controls), native
    return simulate, (speeds[0], controls[0]), native


# Gaussian processes: tinygp against celerite2.


def oscillators(terms, gradient, length=10_000):
    """Take the likelihood of a sum of damped oscillators, or its gradient by their log parameters."""
    import celerite2
    import tinygp

    rng = np.random.default_rng(0)
    times, values = np.cumsum(rng.uniform(0.05, 0.3, length)), rng.standard_normal(length)
    logs = np.log([[1.0 + k, 2.0 + k, 0.7] for k in range(terms)])  # frequency, quality and amplitude
    noise = np.full(length, 0.5)

    def likelihood(logs, times, values):
        first, *others = (tinygp.kernels.quasisep.SHO(*row) for row in jnp.exp(logs))
        return tinygp.GaussianProcess(sum(others, first), times, diag=0.5, assume_sorted=True).log_probability(values)

    def celerite_likelihood(package, parameters, times, values):
        first, *others = (package.terms.SHOTerm(w0=w, Q=q, sigma=s) for w, q, s in parameters)
        process = package.GaussianProcess(sum(others, first))
        process.compute(times, diag=noise, check_sorted=False)
        return process.log_likelihood(values)

    if not gradient:
        return likelihood, (logs, times, values), lambda: celerite_likelihood(celerite2, np.exp(logs), times, values)

    import celerite2.jax  # Its C++ forward and reverse passes, which it offers only through JAX or PyMC.

    peer = jax.jit(jax.grad(lambda logs, *data: celerite_likelihood(celerite2.jax, jnp.exp(logs), *data)))
    arrays = jax.device_put((logs, times, values))
    return jax.grad(likelihood), (logs, times, values), lambda: peer(*arrays).block_until_ready()


# Differential equations: diffrax against numbalsoda. Each slope is written once, for both.


def predators(y, k):
    return k[0] * y[0] - y[0] * y[1], y[0] * y[1] - k[1] * y[1]


def robertson(y, k):
    a, b, c = 0.04 * k[0] * y[0], 3e7 * y[1] * y[1], 1e4 * k[1] * y[1] * y[2]
    return c - a, a - b - c, b


SYSTEMS = {
    predators: ([1.0, 2.0], np.linspace(0, 100, 50)),
    robertson: ([1.0, 0.0, 0.0], np.r_[0, np.logspace(-2, 5, 49)]),
}


def numbalsoda_solver(method, slope, rates, rtol, atol):
    import numba
    import numbalsoda

    start, times = map(np.array, SYSTEMS[slope])
    solve, compiled = getattr(numbalsoda, method), numba.njit(slope)

    @numba.cfunc(numbalsoda.lsoda_sig)
    def field(t, y, out, k):
        for i, value in enumerate(compiled(y, k)):
            out[i] = value

    @numba.njit(parallel=len(rates) > 1)
    def solve_all(address, start, times, rates):
        paths = np.empty((len(rates), len(times), len(start)))
        for i in numba.prange(len(rates)):
            paths[i] = solve(address, start.copy(), times, rates[i], rtol, atol, 100_000)[0]
        return paths

    numba.set_num_threads(THREADS)
    return partial(solve_all, field.address, start, times, rates)


def ode(slope, solver, peer, batch, rtol, peer_rtol):
    """Solve a system and save 50 states. The two tolerances are chosen to give about the same true error."""
    import diffrax

    start, times = SYSTEMS[slope]
    rates = np.random.default_rng(0).uniform(1, 1.5, (batch, 2))

    def solve(k):
        term = diffrax.ODETerm(lambda t, y, k: jnp.stack(slope(y, k)))
        options = {"stepsize_controller": diffrax.PIDController(rtol, rtol / 1e3), "saveat": diffrax.SaveAt(ts=times)}
        method = getattr(diffrax, solver)()
        return diffrax.diffeqsolve(
            term, method, 0.0, times[-1], None, jnp.array(start), k, max_steps=100_000, **options
        ).ys

    native = peer(slope, rates, peer_rtol, peer_rtol / 1e3)
    return (jax.vmap(solve), (rates,), native) if batch > 1 else (solve, (rates[0],), lambda: native()[0])


DOP853, LSODA = partial(numbalsoda_solver, "dop853"), partial(numbalsoda_solver, "lsoda")

# Grids and sparse matrices, against numba and SciPy.


def heat(size, style, threads, steps=500):
    """Diffuse heat on a square with a fixed edge. The style is how JAX writes a step: by `update` or by `pad`."""
    import numba

    start = np.pad(np.random.default_rng(0).random((size - 2, size - 2), np.float32), 1)

    def step(_, u):
        inner = 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        return u.at[1:-1, 1:-1].set(inner) if style == "update" else jnp.pad(inner, 1)

    @numba.njit(parallel=threads > 1, fastmath=True)
    def sweep(u, v):
        for i in numba.prange(size - 2):
            above, row, below, out = u[i], u[i + 1], u[i + 2], v[i + 1]
            for j in range(size - 2):
                out[j + 1] = np.float32(0.2) * (row[j + 1] + above[j + 1] + below[j + 1] + row[j] + row[j + 2])

    @numba.njit
    def diffuse(start):
        u, v = start.copy(), start.copy()
        for _ in range(steps):
            sweep(u, v)
            u, v = v, u
        return u

    numba.set_num_threads(THREADS)
    return lambda u: lax.fori_loop(0, steps, step, u), (start,), partial(diffuse, start)


def page_rank(size, layout, per_row=10, steps=100):
    """Multiply by a random sparse matrix again and again. The layout is `bcoo`, `bcsr`, or padded rows, `ell`."""
    import scipy.sparse
    from jax.experimental import sparse

    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(size, dtype=np.int32), rng.integers(per_row // 2, 3 * per_row // 2 + 1, size))
    columns = rng.integers(0, size, len(rows), np.int32)
    matrix = scipy.sparse.csr_array((rng.random(len(rows)) * 1.7 / per_row, (rows, columns)), (size, size))
    start = rng.random(size)

    if layout == "ell":
        counts = np.diff(matrix.indptr)
        used = np.arange(counts.max()) < counts[:, None]
        operand = np.zeros(used.shape), np.zeros(used.shape, np.int32)
        operand[0][used], operand[1][used] = matrix.data, matrix.indices
        multiply = lambda a, x: (a[0] * x[a[1]]).sum(1)
    else:
        operand = {"bcoo": sparse.BCOO, "bcsr": sparse.BCSR}[layout].from_scipy_sparse(matrix)
        multiply = lambda a, x: a @ x

    def iterate(a, x):
        return lax.fori_loop(0, steps, lambda _, x: multiply(a, x) + 0.15, x)

    def with_scipy():
        x = start
        for _ in range(steps):
            x = matrix @ x + 0.15
        return x

    return iterate, (operand, start), with_scipy


def _case(make, *options, x64=True):
    jax.config.update("jax_enable_x64", x64)
    f, args, native = make(*options)
    return f, jax.device_put(args), native


# Each has a target for the native tool's time divided by ours. MJX runs in float32, as its users run it, and MuJoCo
# in float64.
CASES = {
    "cart_64": (partial(_case, rigid_bodies, CART, 64, x64=False), 20),
    "quadruped_1": (partial(_case, rigid_bodies, quadruped_xml(), 1, x64=False), 0.8),
    "quadruped_64": (partial(_case, rigid_bodies, quadruped_xml(), 64, x64=False), 3),
    "gp_gradient": (partial(_case, oscillators, 1, True), 2.5),
    "predators_1": (partial(_case, ode, predators, "Dopri8", DOP853, 1, 1e-8, 1e-8), 1),
    "predators_256": (partial(_case, ode, predators, "Dopri8", DOP853, 256, 1e-8, 1e-8), 3),
    "robertson_256": (partial(_case, ode, robertson, "Kvaerno5", LSODA, 256, 1e-6, 1e-6), 1),
    "heat_update": (partial(_case, heat, 512, "update", THREADS, x64=False), 1),
    "heat_pad": (partial(_case, heat, 512, "pad", THREADS, x64=False), 1),
    "sparse_bcoo": (partial(_case, page_rank, 50_000, "bcoo"), 1.2),
    "sparse_bcsr": (partial(_case, page_rank, 50_000, "bcsr"), 1.2),
    "sparse_ell": (partial(_case, page_rank, 50_000, "ell"), 1),
    "sparse_small": (partial(_case, page_rank, 1000, "bcoo"), 1.5),
}

"""js.fuse as generated CUDA, against XLA."""

import functools
import re
import warnings

import gpu_workloads
import jax
import jax.numpy as jnp
import numpy as np
import program_workloads as programs
import pytest
import test_fuse_random
from fuse_support import assert_computes
from jax import lax
from pallas_support import at_random
from support import close, f32, fails, random

import jaxsplice as js

fuse = functools.partial(js.fuse, platforms=("cpu", "cuda"))


def launches(function, *args):
    return len(re.findall(r"^ +ptx ", js.describe(function, *args), re.MULTILINE))


@pytest.fixture(autouse=True)
def _nothing_falls_back():
    with warnings.catch_warnings(action="error", category=js.FallbackWarning):
        yield


def assert_near(actual, expected, tolerance=1e-4):
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


def assert_computes_as_on_a_cpu(actual, function, *args):
    """The bounds of rounding are those of XLA's operations on a CPU."""
    with jax.default_device("cpu"):
        assert_computes(jax.device_get(actual), function, *args)


def test_random_program(seed, monkeypatch):
    warnings.simplefilter("ignore", js.FallbackWarning)
    monkeypatch.setattr(js, "fuse", functools.partial(js.fuse, platforms=("cuda",)))
    monkeypatch.setattr(
        "jaxsplice._partition.xla_cost.gpu_seconds", lambda *_: np.inf
    )  # so that nothing is left for speed
    monkeypatch.setattr(test_fuse_random, "assert_computes", assert_computes_as_on_a_cpu)
    with at_random(seed):
        test_fuse_random.check(seed)


@pytest.mark.parametrize(
    "workload",
    [
        programs.ode_ensemble(300, 100),
        programs.kalman(100, 2),
        programs.kalman_gradient(50, 1),
        programs.hidden_markov(30, 12),
        programs.uneven_newton(5000),
        programs.langevin_chains(70, 20, 5),
    ],
    ids=lambda workload: workload.name,
)
def test_a_batch_of_loops_or_a_long_scan_is_one_launch(workload):
    arrays, fused = programs.arguments(workload), fuse(workload.function)
    assert_near(fused(*arrays), jax.jit(workload.function)(*arrays))
    assert launches(fused, *arrays) == 1


def test_an_ensemble_of_diffrax_is_one_launch():
    rates, fused = random(100, 2), jax.jit(jax.vmap(fuse(gpu_workloads.predators)))
    assert_near(fused(rates), jax.jit(jax.vmap(gpu_workloads.predators))(rates), 5e-3)
    assert launches(fused, rates) == 1


def test_vmap_and_grad_around_it():
    loss = lambda y: programs.lorenz_path(y, 700).mean()  # its residuals are too large for a thread's stack
    starts = random(70, 3)
    assert_near(jax.jit(jax.vmap(jax.grad(fuse(loss))))(starts), jax.jit(jax.vmap(jax.grad(loss)))(starts))


def halved(x):
    """A loop that asks Python about a negative number, and takes the answer's square root."""

    def ask(value):
        if value < -100:
            raise ArithmeticError("far too negative")
        return np.float32(abs(value))

    def step(x, _):
        x = lax.cond(x < 0, lambda: jax.pure_callback(ask, f32(), x), lambda: x)
        return jnp.sqrt(x) / 2, None

    return lax.scan(step, x, length=50)[0]


def test_a_callback_in_a_branch_is_run_by_xla_if_it_is_reached():
    fused = jax.jit(jax.vmap(fuse(halved)))
    assert launches(fused, f32(3)) == 1
    for x in np.float32([1, 2, 3]), np.float32([1, -2, 3]):
        close(fused(x), np.full(3, 0.25))
    with fails("far too negative"):
        fused(np.float32([1, -200, 3])).block_until_ready()


def test_no_launch_runs_after_one_has_given_up():
    def function(x):
        y = jax.vmap(fuse(halved))(x).mean()  # if this is not 0.25, the loop never ends
        return lax.while_loop(lambda total: total != 1, lambda total: total + jnp.round(8 * y) / 8, 0.0)

    x, fused = np.ones(400, np.float32), fuse(function, strict=True)
    assert launches(fused, x) == 3  # the last is the inner function's, for when the outer one has given up
    x[300] = -1
    assert fused(x) == 1


def test_a_callback_in_every_trip_leaves_the_loop_to_xla():
    def function(x):
        return lax.scan(lambda x, _: (js.pure_callback(np.sin, x, 2 * x), None), x, length=3)[0]

    with pytest.warns(js.FallbackWarning, match="sin"):
        close(fuse(function)(random(4)), jax.jit(function)(random(4)))


def test_a_kernel_outside_a_loop_is_a_cut_without_a_warning(lib):
    function = lambda x: programs.lorenz_path(lib.axpy(x, x, x), 20)
    close(fuse(function)(random(3)), jax.jit(function)(random(3)))
    assert "generated code for a GPU cannot call it" in js.describe(fuse(function), f32(3))


def test_what_xla_is_faster_at_stays_xlas():
    def heat(u):
        return lax.scan(lambda u, _: ((jnp.roll(u, 1) + jnp.roll(u, -1)) / 2, None), u, length=100)[0]

    def network(w, x):
        return jax.vmap(lambda y: programs.lorenz_path(y[:3], 100)[-1])(x @ w)

    assert "the primitive scan" in js.describe(fuse(heat), f32(1 << 22))
    text = js.describe(fuse(network), f32(512, 512), f32(512, 512))
    assert "the primitive dot_general" in text and "the primitive scan" not in text
    assert "the primitive scatter" in js.describe(fuse(lambda x, i: x.at[i].add(1)), f32(99), np.zeros(1 << 20, "i4"))


def test_eigenvectors_keep_the_signs_that_jit_gives_them():
    x = random(5, 5)
    with pytest.warns(js.FallbackWarning, match="whose signs cuSOLVER chooses"):
        close(fuse(jnp.linalg.eigh)(x)[1], jnp.linalg.eigh(x)[1])
    close(fuse(jnp.linalg.eigvalsh, strict=True)(x), np.linalg.eigvalsh((x + x.T).astype("f8") / 2))


def test_more_arrays_than_a_kernel_of_the_users_can_take():
    arrays = [np.full(2, k, np.float32) for k in range(100)]
    close(fuse(sum, strict=True)(arrays), [4950, 4950])


def test_an_update_in_place_leaves_the_argument_alone():
    x = jnp.zeros(10_000)
    filled = fuse(lambda x: lax.fori_loop(1, 100, lambda i, x: x.at[i].set(x[i - 1] + 1), x.at[0].set(1)))(x)
    assert filled[:101].tolist() == [*range(1, 101), 0] and not x.any()


def test_an_export(real_gpu, tmp_path):
    workload = programs.kalman_gradient(50, 1)
    arrays = programs.arguments(workload)
    js.export.save(tmp_path / "f", fuse(workload.function), *arrays, platforms=["cpu", "cuda"])
    for platform in ("cpu", "cuda"):
        placed = jax.device_put(arrays, jax.devices(platform)[0])
        assert_near(js.export.load(tmp_path / "f", trust=True)(*placed), jax.jit(workload.function)(*arrays))

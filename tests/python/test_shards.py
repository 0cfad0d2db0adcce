"""Calls on several devices: user code never sees XLA's padding, and a failure on one device raises in Python."""

import re

import autodiff_support as plain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import HEADER, close, mesh, run_in_two_processes, run_python, sharded

import jaxsplice as js

COLLECTIVE = re.compile(r" (all-gather|all-reduce|all-to-all|collective-permute)\(")
SOURCE = f"""{HEADER}
template <class T> T inverse(T x) {{ if (x <= 0) throw "not positive"; return 1 / x; }}
JAXSPLICE_KERNEL(inverse, "()->()", inverse<float>);

void scale(float by, js::InOut<float, 1> x, float plus, float& first) {{
  if (by <= 0 || x[0] <= 0 || plus <= 0) throw "not positive";
  first = x[0];
  for (int64_t i = 0; i < x.size(); ++i) x[i] = by * x[i] + plus;
}}
JAXSPLICE_KERNEL(scale, "(),(n),()->(n),()", scale);
"""


@pytest.fixture(scope="module")
def strict():
    """Kernels that refuse the zeros with which XLA pads."""
    return js.cpp.load_inline(SOURCE)


@pytest.fixture(params=[True, False], ids=["shardy", "gspmd"])
def partitioner(request):
    """The newest JAX ignores this, and always uses Shardy."""
    before = jax.config.jax_use_shardy_partitioner
    jax.config.update("jax_use_shardy_partitioner", request.param)
    yield
    jax.config.update("jax_use_shardy_partitioner", before)


def counting(*shape):
    return np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)


def cut(x, grid, *spec):
    """Inside jit, unlike outside, an axis need not divide evenly."""
    return lax.with_sharding_constraint(x, jax.NamedSharding(grid, jax.P(*spec)))


UNEVEN = pytest.mark.parametrize(
    ("shape", "devices", "spec"),
    [
        ((7,), (4,), ("x",)),
        ((5,), (4,), ("x",)),  # the last device has nothing but padding
        ((3, 7), (4,), (None, "x")),
        ((3, 5), (2, 2), ("x", "y")),
        ((2, 3, 4), (2, 2), (None, ("y", "x"))),
        ((3, 2, 9), (2, 2), ("y", None, "x")),
    ],
    ids=str,
)


@UNEVEN
def test_each_real_element_is_seen_once(shape, devices, spec, partitioner):
    calls, x = [], counting(*shape)
    double = js.host_op(lambda x: calls.append(x.ravel()) or 2 * x, "()->()")
    close(jax.jit(lambda x: double(cut(x, mesh(*devices), *spec)))(x), 2 * x)
    assert sorted(np.concatenate(calls)) == list(x.ravel())
    assert 2 <= len(calls) <= 4


@UNEVEN
def test_broadcast_and_updated_operands(strict, shape, devices, spec, partitioner):
    x, plus = counting(*shape, 2), counting(shape[-1])
    scaled, first = jax.jit(lambda x, plus: strict.scale(3.0, cut(x, mesh(*devices), *spec), plus))(x, plus)
    close(scaled, 3 * x + plus[:, None])
    close(first, x[..., 0])


def test_an_axis_of_size_one_that_is_cut(strict, partitioner):
    x = counting(8, 8, 2)
    f = jax.jit(lambda x, by: strict.scale(by, x[:6, 1:2], 1.0)[0])
    for spec in ("y", "x"), (None, ("x", "y")):
        close(f(sharded(x, mesh(2, 2), *spec), counting(1, 1) + 1), 2 * x[:6, 1:2] + 1)
    inverse = jax.jit(lambda x: strict.inverse(x[1:2]))
    close(inverse(sharded(x, mesh(4), "x")), 1 / x[1:2])


def test_slices_under_vmap_and_fuse(strict):
    x = counting(8, 3)
    native = js.native_op(np.reciprocal)
    for f in jax.vmap(strict.inverse), jax.vmap(strict.inverse, 1, 1), js.fuse(lambda x: strict.inverse(x)), native:
        for rows in slice(1, None), slice(2, None):
            close(jax.jit(lambda x, f=f, rows=rows: f(x[rows]))(sharded(x, mesh(4), "x")), 1 / x[rows])


def test_derivatives(strict):
    x = counting(8)
    inverse = js.with_derivatives(strict.inverse, vjp=lambda p, ct: (-ct * strict.inverse(p[0] ** 2),))
    gradient = jax.jit(jax.grad(lambda x: inverse(x[1:]).sum()))(sharded(x, mesh(4), "x"))
    close(gradient, np.where(x > 1, -1 / x**2, 0))

    kernels = js.cpp.load(plain.SOURCE, flags=["-Wall", "-Wextra", "-Werror"])
    decay = lambda p, t: kernels.decay(p, t, terms=p.shape[-1] // 2)
    of = lambda f: jax.jit(jax.grad(lambda p, t: f(p, t[1:]).sum(), (0, 1)))
    for size in 4, 12:  # by forward mode, and by the tape
        p, t = plain.positive(size), plain.positive(16)
        jax.tree.map(close, of(decay)(p, sharded(t, mesh(4), "x")), of(plain.decay)(p, t))


def test_partitioned_debug_callback():
    seen, x = [], counting(7)
    jax.jit(lambda x: js.debug_callback(seen.extend, cut(x, mesh(4), "x"), partitioned=True))(x)
    jax.effects_barrier()
    assert set(map(float, seen)) == set(x)


def test_an_export_of_an_uneven_batch(strict, tmp_path):
    x = sharded(counting(8), mesh(4), "x")
    js.export.save(tmp_path / "f", lambda x: strict.inverse(x[1:]), x)
    close(js.export.load(tmp_path / "f", trust=True)(x), 1 / counting(8)[1:])


@pytest.mark.parametrize("shape", [(8, 4), (8, 3), (4, 6)], ids=str)
def test_a_batch_that_divides_evenly_needs_no_communication(strict, shape):
    x = sharded(counting(*shape, 2), mesh(4), "x")
    text = jax.jit(strict.scale).lower(np.float32(2), x, np.float32(1)).compile().as_text()
    assert not COLLECTIVE.search(text)
    assert ("batch_devices" in text) == (shape[1] != 4)


def test_an_explicit_mesh_needs_no_coordinates(strict):
    x = sharded(counting(8, 3), mesh(4, explicit=True), "x")
    assert "batch_devices" not in jax.jit(strict.inverse).lower(x).as_text()


# These run in a process of their own, because what they guard against ends it.
START = """
    import threading, time
    from jax import lax
    jax.config.update("jax_num_cpu_devices", 8)
    inverse = js.cpp.load_inline(sys.argv[1]).inverse
    grid = jax.sharding.Mesh(np.array(jax.devices()), "x")
    put = lambda x: jax.device_put(np.float32(x), jax.NamedSharding(grid, jax.P("x")))
    mapped = lambda f, out: jax.shard_map(f, mesh=grid, in_specs=jax.P("x"), out_specs=out, check_vma=False)
    good, bad = put(np.ones(16)), put(np.arange(16) != 5)

    def check(x):
        if not x.all():
            raise ValueError("not positive")
        return x

    def raises(f, x):
        try:
            jax.block_until_ready(f(x))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            return "not positive" in str(error)
"""


def run_on_eight_devices(code):
    flags = "--xla_cpu_collective_call_terminate_timeout_seconds=20"
    run_python(START + code, SOURCE, env={"XLA_FLAGS": flags}, timeout=100)


def test_a_failure_before_a_collective_raises(strict):
    run_on_eight_devices("""
    checked = js.host_op(check, "()->()")
    late = js.host_op(lambda x: time.sleep(0.1 * (not x.all())) or check(x), "()->()")
    functions = {
        "kernel": lambda x: inverse(x).sum(),
        "host_op": lambda x: checked(x).sum(),
        "late": lambda x: late(x).sum(),
        "uneven": lambda x: inverse(x[1:]).sum(),
        "loop": lambda x: lax.fori_loop(0, 5, lambda i, total: total + inverse(x + 3 - i % 4).sum(), 0.0),
        "two calls": lambda x: inverse(x).sum() + checked(x[::-1]).max(),
        "fused": js.fuse(lambda x: inverse(2 * x).sum()),
        "shard_map": mapped(lambda x: lax.psum(inverse(x), "x"), jax.P()),
        "after shard_map": lambda x: mapped(checked, jax.P("x"))(x).sum(),
        "pure_callback": lambda x: js.pure_callback(check, x, x).sum(),
        "no results": lambda x: (js.io_callback(lambda x: check(x) is x and None, None, x), jnp.sin(x).sum()),
        "partitioned": lambda x: (js.debug_callback(check, x, partitioned=True), jnp.sin(x).sum()),
    }
    for name, f in functions.items():
        f = jax.jit(f)
        assert raises(f, bad), name
        jax.block_until_ready(f(good))
    assert raises(lambda x: inverse(x).sum(), bad)
    """)


def test_independent_calls_and_collectives_from_several_threads(strict):
    """The arrays are large enough for XLA to run independent operations in any order."""
    run_on_eight_devices("""
    slow = js.host_op(lambda x: time.sleep(np.random.uniform(0, 0.004)) or x, "()->()")

    @jax.jit
    def f(x):
        x = jnp.repeat(x[:, None], 4096, 1)
        calls = [(slow if i % 3 else inverse)(x * (i + 1)).max() for i in range(12)]
        return calls, lax.fori_loop(0, 8, lambda _, y: jnp.cos(y) + y.mean(), x).sum()

    expected, wrong = jax.device_get(f(good)), []

    def work():
        for _ in range(3):
            if not raises(f, bad) or jax.device_get(f(good)) != expected:
                wrong.append(1)

    threads = [threading.Thread(target=work) for _ in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert not wrong
    """)


def test_a_device_that_never_comes_holds_nobody_for_long(strict):
    run_on_eight_devices("""
    theirs = lambda x: jax.pure_callback(lambda x: check(np.asarray(x)), x, x)
    ours = lambda x: js.io_callback(check, x, x)
    for first in theirs, ours:
        f = jax.jit(lambda x: lax.fori_loop(0, 100, lambda _, y: inverse(y), mapped(first, jax.P("x"))(x)))
        assert raises(f, bad)
        np.testing.assert_array_equal(f(good), 1)
    assert raises(jax.jit(lambda x: inverse(x).sum()), bad)
    """)


def test_devices_do_not_meet_where_they_may_go_their_own_ways(strict):
    def halve(x):
        return lax.while_loop(lambda x: x[0] > 1, lambda x: 1 / strict.inverse(x) / 2, x)

    x = sharded(np.float32([1, 2, 16, 1024]), mesh(4), "x")
    mapped = lambda f: jax.jit(jax.shard_map(f, mesh=mesh(4), in_specs=jax.P("x"), out_specs=jax.P("x")))
    meets = lambda f: "meeting_devices" in f.lower(x).as_text()
    assert meets(mapped(strict.inverse))
    assert not meets(mapped(halve))
    assert not meets(mapped(lambda x: lax.cond(x[0] > 2, strict.inverse, jnp.negative, x)))
    nested = lambda f, axis: jax.shard_map(f, in_specs=jax.P(axis), out_specs=jax.P(axis), axis_names={axis})
    with jax.set_mesh(mesh(2, 2)):
        in_a_branch = nested(lambda x: lax.cond(x[0] > 2, nested(strict.inverse, "y"), jnp.negative, x), "x")
        assert "meeting_devices" not in jax.jit(in_a_branch).lower(counting(4)).as_text()
    close(mapped(halve)(x), np.ones(4))


def test_an_export_runs_as_a_job_of_two_processes(strict, tmp_path):
    """It was saved for four devices that meet, of which each process now has only two."""
    js.export.save(tmp_path / "f", lambda x: strict.inverse(x[1:]).sum(), sharded(counting(8), mesh(4), "x"))
    code = """
        grid = jax.sharding.Mesh(np.array(jax.devices()), "x")
        data = np.ones(8, "f4")
        x = jax.make_array_from_callback(data.shape, jax.NamedSharding(grid, jax.P("x")), data.__getitem__)
        f = jax.jit(js.export.load(sys.argv[3], trust=True))
        print("result", sum(float(f(x)) for _ in range(50)))
    """
    assert run_in_two_processes(code, tmp_path / "f") == [["result 350.0"]] * 2

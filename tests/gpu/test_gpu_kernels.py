"""CUDA kernels and exports."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxsplice as js


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("size", [0, 1, 255, 1024, 1025, 300_007])
def test_every_element_is_computed(lib, size):
    x = np.arange(size, dtype=np.int32)
    assert_array_equal(lib.axpy(x % 7, x, -x), x % 7 * x - x)


def test_broadcasting_and_bfloat16(lib):
    a, x, y = random(5, 1, 7), random(300, 1), np.float32(2)
    assert_allclose(lib.axpy(a, x, y), a * x + y, atol=1e-5)
    halves = [jnp.asarray(v, jnp.bfloat16) for v in (a, x, y)]
    assert_allclose(lib.axpy(*halves).astype(np.float32), a * x + y, atol=0.1)


def test_core_dimensions_attributes_and_vmap(lib):
    m, x = random(600, 3, 4), random(2, 4)
    assert_allclose(jax.vmap(lambda x: lib.matvec(m, x, scale=2))(x), 2 * np.einsum("bij,vj->vbi", m, x), atol=1e-5)
    assert_allclose(lib.series(x, mode="sin", terms=[1, 2, 3]), np.sin(np.polyval([1, 2, 3], x)), atol=1e-5)
    with pytest.raises(jax.errors.JaxRuntimeError, match="attributes are over 2 KiB"):
        lib.series(x, mode="", terms=np.ones(1000)).block_until_ready()


def test_derivatives(lib):
    """A vjp in 11 inputs would take the tape on a CPU. Here it takes two sweeps of forward mode."""
    ours = lambda x, width: lib.log_sum_exp(lib.ripple(x, width), scale=2)
    plain = lambda x, width: jax.nn.logsumexp(2 * jnp.sin(x) * jnp.exp(-abs(x) / width), -1)
    args = random(300, 11), np.float32(1.5)
    gradient = lambda f: jax.grad(lambda *xs: f(*xs).sum(), (0, 1))(*args)
    tangent = lambda f: jax.jvp(f, args, args)
    for transform in (gradient, tangent):
        for found, expected in zip(transform(ours), transform(plain), strict=True):
            assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_a_key_a_struct_and_an_enum(lib):
    keys, x = jax.random.split(jax.random.key(0), 300), random(300)
    noise = jax.vmap(jax.random.normal)(keys)
    value, slopes = jax.value_and_grad(lambda d: lib.measure(keys, x, d).sum())({"gain": 2.0, "spread": 3.0})
    assert_allclose([slopes["gain"], slopes["spread"]], [x.sum(), noise.sum()], rtol=1e-3)
    assert_allclose(value, np.sum(2 * x + 3 * noise), rtol=1e-3)


def test_a_launcher(lib):
    x = random(3, 1000)
    assert_array_equal(lib.reverse(x), x[:, ::-1])
    with pytest.raises(jax.errors.JaxRuntimeError, match="'reverse' failed: unlucky"):
        lib.reverse(random(13)).block_until_ready()
    with pytest.raises(js.UnsupportedError, match="positive runs only on the CPU.*JAXSPLICE_HOST_DEVICE"):
        lib.positive(x)


def test_a_chain_of_calls_with_new_arrays_each_time(lib):
    """XLA captures these in a CUDA graph, and must update it."""
    step = lambda _, x: lib.reverse(lib.axpy(x, jnp.full_like(x, 0.5), lib.reverse(x)))
    function = jax.jit(lambda x: jax.lax.fori_loop(0, 6, step, x, unroll=True))
    for x in random(4, 200):
        expected = x
        for _ in range(6):
            expected = (0.5 * expected + expected[::-1])[::-1]
        assert_allclose(function(x), expected, rtol=1e-4, atol=1e-4)


def test_a_batch_over_all_devices(lib):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
    x = jax.device_put(random(8 * mesh.size, 3), jax.NamedSharding(mesh, jax.P("x")))
    result = jax.jit(lambda x: lib.series(lib.axpy(2.0, x, x), mode="", terms=[1, 1]))(x)
    assert_allclose(result, 3 * np.asarray(x) + 1, atol=1e-5)
    assert_allclose(jax.jit(lambda x: js.pure_callback(np.sin, x, x))(x), np.sin(x), atol=1e-6)
    with pytest.raises(jax.errors.JaxRuntimeError, match="ZeroDivisionError"):
        jax.jit(lambda x: js.pure_callback(lambda x: 1 / 0, x, x))(x).block_until_ready()


def test_one_export_for_both_platforms(lib, real_gpu, tmp_path):
    x, sine = random(100), js.register_callback("sine", np.sin)
    js.export.save(tmp_path / "f", lambda x: js.pure_callback(sine, x, lib.axpy(x, x, x)), x, platforms=["cpu", "cuda"])
    for platform in ("cpu", "cuda"):
        result = js.export.load(tmp_path / "f", trust=True)(jax.device_put(x, jax.devices(platform)[0]))
        assert result.devices() == {jax.devices(platform)[0]}
        assert_allclose(result, np.sin(x * x + x), atol=1e-5)


@pytest.mark.parametrize(("shape", "axis"), [((7,), 0), ((3, 5), 1), ((2, 3, 4), 1), ((4, 3), 0)])
def test_no_call_sees_padding(lib, shape, axis):
    mesh, seen = jax.sharding.Mesh(np.array(jax.devices()), "x"), []
    sharding = jax.NamedSharding(mesh, jax.P(*[None] * axis, "x"))
    x = np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)
    watch = js.host_op(lambda x: seen.extend(x.ravel()) or x, "()->()")
    f = lambda x: lib.axpy(2.0, watch(jax.lax.with_sharding_constraint(x, sharding)), x[..., :1])
    assert_allclose(jax.jit(f)(x), 2 * x + x[..., :1])
    assert set(seen) == set(x.ravel())

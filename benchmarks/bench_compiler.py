"""Cases that a compiler easily gets badly wrong, and JAX's own Pallas kernels. XLA is the peer."""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import program_workloads as w
from harness import Row, faster, race
from jax import lax

import jaxsplice as js

Function = Callable[..., Any]


def normal(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32))


def in_kernel(function: Function) -> Function:
    """In a Pallas call with no grid."""

    def call(*arrays: Any) -> Any:
        kernel = lambda *refs: refs[-1].set(function(*(ref[...] for ref in refs[:-1])))
        return js.pallas.pallas_call(kernel, jax.eval_shape(function, *arrays))(*arrays)

    return call


def in_program(function: Function) -> Function:
    def call(*arrays: Any) -> Any:
        result = jax.eval_shape(function, *arrays)
        body = lambda *refs: refs[-1].set(function(*(ref[...] for ref in refs[:-1])))
        out = jax.new_ref(lax.empty(result.shape, result.dtype))
        js.thunks.jit(lambda *buffers: js.thunks.call_jax(body, *buffers))(*arrays, out)
        return jax.freeze(out)

    return call


def against_xla(name: str, ours: Function, theirs: Function, arrays: Sequence[Any], target: float | None) -> Row:
    with js.pallas.enable():
        functions = [jax.jit(function).lower(*arrays).compile() for function in (ours, theirs)]
    actual, expected = (np.asarray(function(*arrays)) for function in functions)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3 * np.abs(expected).max())
    return faster(name, *race(*(lambda function=function: function(*arrays) for function in functions)), target)


def running_table(x: jax.Array) -> jax.Array:
    return lax.fori_loop(1, len(x), lambda i, x: x.at[i].add(0.5 * x[i - 1]), x)


def row_wise_chain(x: jax.Array) -> jax.Array:
    for _ in range(100):  # six equations each
        x = jnp.tanh(x - 0.5 * x.max(1, keepdims=True)) * 0.9
    return x


def halvings(x: jax.Array) -> jax.Array:
    return lax.while_loop(lambda y: y > 1e-3, lambda y: y * 0.9, jnp.abs(x))


def decay(x: jax.Array) -> jax.Array:
    return lax.scan(lambda y, _: (jnp.tanh(y) * 0.9 + x, None), x, length=200)[0]


def _library_kernels() -> Iterator[Row]:
    from jax.experimental.pallas.ops.tpu.random import philox

    shape, key = (8, 512, 512), jnp.array([7, 11], jnp.uint32)

    def plain_philox(key: jax.Array) -> jax.Array:
        zeros = jnp.zeros(shape, jnp.uint32)
        words = philox.philox_4x32(zeros, jnp.arange(zeros.size, dtype="u4").reshape(shape), zeros, zeros, *key)
        return words[0] ^ words[1]

    yield against_xla(
        "JAX's philox kernel", lambda key: philox.philox_random_bits(key, 32, shape), plain_philox, [key], 0.8
    )
    if importlib.util.find_spec("jax.experimental.pallas.triton"):  # JAX 0.12.2 has removed these
        from jax.experimental.pallas.ops.gpu import layer_norm, rms_norm

        arrays = normal(8, 256, 1000), normal(1000), normal(1000) + 1
        yield against_xla(
            "JAX's layer_norm kernel", layer_norm.layer_norm, layer_norm.layer_norm_reference, arrays, 0.8
        )
        yield against_xla("JAX's rms_norm kernel", rms_norm.rms_norm, rms_norm.rms_norm_reference, arrays, 0.8)


def _batched_workloads() -> Iterator[Row]:
    for workload in w.WORKLOADS:
        if workload.name in ("ode_ensemble", "uneven_newton", "jointed_arm"):
            name, function = f"{workload.name} in a Pallas call", workload.function
            yield against_xla(name, in_kernel(function), function, w.arguments(workload), workload.target / 2)


def rows() -> Iterator[Row]:
    yield from _batched_workloads()
    for name, wrap, function, shapes in [
        ("40,000 updates in place", in_kernel, running_table, [(40_000,)]),
        ("(1e6, 16) @ (16, 2)", in_kernel, jnp.matmul, [(1_000_000, 16), (16, 2)]),
        ("A row-wise chain of 600 equations", in_kernel, row_wise_chain, [(1024, 512)]),
        ("vmap of a scan, in call_jax", in_program, jax.vmap(decay), [(10_000,)]),
        ("vmap of a while loop, in call_jax", in_program, jax.vmap(halvings), [(200_000,)]),
    ]:
        yield against_xla(name, wrap(function), function, [normal(*shape) for shape in shapes], None)
    yield from _library_kernels()

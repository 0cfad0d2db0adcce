"""Multiplies two matrices that are sharded over four devices, passing the right one round a ring."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsplice as js
from jaxsplice import thunks

DEVICES, BLOCK, COLUMNS = 4, 64, 96
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", DEVICES)
RING = [(k, (k + 1) % DEVICES) for k in range(DEVICES)]


def accumulate(out: Any, a: Any, b: Any, owner: Any) -> None:
    out[...] += jax.lax.dynamic_slice_in_dim(a[...], owner[...] * BLOCK, BLOCK, axis=1) @ b[...]
    owner[...] = (owner[...] - 1) % DEVICES


@thunks.jit(scratch_shapes=[jax.ShapeDtypeStruct((BLOCK, COLUMNS), np.float32)] * 2)
def multiply(a: Any, b: Any, owner: Any, out: Any, here: Any, arriving: Any) -> None:
    """`owner` is the device whose rows of the right matrix are `here`."""
    thunks.memzero(out)
    thunks.copy(b, here)
    for _ in range(DEVICES - 1):
        token = thunks.async_start(lambda src=here, dst=arriving: thunks.collective_permute(src, dst, "ring", RING))
        thunks.call_jax(accumulate, out, a, here, owner)
        thunks.async_done(token)
        here, arriving = arriving, here
    thunks.call_jax(accumulate, out, a, here, owner)


@jax.jit
@jax.shard_map(mesh=jax.sharding.Mesh(jax.devices(), "ring"), in_specs=jax.P("ring"), out_specs=jax.P("ring"))
def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    out = jax.new_ref(jnp.empty((len(a), COLUMNS)))
    multiply(a, b, jax.new_ref(jax.lax.axis_index("ring")), out)
    return out[...]


rng = np.random.default_rng(0)
left, right = (rng.standard_normal(shape, np.float32) for shape in [(128, DEVICES * BLOCK), (DEVICES * BLOCK, COLUMNS)])
np.testing.assert_allclose(matmul(left, right), left @ right, atol=1e-3)
print(js.describe(matmul, left, right).partition("Module 0")[0])
print("The products match NumPy's.")

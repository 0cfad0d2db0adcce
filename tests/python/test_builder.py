"""The example in the Builder's docstring is what lowering really emits."""

import jax
import jax.numpy as jnp
import numpy as np
from pass_support import assert_documents, compile_fused

from jaxsplice._compiler.lowering import builder


def test_an_update_is_in_place_once_the_old_arrays_readers_are_settled():
    def function(x):
        y = jnp.concatenate([x, x])
        z = y * 2
        w = y.at[8:12].set(0)
        return w + z

    assert_documents(builder, compile_fused(function, jax.ShapeDtypeStruct((32,), np.float32)).lowered.body)

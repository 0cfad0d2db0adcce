"""Each pass for any target does what its docstring shows, so its test fails if it is switched off."""

import jax.numpy as jnp
from fuse_support import check
from pass_support import assert_documents, compile_fused, watching
from support import random

from jaxsplice._compiler import pipeline
from jaxsplice._compiler.passes import copies


def test_removing_copies():
    function, x = lambda x: jnp.concatenate([x, -x]), random(100)
    with watching(pipeline, "remove_copies") as calls:
        compile_fused(function, x)
    assert_documents(copies, *calls[0])
    check(function, x)

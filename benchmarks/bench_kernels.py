"""Building kernels, and running them on large batches."""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import plain_ffi
from harness import HERE, Row, costs, faster, race

import jaxsplice as js


def _checked_stencil(name: str, x: jax.Array) -> Row:
    checked, unchecked = (jax.jit(js.cpp.load(HERE / "stencils.cpp", checked=on)[name]) for on in (None, False))
    np.testing.assert_array_equal(checked(x), unchecked(x))
    times = race(lambda: checked(x), lambda: unchecked(x), rounds=101)
    return costs(f"stencil on {'x'.join(map(str, x.shape))}, checked / not", *times, target=1.3)


def rows() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    m, e = (jnp.asarray(rng.uniform(0, top, 1_000_000), jnp.float32) for top in (2 * np.pi, 0.95))
    ours = jax.jit(js.cpp.load(HERE.parent / "examples/kepler.cpp").kepler)
    theirs = jax.jit(lambda m, e: plain_ffi.call("Kepler", m, e))
    np.testing.assert_allclose(ours(m, e), theirs(m, e), atol=1e-4)
    yield faster("Kepler, 1M values / plain FFI handler", *race(lambda: ours(m, e), lambda: theirs(m, e)), target=1.7)

    for name, shape in [("line", (64, 4096)), ("grid", (16, 128, 128)), ("grid", (2048, 2048))]:
        yield _checked_stencil(name, jnp.asarray(rng.standard_normal(shape), jnp.float32))

    fresh = itertools.count()
    cold, cached = race(
        lambda: js.cpp.load(HERE / "small.cpp", defines={"BUILD": next(fresh)}),
        lambda: js.cpp.load(HERE / "small.cpp"),
        rounds=5,
    )
    yield costs("load a small kernel / build an FFI handler", cold, plain_ffi.build(), target=0.25)
    yield costs("load it from the cache / the same", cached, plain_ffi.build())

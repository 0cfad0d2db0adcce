"""Code that already exists, through native_op."""

import ctypes
import ctypes.util
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import plain_ffi
import scipy.special
from harness import Row, costs, faster, per_step, race

import jaxsplice as js


def rows() -> Iterator[Row]:
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    fabs, ldexp = libm.fabsf, libm.ldexpf
    ldexp.argtypes, ldexp.restype = [ctypes.c_float, ctypes.c_int], ctypes.c_float
    fabs.argtypes, fabs.restype = [ctypes.c_float], ctypes.c_float
    bare = lambda x: plain_ffi.call("Increment", x)
    for name, function in [("a ufunc", np.negative), ("a C function", fabs)]:
        times = per_step((js.native_op(function), 100_000), (bare, 100_000))
        yield costs(f"call of {name} / bare FFI handler", *times, target=2)
    source = '#include <math.h>\n#include <jaxsplice/kernel.h>\nJAXSPLICE_KERNEL(f, "(),()->()", ldexpf);'
    ways = js.native_op(ldexp), js.cpp.load_inline(source).f
    times = per_step(*((lambda x, f=f: f(x, 0), 100_000) for f in ways))
    yield costs("call of ldexpf / a kernel that calls it", *times)

    with jax.enable_x64():
        x = np.random.default_rng(0).uniform(0.1, 10, 1_000_000)
        kv, operand = jax.jit(js.native_op(scipy.special.kv)), jnp.asarray(x)
        np.testing.assert_array_equal(kv(1.3, operand), scipy.special.kv(1.3, x))
        times = race(lambda: kv(1.3, operand), lambda: scipy.special.kv(1.3, x))
        yield faster("scipy.special.kv, 1M values / SciPy", *times, target=1.7)

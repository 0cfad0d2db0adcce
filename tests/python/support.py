"""Helpers that several test files share."""

import math
import os
import re
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.extend
import numpy as np
import pytest
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

ROOT = Path(__file__).parents[2]
PRELUDE = "import sys, jax, jax.numpy as jnp, numpy as np, jaxsplice as js\n"
HEADER = "#include <jaxsplice/kernel.h>\nnamespace js = jaxsplice;\n"


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def random(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def seeds(usual_count, first=0):
    """The seeds of a random test, at least one. JAXSPLICE_RANDOM_KERNELS scales their number, and 40 leaves it."""
    scale = int(os.environ.get("JAXSPLICE_RANDOM_KERNELS", 40)) / 40
    return range(first, first + max(1, math.floor(usual_count * scale)))


def close(actual, expected, tolerance=1e-5):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def fails(match):
    """A failure at run time. JAX raises it as a ValueError from a function that it has run before."""
    return pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=match)


def run(*command, env=None, timeout=240, **options):
    """Returns the standard output of a command that must succeed."""
    environment = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
    done = subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def run_python(code, *arguments, options=(), **settings):
    """Runs code in a new process, where a hang or a crash cannot take the tests with it."""
    return run(sys.executable, *options, "-c", PRELUDE + textwrap.dedent(code), *arguments, **settings)


def run_in_two_processes(code, *arguments):
    """As one JAX job with two devices in each. Returns the lines of each that start with "result"."""
    start = """
        jax.config.update("jax_num_cpu_devices", 2)
        options = {"coordinator_bind_address": sys.argv[2], "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(sys.argv[2], 2, int(sys.argv[1]), **options)
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(start) + textwrap.dedent(code)]
    processes = [
        subprocess.Popen([*command, rank, address, *arguments], stdout=subprocess.PIPE, text=True) for rank in "01"
    ]
    try:
        return [re.findall("result.*", process.communicate(timeout=120)[0]) for process in processes]
    finally:
        for process in processes:
            process.kill()


def mesh(*sizes, explicit=False):
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    return jax.make_mesh(sizes, tuple("xy"[: len(sizes)]), (kind,) * len(sizes))


def sharded(x, mesh, *spec):
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))


def offset_kernel(expression):
    """The source of a kernel `f` that adds `expression` to its operand."""
    return f'{HEADER}void f(float x, float& y) {{ y = x + ({expression}); }}\nJAXSPLICE_KERNEL(f, "()->()", f);\n'


def _lower_through_a_tuple(ctx, x):
    return [stablehlo.get_tuple_element(stablehlo.tuple([x]), 0)]


# The identity, written so that only XLA can compile it.
_only_xla_p = jax.extend.core.Primitive("only_xla")
_only_xla_p.def_impl(lambda x: x)
_only_xla_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_only_xla_p, _lower_through_a_tuple)
ad.deflinear2(_only_xla_p, lambda cotangent, _: [_only_xla_p.bind(cotangent)])
batching.defvectorized(_only_xla_p)
only_xla = _only_xla_p.bind

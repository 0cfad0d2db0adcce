"""Runs plain JAX functions as Pallas kernels, and compares them with XLA."""

import contextlib
import os
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.pallas import primitives
from support import run, run_python

import jaxsplice as js
from jaxsplice._compiler import ir, pipeline
from jaxsplice._compiler.ir.schedule import chooser


def masked_load(ref, mask, other=None):
    """As in Pallas's module for Triton, which JAX 0.12.2 no longer has."""
    return primitives.load(ref, None, mask=mask, other=other)


def masked_store(ref, value, mask):
    primitives.store(ref, None, value, mask=mask)


def as_kernel(function, *args, **options):
    """`function` applied to whole arrays inside one kernel. It returns a list."""

    def kernel(*refs):
        results = function(*(ref[...] for ref in refs[: len(args)]))
        for ref, result in zip(refs[len(args) :], results, strict=True):
            ref[...] = result

    return js.pallas.pallas_call(kernel, list(jax.eval_shape(function, *args)), **options)(*args)


@contextlib.contextmanager
def choosing(choose):
    """Gives a list, which collects the choices that were taken."""
    taken = []
    token = chooser.set(lambda legal: taken.append(choose(legal)) or taken[-1])
    try:
        yield taken
    finally:
        chooser.reset(token)


def forced(*choices):
    """Takes these choices for the next nests that this thread compiles."""
    remaining = iter(choices)

    def choose(legal):
        choice = next(remaining, None)
        assert choice in legal, f"{choice} is not one of {'; '.join(map(str, legal))}"
        return choice

    return choosing(choose)


def preferring(is_wanted=bool):
    """Takes the fastest choice that is wanted, whatever it costs. By default, that is the scheduler's own."""
    return choosing(lambda legal: next(filter(is_wanted, legal), legal[0]))


def at_random(seed):
    rng = np.random.default_rng([13, seed])
    return choosing(lambda legal: legal[rng.integers(len(legal))])


def independent_steps(function, *args):
    """How many steps of its kernel's grid the compiler is told that it may run at once."""
    with mock.patch.object(pipeline, "compile_program", wraps=pipeline.compile_program) as spy:
        jax.jit(function).lower(*args)
    body, steps = spy.call_args.args[0].body, 1
    while isinstance(loop := body[-1], ir.Loop) and loop.independent:
        body, steps = loop.body, steps * loop.count.constant
    return steps


def assert_like(actual, expected, ulps=0, label="", scale=0):
    """Integers must be equal. Floats may differ by `ulps` units of the larger of their own size and `scale`."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    if not jnp.issubdtype(expected.dtype, jnp.floating):
        return np.testing.assert_array_equal(actual, expected, label)
    info = jnp.finfo(expected.dtype)
    a, b, tolerance = actual.astype("f8"), expected.astype("f8"), ulps * float(info.eps)
    np.testing.assert_allclose(a, b, tolerance, tolerance * scale + 4 * float(info.tiny) * bool(ulps), err_msg=label)
    if not ulps:
        np.testing.assert_array_equal(np.signbit(a)[b == 0], np.signbit(b)[b == 0], label)


def check_all(functions, *args, ulps=0, scale=0):
    """Many functions in one kernel, since each kernel takes a run of the compiler."""
    names = list(functions)
    for first in range(0, len(names), 40):
        some = names[first : first + 40]
        together = lambda *xs: [functions[name](*xs) for name in some]  # noqa: B023
        for name, actual, expected in zip(some, as_kernel(together, *args), jax.jit(together)(*args), strict=True):
            assert_like(actual, expected, ulps, name, scale)


def attend(q, k, v, visible=True):
    return jax.nn.softmax(jnp.where(visible, q @ k.mT, -jnp.inf), -1) @ v


def check_library_kernel(kernel, reference, *arrays, gradient=False):
    """Runs it often, on threads wherever they are allowed. Each run must give the same bits, near those in float64."""

    def with_gradients(function):
        def both(*xs):
            result, pull_back = jax.vjp(function, *xs)
            return result, *pull_back(jnp.cos(jnp.arange(result.size) % 7).reshape(result.shape).astype(result.dtype))

        return jax.jit(both if gradient else lambda *xs: [function(*xs)])

    with jax.enable_x64():
        expected = with_gradients(reference)(*(x.astype("f8") for x in arrays))
    with js.pallas.enable(), preferring(lambda choice: choice.threads):
        compiled = with_gradients(kernel).lower(*arrays).compile()
    assert "jaxsplice.module" in compiled.as_text()
    first = compiled(*arrays)
    for actual, wanted in zip(first, map(np.asarray, expected), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=3e-5 * np.abs(wanted).max())
    for _ in range(20):
        for again, before in zip(compiled(*arrays), first, strict=True):
            np.testing.assert_array_equal(again, before)


def check_with_clang(check, seeds):
    """Runs `check` for each seed. A warning from the compiler fails it."""
    with mock.patch.dict(os.environ, CXX="clang++"), warnings.catch_warnings(action="error", category=UserWarning):
        for seed in seeds:
            check(seed)


def check_under_sanitizers(module, seeds):
    """Runs a module's `check` for each seed, in a process whose kernels have ASan and UBSan."""
    env = {
        "CXX": "g++",
        "JAXSPLICE_GENERATED_CXXFLAGS": "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all",
        "LD_PRELOAD": " ".join(run("g++", f"-print-file-name={name}.so").strip() for name in ("libasan", "libstdc++")),
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0",
    }
    code = f"from {module} import check; print(len([check(seed) for seed in {seeds}]))"
    assert run_python(code, env=env, cwd=os.path.dirname(__file__), timeout=300 * len(seeds)) == f"{len(seeds)}\n"

"""A small real use of each front end, for `doctor`. Each says what it ran, or raises."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import aot, cpp, export, pallas, thunks
from .._base.errors import Error
from .._callbacks.api import buffer_callback, io_callback, pure_callback
from .._callbacks.channel import Channel
from .._callbacks.debug import debug_callback
from .._callbacks.host_op import host_op
from .._callbacks.streaming import recv, send
from .._derivatives import with_derivatives
from .._fuse.api import fuse

_KERNEL = '#include <jaxsplice/kernel.h>\nvoid f(float x, float& y) { y = x + 1; }\nJAXSPLICE_KERNEL(f, "()->()", f);'
_X = np.array([1, 2, 3], np.float32)


def _expect(actual: Any, expected: Any) -> None:
    if not np.array_equal(actual, expected):
        raise Error(f"the result was {np.asarray(actual).tolist()}, but should be {np.asarray(expected).tolist()}")


def _adds_one(function: Callable[..., Any]) -> None:
    _expect(jax.jit(function)(_X), _X + 1)


def callbacks() -> str:
    def in_place(_: Any, out: np.ndarray, x: np.ndarray) -> None:
        np.add(x, 1, out=out)

    _adds_one(lambda x: pure_callback(lambda x: x + 1, x, x))
    _adds_one(jax.vmap(host_op(lambda x: x + 1, "()->()")))
    _adds_one(buffer_callback(in_place, _X, has_side_effect=True))
    return "pure_callback, host_op and buffer_callback ran inside jax.jit"


def effects() -> str:
    ticks: list[int] = []
    values: list[float] = []

    def step(x: Any, _: None) -> tuple[Any, None]:
        io_callback(lambda: ticks.append(len(ticks)), None, ordered=True)
        debug_callback(lambda x: values.append(float(x)), x, ordered=True)
        return 2 * x, None

    _expect(jax.jit(jax.grad(lambda x: lax.scan(step, x, length=3)[0]))(1.0), 8)
    jax.effects_barrier()
    _expect([ticks, values], [[0, 1, 2], [1, 2, 4]])
    return "io_callback and debug_callback ran in order, in a differentiated scan"


def channels() -> str:
    with Channel("in", timeout=10) as inward, Channel("out", timeout=10) as outward:
        inward.put(_X)
        jax.jit(lambda: send(outward, recv(inward, _X) + 1))()
        jax.effects_barrier()
        _expect(outward.get(timeout=0), _X + 1)
    return "recv and send ran inside jax.jit"


def derivatives() -> str:
    square = host_op(np.square, "()->()")
    function = with_derivatives(square, vjp=lambda primals, cotangent: (2 * primals[0] * cotangent,))
    _expect(jax.jit(jax.vmap(jax.grad(function)))(_X), 2 * _X)
    return "a callback's rule ran under jax.grad"


def kernels() -> str:
    _adds_one(cpp.load_inline(_KERNEL).f)
    return "a C++ kernel ran inside jax.jit"


def fused_functions() -> str:
    cube = fuse(lambda x: lax.fori_loop(0, 2, lambda _, y: x * y, x), strict=True)
    _expect(jax.vmap(jax.grad(cube))(_X), 3 * _X**2)
    return "a fused loop ran under jax.grad and jax.vmap"


def _add_one(x_ref: Any, out_ref: Any) -> None:
    out_ref[...] = x_ref[...] + 1


def pallas_kernels() -> str:
    _adds_one(pallas.pallas_call(_add_one, _X))
    return "a compiled kernel ran inside jax.jit"


def programs() -> str:
    seen: list[np.ndarray] = []

    def program(x: Any, out: Any) -> None:
        thunks.call_jax(_add_one, x, out)
        thunks.callback(lambda out: seen.append(out.copy()), out)

    out = jax.new_ref(jnp.zeros_like(_X))
    thunks.jit(program)(_X, out)
    jax.effects_barrier()
    _expect([out[...], *seen], [_X + 1] * 2)
    return "a buffer program ran, with call_jax and a callback"


def exports() -> str:
    function = lambda x: io_callback(np.negative, x, -x - 1, ordered=True)
    with tempfile.TemporaryDirectory(prefix="jaxsplice-") as folder:
        export.save(Path(folder, "trial"), function, _X, pickle_callbacks=True)
        _adds_one(export.load(Path(folder, "trial"), trust=True))
    return "a function with a callback was saved, loaded and run"


def libraries() -> str:
    with tempfile.TemporaryDirectory(prefix="jaxsplice-") as folder:
        _expect(aot.build(lambda x: x + 1, _X, out_dir=folder).run(_X), _X + 1)
    return "a standalone library was built and run"


def with_empty_cache(trial: Callable[[], str]) -> str:
    """So that the compiler really runs, and the user's cache keeps nothing from it."""
    before = os.environ.get("JAXSPLICE_CACHE_DIR", "")
    with tempfile.TemporaryDirectory(prefix="jaxsplice-") as folder:
        os.environ["JAXSPLICE_CACHE_DIR"] = folder
        try:
            return trial()
        finally:
            os.environ["JAXSPLICE_CACHE_DIR"] = before

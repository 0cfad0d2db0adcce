"""First calls: of whole jobs under js.fuse and under jax.jit, and of small functions with and without js.enable."""

import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import job_programs
import numpy as np
from harness import Row, costs, race

import jaxsplice as js


def _first_call(make: Callable[[], Any], is_fused: bool, caches: str) -> float:
    os.environ["JAXSPLICE_CACHE_DIR"] = os.path.join(caches, "jaxsplice")
    jax.config.update("jax_compilation_cache_dir", os.path.join(caches, "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    function, arguments = make()
    jax.eval_shape(function, *arguments)  # so that the time leaves out the libraries' own first use
    start = time.perf_counter()
    jax.block_until_ready((js.fuse if is_fused else jax.jit)(lambda *xs: function(*xs))(*arguments))
    return time.perf_counter() - start


def _in_new_process(*arguments: Any) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_first_call, *arguments).result()


def _compiling_small(name: str, function: Callable[[np.ndarray], jax.Array]) -> Row:
    sizes = itertools.count(10)  # Each call has a new shape, and so is compiled.

    def call(is_enabled: bool) -> jax.Array:
        with js.enable(is_enabled):
            return function(np.ones(next(sizes), np.float32))

    return costs(name, *race(lambda: call(True), lambda: call(False), rounds=101), 1.1)


def rows() -> Iterator[Row]:
    yield _compiling_small("an eager operation under js.enable", jnp.sin)
    yield _compiling_small("a small function under js.enable", jax.jit(lambda x: jax.nn.softmax(x - x.mean()) @ x))
    ratios = []
    for job in job_programs.JOBS:
        with tempfile.TemporaryDirectory() as caches:
            ours, peer, ours_again, peer_again = (_in_new_process(job, side, caches) for side in (True, False) * 2)
        ratios.append(ours / peer)
        yield costs(job.__name__, ours, peer, 1.5)
        again = costs("  in a second process", ours_again, peer_again)
        yield Row(again.name, again.times, again.result, "<= 1.2x + 0.1 s", ours_again <= 1.2 * peer_again + 0.1)
    mean = statistics.geometric_mean(ratios)
    yield Row("the geometric mean with empty caches", result=f"{mean:.2f}x the time", target="<= 1.1x", met=mean <= 1.1)

"""The first call of each whole job, under js.fuse and under jax.jit: with empty caches, and in a second process."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import job_programs
from harness import Row, costs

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


def rows() -> Iterator[Row]:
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

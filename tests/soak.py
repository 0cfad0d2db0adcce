"""Eight threads mix every front end with compiling, clearing caches, collecting garbage, failures and Ctrl-C.

    python tests/soak.py [seconds]

It fails if a result is wrong, a call hangs, or memory, threads or file descriptors grow.
"""

import collections
import ctypes
import faulthandler
import gc
import itertools
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

import jaxsplice as js
from jaxsplice import thunks

THREADS, ROUNDS, HANG_SECONDS, ALLOWED_MIB = 8, 4, 120, 40
KERNELS = Path(__file__).parent / "python/programs.cpp"
SHAPES = [(2, 3), (64, 4096)]


class Jobs:
    """Each gives a function that must return 2 x + 1."""

    def __init__(self, folder):
        self.lib, self.folder = js.cpp.load(KERNELS), Path(folder)

    def kernel(self, _):
        return lambda x: jax.vmap(js.cpp.load(KERNELS).axpy, (None, 0, None))(2.0, x, 1.0)

    def callback(self, _):
        ballast = np.ones(100_000)  # a closure that is kept shows in the memory
        return lambda x: js.pure_callback(lambda x: 2 * x + np.float32(ballast[0]), x, x)

    def jax_in_callback(self, _):
        return lambda x: js.io_callback(lambda x: np.asarray(jnp.asarray(x) * 2 + 1), x, x, ordered=True)

    def lent(self, _):
        return lambda x: js.buffer_callback(lambda _, out, x: np.copyto(out, 2 * x + 1), x)(x)

    def derivative(self, _):
        square = js.with_derivatives(js.host_op(np.square, "()->()"), jvp=lambda x, dx: 2 * x[0] * dx[0])
        return jax.grad(lambda x: (square(x) + x).sum())

    def channel(self, _):
        channel = js.Channel("soak")
        return lambda x: (js.send(channel, 2 * x), js.recv(channel, x) + 1)[1]

    def pallas(self, like):
        block = pl.BlockSpec((2, like.shape[1]), lambda i: (i, 0))
        options = {"grid": (len(like) // 2,), "in_specs": [block], "out_specs": block}
        return js.pallas.pallas_call(lambda x, out: out.set(2 * x[...] + 1), like, **options)

    def program(self, _):
        @thunks.jit
        def steps(x):
            token = thunks.async_start(lambda: thunks.kernel(self.lib.axpy, 2.0, x.at[:1], 1.0, x.at[:1]))
            thunks.call_jax(lambda rest: rest.set(2 * rest[...]), x.at[1:])
            thunks.callback(lambda rest: rest.__iadd__(1), x.at[1:])
            thunks.async_done(token)

        return lambda x: (steps(ref := jax.new_ref(x)), ref[...])[1]

    def export(self, like):
        path = self.folder / f"{len(like)}.jxs"  # several threads replace it at once
        js.export.save(path, lambda x: self.lib.axpy(2.0, x, 1.0), like)
        return js.export.load(path, trust=True)

    def failing_callback(self, _):
        return lambda x: js.io_callback(lambda x: 2 * x + 1 if x.min() >= 0 else {}["negative"], x, x, ordered=True)

    def failing_kernel(self, _):
        return lambda x: 2 * self.lib.checked(x) + 1


NAMES = [name for name in vars(Jobs) if not name.startswith("_")]


def work(jobs, seed, end):
    rng, done = random.Random(seed), collections.Counter()
    while time.monotonic() < end or not done:
        name, shape = rng.choice(NAMES), rng.choice(SHAPES)
        function = getattr(jobs, name)(jax.ShapeDtypeStruct(shape, np.float32))
        function = jax.jit(function) if rng.random() < 0.8 else function
        for _ in range(rng.choice([1, 20])):
            x = jnp.asarray(np.random.default_rng(rng.getrandbits(32)).integers(1, 1000, shape), np.float32)
            if name.startswith("failing") and rng.random() < 0.3:
                expect_failure(function, -x)
            np.testing.assert_array_equal(function(x), 2 * np.asarray(x) + 1, name)
            done[name] += 1
        rng.choices([jax.clear_caches, gc.collect, lambda: None], [1, 2, 40])[0]()
    return done


def expect_failure(function, x):
    try:
        jax.block_until_ready(function(x))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        assert "negative" in str(error), error
    else:
        raise AssertionError("a call that should have failed did not")


def interrupt(function):
    """Presses Ctrl-C while the main thread waits in a call that would never end."""
    timer = threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT])
    try:
        timer.start()
        function()
    except KeyboardInterrupt:
        timer.join()
    else:
        raise AssertionError("Ctrl-C was lost")


def usage():
    jax.clear_caches()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return np.array(
        [pages * os.sysconf("SC_PAGE_SIZE") >> 20, *(len(os.listdir(f"/proc/self/{x}")) for x in ("fd", "task"))]
    )


def main(seconds):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    logging.getLogger("jaxsplice").disabled = True
    endless = thunks.jit(lambda flag: thunks.while_loop(flag, lambda: thunks.memset(flag, np.True_), lambda: None))
    endless = jax.jit(lambda: (endless(ref := jax.new_ref(True)), ref[...])[1]).lower().compile()
    waits = [lambda: endless().block_until_ready(), js.Channel("empty").get]
    done, usages = collections.Counter(), []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(THREADS) as pool:
        jobs = Jobs(folder)
        for name, shape in itertools.product(NAMES, SHAPES):  # what is loaded once is no growth
            jax.jit(getattr(jobs, name)(jax.ShapeDtypeStruct(shape, np.float32)))(jnp.ones(shape)).block_until_ready()
        for turn in range(ROUNDS):
            faulthandler.dump_traceback_later(seconds / ROUNDS + HANG_SECONDS, exit=True)
            end = time.monotonic() + seconds / ROUNDS
            futures = [pool.submit(work, jobs, turn * THREADS + k, end) for k in range(THREADS)]
            while time.monotonic() < end:
                interrupt(waits[done["Ctrl-C"] % 2])
                done["Ctrl-C"] += 1
                time.sleep(1)
            done += sum((future.result() for future in futures), collections.Counter())
            usages.append(usage())
            print("{} MiB, {} descriptors, {} threads".format(*usages[-1]), "after", done.total(), "calls", flush=True)
    print(dict(done))
    assert (usages[-1] - usages[1] <= [ALLOWED_MIB, 2, THREADS]).all(), "something grew after the first half"
    print("ok")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 600)

"""Random programs, run by jaxsplice and by a NumPy model with the same interface."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import only_xla

from jaxsplice import thunks

pytestmark = pytest.mark.filterwarnings("ignore:.*only_xla:jaxsplice.FallbackWarning")

SIZE, COUNT = 8, int(os.environ.get("JAXSPLICE_RANDOM_PROGRAMS", "60"))
ROW, FLAG = jax.ShapeDtypeStruct((SIZE,), np.uint32), jax.ShapeDtypeStruct((), bool)


def generate(rng, buffers, depth, may_cut):
    """Steps over the buffers with these numbers."""
    block = []
    for _ in range(rng.integers(1, 6)):
        n = rng.integers(1, SIZE + 1)
        a, b, c = ((rng.choice(buffers), slice(start := rng.integers(SIZE - n + 1), start + n)) for _ in range(3))
        kinds = ["fill", "copy", "axpy", "reverse", "swap", "callback", "mix"] + ["sort"] * may_cut
        kind = rng.choice(kinds + ["switch", "loop", "scratch", "async"] * (depth > 0))
        inner = lambda allowed: generate(rng, allowed, depth - 1, may_cut)
        if kind == "async" and len(buffers) > 2:
            own = list(rng.permutation(buffers))
            block.append((kind, inner(own[:1]), inner(own[1:2]), inner(own[2:]), inner(own[:1])))
        elif kind == "scratch":
            block.append((kind, a[0], 100 + depth, inner([*buffers, 100 + depth])))
        elif kind in ("switch", "loop"):
            block.append((kind, a[0], rng.integers(4), inner(buffers), inner(buffers)))
        elif kind != "async":
            block.append((kind, a, b, c, np.uint32(rng.integers(2**32))))
    return block


def model(block, memory):
    for kind, *args in block:
        if kind == "async":
            for part in args:
                model(part, memory)
        elif kind == "scratch":
            model(args[2], inner := {**memory, args[1]: memory[args[0]].copy()})
            memory[args[0]][...] = inner[args[1]]
        elif kind == "switch":
            model(args[2 if memory[args[0]][0] % 3 == 0 else 3], memory)
        elif kind == "loop":
            for _ in range(args[1]):
                model(args[2], memory)
            model(args[3], memory)
        else:
            (a, b, c), value = (memory[k][part] for k, part in args[:3]), args[3]
            if kind == "swap":
                a[...], b[...] = b.copy(), a.copy()
                continue
            results = {"fill": value, "copy": b, "axpy": value * b + c, "reverse": b[::-1], "callback": a ^ value}
            a[...] = np.copy((results | {"mix": b * 3 + c.sum(dtype=np.uint32), "sort": np.sort(b)})[kind])


def record(block, memory, lib):
    inner = lambda part: lambda: record(part, memory, lib)
    for kind, *args in block:
        if kind == "async":
            first, second = thunks.async_start(inner(args[0])), thunks.async_start(inner(args[1]))
            inner(args[2])()
            thunks.async_done(first)
            inner(args[3])()
            thunks.async_done(second)
        elif kind == "scratch":

            def scoped(tmp, args=args):
                thunks.copy(memory[args[0]], tmp)
                record(args[2], {**memory, args[1]: tmp}, lib)
                thunks.copy(tmp, memory[args[0]])

            thunks.jit(scoped, scratch_shapes=ROW)()
        elif kind == "switch":
            index = thunks.call_jax(lambda x: (x[0] % 3).astype(np.int32), memory[args[0]])
            thunks.switch(index, list(map(inner, args[2:])))
        elif kind == "loop":

            def loop(count, flag, args=args):
                test = lambda count, flag: (flag.set(count[0] < args[1]), count.set(count[...] + 1))[0]
                thunks.memzero(count)
                thunks.while_loop(flag, lambda: thunks.call_jax(test, count, flag), inner(args[2]))

            thunks.jit(loop, scratch_shapes=(ROW, FLAG))()
            inner(args[3])()
        else:
            leaf(kind, *(memory[k].at[part] for k, part in args[:3]), args[3], lib)


def leaf(kind, a, b, c, value, lib):
    if kind == "swap":
        a[...], b[...] = b[...], a[...]
        return
    {
        "fill": lambda: thunks.memset(a, value),
        "copy": lambda: thunks.copy(b.bitcast(np.uint8), a),
        "axpy": lambda: thunks.kernel(lib.axpy, value, b, c, a),
        "reverse": lambda: thunks.kernel(lib.reversed, b, a),
        "callback": lambda: thunks.callback(lambda x: np.bitwise_xor(x, value, out=x), a),
        "mix": lambda: thunks.call_jax(lambda a, b, c: a.set(b * 3 + c.sum()), a, b[...], c[...]),
        "sort": lambda: thunks.call_jax(lambda a, b: a.set(only_xla(jnp.sort(b))), a, b[...]),
    }[kind]()


@pytest.mark.parametrize("seed", range(COUNT))
def test_random_program(steps, seed):
    rng = np.random.default_rng(seed)
    block = generate(rng, [0, 1, 2, 3], 3, may_cut=seed % 3 == 0)
    arrays = rng.integers(2**32, size=(4, SIZE), dtype=np.uint32)
    refs = [jax.new_ref(jnp.array(row)) for row in arrays]
    thunks.jit(lambda *buffers: record(block, dict(enumerate(buffers)), steps))(*refs)
    model(block, dict(enumerate(arrays)))
    np.testing.assert_array_equal([ref[...] for ref in refs], arrays)

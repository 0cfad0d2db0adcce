"""Generates loops that touch a few elements of large arrays in each trip, in many spellings.

A trip takes two arrays `a` and `b` of one shape, a number `s`, and three indices. It is a few random steps, which
each return new values of all three. All numbers stay small integers, so every order of summing gives the same bits.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxsplice as js

TRIPS = 37  # no array has an axis of this length, so it identifies the loop
COLUMNS = 4

READS = {
    "index": lambda a, i: a[i, 1],
    "row": lambda a, i: a[i].sum(),
    "fixed": lambda a, i: a[3, 2],
    "slice": lambda a, i: lax.dynamic_slice(a, (i, 1), (3, 2)).sum(),
    "take": lambda a, i: jnp.take(a, i + jnp.arange(3), axis=0, mode="clip")[:, 0].sum(),
    "flat": lambda a, i: a.ravel()[i * 3],
    "transposed": lambda a, i: a.T[2, i],
    "scaled": lambda a, i: (a * 2)[i, 0],
}

WRITES = {
    "set": lambda a, i, v: a.at[i, 1].set(v),
    "add": lambda a, i, v: a.at[i, 0].add(v),
    "max": lambda a, i, v: a.at[i, 2].max(v),
    "row": lambda a, i, v: a.at[i].set(v + jnp.arange(COLUMNS)),
    "fixed": lambda a, i, v: a.at[3].add(v),
    "slice": lambda a, i, v: lax.dynamic_update_slice(a, jnp.full((3, 2), v), (i, 1)),
    "several": lambda a, i, v: a.at[jnp.stack([i, i // 2, i]), 1].add(v),
    "dropped": lambda a, i, v: a.at[i * 2, 3].set(v, mode="drop"),
    "flat": lambda a, i, v: a.reshape(-1).at[i * 3].add(v).reshape(a.shape),
    "new_axis": lambda a, i, v: a[None].at[0, i, 2].set(v)[0],
    "transposed": lambda a, i, v: a.T.at[1, i].set(v).T,
    "reversed": lambda a, i, v: a[::-1].at[i, 1].set(v)[::-1],
    "cast": lambda a, i, v: a.astype(jnp.float32).at[i, 1].set(v),
    "jitted": lambda a, i, v: jax.jit(lambda a: a.at[i, 3].add(v))(a),
    "plus_zeros": lambda a, i, v: a + jnp.zeros_like(a).at[i, 1].add(v),
    "minus_zeros": lambda a, i, v: a - 2 * jnp.zeros_like(a).at[i].set(v),
    "shift": lambda a, i, v: lax.dynamic_update_slice(a, lax.dynamic_slice(a, (i + 1, 0), (4, COLUMNS)), (i, 0)),
    "swap": lambda a, i, v: a.at[i].set(a[i // 2]).at[i // 2].set(a[i]),
    "inner_loop": lambda a, i, v: lax.fori_loop(0, 3, lambda k, a: a.at[i + k, 0].add(v), a),
    "flat_inner_loop": lambda a, i, v: lax.fori_loop(0, 3, lambda k, x: x.at[i + k].add(v), a.ravel()).reshape(a.shape),
}
# A loop inside a trip writes its carry at once, so the old array cannot be had afterwards.
EAGER = ("inner_loop", "flat_inner_loop")


def _small(x):
    return x - 7 * lax.stop_gradient(jnp.floor(x / 7))


def _steps(read, write, other, is_eager):
    """Return ways to combine a read and two writes. Each takes and returns (a, b, s)."""

    def plain(a, b, s, i, j):
        return write(a, i, _small(read(b, j) + 1)), b, s

    def old_after(a, b, s, i, j):
        new = write(a, i, s)
        return new, b, _small(s + read(a, j))

    def new_after(a, b, s, i, j):
        a = write(a, i, s)
        return a, b, _small(s + read(a, j))

    def old_by_new(a, b, s, i, j):
        new = write(a, i, s)
        return new, b, _small(read(a, j + (read(new, i) > 2)))

    def where(a, b, s, i, j):
        return jnp.where(read(a, j) > 2, write(a, i, s), a), b, s

    def where_by_new(a, b, s, i, j):
        new = write(a, i, s)
        return lax.select(read(new, j) > 2, a, new), b, s

    def either(a, b, s, i, j):
        return jnp.where(s > 2, write(a, i, s), other(a, j, s + 1)), b, s

    def cond(a, b, s, i, j):
        return lax.cond(s > 2, lambda a: write(a, i, s), lambda a: a, a), b, _small(s + 3)

    def cond_of_both(a, b, s, i, j):
        def update():
            new = other(b, j, s)
            return write(a, i, _small(read(new, j))), new

        return (*lax.cond(i % 3 > 0, update, lambda: (a, b)), s)

    def old_after_cond(a, b, s, i, j):
        new = lax.cond(j % 2 == 0, lambda: write(a, i, s), lambda: a)
        return new, b, _small(read(a, j) + read(new, i))

    def switch(a, b, s, i, j):
        branches = [lambda: (write(a, i, s), b), lambda: (a, b), lambda: (other(a, j, s), write(b, i, s))]
        return (*lax.switch(j % 3, branches), s)

    def lookup_in_cond(a, b, s, i, j):
        return a, b, _small(lax.cond(i % 2 == 0, lambda: read(a, i), lambda: read(b, j) + s))

    steps = [plain, old_after, new_after, lookup_in_cond]
    return (
        steps
        if is_eager
        else [*steps, old_by_new, where, where_by_new, either, cond, cond_of_both, old_after_cond, switch]
    )


def generate(seed):
    """Return a name, and a function of (a, b, indices) whose loop makes TRIPS trips."""
    rng = np.random.default_rng(seed)
    pick = lambda items: list(items)[rng.integers(len(items))]
    transform, loop = pick(["plain", "plain", "vmap", "grad", "vmap_of_fused"]), pick(["scan", "fori", "while"])
    loop = "scan" if transform == "grad" else loop
    # Under vmap, the body of a while loop must keep the old array for the rows that have stopped.
    writes = [name for name in WRITES if name not in EAGER or not (transform.startswith("vmap") and loop == "while")]
    others = [name for name in WRITES if name not in EAGER]
    if transform == "grad":  # JAX's own derivative of a scatter of maxima passes over the whole array.
        writes, others = ([name for name in names if name != "max"] for names in (writes, others))
    names, steps = [transform, loop], []
    for _ in range(rng.integers(1, 4)):
        read, write, other = pick(READS), pick(writes), pick(others)
        step = pick(_steps(READS[read], WRITES[write], WRITES[other], write in EAGER))
        steps.append(step)
        names.append(f"{step.__name__}({read}, {write}, {other})")

    def trip(state, indices):
        for k, step in enumerate(steps):
            state = step(*state, indices[k], indices[k - 1])
        return state

    def run(a, b, indices):
        state = a, b, jnp.float32(1)
        if loop == "scan":
            return lax.scan(lambda state, row: (trip(state, row), None), state, indices)[0]
        if loop == "fori":
            return lax.fori_loop(0, TRIPS, lambda t, state: trip(state, indices[t]), state)
        last = TRIPS - indices[0, 0] % 5
        return lax.while_loop(lambda x: x[0] < last, lambda x: (x[0] + 1, trip(x[1], indices[x[0]])), (0, state))[1]

    def total(a, b, indices):
        a, b, s = run(a, b, indices)
        return a.sum() + 2 * b.sum() + s

    functions = {
        "plain": run,
        "grad": jax.grad(total, (0, 1)),
        "vmap": jax.vmap(run),
        "vmap_of_fused": jax.vmap(js.fuse(run)),
    }
    return " ".join(names), functions[transform]


def arguments(name, rows):
    rng = np.random.default_rng(0)
    batch = (5,) if name.startswith("vmap") else ()
    a, b = rng.integers(0, 7, (2, *batch, rows, COLUMNS)).astype(np.float32)
    # The indices are close together, so that trips meet. A few are out of range.
    indices = np.where(rng.random((*batch, TRIPS, 3)) < 0.1, rows - 2, 0) + rng.integers(0, 8, (*batch, TRIPS, 3))
    return a, b, indices.astype(np.int32)

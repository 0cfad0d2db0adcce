"""Programs on which a compiler easily does far more work than the job needs. Most follow public reports against JAX.

Each returns a function and its arguments. Its target is the least ratio of XLA's time to that of js.fuse.
"""

import jax
import jax.numpy as jnp
from classic_programs import fold, integers, normal, repeat
from jax import lax
from jax.experimental import sparse

PROGRAMS = {}


def program(name, target):
    def register(make):
        PROGRAMS[name] = make, target
        return make

    return register


# Small updates of a large array, in a loop.


@program("a queue closes a gap", 1)
def queue():
    def take_item(items, position):
        followers = lax.dynamic_slice_in_dim(items, position + 1, 32)
        return lax.dynamic_update_slice_in_dim(items, followers, position, 0), items[position]

    return lambda items, positions: lax.scan(take_item, items, positions), (normal(20_000), integers(19_900, 200_000))


@program("a replay buffer skips invalid rows", 1)
def replay_buffer():
    def remember(state, row):
        memory, cursor = state
        keep = row[0] > -1
        return jnp.where(keep, memory.at[cursor].set(row), memory), (cursor + keep) % len(memory)

    return lambda memory, rows: fold(remember, (memory, 0), rows), (jnp.zeros((1000, 4)), normal(300_000, 4))


@program("the gradient of players' ratings", 1)
def ratings():
    def loss(ratings, matches):
        add_match = lambda total, match: 0.9999 * total + jax.nn.softplus(ratings[match[0]] - ratings[match[1]])
        return fold(add_match, 0.0, matches)

    return jax.grad(loss), (normal(3000), (integers(3000, 400_000), integers(3000, 400_000, seed=1)))


@program("the gradient of an embedding in a scan", 0.9)
def embedding():
    def loss(embeddings, tokens):
        return fold(lambda state, token: jnp.tanh(state + embeddings[token]), jnp.zeros(8), tokens).sum()

    return jax.grad(loss), (normal(10_000, 8), integers(10_000, 10_000))


@program("vmap of a loop that fills a row", 50)
def batched_fill():
    def fill_from(first, row):
        write = lambda state: (state[0] + 1, state[1].at[state[0]].set(state[0] / 2))
        return lax.while_loop(lambda state: state[0] < row.size, write, (first, row))

    return jax.vmap(fill_from), (integers(100, 8), jnp.zeros((8, 4000)))


def _update_two(i, arrays):
    def update(x, y):
        y = y.at[i].add(1)
        return x.at[i].set(y[0]), y

    return lax.cond(i % 3 == 0, update, lambda *same: same, *arrays)


SPELLINGS = {
    "under a select": lambda i, s: (jnp.where(s[0][i] > 0, s[0].at[i].set(0), s[0]), s[1]),
    "and a later read": lambda i, s: (s[0].at[i].set(s[1][0]), s[1].at[0].add(s[0][i + 1])),
    "through a reshape": lambda i, s: (s[0].reshape(200, -1).at[i % 200, i % 499].add(1).ravel(), s[1]),
    "through a cast": lambda i, s: (s[0].astype(jnp.float32).at[i].set(2), s[1]),
    "of two arrays in a cond": _update_two,
}
for spelling, step in SPELLINGS.items():
    updates = lambda *arrays, step=step: lax.fori_loop(0, 20_000, step, arrays)
    program(f"an update {spelling}", 0.9)(lambda f=updates: (f, (normal(100_000), normal(100_000, seed=1))))


# Stencils.


@program("the gradient of a volume's roughness", 1.5)
def roughness():
    loss = lambda volume: sum((jnp.diff(volume, axis=axis) ** 2).sum() for axis in range(volume.ndim))
    return jax.grad(loss), (normal(192, 192, 192),)


@program("periodic diffusion", 2.5)
def diffusion():
    def step(u):
        neighbours = jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) + jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1)
        return u + 0.2 * (neighbours - 4 * u)

    return lambda u: repeat(100, step, u), (normal(512, 512),)


@program("a depthwise convolution", 10)
def depthwise():
    options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": 64}
    convolve = lambda images, filters: lax.conv_general_dilated(images, filters, (1, 1), "SAME", **options)
    return convolve, (normal(8, 64, 64, 64), normal(3, 3, 1, 64, seed=1))


# Sorting and counting.


@program("a sort of 400,000 floats", 8)
def long_sort():
    return jnp.sort, (normal(400_000),)


@program("particles sorted by cell at each step", 1.5)
def particles():
    def step(state):
        positions, velocities = state
        positions = (positions + velocities / 1024) % 1
        cells = (32 * positions).astype(int)
        order = jnp.argsort(32 * cells[:, 0] + cells[:, 1])
        return positions[order], velocities[order]

    start = integers(4096, 20_000, 2) / 4096, integers(4, 20_000, 2, seed=1).astype(float)
    return lambda *state: repeat(20, step, state), start


@program("the top 100 of 30,000", 1)
def top_hundred():
    return lambda scores: lax.map(lambda row: lax.top_k(row, 100), scores), (normal(50, 30_000),)


@program("a histogram of four bins for each row", 2.5)
def histograms():
    return jax.vmap(lambda codes: jnp.bincount(codes, length=4)), (integers(4, 5000, 1000).astype(jnp.int8),)


# Products with a vector, or with a few.


def _power_iteration(convert):
    size, entries_in_row = 20_000, 10
    starts, columns = jnp.arange(size + 1) * entries_in_row, jnp.sort(integers(size, size, entries_in_row)).ravel()
    matrix = sparse.BCSR((abs(normal(columns.size)), columns, starts), shape=(size, size))
    unit = lambda x: x / jnp.linalg.norm(x)
    return lambda a, x: repeat(30, lambda x: unit(a @ x), x), (convert(matrix), jnp.ones(size))


def _recurrent_layer(examples, width):
    run = lambda weights, state: repeat(300, lambda state: jnp.tanh(state @ weights), state)
    return run, (normal(width, width) * 0.55 / width**0.5, normal(examples, width))


program("power iteration in BCSR", 5)(lambda: _power_iteration(lambda matrix: matrix))
program("power iteration in BCOO", 2)(lambda: _power_iteration(sparse.BCSR.to_bcoo))
program("a recurrent layer on one example", 1)(lambda: _recurrent_layer(1, 512))
program("a recurrent layer on eight examples", 1)(lambda: _recurrent_layer(8, 256))

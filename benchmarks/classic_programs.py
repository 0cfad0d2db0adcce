"""Classic algorithms and array idioms, as people write them in JAX. Fusing must not lose on any of them.

Each takes a scale, which is 1 or 10, and returns a function and its arguments. Its arrays grow with the scale.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import sparse

PROGRAMS = {}


def program(make):
    PROGRAMS[make.__name__] = make
    return make


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, dtype=np.float32))


def integers(high, *shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).integers(0, high, shape, dtype=np.int32))


def side(length, scale, dimensions=2):
    """Return the side of a grid that has `scale` times as many points as one with a side of this length."""
    return round(length * scale ** (1 / dimensions))


def repeat(count, step, state):
    return lax.fori_loop(0, count, lambda _, x: step(x), state)


def fold(step, state, xs):
    return lax.scan(lambda state, x: (step(state, x), None), state, xs)[0]


# Loops that touch a few elements of a large table in each trip.


@program
def q_learning(scale):
    states = 1000 * scale

    def step(state, draw):
        q, at = state
        action = jnp.where(draw % 10 == 0, draw % 4, q[at].argmax())
        following = (at * 7 + action + draw) % states
        target = (following % 13 == 0) + 0.5 * q[following].max()
        return q.at[at, action].add(0.25 * (target - q[at, action])), following

    return lambda q, draws: fold(step, (q, 0), draws)[0], (jnp.zeros((states, 4)), integers(1000, 20_000))


@program
def shuffle(scale):
    def step(i, state):
        x, draws = state
        j = draws[i] % (i + 1)
        return x.at[i].set(x[j]).at[j].set(x[i]), draws

    n = 10_000 * scale
    return lambda x, draws: lax.fori_loop(0, n, step, (x, draws))[0], (normal(n), integers(2**30, n))


@program
def union_find(scale):
    def root(parent, i):
        return lax.while_loop(lambda i: parent[i] != i, lambda i: parent[i], i)

    def join(parent, edge):
        a, b = root(parent, edge[0]), root(parent, edge[1])
        parent = parent.at[edge].set(jnp.minimum(a, b))
        return jnp.where(a != b, parent.at[jnp.maximum(a, b)].set(jnp.minimum(a, b)), parent)

    n = 2000 * scale
    return lambda edges: fold(join, jnp.arange(n), edges), (integers(n, n, 2),)


@program
def heap_pushes(scale):
    def push(state, value):
        heap, size = state

        def lift(state):
            heap, i = state
            return heap.at[i].set(heap[(i - 1) // 2]), (i - 1) // 2

        heap, i = lax.while_loop(lambda s: (s[1] > 0) & (s[0][(s[1] - 1) // 2] > value), lift, (heap, size))
        return heap.at[i].set(value), size + 1

    return lambda x: fold(push, (jnp.zeros_like(x), 0), x)[0], (normal(3000 * scale),)


@program
def breadth_first_search(scale):
    n = 1000 * scale

    def visit(state):
        depth, queue, head, tail, neighbours = state
        node = queue[head]

        def reach(state, other):
            depth, queue, tail = state
            add = lambda: (depth.at[other].set(depth[node] + 1), queue.at[tail].set(other), tail + 1)
            return lax.cond(depth[other] < 0, add, lambda: state)

        depth, queue, tail = fold(reach, (depth, queue, tail), neighbours[node])
        return depth, queue, head + 1, tail, neighbours

    start = lambda neighbours: (jnp.full(n, -1).at[0].set(0), jnp.zeros(n, int), 0, 1, neighbours)
    return lambda x: lax.while_loop(lambda s: s[2] < s[3], visit, start(x))[0], (integers(n, n, 4),)


@program
def dijkstra(scale):
    def f(lengths):
        def step(state):
            distance, is_done = state
            node = jnp.where(is_done, jnp.inf, distance).argmin()
            return jnp.minimum(distance, distance[node] + lengths[node]), is_done.at[node].set(True)

        return repeat(n, step, (jnp.full(n, jnp.inf).at[0].set(0), jnp.zeros(n, bool)))[0]

    n = side(300, scale)
    return f, (jnp.abs(normal(n, n)),)


@program
def metropolis_spins(scale):
    n = side(64, scale)

    def flip(spins, draw):
        i, j = draw[0] % n, draw[1] % n
        field = spins[i - 1, j] + spins[(i + 1) % n, j] + spins[i, j - 1] + spins[i, (j + 1) % n]
        accepts = draw[2] < 1000 * jnp.exp(-0.8 * spins[i, j] * field)
        return lax.cond(accepts, lambda: spins.at[i, j].multiply(-1), lambda: spins)

    return lambda spins, draws: fold(flip, spins, draws), (jnp.sign(normal(n, n)), integers(1000, 20_000, 3))


@program
def embedding_descent(scale):
    def step(table, pair):
        gradient = jax.grad(lambda rows: jax.nn.softplus(-rows[0] @ rows[1]))(table[pair])
        return table.at[pair].add(-0.01 * gradient)

    return lambda table, pairs: fold(step, table, pairs), (
        normal(2000 * scale, 32) / 6,
        integers(2000 * scale, 5000, 2),
    )


@program
def lookup_gradient(scale):
    loss = lambda table, tokens: fold(lambda h, t: jnp.tanh(0.5 * h + table[t]), jnp.zeros(16), tokens).sum()
    return jax.grad(loss), (normal(2000 * scale, 16), integers(2000 * scale, 5000))


@program
def insertion_sort(scale):
    def insert(i, x):
        value = x[i]
        shift = lambda state: (state[0].at[state[1]].set(state[0][state[1] - 1]), state[1] - 1)
        x, j = lax.while_loop(lambda state: (state[1] > 0) & (state[0][state[1] - 1] > value), shift, (x, i))
        return x.at[j].set(value)

    return lambda x: lax.fori_loop(1, len(x), insert, x), (normal(100 * scale),)


@program
def sieve(scale):
    n = 10_000 * scale
    strike = lambda p, is_prime: is_prime & ((jnp.arange(n) % p != 0) | (jnp.arange(n) == p))
    return lambda is_prime: lax.fori_loop(2, math.isqrt(n) + 1, strike, is_prime), (jnp.ones(n, bool),)


# Dynamic programming.


@program
def edit_distance(scale):
    def f(a, b):
        def next_row(row, x):
            def cell(left, above):
                cost = jnp.minimum(jnp.minimum(left, above[1]) + 1, above[0] + (above[2] != x))
                return cost, cost

            return jnp.concatenate([row[:1] + 1, lax.scan(cell, row[0] + 1, (row[:-1], row[1:], b))[1]])

        return fold(next_row, jnp.arange(len(b) + 1), a)

    return f, (integers(4, side(300, scale)), integers(4, side(300, scale), seed=1))


@program
def knapsack(scale):
    n = 2000 * scale

    def add(best, item):
        return jnp.where(jnp.arange(n) >= item[0], jnp.maximum(best, jnp.roll(best, item[0]) + item[1]), best)

    return lambda items: fold(add, jnp.zeros(n, int), items), (integers(500, 200, 2),)


@program
def floyd_warshall(scale):
    relax = lambda k, d: jnp.minimum(d, d[:, k, None] + d[k])
    return lambda d: lax.fori_loop(0, len(d), relax, d), (jnp.abs(normal(*[side(100, scale)] * 2)),)


@program
def viterbi(scale):
    def f(moves, emissions):
        forward = lambda best, e: ((best[:, None] + moves).max(0) + e, (best[:, None] + moves).argmax(0))
        best, pointers = lax.scan(forward, emissions[0], emissions)
        return best, lax.scan(lambda state, row: (row[state], state), best.argmax(), pointers, reverse=True)[1]

    n = side(40, scale)
    return f, (normal(n, n), normal(500, n, seed=1))


@program
def value_iteration(scale):
    n = 3000 * scale

    def f(rewards, following):
        return repeat(30, lambda v: (rewards + 0.9 * v[following].mean(-1)).max(-1), jnp.zeros(n))

    return f, (normal(n, 4), integers(n, n, 4, 3))


# Stencils and convolutions.


@program
def life(scale):
    def step(alive):
        around = sum(jnp.roll(alive, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)) - alive
        return ((around == 3) | ((alive == 1) & (around == 2))).astype(alive.dtype)

    return lambda x: repeat(20, step, x), (integers(2, *[side(150, scale)] * 2),)


@program
def jacobi_3d(scale):
    def step(u):
        p = jnp.pad(u, 1)
        middle = slice(1, -1)
        along = lambda k, part: p[tuple(part if axis == k else middle for axis in range(3))]
        return sum(along(k, part) for k in range(3) for part in (slice(2, None), slice(None, -2))) / 6

    return lambda u: repeat(20, step, u), (normal(*[side(32, scale, 3)] * 3),)


@program
def wave_with_boundaries(scale):
    def step(state):
        old, u = state
        bend = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        new = u.at[1:-1, 1:-1].set(2 * u[1:-1, 1:-1] - old[1:-1, 1:-1] + 0.2 * bend)
        return u, new.at[0].set(new[1]).at[:, -1].set(0)

    return lambda u: repeat(30, step, (u, u))[1], (normal(*[side(150, scale)] * 2),)


@program
def heat_gradient(scale):
    step = lambda rate, u: u.at[1:-1].add(rate * jnp.diff(u, 2))
    loss = lambda rate, u: (repeat(50, lambda u: step(rate, u), u) ** 2).sum()
    return jax.grad(loss, (0, 1)), (0.2, normal(5000 * scale))


@program
def upwind_with_edges(scale):
    def step(u):
        flux = jnp.pad(u, 1, mode="edge") ** 2 / 2
        return u - 0.1 * (flux[1:-1] - flux[:-2])

    return lambda u: repeat(100, step, u), (jnp.abs(normal(5000 * scale)),)


@program
def blur(scale):
    return lambda x, k: jax.scipy.signal.convolve2d(x, k, "same"), (normal(*[side(200, scale)] * 2), normal(5, 5))


@program
def filter_1d(scale):
    return lambda x, taps: jnp.convolve(x, taps, "valid"), (normal(20_000 * scale), normal(31))


@program
def grouped_convolution(scale):
    convolve = lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=4)
    return convolve, (normal(scale, 64, 32, 32), normal(64, 16, 3, 3))


@program
def depthwise_gradient(scale):
    loss = lambda w, x: (lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=32) ** 2).sum()
    return jax.grad(loss, (0, 1)), (normal(32, 1, 3, 3), normal(scale, 32, 32, 32))


@program
def pyramid(scale):
    def f(x):
        levels = []
        for _ in range(5):
            x = (x[::2, ::2] + x[1::2, ::2] + x[::2, 1::2] + x[1::2, 1::2]) / 4
            levels.append(x)
        return levels

    return f, (normal(256, 256 * scale),)


# Sorting, searching and counting.


@program
def medians(scale):
    return lambda x: jnp.median(x, 1), (normal(100, 200 * scale),)


@program
def short_sorts(scale):
    return jnp.sort, (normal(3000 * scale, 9),)


@program
def sort_by_two_keys(scale):
    return lambda a, b: jnp.lexsort((a, b)), (normal(5000 * scale), integers(50, 5000 * scale))


@program
def unique(scale):
    return lambda x: jnp.unique(x, size=1000, return_counts=True), (integers(1000, 10_000 * scale),)


@program
def nearest_neighbours(scale):
    f = lambda points, queries: lax.top_k(-((queries[:, None] - points) ** 2).sum(-1), 8)[0]
    return f, (normal(1000 * scale, 3), normal(200, 3, seed=1))


@program
def beam_search(scale):
    def f(table):
        def step(state):
            scores, tokens = state
            best, places = lax.top_k((scores[:, None] + table[tokens % len(table)]).ravel(), 8)
            return best, places % table.shape[1]

        return repeat(50, step, (jnp.zeros(8), jnp.arange(8)))[0]

    return f, (normal(64, 1000 * scale),)


@program
def interpolation(scale):
    return jnp.interp, (normal(20_000 * scale), jnp.linspace(-4, 4, 1000), normal(1000))


@program
def histogram(scale):
    return lambda x: jnp.histogram(x, 100, (-4, 4))[0], (normal(30_000 * scale),)


@program
def compaction(scale):
    return lambda x: jnp.nonzero(x > 0, size=len(x))[0], (normal(30_000 * scale),)


@program
def resampling(scale):
    def step(particles, offset):
        weights = jnp.cumsum(jnp.floor(8 * jnp.exp(-(particles**2))) + 1)
        chosen = jnp.searchsorted(weights, jnp.arange(len(particles)) * 3.0 + offset)
        return particles[chosen] + 0.125

    return lambda x, offsets: fold(step, x, offsets), (normal(1000 * scale), integers(3, 20))


# Scatters and sparse products.


@program
def page_rank(scale):
    n = 3000 * scale

    def f(sources, targets):
        degree = jnp.zeros(n).at[sources].add(1)
        return repeat(
            20, lambda r: 0.15 + 0.85 * jnp.zeros(n).at[targets].add(r[sources] / degree[sources]), jnp.ones(n)
        )

    return f, (integers(n, 8 * n), integers(n, 8 * n, seed=1))


@program
def message_passing(scale):
    n = 1000 * scale
    f = lambda x, w, edges: jax.ops.segment_sum(jnp.tanh(x @ w)[edges[0]], edges[1], n)
    return f, (normal(n, 16), normal(16, 16), integers(n, 2, 10 * n))


@program
def cloud_in_cell(scale):
    def f(places):
        cell, part = jnp.floor(places).astype(int), places % 1
        grid = jnp.zeros((64, 64))
        for i in 0, 1:
            for j in 0, 1:
                weight = jnp.abs(1 - i - part[:, 0]) * jnp.abs(1 - j - part[:, 1])
                grid = grid.at[(cell[:, 0] + i) % 64, (cell[:, 1] + j) % 64].add(weight)
        return grid

    return f, (normal(10_000 * scale, 2) * 20,)


@program
def batched_scatter(scale):
    f = jax.vmap(lambda places, values: jnp.zeros(200).at[places].max(values))
    return f, (integers(200, 100 * scale, 300), normal(100 * scale, 300))


@program
def sparse_by_matrix(scale):
    n = 1000 * scale
    f = lambda data, columns, x: sparse.BCSR((data, columns, jnp.arange(n + 1) * 8), shape=(n, n)) @ x
    return f, (normal(8 * n), jnp.sort(integers(n, n, 8)).ravel(), normal(n, 32))


@program
def conjugate_gradients(scale):
    n = 2000 * scale

    def f(data, places, b):
        matrix = sparse.BCOO((data, places), shape=(n, n))
        return jax.scipy.sparse.linalg.cg(lambda x: matrix.T @ (matrix @ x) + x, b, maxiter=20, tol=0)[0]

    return f, (normal(6 * n) / 3, integers(n, 6 * n, 2), normal(n))


# Dense linear algebra and learning.


@program
def k_means(scale):
    def f(points):
        def step(centres):
            nearest = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
            counts = jnp.bincount(nearest, length=len(centres))
            return jax.ops.segment_sum(points, nearest, len(centres)) / jnp.maximum(counts, 1)[:, None]

        return repeat(5, step, points[:12])

    return f, (integers(12, 2000 * scale, 1) * 9.0 + normal(2000 * scale, 8),)


@program
def n_body(scale):
    def step(x):
        apart = x - x[:, None]
        return x + 1e-4 * (apart * ((apart**2).sum(-1, keepdims=True) + 0.1) ** -1.5).sum(1)

    return lambda x: repeat(5, step, x), (normal(side(200, scale), 3),)


@program
def logistic_regression(scale):
    def f(x, y):
        gradient = jax.grad(lambda w: jax.nn.softplus(-y * (x @ w)).mean())
        return repeat(30, lambda w: w - gradient(w), jnp.zeros(x.shape[1]))

    return f, (normal(1000 * scale, 50), jnp.sign(normal(1000 * scale, seed=1)))


@program
def small_batch_training(scale):
    def f(weights, x):
        loss = lambda w: ((jnp.tanh(jnp.tanh(x @ w[0]) @ w[1]) @ w[2] - x) ** 2).mean()
        return repeat(30, lambda w: jax.tree.map(lambda w, g: w - 0.01 * g, w, jax.grad(loss)(w)), weights)

    n = side(64, scale)
    return f, ([normal(20, n) / 5, normal(n, n) / 16, normal(n, 20) / 16], normal(16, 20))


@program
def lstm(scale):
    def f(w, xs):
        def step(state, x):
            h, c = state
            keep, add, new, show = jnp.split(jnp.concatenate([h, x], 1) @ w, 4, 1)
            c = jax.nn.sigmoid(keep) * c + jax.nn.sigmoid(add) * jnp.tanh(new)
            return jax.nn.sigmoid(show) * jnp.tanh(c), c

        return fold(step, (jnp.zeros((4, n)),) * 2, xs)[0]

    n = side(64, scale)
    return f, (normal(n + 16, 4 * n) / 16, normal(100, 4, 16))


@program
def decoding_with_a_cache(scale):
    n = 100 * scale

    def f(w, x):
        def step(i, state):
            keys, values, x = state
            query, key, value = jnp.split(x @ w, 3)
            keys, values = keys.at[i].set(key), values.at[i].set(value)
            return keys, values, jax.nn.softmax(jnp.where(jnp.arange(n) <= i, keys @ query, -jnp.inf)) @ values

        return lax.fori_loop(0, 100, step, (jnp.zeros((n, 64)), jnp.zeros((n, 64)), x))[2]

    return f, (normal(64, 192) / 8, normal(64))


@program
def sinkhorn(scale):
    def f(cost):
        step = lambda g: -jax.nn.logsumexp(-jax.nn.logsumexp(g - cost, 1)[:, None] - cost, 0)
        return repeat(10, step, jnp.zeros(len(cost)))

    return f, (normal(*[side(150, scale)] * 2),)


@program
def gram_schmidt(scale):
    def step(k, q):
        column = q[:, k] - q @ jnp.where(jnp.arange(q.shape[1]) < k, q[:, k] @ q, 0)
        return q.at[:, k].set(column / jnp.linalg.norm(column))

    return lambda a: lax.fori_loop(0, 50, step, a), (normal(300 * scale, 50),)


@program
def elimination(scale):
    def step(k, a):
        factors = jnp.where(jnp.arange(len(a)) > k, a[:, k] / a[k, k], 0)
        return a - jnp.outer(factors, a[k])

    n = side(100, scale)
    return lambda a: lax.fori_loop(0, n, step, a), (normal(n, n) + n * jnp.eye(n),)


@program
def chain_of_products(scale):
    n = side(48, scale, 3)
    return lambda x: lax.associative_scan(jnp.matmul, x), (normal(32, n, n) / n**0.5,)


@program
def spectral_steps(scale):
    n = 512 * 2 ** (scale // 3)
    damping = jnp.exp(-1e-4 * jnp.arange(n // 2 + 1) ** 2)
    return lambda u: repeat(50, lambda u: jnp.fft.irfft(damping * jnp.fft.rfft(u - 0.01 * u**3)), u), (normal(n),)


# Whole-array idioms.


@program
def cross_entropy(scale):
    loss = lambda logits, labels: -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, logits.shape[1])).sum()
    return jax.value_and_grad(loss), (normal(200 * scale, 300), integers(300, 200 * scale))


@program
def moving_average(scale):
    def f(x):
        total = jnp.cumsum(x, 0)
        return (total[20:] - total[:-20]) / 20

    return f, (normal(2000 * scale, 30),)


@program
def linear_recurrence(scale):
    combine = lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1])
    return lambda a, b: lax.associative_scan(combine, (a, b))[1], (
        jnp.tanh(normal(1000 * scale, 32)),
        normal(1000 * scale, 32),
    )


@program
def resizing(scale):
    n = side(100, scale)

    def f(image):
        grid = jnp.meshgrid(*[jnp.linspace(0, n - 1, 2 * n)] * 2)
        return jax.scipy.ndimage.map_coordinates(image, grid, order=1)

    return f, (normal(n, n),)


@program
def mandelbrot(scale):
    def f(c):
        step = lambda state: (jnp.where(abs(state[0]) < 2, state[0] ** 2 + c, state[0]), state[1] + (abs(state[0]) < 2))
        return repeat(8, step, (c, jnp.zeros(c.shape, int)))[1].mean()

    return f, (normal(20_000 * scale) + 1j * normal(20_000 * scale, seed=1),)


@program
def log_likelihood(scale):
    f = lambda counts, rate: jax.scipy.stats.poisson.logpmf(counts, rate).sum()
    return f, (integers(30, 20_000 * scale), jnp.exp(normal(20_000 * scale)))


@program
def sampling(scale):
    f = lambda key, logits: jax.random.categorical(key, logits, shape=(1000 * scale,)).mean()
    return f, (jax.random.PRNGKey(0), normal(50))


@program
def permutation(scale):
    return jax.random.permutation, (jax.random.PRNGKey(0), normal(5000 * scale))

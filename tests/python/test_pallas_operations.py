"""Each primitive in a compiled kernel, against XLA or SciPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax
from pallas_support import as_kernel, assert_like, check_all
from support import random
from test_math_bounds import BOUNDS

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
pytestmark = pytest.mark.usefixtures("x64")


def edges(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, info.bits - 1, info.bits, 100, info.max, info.max - 1, info.min, -1, -2, -7]
        return np.array([value for value in values if value >= info.min], dtype)
    sizes = [0, 1e-3, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 127.5, 300, 4e4, 2.0**31, 2.0**63, 1e30, np.inf]
    with np.errstate(over="ignore"):
        return np.array([np.nan, *sizes, *(-float(size) for size in sizes)]).astype(dtype)


def pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype))]


def of_lax(names, arity):
    """Some are only in newer versions of JAX."""
    found = {name: getattr(lax, name) for name in names.split() if hasattr(lax, name)}
    return {name: lambda *xs, f=f: f(*xs[:arity]) for name, f in found.items()}


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *FLOATS])
def test_exact_operations_at_the_edges(dtype):
    functions = of_lax("max min eq ne lt le gt ge", 2) | {"where": lambda a, b: jnp.where(a < b, a, b)}
    if dtype not in FLOATS:
        functions |= of_lax("bitwise_and bitwise_or bitwise_xor", 2) | of_lax("bitwise_not", 1)
    if dtype != "bool":
        functions |= of_lax("add sub mul div rem", 2) | of_lax("neg sign square", 1)
        functions |= {"abs": lambda a, _: jnp.abs(a), "clamp": lambda a, b: lax.clamp(b, a, b + b)}
        for other in ("uint8", "int16", "int32", "uint64"):
            functions[f"bits {other}"] = lambda a, _, other=other: a[:16].view(other)
    if dtype in INTEGERS:
        functions |= of_lax("shift_left shift_right_logical shift_right_arithmetic mulhi", 2)
        functions |= of_lax("population_count clz", 1) | {"cube": lambda a, _: a**3, "floor_divide": jnp.floor_divide}
        functions["select_n"] = lambda a, b: lax.select_n((a % 3).astype("i4"), a, b, a + b)
    if dtype in FLOATS:
        functions |= of_lax("floor ceil round is_finite", 1) | {"even": lambda a, _: jnp.round(a)}
        functions["precision"] = lambda a, _: lax.reduce_precision(a, 4, 3)
        functions["nextafter"] = lambda a, b: lax.nextafter(jnp.where(a == 0, 1, a), b)
    for other in ("bool", *INTEGERS, *FLOATS):
        functions[f"to {other}"] = lambda a, _, other=other: a.astype(other)
    check_all(functions, *pairs(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_math_at_the_edges(dtype):
    unary = "exp exp2 expm1 log log1p log2 tanh logistic erf erfc sqrt rsqrt cbrt sin cos tan asin acos atan sinh cosh "
    unary += "asinh acosh atanh one_minus_square exp2m1 log2p1 asinpi acospi atanpi sinpi cospi"
    functions = of_lax(unary, 1) | of_lax("atan2 pow atan2pi", 2) | {"inverse square": lambda a, _: a**-2}
    a, b = pairs(dtype)
    a = np.concatenate([a, random(200, dtype=dtype), 5 * random(201, dtype=dtype)]).astype(dtype)
    b = np.concatenate([b, random(401, dtype=dtype)])
    together = lambda *xs: [f(*xs) for f in functions.values()]
    wide = jax.jit(together)(a.astype("f8"), b.astype("f8"))
    for name, actual, expected in zip(functions, as_kernel(together, a, b), wide, strict=True):
        with np.errstate(over="ignore"):
            actual, expected = np.asarray(actual), np.asarray(expected).astype(dtype)
        if dtype == "float64" and name in BOUNDS:  # XLA is no oracle for its last bits, which test_math_bounds.py holds
            is_edge = ~np.isfinite(expected) | ~np.isfinite(a) | (expected == 0)
            actual, expected = actual[is_edge], expected[is_edge]
        if dtype in FLOATS[2:] or name != "inverse square":  # a 16-bit float is rounded after each of its steps
            assert_like(actual, expected, BOUNDS.get(name, 2) if dtype in FLOATS[2:] else 1, name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_functions(dtype):
    x = np.linspace(0.01, 0.99, 50).astype(dtype)
    special = scipy.special
    cases = {
        "lgamma": (lambda x: lax.lgamma(x * 9 - 3), lambda x: special.gammaln(x * 9 - 3)),
        "digamma": (lambda x: lax.digamma(x * 32 - 7.75), lambda x: special.digamma(x * 32 - 7.75)),
        "its poles": (lambda x: lax.digamma(-jnp.ceil(x * 3)), lambda x: special.digamma(-np.ceil(x * 3))),
        "erf_inv": (lambda x: lax.erf_inv(2 * x - 1), lambda x: special.erfinv(2 * x - 1)),
        "polygamma": (lambda x: lax.polygamma(jnp.full_like(x, 2), x), lambda x: special.polygamma(2, x)),
        "zeta": (lambda x: lax.zeta(x + 2, 4 * x), lambda x: special.zeta(x + 2, 4 * x)),
        "i0e": (lambda x: lax.bessel_i0e(64 * x), lambda x: special.i0e(64 * x)),
        "i1e": (lambda x: lax.bessel_i1e(-64 * x), lambda x: special.i1e(-64 * x)),
        "igamma": (lambda x: lax.igamma(2 * x, 4 * x), lambda x: special.gammainc(2 * x, 4 * x)),
        "igammac": (lambda x: lax.igammac(2 * x, 4 * x), lambda x: special.gammaincc(2 * x, 4 * x)),
        "betainc": (lambda x: lax.betainc(2 * x, 4 * x, x), lambda x: special.betainc(2 * x, 4 * x, x)),
    }
    results = as_kernel(lambda x: [ours(x) for ours, _ in cases.values()], x)
    for (name, (_, theirs)), actual in zip(cases.items(), results, strict=True):
        np.testing.assert_allclose(actual, theirs(x.astype("f8")), 2e-4 if dtype == "float32" else 1e-11, err_msg=name)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "bfloat16", "float32", "float64"])
def test_reductions(dtype):
    x = np.round(random(3, 37, 5) * 2).astype("i4").astype(dtype)
    if dtype in FLOATS:
        x[0, 3, 1], x[1, 36, 2], x[2, 0, 0] = np.nan, np.inf, -np.inf
    functions = {}
    for axis in (0, 1, 2, (0, 2), None):
        for name in ("sum", "max", "min", "any", "all", *(("argmax", "argmin") if axis != (0, 2) else ())):
            functions[f"{name} {axis}"] = functools.partial(getattr(jnp, name), axis=axis)
    functions |= {"prod": lambda x: x.prod(2), "empty": lambda x: x[:, :0].sum(1), "one": lambda x: x[:1, :1].max(1)}
    if dtype not in FLOATS:
        functions["xor"] = lambda x: lax.reduce_xor(x, (1,))
    if dtype != "bool":
        for axis, reverse in [(0, False), (1, True), (2, False)]:
            for name in ("cumsum", "cummax", "cummin"):
                functions[f"{name} {axis}"] = functools.partial(getattr(lax, name), axis=axis, reverse=reverse)
        functions["cumprod"] = lambda x: lax.cumprod(x, 2)
    check_all(functions, x, ulps=1)


def test_shapes_and_indexing():
    x, i = random(4, 6, 5), np.int32([3, -1, 0, 9, 3, -7])
    functions = {
        "reshape": lambda x, i: x.T.reshape(10, 12)[1::3, ::-2].reshape(-1, 3),
        "reshape in order": lambda x, i: lax.reshape(x, (20, 6), (2, 0, 1)),
        "concatenate": lambda x, i: jnp.concatenate([x, x[:, :0], x[:, 1:3] + 1], 1),
        "stack": lambda x, i: jnp.stack(jnp.unstack(x, axis=1)[::2], -1),
        "split": lambda x, i: jnp.split(x, [2], 2)[1],
        "tile and repeat": lambda x, i: jnp.repeat(jnp.tile(x, (2, 1, 3)), 2, 1),
        "roll": lambda x, i: jnp.roll(x, i[0], 1),
        "pad": lambda x, i: lax.pad(x, np.float32(7), [(1, 2, 0), (-3, -2, 2), (2, -1, 1)]),
        "reflect": lambda x, i: jnp.pad(x, 2, "reflect"),
        "tril": lambda x, i: jnp.tril(x),
        "dynamic_slice": lambda x, i: lax.dynamic_slice(x, (i[0], i[1], i[3]), (2, 3, 2)),
        "dynamic_update_slice": lambda x, i: lax.dynamic_update_slice(x, -x[:2, :2, :2], (i[3], i[1], i[2])),
        "index": lambda x, i: x[i],
        "two indices": lambda x, i: x[i, :, i[::-1, None]],
        "fill": lambda x, i: x.at[:, i].get(mode="fill", fill_value=-5),
        "take_along_axis": lambda x, i: jnp.take_along_axis(x, jnp.argmax(x, 1, keepdims=True), 1),
        "vmapped index": lambda x, i: jax.vmap(lambda row, k: row[k], (1, 0))(x, i),
        "set": lambda x, i: x.at[i[:3], 1:4].set(2),
        "add": lambda x, i: jnp.round(x).at[i].add(1),
        "add to one place": lambda x, i: jnp.round(x).at[jnp.zeros(5, int), 1, 2].add(1),
        "clip": lambda x, i: x.at[:, i, 2].max(0.5, mode="clip"),
        "others": lambda x, i: x.at[i].min(0).at[1, i].multiply(2).at[i[0]].subtract(1),
        "vmapped add": lambda x, i: jax.vmap(lambda row, k: row.at[k].add(1), (1, 0))(x, i),
        "captured": lambda x, i: x[:, :, np.array([4, 0])] * np.float32([2, 3]),
        "rank 0": lambda x, i: x[0, 0, 0],
        "cumlogsumexp": lambda x, i: lax.cumlogsumexp(x + 9, 1),
    }
    check_all(functions, x, i, ulps=2)


@pytest.mark.parametrize("dtype", ["int8", "int64", "bfloat16", "float32", "float64"])
def test_products(dtype):
    a, b = (np.round(random(2, *shape)).astype(dtype) for shape in [(23, 300), (300, 70)])
    wide = "int32" if dtype == "int8" else "float32" if dtype == "bfloat16" else dtype
    functions = {
        "batched": jnp.matmul,
        "wide": lambda a, b: jnp.dot(a[0], b[1], preferred_element_type=wide),
        "transposed": lambda a, b: b[0].T @ a[1].T,
        "strided": lambda a, b: a[0, ::3, ::-2] @ (b[0, ::2, 3:8] + 1),
        "two sums": lambda a, b: jnp.einsum("bik,bkj->ji", a[:, :8], b),
        "vectors": lambda a, b: jnp.concatenate([a[0] @ b[0, :, 0], a[0, 0] @ b[0], (a[0, 0] @ a[1, 0])[None]]),
        "outer": lambda a, b: a[0, :, :1] @ b[0, :1],
        "empty": lambda a, b: a[0, :, :0] @ b[0, :0],
    }
    check_all(functions, a, b, ulps=1)


def test_control_flow():
    def collatz(n):
        return lax.while_loop(
            lambda s: s[0] > 1, lambda s: (jnp.where(s[0] % 2, 3 * s[0] + 1, s[0] // 2), s[1] + 1), (n, 0)
        )[1]

    def with_refs(x):
        ref = jax.new_ref(x)
        before = ref[...]
        lax.fori_loop(0, 3, lambda i, _: ref.__setitem__(i, ref[i + 1]), None)
        return before - jax.freeze(ref)

    functions = {
        "scan": lambda x, n: lax.scan(lambda c, row: (c[::-1] + row, c), x[0], x, reverse=True)[1],
        "swap": lambda x, n: sum(
            lax.fori_loop(0, 3, lambda i, c: (c[1].T, c[0] + c[2], c[0].sum()), (x, x * 2, x[0, 0]))
        ),
        "no trips": lambda x, n: (
            lax.fori_loop(0, 0, lambda i, c: c + 1, x) + lax.fori_loop(n, 3, lambda i, c: c + 1, x)
        ),
        "nested": lambda x, n: lax.fori_loop(0, n, lambda i, c: lax.fori_loop(i, 9, lambda j, c: c + x[j % 4], c), x),
        "counter": lambda x, n: lax.scan(lambda c, _: (c + np.int8(100), c), np.int8(5), length=5)[1],
        "while": lambda x, n: collatz(n),
        "vmapped while": lambda x, n: jax.vmap(collatz)(n + jnp.arange(5)),
        "cond": lambda x, n: (
            lax.cond(x[0, 0] > 0, jnp.negative, jnp.transpose, x) + lax.cond(n > 0, jnp.flip, jnp.abs, x)
        ),
        "switch": lambda x, n: lax.map(lambda k: lax.switch(k, [jnp.max, jnp.min, jnp.sum], x), jnp.arange(-1, 4)),
        "calls": lambda x, n: jax.grad(lambda x: jax.checkpoint(jax.jit(jax.nn.relu))(x * x - 2).sum())(x),
        "refs": lambda x, n: with_refs(x),
        "long chain": lambda x, n: functools.reduce(lambda y, k: (y + k)[::-1], range(700), x),
    }
    check_all(functions, np.round(random(4, 4) * 4), np.int64(7), ulps=1)

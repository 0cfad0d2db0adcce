"""Linear algebra, transforms, sorting and random numbers: in a process, and as a standalone library has them."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_support import assert_same, check
from jax import lax
from support import f32, random

import jaxsplice as js
from jaxsplice._compiler import target


def without_lapack():
    """Compiles as for a standalone library."""
    target_for = target.target_for
    return mock.patch.object(target, "target_for", lambda machine: target.standalone(target_for(machine)))


def matrices(*shape, dtype=np.float32):
    real = random(*shape)
    return (real + 1j * random(*shape, seed=1) if np.dtype(dtype).kind == "c" else real).astype(dtype)


def multiply_by_q(a, left, transpose):
    reflections, factors = jnp.linalg.qr(a, "raw")
    return lax.linalg.ormqr(reflections.mT, factors, a[..., ::-1], left=left, transpose=transpose)


def factorise(a):
    eye = jnp.eye(a.shape[-1], dtype=a.dtype)
    positive, tall = a @ a.mT.conj() + eye, jnp.concatenate([a, a[..., :1, :] ** 2], -2)
    solves = [
        lax.linalg.triangular_solve(positive, a, left_side=left, lower=lower, transpose_a=turned, conjugate_a=True)
        for left, lower, turned in [(True, True, False), (True, True, True), (False, False, False), (False, True, True)]
    ]
    return {
        "lu": (lax.linalg.lu(tall), lax.linalg.lu(tall.mT)),
        "qr": (jnp.linalg.qr(tall, "complete"), jnp.linalg.qr(tall.mT)),
        "ormqr": [multiply_by_q(a, left, turned) for left in (True, False) for turned in (True, False)],
        "cholesky": jnp.linalg.cholesky(positive),
        "solve": (solves, jnp.linalg.solve(positive, a), jnp.linalg.slogdet(a)),
    }


@pytest.mark.parametrize(
    "shape, dtype, has_lapack",
    [
        ((19, 3, 3), "f4", True),
        ((1, 1), "f4", True),
        ((2, 2), "c8", True),
        ((2, 14, 14), "f4", True),
        ((15, 15), "c8", False),
    ],
)
def test_factorisations_follow_lapack(shape, dtype, has_lapack):
    a = matrices(*shape, dtype=dtype)
    with contextlib.nullcontext() if has_lapack else without_lapack():
        check(factorise, a)
        assert ("lapack" in js.describe(js.fuse(jnp.linalg.qr), a)) == (has_lapack and shape[-1] > 12)
        assert ("lapack" in js.describe(js.fuse(jnp.linalg.inv), f32(65, 65))) == has_lapack


def test_singular_and_indefinite_matrices():
    a = np.float32([[[1, 2, 0], [2, 4, 0], [0, 0, 1]], np.zeros((3, 3)), np.diag([1, -1, 1]), np.diag([0, 1, 2])])

    def f(a):
        bands = [jnp.pad(jnp.diagonal(a, k, 1, 2), [(0, 0), (k < 0, k > 0)]) for k in (-1, 0, 1)]
        factors = jnp.linalg.cholesky(a), lax.linalg.lu(a), jnp.linalg.qr(a[1:]), jnp.linalg.slogdet(a)
        return factors, jnp.linalg.solve(a, a[..., :1] + 1), jnp.linalg.inv(a), lax.linalg.tridiagonal_solve(*bands, a)

    check(f, a)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8"])
def test_matrices_at_the_ends_of_the_range(dtype, x64):
    huge, tiny = float(np.finfo(dtype).max), float(np.finfo(dtype).tiny)
    plain = np.array([[4, 1, 0.5], [1, 3, 0.2], [0.5, 0.2, 2]])
    scaled = np.array([plain * size for size in (huge / 20, 3 * huge**0.5, tiny**0.5 / 9, tiny * 1e8, 0)], dtype)
    values = lambda a: (jnp.linalg.svdvals(a), jnp.linalg.eigvalsh(a))
    factors = lambda a: (jnp.linalg.cholesky(a), lax.linalg.lu(a), jnp.linalg.qr(a), jnp.linalg.slogdet(a))
    check(lambda a: (values(a), factors(a)), scaled)

    # LAPACK finds even the small values of these to full precision.
    sizes = np.array([huge**0.65, 1, huge**-0.3])
    graded = np.array([np.diag(sizes), np.diag(sizes[::-1])], dtype)
    assert_same(js.fuse(values)(graded), jax.jit(values)(graded), 16)

    overflowing, with_nan = (plain * (huge / 6.8)).astype(dtype), np.diag([1, 1, np.nan]).astype(dtype)
    f = lambda a, b: (jnp.diag(jnp.linalg.qr(a)[1]).real, jnp.diag(jnp.linalg.cholesky(b)).real)
    assert_same(js.fuse(f)(overflowing, with_nan), jax.jit(f)(overflowing, with_nan), 16)


def test_derivatives_and_functions_of_matrices():
    f = lambda a: jnp.linalg.solve(a, a.T).sum() + jnp.linalg.slogdet(a)[1] + jnp.linalg.eigvalsh(a @ a.T)[0]
    check(f, random(3, 3), under=jax.value_and_grad)
    check(jax.scipy.linalg.expm, random(2, 2))


def test_tridiagonal_solves_pivot():
    below, diagonal, above = (random(40, seed=seed) for seed in range(3))
    below[0] = above[-1] = diagonal[0] = 0
    check(lax.linalg.tridiagonal_solve, below, diagonal, above, random(40, 2))


def test_vectors_have_lapacks_signs_and_values_alone_are_inlined():
    a = random(20, 3, 3)
    check(lambda a: (jnp.linalg.eigh(a), jnp.linalg.svd(a), jnp.linalg.eig(a)), a)
    values = lambda a: (jnp.linalg.eigvalsh(a), jnp.linalg.svdvals(a))
    check(values, a * np.logspace(-15, 15, 20, dtype=np.float32)[:, None, None])
    assert "lapack" not in js.describe(js.fuse(values), a)


@pytest.mark.parametrize("shape, dtype", [((5, 2, 3), "c8"), ((3, 20, 7), "f4")])
def test_spectra_without_lapack(shape, dtype):
    a = matrices(*shape, dtype=dtype)
    a[0], a[1, 0] = a[0, :1], 0  # of lower rank
    square = a.mT.conj() @ a - 1
    with without_lapack():
        (w, v), (u, s, vh) = js.fuse(lambda a, b: (jnp.linalg.eigh(b), jnp.linalg.svd(a)), strict=True)(a, square)
    count = s.shape[-1]
    norm = np.linalg.svdvals(a)[:, :1]  # the errors are relative to that of each matrix
    assert_same(s, np.linalg.svdvals(a), 8, norm)
    assert_same(w, np.linalg.eigvalsh(square), 8, norm**2)
    assert_same((u[..., :count] * s[:, None]) @ vh[:, :count], a, 8, norm[..., None])
    assert_same((v * w[:, None]) @ v.mT.conj(), square, 16, norm[..., None] ** 2)
    for basis in v, u, vh:
        np.testing.assert_allclose(
            basis @ basis.mT.conj(), np.broadcast_to(np.eye(basis.shape[-1]), basis.shape), atol=1e-5
        )


def test_fourier_transforms_of_any_length():
    signals = [matrices(2, n, dtype="c8") for n in (1, 7, 96, 131, 1000, 2 * 257)]
    f = lambda fft, xs: [(fft.fft(x), fft.irfft(x, x.shape[1]), fft.rfft2(x.real), fft.ifft(x)) for x in xs]
    actual = js.fuse(functools.partial(f, jnp.fft), strict=True)(signals)
    expected = f(np.fft, [x.astype("c16") for x in signals])
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        # Each element is a sum of all of the signal's, so it is about their root mean square.
        assert_same(got, wanted.astype(got.dtype), 16, np.sqrt(np.mean(abs(wanted) ** 2)))


def test_complex_functions_in_every_quadrant():
    parts = np.float32([-30, -2.5, -1, -0.3, -1e-4, 1e-5, 0.7, 1.2, 8])
    z = (parts[:, None] + 1j * parts).astype(np.complex64)
    names = "exp expm1 log log1p sqrt sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh abs sign"
    f = lambda module, z: {name: getattr(module, name)(z) for name in names.split()} | {"div": z / z.T, "pow": z**0.3j}
    actual = js.fuse(functools.partial(f, jnp), strict=True)(z)
    for name, expected in f(np, z.astype(np.complex128)).items():
        cancelled = 1e-7 if name == "sinh" else 0  # XLA's formula subtracts two exponentials
        np.testing.assert_allclose(actual[name], expected, rtol=2e-6, atol=cancelled, err_msg=name)


def test_complex_numbers_in_loops_and_derivatives():
    step = lambda psi, k: (jnp.fft.ifft(jnp.exp(1j * k) * jnp.fft.fft(psi)).at[0].mul(k[1]), psi.prod())
    loss = lambda psi, ks: sum(jnp.abs(x).sum() for x in lax.scan(step, psi, ks))
    check(loss, matrices(6, dtype="c8"), random(3, 6), under=lambda f: jax.value_and_grad(f, (0, 1)))


@pytest.mark.parametrize("length", [5, 97, 1000])
def test_sorting_is_stable_with_nans_and_zeros(length):
    x = np.random.default_rng(0).choice(np.float32([-np.inf, -1, -0.0, 0, 2, np.inf, np.nan, 0.5]), (3, length))
    f = lambda x: (jnp.argsort(x), lax.sort((x, x[::-1], x * 2), num_keys=2), lax.top_k(x, 4), lax.top_k(x, length - 1))
    check(f, x)


def test_convolutions_and_pooling_with_their_gradients():
    def f(x, w, depthwise):
        y = lax.conv_general_dilated(x, w, (2, 1), "SAME", None, (1, 2), ("NHWC", "HWIO", "NHWC"), 2)
        y = lax.conv_general_dilated(y, depthwise, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NCHW"), 16)
        y = lax.reduce_window(y, -jnp.inf, lax.max, (1, 1, 3, 2), (1, 1, 2, 2), "SAME")
        return (lax.reduce_window(y, 0.0, lax.add, (1, 2, 1, 2), (1, 1, 1, 1), "SAME") ** 2).sum()

    check(f, random(2, 11, 9, 6), random(3, 3, 3, 16), random(2, 3, 1, 16), under=lambda f: jax.grad(f, (0, 1, 2)))
    bytes_of = lambda *shape: np.random.default_rng(0).integers(-128, 128, shape, np.int8)
    check(
        lambda x, w: lax.conv(x, w, (1, 1), "SAME", preferred_element_type=np.int32),
        bytes_of(1, 5, 9, 9),
        bytes_of(8, 5, 3, 3),
    )


def test_code_does_not_grow_with_the_arrays():
    def f(x):
        y = lax.conv(x[None, None], jnp.ones((8, 1, 3, 3)), (1, 1), "SAME")[0, 0]
        return jnp.sort(y).sum() + jnp.linalg.inv(x).sum()

    def code_bytes(n):
        with without_lapack():
            return int(js.describe(js.fuse(f, strict=True), f32(n, n)).split("-gnu, ")[1].split()[0])

    assert code_bytes(2048) <= 1.3 * code_bytes(128)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_random_bits_are_jaxs(impl):
    def f(seed):
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed, impl=impl), 3), 5)
        sizes = [((), np.uint32), ((3, 7), np.uint32), ((9,), np.uint8), ((33,), np.uint16)]
        return keys, [jax.random.bits(keys[1], *size) for size in sizes], jax.vmap(jax.random.bits)(keys)

    check(f, 42)
    with jax.threefry_partitionable(False):
        check(lambda seed: f(seed), 42)


SHAPE = {"shape": (20,)}
CONTINUOUS = """normal uniform cauchy exponential gumbel laplace logistic maxwell rademacher bernoulli
    beta,2.,.5 gamma,.4 loggamma,3. chisquare,3. t,4. pareto,3. rayleigh,2. wald,1.5 lognormal,.5 triangular,0.,1.,3.
    truncated_normal,-1.,2. weibull_min,1.,2. generalized_normal,3. double_sided_maxwell,0.,1. f,3.,5."""
DISCRETE = "poisson,3. poisson,40. binomial,9.,.3 binomial,200.,.4 geometric,.2 randint"


@pytest.mark.parametrize("listed", [CONTINUOUS, DISCRETE], ids=["continuous", "discrete"])
def test_distributions(listed):
    def draw(key, name, *parameters):
        limits = {"minval": -3, "maxval": 1000} if name == "randint" else {}
        return getattr(jax.random, name)(key, *map(float, parameters), **SHAPE, **limits)

    check(lambda key: {entry: draw(key, *entry.split(",")) for entry in listed.split()}, jax.random.key(1))


def test_distributions_of_several_values():
    def f(key):
        r, weights = jax.random, jnp.arange(1.0, 6) / 15
        picks = r.permutation(key, 200), r.choice(key, 5, (3,), False, weights), r.categorical(key, weights, shape=(9,))
        shapes = r.ball(key, 3), r.orthogonal(key, 3), r.multivariate_normal(key, weights[:2], jnp.eye(2) + 1)
        return picks, shapes, r.dirichlet(key, weights), r.multinomial(key, 30, weights), r.normal(key, (3,), "c8")

    check(f, jax.random.key(2))

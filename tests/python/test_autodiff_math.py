"""The derivatives of <cmath> and of random expressions, against JAX's and mpmath's."""

import itertools

import jax
import jax.numpy as jnp
import jax.scipy.special as special
import mpmath
import numpy as np
import pytest
from autodiff_support import HEADER, agree, gradient, loss, positive
from support import seeds

import jaxsplice as js

pytestmark = pytest.mark.usefixtures("x64")

_SAME_NAME = "abs fabs sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh asin acos atan asinh"
ELEMENTARY = {
    **{f"{name}(x)": lambda x, y, name=name: getattr(jnp, name)(x) for name in _SAME_NAME.split()},
    **{f"{name}(x)": lambda x, y, name=name: getattr(jnp, name)(x) for name in ["atanh", "ceil", "floor", "trunc"]},
    **{f"{name}(x, y)": getattr(jnp, name) for name in ["pow", "hypot", "atan2", "copysign", "fmod"]},
    **{f"{name}(x * 3) * y": lambda x, y: jnp.round(x * 3) * y for name in ["round", "rint", "nearbyint", "lround"]},
    **{f"{name}(x, y)": jnp.maximum for name in ["max", "fmax"]},
    **{f"{name}(x, y)": jnp.minimum for name in ["min", "fmin"]},
    **{f"{name}(x, 3)": lambda x, y: 8 * x for name in ["ldexp", "scalbn", "scalbln"]},
    "acosh(x + 1)": lambda x, y: jnp.acosh(x + 1),
    "erf(x)": lambda x, y: special.erf(x),
    "erfc(x)": lambda x, y: special.erfc(x),
    "lgamma(x * 9 - 4)": lambda x, y: special.gammaln(x * 9 - 4),
    "tgamma(x + y)": lambda x, y: special.gamma(x + y),
    "pow(x, 3)": lambda x, y: x**3,
    "pow(x, 2)": lambda x, y: x**2,
    "pow(x, 0)": lambda x, y: x**0,
    "pow(x, 2.5)": lambda x, y: x**2.5,
    "pow(2, x)": lambda x, y: 2.0**x,
    "fdim(x, y)": lambda x, y: jnp.maximum(x - y, 0),
    "fma(x, y, x)": lambda x, y: x * y + x,
    "hypot(x, y, 2.0)": lambda x, y: jnp.sqrt(x * x + y * y + 4),
    "clamp(x, T(0), y)": lambda x, y: jnp.clip(x, 0, y),
    "remainder(x * 7, y)": lambda x, y: x * 7 - y * jnp.round(x * 7 / y),
    "remquo(x * 7, y, &whole)": lambda x, y: x * 7 - y * jnp.round(x * 7 / y),
    "frexp(x * y, &whole)": lambda x, y: x * y * 2.0 ** -(jnp.floor(jnp.log2(jnp.abs(x * y))) + 1),
    "modf(x * 7, &part) * y": lambda x, y: (x * 7 - jnp.trunc(x * 7)) * y,
    "nextafter(x * x, y)": lambda x, y: x * x,
    "isnan(x) ? T(0) : -x / y - 2 / x": lambda x, y: -x / y - 2 / x,
}


def switch(expressions):
    """One kernel that computes any of them. Its array may have more values, which makes a vjp take the tape."""
    cases = "".join(f"case {k}: out = {text}; break;\n" for k, text in enumerate(expressions))
    source = f"""{HEADER} #include <algorithm>
        template <class T> void f(js::In<T, 1> in, int32_t which, T& out) {{
          const T x = in[0], y = in[1];
          [[maybe_unused]] T part;
          [[maybe_unused]] int whole;
          switch (which) {{ {cases} }}
        }}
        JAXSPLICE_DIFFERENTIABLE(f, "(n),()->()", f);"""
    return js.cpp.load_inline(source).f


def orders(f, count):
    """The derivatives of each order up to `count`, in a vector."""
    found = [f]
    for mode in [jax.jacrev, jax.jacfwd, jax.jacfwd][:count]:
        found.append(mode(found[-1]))
    return found


def evaluate(kernel, count, which, points, size):
    padded = lambda k: lambda xy: kernel(jnp.pad(xy, (0, size - 2)), k)
    return jax.jit(jax.vmap(lambda k, xy: [f(xy) for f in orders(padded(k), count)]))(which, points)


@pytest.fixture(scope="module")
def elementary():
    """Each function unqualified, and then with std::."""
    return switch([*ELEMENTARY, *(f"std::{text}" for text in ELEMENTARY)])


def test_elementary_functions(elementary):
    points = np.array([[0.3, 0.8], [0.9, 0.4]])
    oracle = lambda xy: jnp.stack([f(*xy) for f in ELEMENTARY.values()])
    expected = jax.jit(jax.vmap(lambda xy: [f(xy) for f in orders(oracle, 3)]))(points)
    which = np.repeat(np.arange(2 * len(ELEMENTARY), dtype=np.int32), 2)
    for size, count in [(2, 3), (9, 1)]:
        found = evaluate(elementary, count, which, np.tile(points, (len(which) // 2, 1)), size)
        for (order, values), (k, name) in itertools.product(enumerate(found), enumerate(2 * [*ELEMENTARY])):
            wanted = expected[order][:, k % len(ELEMENTARY)]
            np.testing.assert_allclose(values[2 * k : 2 * k + 2], wanted, 1e-9, 1e-11, err_msg=f"{name}, order {order}")


EDGES = [
    *((f"{name}(x)", 0, 1) for name in ["abs", "fabs", "sqrt", "cbrt", "log", "floor"]),
    *((f"{name}(x)", 1, 1) for name in ["asin", "acos", "atanh"]),
    *((f"{name}(x, y)", 2, 2) for name in ["max", "fmax", "min", "fmin", "fdim"]),
    *(("pow(x, y)", x, y) for x, y in [(0, 0.5), (0, 1), (0, 2), (0, 3.5), (2, 0), (-2, 3), (1, 1)]),
    *((f"pow(x, {n})", x, 1) for n in [0, 2, 3] for x in [0, -2]),
    *(("clamp(x, T(0), y)", x, 1) for x in [-1, 0, 1, 2]),
    *((f"{name}(x, y)", x, y) for name in ["hypot", "atan2", "copysign", "fmod"] for x, y in [(0, -1), (-3, 2)]),
    ("atan2(x, y)", 0, 0),
    ("abs(x)", -0.0, 1),
    ("tanh(x)", 800, 1),
    ("exp(x)", -np.inf, 1),
    ("acosh(x + 1)", 0, 1),
]


@pytest.mark.parametrize("size", [2, 9])
def test_edges_are_as_in_jax(elementary, size):
    places = np.array([list(ELEMENTARY).index(text) for text, *_ in EDGES], np.int32)
    points = np.array([point for _, *point in EDGES], float)
    expected = jax.jit(
        lambda: [jax.grad(ELEMENTARY[text], (0, 1))(*xy) for (text, *_), xy in zip(EDGES, points, strict=True)]
    )()
    for which in (places, places + len(ELEMENTARY)):
        for edge, found, wanted in zip(EDGES, evaluate(elementary, 1, which, points, size)[1], expected, strict=True):
            np.testing.assert_allclose(found, wanted, 1e-12, err_msg=str(edge))


@pytest.mark.parametrize("size", [2, 9])
def test_what_does_not_move_spoils_nothing(size):
    cases = {
        "x * (1 + sqrt(T(0)))": [1, 0],
        "sqrt(x + y - 1) > 1 ? y : x": [1, 0],  # an infinite slope that nothing uses
        "x * js::stop_gradient(sqrt(x + y - 1) + 2) + js::value(y)": [2, 0],
        "pow(sqrt(x - 1) + sqrt(y), 2)": [np.nan, np.nan],  # zero times infinity, where 0 would be wrong
    }
    found = evaluate(switch(cases), 1, np.arange(4, dtype=np.int32), np.tile([1.0, 0.0], (4, 1)), size)[1]
    np.testing.assert_array_equal(found, list(cases.values()))


def _legendre(degree, m, x):
    return (1 - x * x) ** (mpmath.mpf(m) / 2) * mpmath.diff(lambda t: mpmath.legendre(degree, t), x, m)


def _spherical(bessel, n):
    return lambda x, y: mpmath.sqrt(mpmath.pi / (2 * x)) * bessel(n + 0.5, x)


SPECIAL = {
    "std::beta(x, y)": mpmath.beta,
    "expint(x)": lambda x, y: mpmath.ei(x),
    "exp10(x)": lambda x, y: 10**x,
    "riemann_zeta(x * 9 - 5)": lambda x, y: mpmath.zeta(x * 9 - 5),
    "j0(x) + j1(y) + jn(3, x)": lambda x, y: mpmath.besselj(0, x) + mpmath.besselj(1, y) + mpmath.besselj(3, x),
    "y0(x) + y1(y) + yn(3, x)": lambda x, y: mpmath.bessely(0, x) + mpmath.bessely(1, y) + mpmath.bessely(3, x),
    **{
        f"{name}(0, x) + {name}(0.5, y) + std::{name}(2.25, x)": lambda x, y, f=f: f(0, x) + f(0.5, y) + f(2.25, x)
        for name, f in [
            ("cyl_bessel_j", mpmath.besselj),
            ("cyl_neumann", mpmath.bessely),
            ("cyl_bessel_i", mpmath.besseli),
            ("cyl_bessel_k", mpmath.besselk),
        ]
    },
    "sph_bessel(0, x)": _spherical(mpmath.besselj, 0),
    "sph_bessel(2, x)": _spherical(mpmath.besselj, 2),
    "sph_neumann(1, x)": _spherical(mpmath.bessely, 1),
    "hermite(2, x) + laguerre(4, y)": lambda x, y: mpmath.hermite(2, x) + mpmath.laguerre(4, 0, y),
    "assoc_laguerre(3, 2, x)": lambda x, y: mpmath.laguerre(3, 2, x),
    "legendre(5, x) + assoc_legendre(4, 3, y)": lambda x, y: mpmath.legendre(5, x) + _legendre(4, 3, y),
    "sph_legendre(3, 0, x) + sph_legendre(3, 2, y)": lambda x, y: (
        (mpmath.spherharm(3, 0, x, 0) + mpmath.spherharm(3, 2, y, 0)).real
    ),
    "comp_ellint_1(x - 0.3)": lambda x, y: mpmath.ellipk((x - 0.3) ** 2),
    "std::comp_ellint_2(x)": lambda x, y: mpmath.ellipe(x * x),
    "comp_ellint_3(x, y - 0.8)": lambda x, y: mpmath.ellippi(y - 0.8, x * x),
    "ellint_1(x, y * (M_PI / 1.6))": lambda x, y: mpmath.ellipf(y * (np.pi / 1.6), x * x),
    "ellint_2(x, y * 7)": lambda x, y: mpmath.ellipe(y * 7, x * x),
    "ellint_3(x, y, x * y)": lambda x, y: mpmath.ellippi(y, x * y, x * x),
}


def test_special_functions():
    points = np.array([[0.3, 0.8], [0.9, 0.4]])
    which = np.repeat(np.arange(len(SPECIAL), dtype=np.int32), 2)
    kernel = switch([*SPECIAL, "cyl_bessel_j(y, x)"])
    found = evaluate(kernel, 2, which, np.tile(points, (len(SPECIAL), 1)), 2)
    for row, ((text, f), point) in enumerate(itertools.product(SPECIAL.items(), points.tolist())):
        for index in [(), (0,), (1,), (0, 0), (0, 1), (1, 1)]:
            with mpmath.workdps(25):
                counts = (index.count(0), index.count(1))
                wanted = float(mpmath.diff(f, list(map(mpmath.mpf, point)), counts, h=1e-7).real)
            np.testing.assert_allclose(found[len(index)][row][index], wanted, 1e-8, 1e-9, err_msg=f"{text} {index}")
    with pytest.raises(Exception, match="cyl_bessel_j in its order"):
        jax.block_until_ready(evaluate(kernel, 1, np.array([len(SPECIAL)], np.int32), points[:1], 2))


# Each is a C++ expression and the same in Python, and keeps values of moderate size moderate.
_FORMS = [
    *(f"({{0}} {op} {{1}})" for op in "+-*"),
    *(f"({{0}} {op} {{2}})" for op in "+-*/"),
    *(f"({{2}} {op} {{0}})" for op in "+-*"),
    *(f"{name}({{0}})" for name in ["sin", "cos", "tanh", "atan", "erf", "asinh", "abs", "-"]),
    *(f"{name}({{0}}, {{1}})" for name in ["max", "min"]),
    "({0} / (2 + cos({1})))",
    "({2} / (1 + {0} * {0}))",
    "exp(-{0} * {0})",
    "log(1 + {0} * {0})",
    "sqrt(2 + sin({0}))",
    "pow(2 + sin({0}), cos({1}))",
    "atan2({0}, 2 + sin({1}))",
    "hypot({0}, 2 + sin({1}))",
    "choose({0} > {2}, {1}, {0})",
]
_NAMES = {**vars(jnp), "erf": special.erf, "max": jnp.maximum, "min": jnp.minimum, "choose": jnp.where}


def random_function(seed, inputs):
    """A kernel and its twin: a straight run of statements, each of which may use any before it."""
    rng = np.random.default_rng(seed)
    names, lines = [f"x[{i}]" for i in range(inputs)], []
    for k in range(24):
        operands = rng.choice(names[-6:]), rng.choice(names), round(rng.uniform(0.5, 2), 2)
        lines.append(f"v{k} = {rng.choice(_FORMS).format(*operands)}")
        names.append(f"v{k}")
    results = [" + ".join(names[-1 - k :: -3]) for k in range(3)]
    source = f"""{HEADER} #define choose(c, a, b) ((c) ? (a) : (b))
        template <class T> void f(js::In<T, 1> x, js::Out<T, 1> y) {{
          {"".join(f"const T {line};" for line in lines)}
          {"".join(f"y[{k}] = {text};" for k, text in enumerate(results))}
        }}
        JAXSPLICE_DIFFERENTIABLE(f, "(n)->(3)", f);"""

    def twin(x):
        scope = {**_NAMES, "x": x.T}
        exec("\n".join(lines), scope)
        return jnp.stack([eval(text, scope) for text in results], -1)

    return js.cpp.load_inline(source).f, twin


@pytest.mark.parametrize("seed", seeds(4))
def test_random_expressions(seed):
    inputs = [3, 11][seed % 2]
    kernel, twin = random_function(seed, inputs)
    x = positive(6, inputs, dtype=float, seed=seed) - 0.9
    agree(gradient(0), kernel, twin, x)
    along = lambda f: lambda x: jax.jvp(f, (x,), (jnp.cos(x),))[1]
    agree(lambda f: along(along(jax.grad(loss(f)))), kernel, twin, x)

"""Every function of elements, in every dtype, on every combination of special values, against XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rounding
from fuse_support import check
from jax import lax
from special_values import DTYPES, NARROW_FLOATS, grid, is_inexact
from support import seeds

import jaxsplice as js
from jaxsplice._compiler.lowering.registry import RULES

_BY_ARITY = {
    1: """abs acos acosh acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e bitwise_not cbrt ceil clz conj
        cos cosh cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 floor imag is_finite lgamma log log1p log2 log2p1
        logistic neg one_minus_square population_count real reciprocal round rsqrt sign sin sinh sinpi sqrt square tan
        tanh tanpi""",
    2: """add atan2 atan2pi bitwise_and bitwise_or bitwise_xor complex div eq ge gt le lt max min mul mulhi ne nextafter
        polygamma pow rem shift_left shift_right_arithmetic shift_right_logical sub zeta""",
    3: "clamp fma fmuladd",
}
FUNCTIONS = {
    **{name: (getattr(lax, name), k) for k, names in _BY_ARITY.items() for name in names.split() if hasattr(lax, name)},
    **{name: (getattr(lax, f"{name}_p").bind, 2) for name in ("eq_to", "lt_to", "le_to")},
    **{f"integer_pow {k}": (functools.partial(lax.integer_pow, y=k), 1) for k in (-3, -1, 0, 2, 5)},
    **{f"convert {dtype}": (functools.partial(lax.convert_element_type, new_dtype=dtype), 1) for dtype in DTYPES},
    "round to even": (functools.partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN), 1),
    "reduce_precision": (lambda x: lax.reduce_precision(x, 4, 3), 1),
    "select_n": (lambda x, y, z: lax.select_n(x != y, y, z), 3),
    "bitcast": (lambda x: lax.bitcast_convert_type(x, jnp.dtype(f"uint{jax.dtypes.itemsize_bits(x.dtype)}")), 1),
    "add_any": (lambda x, y: jax.vjp(lambda z: (z, z), x)[1]((x, y))[0], 2),
}
# docs/operations.md says that these are left to XLA for types of under eight bits, and for floats of eight.
OF_BITS = "clz population_count mulhi shift_right_logical nextafter eq_to lt_to le_to reduce_precision"
PARTLY_FLUSHED = ("atan2", "atan2pi", "cbrt", "log2", "max", "min", "nextafter", "pow")  # XLA sees some subnormals
NOT_IN_XLA = "bessel_i1e erfc lgamma digamma zeta polygamma"  # for floats of up to eight bits


def functions_for(dtype):
    is_narrow = dtype != np.bool_ and dtype.kind not in "iu" and dtype.itemsize == 1
    found = {}
    for name, (function, arity) in FUNCTIONS.items():
        if name == "fma" and dtype.itemsize < 4:  # which XLA lacks
            continue
        if is_narrow and name in f"{OF_BITS} {NOT_IN_XLA}".split():
            continue
        try:
            result = jax.eval_shape(function, *[jax.ShapeDtypeStruct((2,), dtype)] * arity)
        except (TypeError, ValueError):
            continue  # JAX has no such function
        if result.dtype in DTYPES and not (dtype.kind == "c" and name in OF_BITS.split()):
            found[name] = function, arity
    return found


def is_subnormal(x):
    parts = rounding.parts_of(x)
    return ((parts != 0) & (abs(parts) < float(jnp.finfo(x.dtype).tiny))).any(0)


def wrong_places(name, operands, got, wanted):
    """Mark the results that differ by more than rounding, apart from XLA's departures in docs/operations.md."""
    name, x = name.split()[0], operands[0]
    ulps, terms = rounding.ULPS.get(name, 0), 0
    if is_inexact(x.dtype) and x.dtype.itemsize <= 2:
        ulps = 1 if name == "sqrt" else min(ulps, 2)  # XLA may round twice
    if x.dtype.kind == "c" and name in ("abs", "sign", "sqrt"):
        ulps = 4
    if name in ("exp2", "exp2m1", "sinh", "cosh", "logistic") or (name == "pow" and x.dtype.kind == "c"):
        with np.errstate(invalid="ignore"):  # XLA rounds the argument of an exp on the way
            ulps = ulps * np.nan_to_num(np.clip(abs(rounding.parts_of(operands[-1])).max(0), 1, 1000))
    if name in ("lgamma", "digamma") or (name == "atan2" and x.dtype.kind == "c"):
        terms = 1  # the formulas have terms of that size, which cancel at the zeros
    if name in ("zeta", "polygamma") and x.dtype.itemsize > 2:  # huge terms cancel between their poles
        ulps = np.where(operands[1] < 0, 2**18, ulps)
    wrong = rounding.differs(got, wanted, ulps, terms)

    is_flushed = is_inexact(x.dtype) and jnp.finfo(x.dtype).nexp >= 8
    if is_flushed and (name in PARTLY_FLUSHED or (name == "convert" and got.dtype == np.bool_)):
        wrong &= ~np.any(list(map(is_subnormal, operands)), 0)
    if x.dtype == jnp.float4_e2m1fn and jnp.issubdtype(got.dtype, jnp.integer) and name == "convert":
        wrong &= abs(x.astype(np.float32)) != 6  # XLA takes the largest for an infinity
    if x.dtype == jnp.float4_e2m1fn and name in ("asin", "acos"):
        wrong &= abs(x.astype(np.float32)) <= 1  # the type has no NaN for the others
    if x.dtype.kind == "c" and name in ("integer_pow", "one_minus_square"):  # a product that is fused does not overflow
        wrong &= abs(rounding.parts_of(x)).max(0) != jnp.finfo(x.dtype).max
    if x.dtype.kind == "c" and name == "atan2":  # rounding decides the side of the cut, and the sign of a zero
        wrong &= ~(abs(np.exp(1j * got.astype("c16")) - np.exp(1j * wanted.astype("c16"))) < 1e-5)
    return wrong


@pytest.mark.filterwarnings("ignore:Casting complex values", "ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_functions_of_elements(dtype, x64):
    functions, grids = functions_for(dtype), {arity: grid(dtype, arity) for arity in _BY_ARITY}
    if dtype in NARROW_FLOATS[len(seeds(8)) :]:  # They all compute in float32, so a short run sweeps only a few whole.
        functions = {name: entry for name, entry in functions.items() if name.split()[0] in ("convert", "add", "lt")}
    # Each function has operands of its own, so that XLA shares no step between two.
    operands = {name: grids[arity] for name, (_, arity) in functions.items()}
    run = lambda operands: {name: functions[name][0](*own) for name, own in operands.items()}
    actual, expected, reports = js.fuse(run, strict=True)(operands), jax.jit(run)(operands), []
    for name in functions:
        assert jax.typeof(actual[name]) == jax.typeof(expected[name])
        got, wanted = np.asarray(actual[name]), np.asarray(expected[name])
        if (wrong := wrong_places(name, operands[name], got, wanted)).any():
            reports.append(f"{name}: {rounding.report(wrong, got, wanted, operands[name])}")
    assert not reports, "\n".join(reports)


@pytest.mark.filterwarnings("ignore:Casting complex values")
def test_the_sweep_has_every_primitive_of_elements():
    groups = ("Arithmetic, logic and casts", "Vectorised math", "Math of one element at a time")
    wanted = {name for name, rule in RULES.items() if rule.group in groups and hasattr(lax, f"{name}_p")}
    for dtype in map(jnp.dtype, ("int32", "float32", "complex64")):
        for function, arity in functions_for(dtype).values():
            wanted -= {eqn.primitive.name for eqn in jax.make_jaxpr(function)(*[np.ones(2, dtype)] * arity).eqns}
    assert not wanted


def test_one_value_is_cast_to_every_type_and_back(x64):
    x = np.float32([1e6, 1e-10, 1.001, -0.0, 3.3, -200.7])
    through = lambda x, dtype: (x.astype(dtype) * jnp.ones((), dtype)).astype(np.float32)
    types = [dtype for dtype in DTYPES if is_inexact(dtype) and dtype.kind != "c"]
    check(lambda x: [(x.astype(dtype) / 2, through(x, dtype)) for dtype in types], x)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_constant_limits_keep_nan_and_the_signs_of_zeros(dtype, x64):
    x = np.array([-np.inf, -2, -0.0, 0, 1.5, 3, np.inf, np.nan] * 3, dtype)
    limits = np.array([-2, -0.0, 0, 1.5, np.inf, np.nan], dtype)
    f = lambda x, limits: [(g(y, c), g(c, y)) for g in (lax.min, lax.max) for c in limits for y in (x, x[2], x[7])]
    # XLA gets the limits as operands, so that it takes no short cut of its own.
    actual, expected = js.fuse(lambda x: f(x, limits))(x), jax.jit(f)(x, limits)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(got, wanted)
        assert np.all((np.signbit(got) == np.signbit(wanted)) | np.isnan(wanted))


def test_constant_zeros_leave_a_negative_zero_as_xla_does():
    f = lambda x: [x + 0, 0 + x, x - 0, 0 - x, x + jnp.zeros_like(x), x + np.float32([0, 0, 1]), 1 - x.astype("c8")]
    check(f, np.float32([-0.0, 0, 2]))


def test_roots_of_negative_numbers_held_as_complex():
    z = lambda s: s.astype(jnp.complex64)
    f = lambda s: [g(w) for g in (jnp.sqrt, jnp.log, jnp.arccos, lax.rsqrt) for w in (-z(s), 1 - z(s) ** 2, 1 / z(-s))]
    check(f, np.float32([1.5, 2, -3]))


def test_error_free_transformations_stay_exact():
    def split(x):
        scaled = 4097 * x
        high = scaled - (scaled - x)
        return high, x - high

    x = np.random.default_rng(0).standard_normal(100, np.float32)
    np.testing.assert_array_equal(js.fuse(split, strict=True)(x), split(x))


def test_a_product_with_a_mask_is_a_choice_where_xla_makes_it_one():
    def f(x, p):
        costly = jnp.sin(x) ** 2 > 9
        direct = x * p, p * x[0], x.astype("c8") * p, x.astype("f2") * p, x * jnp.eye(2), x * costly, (x * costly).sum()
        plain = x * p[0], x * p.astype("i4"), x * p.astype("f4").T, x * np.eye(2, dtype=bool), x.astype("c8") * 1
        skipping = lax.scan(lambda total, v: (total + (v - total) * ~jnp.isnan(v), None), 0.0, x[:, 0])
        return direct, plain, skipping, jax.grad(jnp.max)(x)

    check(f, np.float32([[np.nan, np.inf], [-1, 2]]), np.zeros((2, 2), bool))

"""How far rounding alone can move each element of a result.

One operation has a bound in units of the last place. For a whole function, `samples` runs it in XLA many times, and
moves the result of every operation at random within that operation's bound (Monte Carlo arithmetic). An element that
comes of cancellation, or of a comparison that was close, then scatters widely. A small element that was computed
accurately does not, however large its neighbours are.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxsplice import _compat

SAMPLES = 24
# The sum of jaxsplice's bound, from docs/operations.md, and of XLA's. A product may be fused into a sum by only one.
_BY_ULPS = {
    0: "add add_any sub sqrt fma",
    1: "mul square fmuladd",
    2: "div reciprocal one_minus_square",
    4: "exp log rsqrt integer_pow polynomial",
    8: "expm1 log1p log2 logistic tanh erf sin cos tan asin acos atan atan2 asinh acosh atanh cbrt pow exp2 sinh cosh",
    12: "exp2m1 log2p1 sinpi cospi tanpi asinpi acospi atanpi atan2pi bessel_i0e bessel_i1e",
    32: "erfc erf_inv lgamma digamma",
    256: "zeta polygamma igamma igammac igamma_grad_a regularized_incomplete_beta",  # long series
}
ULPS = {name: ulps for ulps, names in _BY_ULPS.items() for name in names.split()}
_XLAS_LOG1P_ULPS = 160  # in float64, near -0.41
# The error of a sum is in units of the sum of its terms' sizes. As a tree it grows only slowly with their number.
_SUMS = "reduce_sum cumsum dot_general conv_general_dilated reduce_window_sum scatter-add scatter-sub psum"
_SUM_ULPS = 4
# These give the exact result for a matrix that is nearby in norm.
_BACKWARD_STABLE = "cholesky lu qr geqrf householder_product ormqr triangular_solve tridiagonal_solve eigh svd eig fft"
_OPAQUE_ULPS = 64  # of the largest element, for a primitive whose many steps cannot be seen from here
_FOLDS = "reduce_prod cumprod cumlogsumexp scatter-mul reduce reduce_window select_and_scatter_add"


def _is_inexact(x):
    return hasattr(x, "dtype") and not _compat.is_ref(x) and jnp.issubdtype(x.dtype, jnp.inexact)


def parts_of(x):
    """Return real and imaginary parts in float64, along a new first axis."""
    return np.stack([x.real, x.imag] if x.dtype.kind == "c" else [x]).astype(np.float64)


def _slack(parts, dtype, ulps, terms=0):
    """A complex number's error is in units of its larger part. A subnormal of 32 or 64 bits may be flushed."""
    info, size = jnp.finfo(dtype), np.where(np.isfinite(parts), abs(parts), 0).max(0)
    least = float(info.tiny) if info.nexp >= 8 else ulps * float(info.smallest_subnormal)
    return ulps * float(info.eps) * size + ulps * float(info.eps) * terms + least


def differs(got, wanted, ulps, terms=0):
    """Mark where they are over `ulps` apart, or differ in a NaN, an infinity or the sign of a zero.

    For a result that comes of a sum, `terms` is the size of what was added.
    """
    if not _is_inexact(wanted):
        return got != wanted
    with np.errstate(invalid="ignore", over="ignore"):
        a, b = parts_of(got), parts_of(wanted)
        is_near = np.where(a == b, np.signbit(a) == np.signbit(b), abs(a - b) <= _slack(b, wanted.dtype, ulps, terms))
    return ~(is_near | (np.isnan(a) & np.isnan(b))).all(0)


def is_outside(got, samples):
    """Mark the elements that are further from their samples than those are from each other."""
    if not _is_inexact(got):
        return (samples == samples[0]).all(0) & (got != samples[0])
    with np.errstate(invalid="ignore", over="ignore"):
        a, b = parts_of(got), parts_of(samples)
        low, high, is_nan = b.min(1), b.max(1), np.isnan(b)
        margin = high - low + _slack(low, got.dtype, 1)
        is_inside = (a == low) | ((low - margin <= a) & (a <= high + margin))
    has_new_sign = (a == 0) & ((b == 0) & (np.signbit(b) != np.signbit(a)[:, None])).all(1)
    is_nan_right = is_nan.any(1) & (np.isnan(a) | ~is_nan.all(1))
    is_unbounded = (low != high) & (np.isinf(low) | np.isinf(high))
    return ~((is_inside & ~has_new_sign) | is_nan_right | is_unbounded).all(0)


def report(wrong, got, wanted, operands=()):
    def line(place):
        given = "".join(f"{x[place]!s} " for x in operands)
        return f"\n  at {tuple(map(int, place))}: {given}gives {got[place]!s}, not {wanted[place]!s}"

    return f"{wrong.sum()} of {wrong.size} elements differ" + "".join(map(line, map(tuple, np.argwhere(wrong)[:4])))


def samples(function, *args):
    """Return, for each leaf of the function's result, a list of SAMPLES values that rounding could give it."""

    def run(seed, *args):
        return _Noise(seed).evaluate(jax.make_jaxpr(lambda: function(*args))(), [])

    jitted = jax.jit(run, compiler_options={"xla_allow_excess_precision": False})
    return list(zip(*(jitted(np.uint32(seed), *args) for seed in range(SAMPLES)), strict=True))


class _Noise:
    def __init__(self, seed):
        self._seed, self._salts = seed, itertools.count(1)

    def evaluate(self, closed, operands):
        jaxpr, constants = _compat.open_jaxpr(closed)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars][::-1], [*constants, *operands][::-1], strict=False))
        read = lambda v: v.val if isinstance(v, Literal) else values[v]
        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self._results(eqn, list(map(read, eqn.invars))), strict=True))
        return list(map(read, jaxpr.outvars))

    def _results(self, eqn, operands):
        name, params = eqn.primitive.name, eqn.params
        if _compat.is_call(eqn):
            return self.evaluate(next(x for x in params.values() if isinstance(x, Jaxpr | ClosedJaxpr)), operands)
        if name == "cond":
            branches = [lambda branch=branch: self.evaluate(branch, operands[1:]) for branch in params["branches"]]
            return lax.switch(operands[0], branches)
        if name == "while":
            return self._while(params, operands)
        if name == "scan":
            return self._scan(eqn, operands)
        if name == "custom_linear_solve":
            counts = params["const_lengths"]
            constants = operands[counts.matvec + counts.vecmat :][: counts.solve]
            return self.evaluate(params["jaxprs"].solve, [*constants, *operands[sum(counts) :]])
        return self._rounded(eqn, operands)

    def _while(self, params, operands):
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        is_running = lambda state: self.evaluate(params["cond_jaxpr"], [*operands[:first], *state])[0]

        def step(state):
            fresh, running = self.evaluate(params["body_jaxpr"], [*operands[first:second], *state]), is_running(state)
            if running.ndim == 0:
                return fresh
            spread = lambda x: lax.broadcast_in_dim(running, x.shape, range(running.ndim))  # JAX's batched loop
            return [lax.select(spread(old), new, old) for new, old in zip(fresh, state, strict=True)]

        return lax.while_loop(lambda state: is_running(state).any(), step, operands[second:])

    def _scan(self, eqn, operands):
        (first, count), params = _compat.scan_counts(eqn), eqn.params

        def step(state, rows):
            results = self.evaluate(params["jaxpr"], [*operands[:first], *state, *rows])
            return results[:count], results[count:]

        state, rows = operands[first : first + count], operands[first + count :]
        return [*itertools.chain(*lax.scan(step, state, rows, params["length"], params["reverse"]))]

    def _rounded(self, eqn, operands):
        name = eqn.primitive.name
        if name in _SUMS.split() or (name in ULPS and name != "integer_pow"):
            return self._rounded_once(eqn, operands)
        if name in _BACKWARD_STABLE.split():
            return list(map(self._moved_in_norm, _bind(eqn, list(map(self._moved_in_norm, operands)))))
        if name == "convert_element_type" and _is_rounded_twice(eqn.invars[0].aval.dtype, eqn.params["new_dtype"]):
            operands = [self._moved(jnp.real(operands[0]).astype(np.float32), 0.5)]
        results = _bind(eqn, operands)
        if name in _FOLDS.split() and results[0].size:  # each term is moved, and so is the total
            steps = (max(jnp.size(x) for x in operands) / results[0].size) ** 0.5
            count = len(results) if name.startswith("reduce") else len(operands)
            moved = _bind(eqn, [*(self._moved(x, 1) for x in operands[:count]), *operands[count:]])
            return [self._moved(x, _SUM_ULPS + steps) for x in moved]
        if name == "integer_pow" or (name == "abs" and jnp.iscomplexobj(operands[0])):
            return [self._moved(x, ULPS["integer_pow"]) for x in results]
        is_opaque = name in ("shard_map", "pallas_call", "random_gamma") or _compat.expansion(eqn) is not None
        return [self._moved_in_norm(x, _OPAQUE_ULPS) for x in results] if is_opaque else results

    def _rounded_once(self, eqn, operands):
        """A float of under 32 bits is computed in float32, and then rounded."""
        name, dtype = eqn.primitive.name, eqn.outvars[0].aval.dtype
        if not jnp.issubdtype(dtype, jnp.inexact):
            return _bind(eqn, operands)
        changes = {}
        if dtype.itemsize < 4:
            operands = [jnp.asarray(x, np.float32) if _is_inexact(x) else x for x in operands]
            changes = {key: None for key in ("preferred_element_type", "out_dtype") if key in eqn.params}
            if name.startswith("scatter"):  # which rounds after each term
                return [self._moved(x, 1) for x in _bind(eqn, list(map(_like, operands, eqn.invars)))]
        results = _bind(eqn, operands, **changes)
        if name not in _SUMS.split():
            takes_log1p = name in ("log1p", "atanh") or (name == "log" and dtype.kind == "c")
            ulps = _XLAS_LOG1P_ULPS if takes_log1p and dtype in ("f8", "c16") else ULPS[name]
            if name in ("mul", "div") and dtype.kind != "c":  # libraries count on a factor of ±1 being exact
                ulps = jnp.where((abs(operands[1]) == 1) | (name == "mul") & (abs(operands[0]) == 1), 0, ulps)
            if dtype.kind == "c" and name == "sqrt":
                ulps = ULPS["rsqrt"]
            if name in ("lgamma", "digamma"):  # XLA's formulas have terms near one, which cancel at the zeros
                return [self._moved(x, ulps, abs(x) + 1).astype(dtype) for x in results]
            return [self._moved(x, ulps).astype(dtype) for x in results]
        sizes = [jnp.abs(x).astype(x.dtype) if _is_inexact(x) else x for x in operands]
        if name == "scatter-sub":
            sizes[2] = -sizes[2]
        pairs = zip(results, _bind(eqn, sizes, **changes), strict=True)
        return [self._moved(x, _SUM_ULPS, jnp.abs(size)).astype(dtype) for x, size in pairs]

    def _moved_in_norm(self, x, ulps=_SUM_ULPS):
        if not _is_inexact(x):
            return x
        return self._moved(x, ulps, jnp.abs(x).max(tuple(range(x.ndim)[-2:]), keepdims=True, initial=0))

    def _moved(self, x, ulps, size=None):
        """A zero that is not a sum of anything stays, with its sign."""
        if not _is_inexact(x):
            return x
        if x.dtype.kind == "c":
            sizes = [jnp.where(part == 0, 0, jnp.abs(x)) if size is None else size for part in (x.real, x.imag)]
            return lax.complex(self._moved(x.real, ulps, sizes[0]), self._moved(x.imag, ulps, sizes[1]))
        wide = jnp.asarray(x, np.float32 if x.dtype.itemsize < 4 else x.dtype)
        size = jnp.abs(wide) if size is None else size.astype(wide.dtype)
        step = (self._uniform(x.shape) * ulps * float(jnp.finfo(x.dtype).eps)).astype(wide.dtype)
        return jnp.where((size == 0) | ~jnp.isfinite(size), wide, wide + size * step).astype(x.dtype)

    def _uniform(self, shape):
        """Return numbers between -1 and 1, from a hash that takes XLA little time to compile."""
        places = lax.iota(np.uint32, int(np.prod(shape))).reshape(shape)
        salt = np.uint32(next(self._salts) * 0x85EBCA6B % 2**32)
        bits = (places + salt + self._seed * np.uint32(0x632BE5AB)) * np.uint32(0x9E3779B1)
        bits = (bits ^ (bits >> 15)) * np.uint32(0xC2B2AE35)
        return (bits >> 16).astype(np.float32) / 2**15 - 1


def _is_rounded_twice(old, new):
    """Whether XLA may cast by way of float32."""
    return old in ("f8", "c16") and jnp.issubdtype(new, jnp.floating) and new.itemsize < 4


def _like(x, variable):
    return x.astype(variable.aval.dtype)


def _bind(eqn, operands, **changes):
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changes))
    return list(results) if eqn.primitive.multiple_results else [results]

"""Each compiled function stays within the error that docs/operations.md states. mpmath is the oracle."""

import re

import mpmath as mp
import numpy as np
import pytest
from jax import lax
from pallas_support import as_kernel
from support import ROOT

pytestmark = pytest.mark.usefixtures("x64")
BOUNDS = {
    name: float(bound)
    for bound, names in re.findall(
        r"^\| ([\d.]+) \| (`.*) \|$", (ROOT / "docs/operations.md").read_text(), re.MULTILINE
    )
    for name in re.findall(r"`(\w+)`", names)
}
EXACT = {
    "exp2": lambda x: mp.power(2, x),
    "exp2m1": lambda x: mp.expm1(x * mp.ln2),
    "log2": lambda x: mp.log(x, 2),
    "log2p1": lambda x: mp.log1p(x) / mp.ln2,
    "logistic": mp.sigmoid,
    "rsqrt": lambda x: 1 / mp.sqrt(x),
    "cbrt": lambda x: mp.sign(x) * mp.cbrt(abs(x)),
    "pow": mp.power,
    "erf_inv": mp.erfinv,
    "lgamma": lambda x: mp.loggamma(x).real,
    "tanpi": lambda x: mp.sinpi(x) / mp.cospi(x),
    "asinpi": lambda x: mp.asin(x) / mp.pi,
    "acospi": lambda x: mp.acos(x) / mp.pi,
    "atanpi": lambda x: mp.atan(x) / mp.pi,
    "atan2pi": lambda x, y: mp.atan2(x, y) / mp.pi,
}
BINARY = ("pow", "atan2", "atan2pi")
NAMES = [name for name in BOUNDS if hasattr(lax, name)]  # some are only in newer versions of JAX


def samples(dtype, seed):
    """Where the functions bend, near whole numbers and multiples of pi / 2, and over a wide range of sizes."""
    rng, count = np.random.default_rng(seed), 101
    signs = rng.choice([-1, 1], count)
    parts = [rng.uniform(-span, span, count) for span in (1, 1, 4, 30, 88)]
    parts.append(rng.integers(-3, 4, count) + signs * 10 ** rng.uniform(-6, -1, count))
    parts.append(rng.integers(1, 1000, count) * np.pi / 2)
    parts.append(signs * 10 ** rng.uniform(-30, 0, count))
    parts.append(signs * 10 ** rng.uniform(0, 9, count))
    parts.append(np.floor(10 ** rng.uniform(4, 14, count)) * np.pi / 2)
    parts.append([sign * size for sign in (1, -1) for size in (0.5, 1, 2, 2.5, 127.5, 300, 4e4, 2**31, 2.0**63, 1e30)])
    return np.concatenate(parts).astype(dtype)


def error_in_ulps(actual, name, *xs):
    """Zero where the result is not a real number in the normal range; other tests cover those."""
    if name == "erf_inv" and abs(xs[0]) >= 1:
        return 0
    try:
        exact = (EXACT.get(name) or getattr(mp, name))(*(mp.mpf(float(x)) for x in xs))
    except (ValueError, ZeroDivisionError):  # a pole
        return 0
    info = np.finfo(actual.dtype)
    if not isinstance(exact, mp.mpf) or not 4 * float(info.tiny) < abs(exact) < float(info.max):
        return 0
    unit = mp.ldexp(1, mp.frexp(exact)[1] - 1 - info.nmant)
    return float(abs(mp.mpf(float(actual)) - exact) / unit) if np.isfinite(actual) else np.inf


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_stated_bounds(dtype):
    x, y = samples(dtype, 0), samples(dtype, 1)
    operands = lambda name, x, y: (x, y) if name in BINARY else (x,)
    results = as_kernel(lambda x, y: [getattr(lax, name)(*operands(name, x, y)) for name in NAMES], x, y)
    worst = {}
    with mp.workprec(90):
        for name, result in zip(NAMES, map(np.asarray, results), strict=True):
            worst[name] = max(error_in_ulps(r, name, *xs) for r, *xs in zip(result, *operands(name, x, y), strict=True))
    assert len(worst) >= 25
    assert {name: error for name, error in worst.items() if error > BOUNDS[name]} == {}

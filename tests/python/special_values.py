"""Every dtype that js.fuse takes, and the values of each at which functions have their edges."""

import itertools

import jax.numpy as jnp
import numpy as np

_FLOAT8S = "e3m4 e4m3 e4m3fn e4m3fnuz e4m3b11fnuz e5m2 e5m2fnuz"
INTEGERS = [jnp.dtype(getattr(jnp, f"{sign}int{bits}")) for bits in (2, 4, 8, 16, 32, 64) for sign in ("", "u")]
NARROW_FLOATS = [jnp.dtype(name) for name in ("float4_e2m1fn", *(f"float8_{kind}" for kind in _FLOAT8S.split()))]
FLOATS = [jnp.dtype(name) for name in ("bfloat16", "float16", "float32", "float64")]
COMPLEXES = [jnp.dtype("complex64"), jnp.dtype("complex128")]
DTYPES = [jnp.dtype(bool), *INTEGERS, *NARROW_FLOATS, *FLOATS, *COMPLEXES]


def is_inexact(dtype):
    return jnp.issubdtype(dtype, jnp.inexact)


def special_values(dtype, few=False):
    """Return zeros, infinities, NaN, the ends of the range, ties and poles. With `few`, their pairs are few enough."""
    dtype = jnp.dtype(dtype)
    if dtype == np.bool_:
        return np.array([False, True])
    if dtype.kind == "c":
        parts = special_values(jnp.finfo(dtype).dtype, few=True)
        parts = parts[np.isin(abs(parts), [0, 1, 2.5, np.inf]) | np.isnan(parts)] if few else parts
        return np.array([complex(*pair) for pair in itertools.product(parts, parts)], dtype)
    if not is_inexact(dtype):
        info = jnp.iinfo(dtype)
        low, high = int(info.min), int(info.max)
        near = [0, 1, 2, 3, 7, info.bits - 1, info.bits, 100, 257, 2**24 + 1, 2**53 + 1, high // 2 + 1, high - 1, high]
        values = sorted({x for size in near for x in (size, -size, low) if low <= x <= high})
        return np.array(values, np.uint64 if low == 0 else np.int64).astype(dtype)
    info = jnp.finfo(dtype)
    if info.bits <= 8 and not few:
        return np.arange(2**info.bits, dtype=np.uint8).view(dtype)
    tiny, huge, eps = float(info.tiny), float(info.max), float(info.eps)
    sizes = [0, tiny, 1e-4, 0.5, 1, 2, 2.5, 30, 100, huge, np.inf]
    if not few:
        sizes += [tiny / 4, tiny**0.5 / 2, eps, 0.3, 1 - eps, 1 + eps, 1.5, np.pi / 2, 3, np.pi, 10, 88.5, 127.5, 255.5]
        sizes += [709.5, 1e5, 1 / eps + 1, 2.0**31, 2.0**32, 2.0**63, 2.0**64, 2 * huge**0.5]
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.array([*sizes, *(-float(size) for size in sizes), np.nan]).astype(dtype)
    return np.unique(values.view(f"u{dtype.itemsize}")).view(dtype)


def grid(dtype, arity):
    """Return that many arrays, which hold every combination of special values."""
    values = special_values(dtype, few=arity > 2 or (arity > 1 and np.dtype(dtype).kind == "c"))
    values = values[::3] if arity > 2 and len(values) > 30 else values
    return [values[places.ravel()] for places in np.indices([len(values)] * arity)]

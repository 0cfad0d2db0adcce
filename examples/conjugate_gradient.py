"""Solves a Poisson problem in place by conjugate gradients. The whole solve is one custom call."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg

import jaxsplice as js
from jaxsplice import thunks

jax.config.update("jax_enable_x64", True)
N = 64

lib = js.cpp.load_inline("""
#include <jaxsplice/kernel.h>
namespace js = jaxsplice;

void laplacian(js::In<double, 2> u, js::Out<double, 2> out) {
  const auto at = [&](int64_t i, int64_t j) {
    return i < 0 || j < 0 || i == u.dim(0) || j == u.dim(1) ? 0 : u(i, j);
  };
  for (int64_t i = 0; i < u.dim(0); ++i) {
    for (int64_t j = 0; j < u.dim(1); ++j) {
      out(i, j) = 4 * u(i, j) - at(i - 1, j) - at(i + 1, j) - at(i, j - 1) - at(i, j + 1);
    }
  }
}
JAXSPLICE_KERNEL(laplacian, "(m,n)->(m,n)", laplacian);
""")


def advance(x: Any, r: Any, p: Any, ap: Any) -> None:
    before = jnp.sum(r[...] ** 2)
    alpha = before / jnp.sum(p[...] * ap[...])
    x[...] += alpha * p[...]
    r[...] -= alpha * ap[...]
    p[...] = r[...] + jnp.sum(r[...] ** 2) / before * p[...]


def check(r: Any, going: Any) -> None:
    going[...] = jnp.sum(r[...] ** 2) > 1e-20


grid = jax.ShapeDtypeStruct((N, N), np.float64)


@thunks.jit(scratch_shapes={"r": grid, "p": grid, "ap": grid, "going": jax.ShapeDtypeStruct((), bool)})
def solve(x: Any, *, r: Any, p: Any, ap: Any, going: Any) -> None:
    """Replaces the right-hand side in `x` by the solution."""
    thunks.copy(x, r)
    thunks.copy(x, p)
    thunks.memzero(x)

    def iterate() -> None:
        thunks.kernel(lib.laplacian, p, ap)
        thunks.call_jax(advance, x, r, p, ap)

    thunks.while_loop(going, lambda: thunks.call_jax(check, r, going), iterate)


source = np.random.default_rng(0).standard_normal((N, N))
solution = jax.new_ref(jnp.asarray(source))
solve(solution)

line = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (N, N))
expected = scipy.sparse.linalg.spsolve(scipy.sparse.kronsum(line, line).tocsc(), source.ravel())
np.testing.assert_allclose(solution[...].ravel(), expected, atol=1e-8)
print(f"The {N * N} unknowns match SciPy's.")

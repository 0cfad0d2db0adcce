"""The product of a sparse matrix in CSR form with a dense array, for which JAX would call a handler of its own."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from .factors import take

CSR_HANDLER = "cpu_csr_sparse_dense_ffi"


def csr_product(data: Any, row_starts: Any, columns: Any, dense: Any) -> list[Any]:
    """Return the product with a vector or a matrix. Each row is summed in order, and the rows are independent."""
    zero = jnp.zeros(dense.shape[1:], dense.dtype)
    if not data.size or not dense.size:
        return [jnp.broadcast_to(zero, (len(row_starts) - 1, *zero.shape))]

    def add_entry(k: Any, total: Any) -> Any:
        return total + take(data, k) * take(dense, take(columns, k))

    # The ends are clipped so that damaged ones cannot make a loop all but endless.
    ends = jnp.clip(row_starts, 0, len(data))
    return [lax.map(lambda row: lax.fori_loop(row[0], row[1], add_entry, zero), (ends[:-1], ends[1:]))]

"""Other sizes and blocks of the kernels in pallas_workloads.py, and other kernels. Each has 70% of the like target."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from pallas_workloads import Workload, causal_attention, layer_norm, mandelbrot, recurrence, rowwise


def like(name, workload):
    return workload._replace(name=name, target=round(0.7 * workload.target, 2))


def narrow(function, dtype):
    """Stored in 16 bits, and computed in 32."""
    workload = rowwise("", lambda x: function(x.astype(jnp.float32)).astype(dtype), (2000, 1000))
    return workload._replace(shapes=(jax.ShapeDtypeStruct(workload.shapes[0], dtype),))


def blocked_matmul(m, k, n, rows, columns, depth=None, dtype=jnp.float32, transposed=False):
    """With `depth`, the sum is a third axis of the grid."""
    wide = jnp.int32 if dtype == jnp.int8 else jnp.float32
    product = lambda a, b: jnp.matmul(a, b.T if transposed else b, preferred_element_type=wide)

    def kernel(a_ref, b_ref, o_ref):
        if depth is None:
            o_ref[...] = product(a_ref[...], b_ref[...])
        else:
            pl.when(pl.program_id(2) == 0)(lambda: o_ref.set(jnp.zeros(o_ref.shape, wide)))
            o_ref[...] += product(a_ref[...], b_ref[...])

    def tiled(call, a, b):
        step = depth or k
        right = pl.BlockSpec((step, columns), lambda i, j, p: (p, j))
        return call(
            kernel,
            jax.ShapeDtypeStruct((m, n), wide),
            grid=(pl.cdiv(m, rows), pl.cdiv(n, columns), k // step),
            in_specs=[
                pl.BlockSpec((rows, step), lambda i, j, p: (i, p)),
                pl.BlockSpec((columns, step), lambda i, j, p: (j, p)) if transposed else right,
            ],
            out_specs=pl.BlockSpec((rows, columns), lambda i, j, p: (i, j)),
        )(a, b)

    shapes = (m, k), (n, k) if transposed else (k, n)
    return Workload("matmul", 0.8, tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes), product, tiled)


def narrow_recurrence(batch, length, width, lanes):
    def kernel(a_ref, b_ref, o_ref):
        def step(t, h):
            h = 0.3 * a_ref[t, :] * h + b_ref[t, :]
            o_ref[t, :] = h
            return h

        lax.fori_loop(0, length, step, jnp.zeros(lanes))

    def tiled(call, a, b):
        spec = pl.BlockSpec((None, length, lanes), lambda i, j: (i, 0, j))
        return call(kernel, a, grid=(batch, pl.cdiv(width, lanes)), in_specs=[spec, spec], out_specs=spec)(a, b)

    return recurrence(batch, length, width)._replace(tiled=tiled)


def by_program_id(workload, block):
    """A kernel for flat arrays that finds its own part of them."""

    def kernel(*refs):
        part = pl.ds(pl.program_id(0) * block, block)
        refs[-1][part] = workload.plain(*(ref[part] for ref in refs[:-1]))

    def tiled(call, *arrays):
        return call(kernel, jax.eval_shape(workload.plain, *arrays), grid=(len(arrays[0]) // block,))(*arrays)

    return workload._replace(tiled=tiled)


def stencil(height, width, rows):
    def plain(u):
        return u[1:-1, 1:-1] * 0.6 + 0.1 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])

    def tiled(call, u):
        return call(
            lambda u_ref, o_ref: o_ref.set(plain(u_ref[...])),
            jax.ShapeDtypeStruct((height, width), u.dtype),
            grid=(height // rows,),
            in_specs=[pl.BlockSpec((pl.Element(rows + 2), pl.Element(width + 2)), lambda i: (i * rows, 0))],
            out_specs=pl.BlockSpec((rows, width), lambda i: (i, 0)),
        )(u)

    return Workload("stencil", 0.9, ((height + 2, width + 2),), plain, tiled)


def n_body(count, block):
    def forces(own, others):
        gaps = [others[k][None, :] - own[k][:, None] for k in range(3)]
        pull = lax.rsqrt(gaps[0] ** 2 + gaps[1] ** 2 + gaps[2] ** 2 + 0.01) ** 3
        return jnp.stack([(gap * pull).sum(1) for gap in gaps])

    def tiled(call, x):
        spec = pl.BlockSpec((3, block), lambda i: (0, i))
        kernel = lambda own, others, o_ref: o_ref.set(forces(own[...], others[...]))
        return call(kernel, x, grid=(pl.cdiv(count, block),), in_specs=[spec, pl.BlockSpec()], out_specs=spec)(x, x)

    return Workload("n_body", 0.9, ((3, count),), lambda x: forces(x, x), tiled)


def cross_entropy(count, classes, rows):
    def plain(logits, seeds):
        labels = (abs(seeds) * 1e4).astype(jnp.int32) % classes
        chosen = jnp.where(lax.broadcasted_iota(jnp.int32, logits.shape, 1) == labels[:, None], logits, 0)
        return jax.nn.logsumexp(logits, -1) - chosen.sum(-1)

    def tiled(call, logits, seeds):
        each = pl.BlockSpec((rows,), lambda i: (i,))
        kernel = lambda x, y, o_ref: o_ref.set(plain(x[...], y[...]))
        specs = [pl.BlockSpec((rows, classes), lambda i: (i, 0)), each]
        return call(kernel, seeds, grid=(pl.cdiv(count, rows),), in_specs=specs, out_specs=each)(logits, seeds)

    return Workload("cross_entropy", 0.9, ((count, classes), (count,)), plain, tiled)


VARIATIONS = (
    like("gelu 1999x1001 by 1", rowwise("", jax.nn.gelu, (1999, 1001), 1)),
    like("gelu 3000x777 by 1024", rowwise("", jax.nn.gelu, (3000, 777), 1024)),
    like("gelu x10", rowwise("", jax.nn.gelu, (20480, 1024))),
    like("exact gelu", rowwise("", lambda x: jax.nn.gelu(x, approximate=False), (2000, 1000))),
    like("softplus", rowwise("", jax.nn.softplus, (2000, 1000))),
    like("sin", rowwise("", jnp.sin, (2000, 1000))),
    like("bfloat16 softmax", narrow(jax.nn.softmax, jnp.bfloat16)),
    like("float16 layer_norm", narrow(layer_norm, jnp.float16)),
    like("softmax 3000x777 by 1024", rowwise("", jax.nn.softmax, (3000, 777), 1024)),
    like("softmax 40000x50 by 1", rowwise("", jax.nn.softmax, (40000, 50), 1)),
    like("softmax 200000x10 by 8", rowwise("", jax.nn.softmax, (200_000, 10), 8)),
    like("softmax x10", rowwise("", jax.nn.softmax, (20480, 1024))),
    like("layer_norm 2500x900 by 250", rowwise("", layer_norm, (2500, 900), 250)),
    like("layer_norm 70000x30 by 8", rowwise("", layer_norm, (70_000, 30))),
    like("layer_norm x10", rowwise("", layer_norm, (20480, 1024))),
    like("matmul 1000x900x700 by 100x70", blocked_matmul(1000, 900, 700, 100, 70)),
    like("matmul 900x700x1100 by 1024x1024", blocked_matmul(900, 700, 1100, 1024, 1024)),
    like("matmul 1000^3 by 1x1000", blocked_matmul(1000, 1000, 1000, 1, 1000)),
    like("matmul 1024^3 by 16x16", blocked_matmul(1024, 1024, 1024, 16, 16)),
    like("matmul 1024^3 by 1024x1024", blocked_matmul(1024, 1024, 1024, 1024, 1024)),
    like("matmul 1024^3 by 64x64x64", blocked_matmul(1024, 1024, 1024, 64, 64, 64)),
    like("matmul 1024^3 by 32x32x32", blocked_matmul(1024, 1024, 1024, 32, 32, 32)),
    like("matmul 1024^3 by 8x128x128", blocked_matmul(1024, 1024, 1024, 8, 128, 128)),
    like("matmul 1024^3 by 8x8x8", blocked_matmul(1024, 1024, 1024, 8, 8, 8)),
    like("matmul transposed", blocked_matmul(1000, 1000, 1000, 128, 128, transposed=True)),
    like("matmul x10", blocked_matmul(2176, 2176, 2176, 128, 128)),
    like("attention 1500x80 by 100", causal_attention(4, 1500, 80, 100)),
    like("attention 2048x64 by 1", causal_attention(4, 2048, 64, 1)),
    like("attention 2048x64 by 2", causal_attention(4, 2048, 64, 2)),
    like("attention 2048x64 by 4", causal_attention(4, 2048, 64, 4)),
    like("attention 2048x64 by 8", causal_attention(4, 2048, 64, 8)),
    like("attention 2048x64 by 16", causal_attention(4, 2048, 64, 16)),
    like("attention 2048x64 by 512", causal_attention(4, 2048, 64, 512)),
    like("attention 2000x64 by 1000", causal_attention(4, 2000, 64, 1000)),
    like("attention 2000x128 by 4", causal_attention(2, 2000, 128, 4)),
    like("attention 2000x128 by 50", causal_attention(2, 2000, 128, 50)),
    like("attention x10", causal_attention(4, 6400, 64, 64)),
    like("recurrence 3x1500x200 by 1", narrow_recurrence(3, 1500, 200, 1)),
    like("recurrence 4x2048x128 by 8", narrow_recurrence(4, 2048, 128, 8)),
    like("recurrence 2x500x1000", recurrence(2, 500, 1000)),
    like("recurrence 2x500x1000 by 1024", narrow_recurrence(2, 500, 1000, 1024)),
    like("recurrence x10", recurrence(4, 20480, 128)),
    like("mandelbrot 250000 by 1", mandelbrot(250_000, 100, 1)),
    like("mandelbrot 250000 by 10", mandelbrot(250_000, 100, 10)),
    like("mandelbrot 250000 by 1000", mandelbrot(250_000, 100, 1000)),
    like("mandelbrot 250000 by 1, with program_id", by_program_id(mandelbrot(250_000, 100, 1), 1)),
    like("mandelbrot x10", mandelbrot(1600 * 1600, 100, 64)),
    like("stencil", stencil(1500, 1500, 30)),
    like("n_body", n_body(3000, 32)),
    like("cross_entropy", cross_entropy(500, 5000, 8)),
    like("int8 matmul", blocked_matmul(1024, 1024, 1024, 128, 128, dtype=jnp.int8)),
    like("bfloat16 matmul", blocked_matmul(1024, 1024, 1024, 128, 128, dtype=jnp.bfloat16)),
)

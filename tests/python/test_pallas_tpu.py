"""What kernels for a TPU use: DMAs, semaphores, bitcasts, slices of varying size, meshes of cores and narrow types."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from pallas_support import preferring
from support import close, f32, fails, random

import jaxsplice as js

compiled = js.pallas.pallas_call
ANYWHERE = pl.BlockSpec(memory_space=pl.ANY)
X = random(32, 128)


def test_double_buffering():
    def kernel(x, o, buffers, semaphores):
        i = pl.program_id(0)
        copy = lambda k: pltpu.make_async_copy(x.at[pl.ds(8 * k, 8)], buffers.at[k % 2], semaphores.at[k % 2])
        pl.when(i == 0)(lambda: copy(0).start())
        pl.when(i < 3)(lambda: copy(i + 1).start())
        copy(i).wait()
        o[...] = 2 * buffers[i % 2]

    scratch = [pltpu.VMEM((2, 8, 128), np.float32), pltpu.SemaphoreType.DMA((2,))]
    specs = {"in_specs": [ANYWHERE], "out_specs": pl.BlockSpec((8, 128), lambda i: (i, 0))}
    close(compiled(kernel, X, grid=(4,), scratch_shapes=scratch, **specs)(X), 2 * X)


def test_copies_whose_size_varies():
    def kernel(n, x, o):
        o[...] = jnp.zeros_like(o)
        pltpu.sync_copy(x.at[pl.ds(3, n[0])], o.at[pl.ds(0, n[0])])
        pltpu.sync_copy(o.at[pl.ds(0, n[0])], o.at[pl.ds(1, n[0])])

    call = lambda n: compiled(kernel, f32(16, 128))(np.int32([n]), X)
    close(call(5), np.concatenate([X[3:4], X[3:8], np.zeros((10, 128))]))
    assert not call(0).any()
    with fails("the index 16 is out of bounds"):
        call(16).block_until_ready()
    with fails("a slice's size, 17, does not fit"):
        call(17).block_until_ready()


def test_semaphores():
    def kernel(n, o, semaphore):
        pl.semaphore_signal(semaphore, 5)
        pl.semaphore_wait(semaphore, n[0])
        o[0] = pl.semaphore_read(semaphore)

    call = compiled(kernel, jax.ShapeDtypeStruct((1,), np.int32), scratch_shapes=[pltpu.SemaphoreType.REGULAR])
    assert call(np.int32([2])) == 3
    with fails("waited for before it has been signalled"):
        call(np.int32([6])).block_until_ready()


def test_bounded_slices():
    def kernel(x, o):
        o[...] = x[...] + pl.program_id(0)

    spec = pl.BlockSpec((pl.BoundedSlice(8), 128), lambda i: (pl.ds(i * (i + 1), 2 * i + 2), 0))
    call = lambda steps: compiled(kernel, X, grid=(steps,), in_specs=[spec], out_specs=spec)(X)
    close(call(4)[:20], X[:20] + np.repeat(range(4), [2, 4, 6, 8])[:, None])
    with fails(r"in step \(4\) of the grid, .* chose a slice of 10, where at most 8 fit"):
        call(5).block_until_ready()


def test_bitcasts_pack_rows():
    def kernel(x, words, halves, again):
        words[...] = x.bitcast(np.uint32)[1::2, :]
        halves[...] = pltpu.bitcast(x.bitcast(np.uint32)[...], np.uint16)
        again[...] = jnp.zeros_like(again)
        again.bitcast(np.uint32)[1:, :] = pltpu.bitcast(x[...], np.uint32)[1:]

    x = np.random.default_rng(0).integers(0, 2**16, (8, 128), np.uint16)
    words, halves, again = compiled(kernel, [jax.ShapeDtypeStruct((2, 128), np.uint32), x, x])(x)
    np.testing.assert_array_equal(words, x[2::4] + (x[3::4].astype(np.uint32) << 16))
    np.testing.assert_array_equal(halves, x)
    np.testing.assert_array_equal(again, x * (np.arange(8) >= 2)[:, None])


@pytest.mark.filterwarnings("ignore:.*(core_map|create_tensorcore_mesh).*deprecated")
def test_meshes_of_cores():
    mesh = getattr(pltpu, "create_tensorcore_mesh", lambda name, **size: pltpu.TensorCoreMesh(axis_name=name, **size))
    mesh = mesh("core", num_cores=2)

    def body(x, o, buffer):
        rows = pl.ds(16 * jax.lax.axis_index("core"), 16)
        pltpu.sync_copy(x.at[rows], buffer)
        buffer[...] *= 2
        pltpu.sync_copy(buffer, o.at[rows])

    def both(x):
        ref = jax.new_ref(
            pl.kernel(body, f32(32, 128), mesh=mesh, scratch_types=[pltpu.VMEM((16, 128), np.float32)])(x)
        )

        @pl.core_map(mesh)
        def _():
            ref[jax.lax.axis_index("core")] += 1

        return ref[...]

    expected = 2 * X + (np.arange(32) < 2)[:, None]
    with js.pallas.enable():
        close(jax.jit(both)(X), expected)
    close(js.fuse(both, strict=True)(X), expected)


FLOATS = (
    "float4_e2m1fn float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
)


@np.errstate(invalid="ignore")
def test_narrow_floats_convert_as_ml_dtypes_does():
    dtypes = [np.dtype(name) for name in FLOATS.split()]
    codes = [np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype) for dtype in dtypes]
    halves = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    wide = np.concatenate([halves, np.nextafter(halves, 0), np.nextafter(halves, np.inf)])
    wide = wide[(wide == 0) | (np.abs(wide) > 1e-30)]
    convert = lambda codes, wide: ([x.astype(np.float32) for x in codes], [wide.astype(dtype) for dtype in dtypes])
    for actual, expected in zip(
        *map(jax.tree.leaves, (js.fuse(convert, strict=True)(codes, wide), convert(codes, wide))), strict=True
    ):
        assert actual.dtype == expected.dtype
        np.testing.assert_array_equal(np.asarray(actual).astype(np.float32), expected.astype(np.float32))


def test_quantised_weights():
    def kernel(x, fours, eights, o, negated):
        o[...] = x[...] @ fours[...].astype(np.float32) + jnp.dot(
            eights[...], eights[...].T, preferred_element_type=np.float32
        )
        negated[...] = -fours[...] + jnp.asarray(1, jnp.int4)

    fours = np.random.default_rng(0).integers(-8, 8, (128, 32)).astype(ml_dtypes.int4)
    eights = X.astype(ml_dtypes.float8_e4m3fn)
    total, negated = compiled(kernel, [f32(32, 32), fours])(X, fours, eights)
    close(total, X @ fours.astype(np.float64) + eights.astype(np.float64) @ eights.astype(np.float64).T, 1e-4)
    np.testing.assert_array_equal(np.asarray(negated).astype(int), (1 - fours.astype(int) + 8) % 16 - 8)


@pytest.mark.parametrize("in_lanes", [False, True])
def test_an_index_error_gives_the_step_and_the_index(in_lanes):
    def kernel(places, x, o):
        o[...] = x[places[...]]

    places = np.zeros((3, 40, 4), np.int32)
    places[2, 21, 3] = -19
    spec = pl.BlockSpec((None, None, 4), lambda i, j: (i, j, 0))
    call = compiled(kernel, f32(3, 40, 4), grid=(3, 40), in_specs=[spec, pl.BlockSpec()], out_specs=spec)
    message = r"in step \(2, 21\) of the grid, the index -19 is out of bounds for a ref of shape \(8,\)"
    with preferring(lambda choice: bool(choice.lanes) == in_lanes), fails(message):
        call(places, random(8)).block_until_ready()

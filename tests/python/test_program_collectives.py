"""Buffer programs on several devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import f32, mesh, run_in_two_processes, sharded

import jaxsplice as js
from jaxsplice import thunks

X = np.random.default_rng(0).integers(1, 9, (4, 8)).astype(np.float32)
PAIRS = [[0, 2], [1, 3]]


def on_devices(body, size, scratch=(), check_vma=True):
    def local(x):
        out = jax.new_ref(jnp.full(size, -1.0))
        thunks.jit(body, scratch_shapes=scratch)(x[0], out)
        return out[...][None]

    return jax.jit(jax.shard_map(local, mesh=mesh(4), in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=check_vma))


@pytest.mark.parametrize("groups", [None, PAIRS])
@pytest.mark.parametrize("reduction", ["sum", "prod", "min", "max"])
def test_reductions(reduction, groups):
    members, options = groups or [[0, 1, 2, 3]], {"reduction": reduction, "axis_index_groups": groups}
    part = 8 // len(members[0])

    def body(x, out):
        thunks.all_reduce(x, out.at[:8], "x", **options)
        thunks.reduce_scatter(x, out.at[8:], "x", **options)

    result = np.asarray(on_devices(body, 8 + part)(X))
    for group in members:
        total = getattr(np, reduction)(X[group], axis=0)
        np.testing.assert_array_equal(result[group], [[*total, *piece] for piece in total.reshape(-1, part)])


@pytest.mark.parametrize("groups", [None, PAIRS])
def test_moves(groups):
    members = groups or [[0, 1, 2, 3]]
    n, options = len(members[0]), {"axis_name": "x", "axis_index_groups": groups}

    def body(x, out):
        rows = out.reshape(-1, 8)
        parts = [[side.reshape(n, -1).at[k] for k in range(n)] for side in (x, rows.at[1])]

        def group():
            thunks.all_to_all(x, rows.at[0], **options)
            thunks.all_to_all(*parts, has_split_dimension=False, **options)
            thunks.collective_permute(x, rows.at[2], source_target_pairs=[(0, 1)], **options)

        thunks.collective_group(group)
        thunks.all_gather(x, rows.at[3:], **options)

    result = np.asarray(on_devices(body, 8 * (3 + n), check_vma=False)(X)).reshape(4, -1, 8)
    for group in members:
        exchanged = X[group].reshape(n, n, -1).swapaxes(0, 1).reshape(n, 8)
        for k, device in enumerate(group):
            np.testing.assert_array_equal(result[device], [*[exchanged[k]] * 2, X[group[0]] * (k == 1), *X[group]])


def test_cuts_are_described():
    def body(x, out, tmp):
        thunks.call_jax(lambda x, tmp: tmp.set(x[...] * jax.lax.axis_index("x")), x, tmp)
        thunks.copy(tmp, out)
        thunks.async_done(thunks.async_start(lambda: thunks.all_reduce(out, tmp, "x")))
        thunks.copy(tmp, out)

    function = on_devices(body, 8, f32(8))
    np.testing.assert_array_equal(function(X), [np.arange(4) @ X] * 4)
    text = js.describe(function, X)
    assert text.count("cut in") == 2 and "all_reduce is a collective" in text and "axis_index" in text


@pytest.mark.parametrize(
    "match, body",
    [
        ("mismatch", lambda x, out: thunks.all_gather(x, out, "x")),
        ("unique", lambda x, out: thunks.collective_permute(x, out, "x", [(0, 1), (2, 1)])),
        ("equal groups", lambda x, out: thunks.all_reduce(x, out, "x", axis_index_groups=[[0], [1, 2, 3]])),
        ("only contain collective", lambda x, out: thunks.collective_group(lambda: thunks.copy(x, out))),
    ],
)
def test_refusals(match, body):
    with pytest.raises(ValueError, match=match):
        on_devices(body, 8)(X)


def test_sharded_arrays_outside_shard_map():
    seen, ref = [], jax.new_ref(sharded(X, mesh(4), "x"))
    thunks.jit(lambda x: (thunks.copy(x.at[0], x.at[3]), thunks.callback(seen.append, x)))(ref)
    np.testing.assert_array_equal(ref[...], X[[0, 1, 2, 0]])
    assert len(seen) == 1


def test_two_processes():
    code = """
        @js.thunks.jit(scratch_shapes=jax.ShapeDtypeStruct((1,), "f4"))
        def program(x, tmp):
            js.thunks.collective_permute(x, tmp, "x", [(k, (k + 1) % 4) for k in range(4)])
            js.thunks.call_jax(lambda x, tmp: x.set(x[...] * tmp[...]), x, tmp)
            js.thunks.all_reduce(x, x, "x")
        def local(x):
            program(ref := jax.new_ref(x))
            return ref[...]
        grid = jax.sharding.Mesh(np.array(jax.devices()), "x")
        data = np.float32([1, 2, 3, 4])
        x = jax.make_array_from_callback((4,), jax.NamedSharding(grid, jax.P("x")), data.__getitem__)
        y = jax.jit(jax.shard_map(local, mesh=grid, in_specs=jax.P("x"), out_specs=jax.P("x")))(x)
        print("result", [shard.data.item() for shard in y.addressable_shards])
    """
    assert run_in_two_processes(code) == [["result [24.0, 24.0]"]] * 2

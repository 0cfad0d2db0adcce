"""Kernels under vmap, donation, sharding, differentiation and the profiler."""

import functools
import gzip
import inspect
import json
import pydoc
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, close, f32, fails, mesh, random, run_in_two_processes, sharded

import jaxsplice as js

COLLECTIVE = re.compile(r" (all-gather|all-reduce|all-to-all|collective-permute)\(")


def compiled_text(function, *args):
    return jax.jit(function).lower(*args).compile().as_text()


def test_nested_vmap_over_any_axes_is_one_call(lib):
    rng = np.random.default_rng(1)
    for _ in range(15):
        shapes, ours, theirs = [[2, 3], [3]], lib.matvec, jnp.matmul
        for size in (4, 1, 5)[: rng.integers(1, 4)]:
            mapped = [(True, True), (True, False), (False, True)][rng.integers(3)]
            axes = tuple(
                int(rng.integers(len(shape) + 1)) if on else None for shape, on in zip(shapes, mapped, strict=True)
            )
            for shape, axis in zip(shapes, axes, strict=True):
                if axis is not None:
                    shape.insert(axis, size)
            ours, theirs = (jax.vmap(f, axes, -1) for f in (ours, theirs))
        a, x = random(*shapes[0]), random(*shapes[1])
        close(jax.jit(ours)(a, x), theirs(a, x))
        text = jax.jit(ours).lower(a, x).as_text()
        assert (text.count("custom_call"), text.count("while")) == (1, 0)


def test_vmap_of_an_operand_with_fewer_batch_axes(lib):
    a, x = random(5, 2, 3), random(4, 3)
    close(jax.vmap(lib.matvec, (None, 0))(a, x), np.einsum("bij,vj->vbi", a, x))


def test_broadcast_operand_is_not_materialised(lib):
    function = jax.jit(jax.vmap(jax.vmap(lib.matvec, (None, 0)), (0, None)))
    assert function.lower(f32(10, 100, 100), f32(1000, 100)).compile().memory_analysis().temp_size_in_bytes < 4096


def test_in_place_kernel(lib):
    x, y = jnp.asarray(random(2, 1000)), jnp.ones((2, 1000))
    updated, total = lib.accumulate(x, y)
    close(updated, 1 + x[:, ::-1])
    close(total, updated.sum(-1), 1e-3)
    assert (y == 1).all()
    address = y.unsafe_buffer_pointer()
    assert jax.jit(lib.accumulate, donate_argnums=1)(x, y)[0].unsafe_buffer_pointer() == address
    close(jax.vmap(lib.accumulate, (0, None))(x, jnp.ones(1000))[0], updated)


@pytest.mark.parametrize("donate", [(), (0,)])
def test_in_place_kernel_given_one_array_twice(lib, donate):
    for prepare in (lambda x: x, lambda x: x * 2):
        function = jax.jit(lambda x: lib.accumulate(*[prepare(x)] * 2)[0], donate_argnums=donate)  # noqa: B023
        close(function(jnp.asarray(random(9))), prepare(random(9) + random(9)[::-1]))


CASES = {
    "both sharded": [((8, 2, 3), ("x",)), ((8, 3), ("x",))],
    "one shared": [((2, 3), ()), ((8, 3), (("x", "y"),))],
    "outer product": [((4, 1, 2, 3), ("x",)), ((6, 3), ("y",))],
    "second axis": [((3, 1, 2, 3), ()), ((3, 12, 3), (None, "y"))],
}


@pytest.mark.parametrize("explicit", [False, True], ids=["automatic", "explicit"])
@pytest.mark.parametrize("case", CASES)
def test_batch_axes_are_computed_where_they_are(lib, case, explicit):
    grid = mesh(2, 2, explicit=explicit)
    a, x = (sharded(random(*shape), grid, *spec) for shape, spec in CASES[case])
    expected = np.einsum("...ij,...j->...i", np.asarray(a), np.asarray(x))
    assert not COLLECTIVE.search(compiled_text(lib.matvec, a, x))
    for result in (jax.jit(lib.matvec)(a, x), lib.matvec(a, x)):
        close(result, expected)
        assert not result.is_fully_replicated


@pytest.mark.parametrize("explicit", [False, True], ids=["automatic", "explicit"])
def test_elementwise_kernels_are_computed_where_they_are(lib, explicit):
    grid = mesh(2, 2, explicit=explicit)
    for a, b in [
        (sharded(random(8), grid, ("x", "y")), np.float32(3)),
        (sharded(random(4, 6), grid, "x", "y"), sharded(random(6), grid, "y")),
        (sharded(random(4, 1), grid, "x"), sharded(random(3), grid)),
    ]:
        assert not COLLECTIVE.search(compiled_text(lib.hypot2, a, b))
        close(lib.hypot2(a, b), np.square(a) + np.square(b))
    weigh = js.host_op(lambda w, x: w * x[..., None], "(n),()->(n)")
    x = sharded(random(8), grid, "x")
    assert not COLLECTIVE.search(compiled_text(weigh, random(3), x))
    close(weigh(random(3), x), np.outer(x, random(3)))


@pytest.mark.parametrize("explicit", [False, True], ids=["automatic", "explicit"])
def test_sharded_vmap_in_place_and_several_results(lib, explicit):
    grid = mesh(4, explicit=explicit)
    x = sharded(random(5, 8), grid, None, "x")
    function = jax.vmap(lambda x: lib.top(lib.accumulate(x, jnp.ones(5))[0], k=2), 1)
    with jax.set_mesh(grid):
        assert not COLLECTIVE.search(compiled_text(function, x))
        close(jax.jit(function)(x)[0], 1 - np.sort(-random(5, 8).T)[:, :2])


def test_core_axis_that_is_sharded(lib):
    x = random(4, 8)
    close(lib.center(sharded(x, mesh(2, 2), "x", "y"), scale=1), x - x.mean(-1, keepdims=True))
    explicit = mesh(2, 2, explicit=True)
    with pytest.raises(ValueError, match="sharded on axis 1.*reshard"):
        lib.center(sharded(x, explicit, "x", "y"), scale=1)
    with pytest.raises(ValueError, match="sharded differently"):
        lib.hypot2(sharded(x, explicit, "x"), sharded(x, explicit, "y"))


@pytest.mark.parametrize("how", ["automatic", "explicit", "shard_map", "partly manual"])
def test_sharded_gradients(lib, how):
    matvec = js.with_derivatives(
        lib.matvec, vjp=lambda p, ct: (ct[..., None] * p[1][..., None, :], lib.matvec(p[0].mT, ct))
    )
    grid = mesh(2, 2, explicit=how == "explicit")
    function = matvec
    if how in ("shard_map", "partly manual"):
        axes = ("x", "y") if how == "shard_map" else ("x",)
        function = jax.shard_map(
            matvec, mesh=grid, in_specs=(jax.P(), jax.P(axes)), out_specs=jax.P(axes), axis_names=set(axes)
        )
    gradient = lambda f: jax.grad(lambda a, x: (f(a, x) ** 2).sum(), (0, 1))
    a, x = random(2, 3), random(8, 3)
    expected = gradient(lambda a, x: x @ a.T)(a, x)
    with jax.set_mesh(grid):
        args = sharded(a, grid), sharded(x, grid, ("x", "y"))
        assert set(COLLECTIVE.findall(compiled_text(gradient(function), *args))) == {"all-reduce"}
        for actual, wanted in zip(jax.jit(gradient(function))(*args), expected, strict=True):
            close(actual, wanted, 1e-4)


def test_gradient_of_a_broadcast_operand_outside_a_mesh_context():
    grid = mesh(4, explicit=True)
    multiply = js.with_derivatives(jnp.multiply, vjp=lambda p, ct: (ct * p[1], ct * p[0]))
    a, b = sharded(random(8, 4), grid, None, "x"), sharded(random(4), grid)
    close(jax.jit(jax.grad(lambda a, b: multiply(a, b).sum(), 1))(a, b), random(8, 4).sum(0))


def test_failure_on_one_device_is_also_printed(lib, capfd):
    with fails("negative"):
        lib.checked_sqrt(sharded(np.float32([1, 1, 1, -3]), mesh(4), "x")).block_until_ready()
    assert "jaxsplice: kernel 'checked_sqrt' failed" in capfd.readouterr().err


def test_two_processes(lib):
    code = """
        lib = js.cpp.load(sys.argv[3])
        center = js.linear(lambda x: lib.center(x, scale=1), lambda ct: lib.center(ct, scale=1))
        grid = jax.sharding.Mesh(np.array(jax.devices()), "x")
        data = np.arange(24, dtype="f4").reshape(8, 3) ** 2
        x = jax.make_array_from_callback(data.shape, jax.NamedSharding(grid, jax.P("x")), data.__getitem__)
        step = jax.jit(jax.value_and_grad(lambda x: (center(x) ** 2).sum() / 2))
        assert " all-gather(" not in step.lower(x).compile().as_text()
        loss, gradient = step(x)
        expected = data - data.mean(-1, keepdims=True)
        np.testing.assert_allclose(loss, (expected**2).sum() / 2, rtol=1e-5)
        for shard in gradient.addressable_shards:
            np.testing.assert_allclose(shard.data, expected[shard.index], atol=1e-3)
        calls = []
        total = jax.jit(lambda x: js.io_callback(lambda x: calls.append(1) or x.sum(), x[0, 0], x))(x)
        jax.effects_barrier()
        print("result", len(gradient.addressable_shards), total == data.sum(), len(calls))
    """
    assert run_in_two_processes(code, ROOT / "tests/python/kernels.cpp") == [["result 2 True 1"], ["result 2 True 0"]]


def test_help_and_signature(lib):
    assert str(inspect.signature(lib.center)) == "(x0, /, *, scale, out_dtypes=None)"
    text = pydoc.render_doc(lib.center)
    for phrase in ["Subtracts the mean.", "(n)->(n); scale", "(float64) -> (float64); scale: float64"]:
        assert phrase in text
    assert "Subtracts" in js.linear(lib.center, functools.partial(lib.center)).__doc__


def test_name_appears_in_the_profiler(lib, tmp_path):
    def function(x):
        return jax.lax.fori_loop(0, 3, lambda _, x: lib.center(x, scale=2), lib.hypot2(x, x))

    compiled = jax.jit(function).lower(f32(4)).compile()
    with jax.profiler.trace(tmp_path):
        compiled(random(4)).block_until_ready()
    (trace,) = tmp_path.rglob("*.trace.json.gz")
    names = {
        event.get("name", "").split(".")[0] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    }
    assert {"center", "hypot2"} <= names

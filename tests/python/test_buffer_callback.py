import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.buffer_callback import ExecutionStage
from support import close, f32, fails, random, run_python

import jaxsplice as js


def double(ctx, out, x):
    np.multiply(np.asarray(x), 2, out=np.asarray(out))


def test_memory_is_xlas_own():
    addresses = []

    def fn(ctx, out, x):
        assert (ctx.stage.name, x.writeable, out.writeable, x.shape) == ("EXECUTE", False, True, (1000,))
        addresses.extend([np.asarray(x).ctypes.data, np.from_dlpack(out).ctypes.data])
        out[...] = jnp.from_dlpack(x) + 1

    x = jnp.arange(1000.0)
    y = jax.jit(js.buffer_callback(fn, x))(x).block_until_ready()
    assert addresses == [x.unsafe_buffer_pointer(), y.unsafe_buffer_pointer()]
    close(y, x + 1)


def test_pytrees_and_empty_arrays():
    def fn(ctx, out, pair, *, empty):
        out["sum"][...] = pair[0] + pair[1]
        out["size"][0][...] = empty.size

    result = js.buffer_callback(fn, {"sum": f32(3), "size": [f32()]})((random(3), 1.0), empty=np.ones((0, 2), "f4"))
    close(result["sum"], random(3) + 1)
    assert result["size"] == [0]


def test_alias_updates_a_donated_array_in_place():
    def fn(ctx, out, step, x):
        out[0][...] = step
        out[1][0] += step

    update = js.buffer_callback(fn, (f32(), f32(1000)), input_output_aliases={1: 1})
    x = jnp.ones(1000)
    assert (update(2.0, x)[1][:2].tolist(), x[0]) == ([3, 1], 1)
    address = x.unsafe_buffer_pointer()
    step, y = jax.jit(update, donate_argnums=1)(2.0, x)
    assert (step, y[0], y.unsafe_buffer_pointer()) == (2, 3, address)


@pytest.mark.parametrize("method", ["sequential", "expand_dims", "broadcast_all"])
def test_vmap(method):
    def fn(ctx, out, a, b):
        out += a

    add = js.buffer_callback(fn, f32(2), vmap_method=method, input_output_aliases={1: 0})
    close(jax.vmap(add, (0, None))(random(3, 2), random(2)), random(3, 2) + random(2))


@pytest.mark.parametrize("effect", [False, True])
def test_unused_call_runs_only_with_an_effect(effect):
    calls = []
    function = js.buffer_callback(lambda ctx, out, x: calls.append(out), None, has_side_effect=effect)
    jax.jit(function)(1.0)
    jax.effects_barrier()
    assert calls == [None] * effect


@pytest.mark.parametrize("keep", [lambda x: x, np.asarray, lambda x: (np.asarray(x)[::2],), np.from_dlpack])
def test_kept_view_is_reported(keep):
    kept = []

    def fn(ctx, out, x):
        double(ctx, out, x)
        kept.append(keep(x))

    with fails("kept a view of its operand 0"):
        jax.jit(lambda x: js.buffer_callback(fn, x)(x + 1))(np.ones(1 << 24, "f4")).block_until_ready()
    if keep is not np.from_dlpack:
        assert np.min(kept[0]) == np.max(kept[0]) == 2  # a copy now; XLA's memory is gone


def test_a_view_in_a_frozen_list_is_copied_too():
    code = """
        import gc
        kept = []
        gc.freeze()
        fn = lambda ctx, out, x: kept.append(np.asarray(x)[::2])
        try:
            jax.jit(lambda x: js.buffer_callback(fn, x)(x + 1))(np.ones(1 << 24, "f4")).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            gc.collect()
            print("kept a view" in str(error), kept[0].min(), kept[0].max())
    """
    assert run_python(code) == "True 2.0 2.0\n"


def test_garbage_is_not_a_kept_view():
    def fn(ctx, out, x):
        cycle = [np.asarray(x)]
        cycle.append(cycle)
        double(ctx, out, x)

    assert js.buffer_callback(fn, f32())(2.0) == 4


def test_traceback_is_safe_to_inspect():
    def fn(ctx, out, x):
        view = np.asarray(x)[1:]
        view[0] = 0

    with fails("read-only"):
        jax.jit(lambda x: js.buffer_callback(fn, x)(x + 1))(np.ones(1 << 24, "f4")).block_until_ready()
    assert js.last_error().__traceback__.tb_frame.f_locals["view"].max() == 2


def test_mistakes():
    with fails("must write its results into `out`"):
        js.buffer_callback(lambda ctx, out: 1, f32())().block_until_ready()
    for aliases, message in [({2: 0}, "there are 2 operands"), ({0: 1}, r"float32\(\) and"), ({0: 0, 1: 0}, "another")]:
        with pytest.raises(ValueError, match=message):
            js.buffer_callback(double, (f32(), f32(2)), input_output_aliases=aliases)(1.0, 2.0)


def test_the_stage_is_jaxs_own():
    stages = []
    js.buffer_callback(lambda ctx, _: stages.append(ctx.stage), (), has_side_effect=True)()
    jax.effects_barrier()
    assert stages == [ExecutionStage.EXECUTE]

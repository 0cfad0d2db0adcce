"""Every front end, through the plugin's registration, instantiation, partitioning and conversion to graphs."""

import functools
import re
import runpy
from pathlib import Path

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import jaxsplice as js
from jaxsplice import thunks

PTX = runpy.run_path(Path(__file__).parents[1] / "gpu/test_gpu_programs.py")["PTX"]
SHAPE = (8, 12)
CHANNEL = js.Channel("plugin")


def program(body):
    def function(lib, x):
        thunks.jit(lambda ref: body(lib, ref))(ref := jax.new_ref(x))
        return ref[...]

    return function


def overlapped(lib, x):
    region = thunks.async_start(lambda: thunks.memset(x.at[0], np.float32(2)))
    thunks.kernel(lib.axpy, x.at[1], x.at[1], 1, x.at[2])
    thunks.async_done(region)
    thunks.copy(x.at[0], x.at[3])


def looped(lib, x):
    thunks.while_loop(x.bitcast(bool).at[0, 0], lambda: None, lambda: thunks.memzero(x))


def printed(lib, x):
    js.debug_print("{}", x.sum())
    return x


def streamed(lib, x):
    js.send(CHANNEL, x)
    return js.recv(CHANNEL, x)


def smoothed(x):
    return jax.lax.scan(lambda level, column: (level / 2 + column,) * 2, x[:, 0], x.T)[1].T


def in_pallas(function):
    return lambda x: js.pallas.pallas_call(lambda ref, out: out.set(function(ref)), x)(x)


on_a_gpu = functools.partial(js.fuse, platforms=("cpu", "cuda"))
GENERATED = {
    "fused": on_a_gpu(smoothed),
    "its gradient": jax.grad(lambda x: jnp.sin(on_a_gpu(smoothed)(x)).sum()),
    "its vmap": lambda x: jax.vmap(on_a_gpu(smoothed))(x.reshape(2, 4, 12)),
    "Pallas": in_pallas(lambda ref: jax.nn.softmax(ref[...] * np.arange(12, dtype=np.float32))),
    "Pallas with a check": in_pallas(lambda ref: ref[...] + ref[ref[0, 0].astype(np.int32)]),
}
# Those that XLA may capture in a graph.
ON_THE_STREAM = {
    "kernel": lambda lib, x: lib.axpy(x, x[0], 2.0),
    "launcher": lambda lib, x: lib.reverse(x),
    "gradient": lambda lib, x: jax.grad(lambda x: lib.log_sum_exp(x, scale=2).sum())(x),
    "struct": lambda lib, x: jax.grad(lambda d: lib.measure(jax.random.key(0), x, d).sum())({"gain": x, "spread": x}),
    "fused": lambda lib, x: js.fuse(lambda x: lib.axpy(jnp.sin(x), x, x), strict=True)(x),
    "async region": program(overlapped),
    "ptx": program(lambda lib, x: thunks.ptx_kernel(x, written=[True], kernel_name="geometry", ptx=PTX)),
}
WITH_THE_HOST = {
    "pure_callback": lambda lib, x: js.pure_callback(np.sin, x, x),
    "io_callback": lambda lib, x: js.io_callback(np.sin, x, x, ordered=True),
    "buffer_callback": lambda lib, x: js.buffer_callback(lambda ctx, out, x: None, x)(x),
    "host_op": lambda lib, x: js.host_op(np.sin, "()->()")(x),
    "debug_print": printed,
    "channel": streamed,
    "loop": program(looped),
}


def spec(gpus):
    mesh = jax.sharding.Mesh(np.array(gpus), "x")
    return jax.ShapeDtypeStruct(SHAPE, np.float32, sharding=jax.NamedSharding(mesh, jax.P("x")))


def compiled_calls(function, gpus, graphs, folder):
    """The compiled program's text, and for each custom call, whether it is in a graph."""
    options = {"xla_gpu_graph_min_graph_size": 1} if graphs else {"xla_gpu_enable_command_buffer": ""}
    compiled = jax.jit(function).lower(spec(gpus)).compile({"xla_dump_to": str(folder), **options})
    # The second is written only if a pass changed the first.
    listing = [*folder.glob("*thunk_sequence.txt"), *folder.glob("*thunk_sequence_after_thunk_passes.txt")][-1]
    calls, depth = [], None  # of the graph that the line is in
    for indent, kind in re.findall(r"^( *)\d+: (k\w+)", listing.read_text(), re.MULTILINE):
        if depth is None or len(indent) <= depth:
            depth = len(indent) if kind == "kCommandBuffer" else None
        if kind == "kCustomCall":
            calls.append(depth is not None)
    return compiled.as_text(), calls


@pytest.mark.parametrize("graphs", [True, False], ids=["graphs", "no graphs"])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", [*ON_THE_STREAM, *WITH_THE_HOST])
def test_it_compiles_and_is_captured_if_it_may_be(name, count, graphs, lib, gpus, tmp_path):
    function = (ON_THE_STREAM | WITH_THE_HOST)[name]
    text, captured = compiled_calls(lambda x: function(lib, x), gpus[:count], graphs, tmp_path)
    assert set(captured) == {graphs and name in ON_THE_STREAM}
    if name in ("kernel", "launcher", "host_op") and count == 2:  # each device has its half of the batch
        assert re.search(r"= f32\[4,12[^\n]*custom-call", text)


def test_the_plugin_checks_a_module_while_compiling(gpus):
    js.describe(lambda x: js.pure_callback(np.sin, x, x), np.ones(1, "f"), platform="cuda")  # this registers it
    damaged = lambda x: jax.ffi.ffi_call("jaxsplice.module", x)(x, module=b"JXSPLICE")
    with pytest.raises(jax.errors.JaxRuntimeError, match="the module is damaged"):
        jax.jit(damaged).lower(spec(gpus[:1])).compile()


def test_an_export(lib, gpus, tmp_path):
    js.export.save(tmp_path / "f", lib.reverse, jax.ShapeDtypeStruct(SHAPE, np.float32), platforms=["cpu", "cuda"])
    assert compiled_calls(js.export.load(tmp_path / "f", trust=True), gpus[:1], True, tmp_path)[1] == [True]


def test_fuse_is_plain_jax_by_default(gpus):
    smooth = js.fuse(lambda x: jax.lax.scan(lambda level, row: (level / 2 + row, None), x[0], x)[0], strict=True)
    assert (
        "jaxsplice.module"
        not in jax.jit(jax.grad(lambda x: jnp.sin(smooth(x)).sum())).lower(spec(gpus)).compile().as_text()
    )


def test_what_runs_only_on_the_cpu_names_the_remedy(gpus):
    source = "#include <jaxsplice/autodiff.h>\ntemplate <class T> T f(T x) { return x * x; }\n"
    square = js.cpp.load_inline(source + 'JAXSPLICE_DIFFERENTIABLE(f, "()->()", f);').f
    for function, remedy in [
        (js.native_op(np.sin), "host_op"),
        (js.fuse(js.native_op(np.sin)), "host_op"),
        (square, "JAXSPLICE_HOST_DEVICE"),
        (jax.grad(lambda x: square(x).sum()), "JAXSPLICE_HOST_DEVICE"),
    ]:
        with pytest.raises(js.UnsupportedError, match=f"runs only on the CPU.*{remedy}"):
            jax.jit(function).lower(spec(gpus[:1]))


def test_which_pallas_calls_go_to_jax(gpus):
    from jax.experimental.pallas import mosaic_gpu

    def compiled(pallas_call, **options):
        call = pallas_call(lambda x, out: out.set(2 * x[...]), jax.ShapeDtypeStruct((128,), np.float32), **options)
        x = jax.ShapeDtypeStruct((128,), np.float32, sharding=jax.sharding.SingleDeviceSharding(gpus[0]))
        device = jax.sharding.AbstractDevice(gpus[0].device_kind, None, "gpu")
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
            return jax.jit(call).lower(x).compile().as_text()

    assert "jaxsplice.module" in compiled(js.pallas.pallas_call)
    assert "mosaic_gpu" in compiled(js.pallas.pallas_call, compiler_params=mosaic_gpu.CompilerParams())
    fused = lambda *args, **options: on_a_gpu(pl.pallas_call(*args, **options))
    assert "mosaic_gpu" in compiled(fused, compiler_params=mosaic_gpu.CompilerParams())
    with js.pallas.enable():
        assert "mosaic_gpu" in compiled(pl.pallas_call)


def test_generated_code_on_two_gpus_needs_a_shard_map(gpus):
    mapped = jax.shard_map(
        on_a_gpu(smoothed, strict=True), mesh=spec(gpus).sharding.mesh, in_specs=jax.P("x"), out_specs=jax.P("x")
    )
    text = jax.jit(mapped).lower(spec(gpus)).compile().as_text()
    assert re.search(r"= f32\[4,12[^\n]*custom-call", text) and "all-gather" not in text
    assert "jaxsplice.module" not in jax.jit(on_a_gpu(smoothed)).lower(spec(gpus)).compile().as_text()
    with pytest.raises(js.UnsupportedError, match="Call it in a shard_map"):
        jax.jit(on_a_gpu(smoothed, strict=True)).lower(spec(gpus))


@pytest.mark.parametrize("name", GENERATED)
def test_generated_code_compiles_and_is_captured_if_it_cannot_fail(name, gpus, tmp_path):
    _, captured = compiled_calls(GENERATED[name], gpus[:1], True, tmp_path)
    assert set(captured) == {name != "Pallas with a check"}


def test_a_function_with_equinoxs_checks_compiles_with_its_second_attempt(gpus):
    step = lambda _, x: equinox.error_if(x / 2, x[0] < 0, "negative")
    function = jax.vmap(on_a_gpu(lambda x: jax.lax.fori_loop(0, 50, step, x)))
    text = jax.jit(function).lower(spec(gpus[:1])).compile().as_text()
    assert text.count('"jaxsplice.module.graph"') == 1 and "conditional(" in text


def test_twenty_calls_do_not_hold_twenty_images(lib, gpus):
    def twenty(x):
        for _ in range(20):
            x = lib.axpy(x, x, x)
        return x

    text = js.describe(twenty, np.ones(3, "f"), platform="cuda")
    assert "for a GPU: machine code for sm_90, PTX for compute_90" in text
    image_bytes = int(re.search(r"image0: \S+, (\d+) bytes", text)[1])
    assert len(jax.jit(twenty).lower(spec(gpus[:1])).as_text()) < image_bytes

"""Exports that run in another process."""

import dataclasses
import errno
import gzip
import os
import sys
import textwrap
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from support import PRELUDE, ROOT, close, f32, fails, mesh, offset_kernel, random, run, run_python, sharded

import jaxsplice as js
from jaxsplice._export import container

X = np.arange(6, dtype=np.float32).reshape(2, 3)
NO_TOOLS = {"PATH": "", "JAXSPLICE_CACHE_DIR": "/proc/none"}
FRONT_ENDS = """
    lib = js.cpp.load(sys.argv[2])
    @js.thunks.jit
    def program(x):
        js.thunks.call_jax(lambda x: x.set(x[...] * 10), x)
        js.thunks.callback(lambda x: x.__iadd__(5), x)
    def function(x):
        x = js.pallas.pallas_call(lambda x, o: o.set(x[...] ** 2), jax.ShapeDtypeStruct(x.shape, x.dtype))(lib.f(x))
        program(ref := jax.new_ref(x))
        return {"y": js.pure_callback(js.register_callback("negative", np.negative), x, ref[...])}
    x = np.arange(6, dtype="f4").reshape(2, 3)
"""
EXPECTED = f"{(-((X + 1) ** 2 * 10 + 5)).tolist()}\n"
LOAD = """
    js.register_callback("negative", np.negative)
    print(js.export.load(sys.argv[1], trust=True)(np.arange(6, dtype="f4").reshape(2, 3))["y"].tolist())
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """An export of every front end, whose source has since been changed."""
    folder = tmp_path_factory.mktemp("export")
    (folder / "f.cpp").write_text(offset_kernel(1))
    code = FRONT_ENDS + "    js.export.save(sys.argv[1], function, x, pickle_callbacks=True)"
    run_python(code, folder / "model", folder / "f.cpp")
    (folder / "f.cpp").write_text(offset_kernel(2))
    return folder / "model"


def test_runs_with_no_source_cache_or_compiler(saved):
    assert run_python(LOAD, saved, env=NO_TOOLS) == EXPECTED


@pytest.mark.cross
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="it emulates an older x86-64 CPU")
def test_runs_on_an_older_cpu(saved):
    cpu = "SandyBridge" if jax.__version_info__ < (0, 11) else "Haswell"  # later ones need AVX2 themselves
    code = PRELUDE + "assert 'avx512f' not in js._native.cpu_features()" + textwrap.dedent(LOAD)
    assert run("qemu-x86_64", "-cpu", cpu, sys.executable, "-c", code, saved) == EXPECTED


def test_nothing_runs_without_trust(saved, tmp_path):
    contents = container.read(saved.read_bytes(), "")
    bomb = f"cos\nmkdir\n(V{tmp_path}/unpickled\ntR.".encode()
    container.write(tmp_path / "model", dataclasses.replace(contents, pickles=[bomb]))
    code = """
        try:
            js.export.load(sys.argv[1])
        except js.LoadError as error:
            print(error, "memfd:jaxsplice" in open("/proc/self/maps").read())
    """
    assert run_python(code, tmp_path / "model").endswith("pass trust=True False\n")
    text = run(sys.executable, "-m", "jaxsplice", "inspect", tmp_path / "model")
    assert all(part in text for part in ("needs trust=True: yes", "named: negative", "kernel f(", "baseline"))
    assert not (tmp_path / "unpickled").exists()
    js.export.load(tmp_path / "model", trust=True)
    assert (tmp_path / "unpickled").exists()


def test_files_that_cannot_be_used(saved, tmp_path):
    data, path = saved.read_bytes(), tmp_path / "model"
    contents = container.read(data, "")

    def refused(match):
        with pytest.raises(js.LoadError, match=match):
            js.export.load(path, trust=True)

    refused("cannot read")
    for place in [0, 9, 20, 45, 60, len(data) // 2, len(data) - 1]:
        for damaged in (data[:place], data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]):
            path.write_bytes(damaged)
            refused("damaged|newer export format")
    path.write_bytes(data[:8] + b"\2" + data[9:])
    refused("version 2, but this jaxsplice reads up to version 1")
    foreign = [[dataclasses.replace(image, triple="riscv64-linux-gnu") for image in item] for item in contents.images]
    for match, changes in [
        ("another architecture, riscv64", {"images": foreign}),
        ("pickled by Python 3.9.1", {"made_with": {**contents.made_with, "python": "3.9.1"}}),
        ("cannot read .* saved with JAX", {"program": b"nonsense"}),
    ]:
        container.write(path, dataclasses.replace(contents, **changes))
        refused(match)


def test_saving_is_atomic(tmp_path, monkeypatch):
    js.export.save(path := tmp_path / "model", jnp.negative, X)

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left on device: .*model"):
        js.export.save(path, jnp.square, X)
    close(js.export.load(path)(X), -X)
    assert os.listdir(tmp_path) == ["model"]


def test_callbacks_need_a_name_or_a_pickle(tmp_path):
    path, lock = tmp_path / "model", threading.Lock()
    with pytest.raises(js.UnsupportedError, match="register_callback.*pickle_callbacks=True"):
        js.export.save(path, lambda x: js.pure_callback(lambda x: x, x, x), X)
    with pytest.raises(js.UnsupportedError, match="cannot pickle"):
        js.export.save(path, lambda x: js.pure_callback(lambda x: lock and x, x, x), X, pickle_callbacks=True)
    js.export.save(path, lambda x: js.pure_callback(js.register_callback("exported", np.sin), x, x), X)
    code = "try: js.export.load(sys.argv[1])(np.ones((2, 3), 'f4'))\nexcept js.LoadError as error: print(error)"
    assert "register_callback('exported', fn)" in run_python(code, path)


def test_symbolic_batch_and_gradients(lib, tmp_path):
    center = js.linear(lambda x: lib.center(x, scale=1), lambda ct: lib.center(ct, scale=1))
    sine = js.with_derivatives(js.host_op(np.sin, "()->()"), jvp=lambda x, t: jnp.cos(x[0]) * t[0])
    function = lambda x: (sine(center(x)) ** 2).sum()
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), np.float32)
    js.export.save(tmp_path / "model", function, spec, pickle_callbacks=True, vjp_order=2)
    loaded, reference = (
        js.export.load(tmp_path / "model", trust=True),
        lambda x: (jnp.sin(x - x.mean(-1, keepdims=True)) ** 2).sum(),
    )
    twice = lambda f: jax.grad(lambda x: (jax.grad(f)(x) ** 2).sum())
    for x in (random(1, 3), random(50, 3)):
        for transform in (jax.jit, jax.grad, twice):
            close(transform(loaded)(x), transform(reference)(x), 1e-4)


@pytest.mark.parametrize("how", ["vmap", "rows", "ragged", "program"])
def test_symbolic_batch_of_pallas_calls_and_programs(how, tmp_path):
    def kernel(x_ref, w_ref, o_ref):
        o_ref[...] = x_ref[...] * w_ref[...] + 1

    def blocked(x, rows):
        block = pl.BlockSpec((rows, 3), lambda i: (i, 0))
        options = {"grid": (-(-x.shape[0] // rows),), "in_specs": [block, pl.BlockSpec()], "out_specs": block}
        return js.pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), **options)(x, X[:1])

    def in_program(row):
        js.thunks.jit(lambda x, w: js.thunks.call_jax(kernel, x, w, x))(ref := jax.new_ref(row), X[0])
        return ref[...]

    function = {
        "vmap": jax.vmap(lambda row: js.pallas.pallas_call(kernel, f32(3))(row, X[0])),
        "rows": lambda x: blocked(x, 1),
        "ragged": lambda x: blocked(x, 4),
        "program": jax.vmap(in_program),
    }[how]
    js.export.save(tmp_path / "model", function, jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), np.float32))
    loaded = js.export.load(tmp_path / "model", trust=True)
    for rows in (1, 8, 70_001):
        close(loaded(random(rows, 3)), random(rows, 3) * X[0] + 1)


def test_channels_and_ordered_effects(tmp_path):
    inbox, outbox = js.Channel("exported in"), js.Channel("exported out", 7)

    def function(x):
        js.debug_print("x is {}", x, ordered=True)
        js.send(outbox, {"sum": x + js.recv(inbox, x)})
        js.io_callback(lambda x: outbox.put(-x), None, x, ordered=True)

    js.export.save(tmp_path / "model", function, np.float32(0), pickle_callbacks=True)
    code = """
        inbox = js.Channel("exported in")
        function = js.export.load(sys.argv[1], trust=True)
        inbox.put(np.float32(10))
        function(np.float32(1))
        outbox = function.channels["exported out"]
        items = outbox.get(20)["sum"], outbox.get(20)
        jax.effects_barrier()
        print(*items, outbox.capacity)
    """
    assert run_python(code, tmp_path / "model") == "x is 1.0\n11.0 -1.0 7\n"


def test_a_failure_does_not_spoil_later_calls(tmp_path):
    check = js.register_callback("exported check", lambda x: x if x > 0 else 1 / 0)
    js.export.save(tmp_path / "model", lambda x: js.io_callback(check, x, x, ordered=True), np.float32(0))
    loaded = js.export.load(tmp_path / "model")
    with fails("ZeroDivisionError"):
        loaded(np.float32(-1)).block_until_ready()
    assert loaded(np.float32(2)) == 2


def test_sharded_and_exported_again(lib, tmp_path):
    x = sharded(random(8, 3), mesh(4), "x")
    js.export.save(tmp_path / "first", lambda x: lib.center(x, scale=1), x)
    js.export.save(tmp_path / "second", js.export.load(tmp_path / "first", trust=True), x)
    close(js.export.load(tmp_path / "second", trust=True)(x), x - x.mean(-1, keepdims=True))


def test_a_changed_source_gives_a_warning_and_the_old_code(tmp_path):
    (source := tmp_path / "f.cpp").write_text(offset_kernel(3))
    kernel = js.cpp.load(source).f
    source.write_text(offset_kernel(4))
    with pytest.warns(UserWarning, match="its source has changed"):
        js.export.save(tmp_path / "model", kernel, X)
    close(js.export.load(tmp_path / "model", trust=True)(X), X + 3)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the golden export has code for x86-64")
def test_the_golden_export(tmp_path):
    """It was saved under JAX 0.10.2."""
    (tmp_path / "model").write_bytes(gzip.decompress((ROOT / "tests/golden/v1/export-x86_64.gz").read_bytes()))
    js.register_callback("negative", np.negative)
    loaded = js.export.load(tmp_path / "model", trust=True)
    close(loaded(X), -((X + 1) ** 2) * 8)
    close(loaded.channels["golden"].get(20), X)


def test_the_compilation_cache_hits_for_every_front_end(tmp_path):
    (tmp_path / "f.cpp").write_text(offset_kernel(1))
    code = """
    jax.config.update("jax_compilation_cache_dir", sys.argv[1])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events, channel = [], js.Channel("cached")
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name.rpartition("/")[2]))
    print(jax.jit(lambda x: (js.send(channel, x), function(x))[1])(x)["y"].tolist())
    print(channel.get(20).sum(), "cache_hits" in events, "cache_misses" in events)
    """
    for hits, cache in [("False True", "a"), ("True False", "b")]:
        env = {"JAXSPLICE_CACHE_DIR": tmp_path / cache}
        assert (
            run_python(FRONT_ENDS + code, tmp_path / "jax", tmp_path / "f.cpp", env=env) == f"{EXPECTED}15.0 {hits}\n"
        )


def test_ordered_effects_with_symbolic_results_or_no_arguments(tmp_path):
    channel, path = js.Channel("exported echo"), tmp_path / "model"

    def echo(x):
        js.send(channel, x)
        js.send(channel, -x)
        return js.recv(channel, x) - 10 * js.recv(channel, x)

    js.export.save(path, echo, jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), np.float32))
    close(js.export.load(path)(X), 11 * X)
    js.export.save(path, lambda: echo(jnp.float32(1)))
    assert js.export.load(path)() == 11
    with pytest.raises(js.UnsupportedError, match="has the same name"):
        js.export.save(path, lambda: [js.send(js.Channel("twice"), 1) for _ in range(2)])

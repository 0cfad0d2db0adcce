"""Names, paths and format strings are data. None of them can change generated code or a command."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from support import HEADER, close, f32, fails, offset_kernel, run

import jaxsplice as js

# If any part of it became code, the build would fail or a file would appear.
TEXT = "*/ \"'\n#error text\n??/ \\ $(touch made) `touch made` %s%n нет 名前 🪐 \u202e\\"


@pytest.fixture(autouse=True)
def _nothing_is_made(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.rglob("made"))


def named(function):
    function.__name__ = function.__qualname__ = TEXT
    return function


def lookup():
    """A kernel whose message about a bad index has the text for a file name."""
    scope = {}
    exec(compile("def kernel(x, i, out): out[...] = x[i[...]]", TEXT, "exec"), scope)
    return js.pallas.pallas_call(named(scope["kernel"]), f32(), name=TEXT)


def test_a_pallas_kernel():
    assert lookup()(jnp.arange(3.0), 2) == 2
    with fails("out of bounds") as failure:
        lookup()(jnp.arange(3.0), 3).block_until_ready()
    assert TEXT in str(failure.value)


def test_format_strings(capsys):
    js.pallas.pallas_call(lambda x, out: pl.debug_print(TEXT + " {}", x[...]), f32())(1.5)
    jax.effects_barrier()
    jax.jit(lambda x: js.debug_print(TEXT + " {}", x))(2.5)
    jax.effects_barrier()
    assert capsys.readouterr().out == f"{TEXT} 1.5\n{TEXT} 2.5\n"


def test_a_string_attribute():
    source = "void f(js::Out<uint8_t, 1> y, const char* s) { for (auto& c : y) c = *s++; }"
    kernel = js.cpp.load_inline(f'{HEADER}{source}\nJAXSPLICE_KERNEL(f, "->(n); s", f);').f
    assert bytes(np.asarray(kernel(n=len(TEXT.encode()), s=TEXT))).decode() == TEXT


def test_an_export(tmp_path):
    with pytest.raises(TypeError, match="printable"):
        js.register_callback(TEXT, np.sin)
    callback = js.register_callback("".join(filter(str.isprintable, TEXT)), named(lambda x: x + 1))
    channel = js.Channel(TEXT)
    function = named(lambda x: js.send(channel, js.pure_callback(callback, x, x)))
    js.export.save(path := tmp_path / TEXT.replace("/", ""), function, f32())
    js.export.load(path)(np.float32(1))
    assert channel.get(20) == 2


def test_a_standalone_library(tmp_path, monkeypatch):
    (folder := tmp_path / TEXT.replace("/", "")).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    (folder / "-k.cpp").write_text(offset_kernel(1))
    kernel = js.cpp.load(folder / "-k.cpp").f

    def function(tree, i):
        js.thunks.jit(named(lambda x: js.thunks.call_jax(named(lambda x: x.set(2 * x[...])), x)))(
            ref := jax.new_ref(tree[TEXT])
        )
        return {TEXT: kernel(lookup()(ref[...], i))}

    tree = {TEXT: np.arange(3, dtype="f4")}
    artifact = js.aot.build(named(function), tree, 0, out_dir=folder)
    close(artifact.run(tree, np.int32(2))[TEXT], 5.0)
    run("cc", "-fsyntax-only", "-x", "c", artifact.header)
    with pytest.raises(ValueError, match="C identifier"):
        js.aot.build(jnp.sin, 1.0, out_dir=folder, name=TEXT)

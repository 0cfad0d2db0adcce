import functools
import time
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from support import close, f32, random, run_python

import jaxsplice as js


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXSPLICE_CACHE_DIR", str(tmp_path))


def sleepy(x, *, seconds):
    return js.pure_callback(lambda x: time.sleep(seconds) or x, x, x) + seconds


def softmax(x, *, rows):
    spec = pl.BlockSpec((rows, x.shape[1]), lambda i: (i, 0))
    kernel = lambda x_ref, o_ref: o_ref.set(jax.nn.softmax(x_ref[...]))
    return js.pallas.pallas_call(kernel, x, grid=(pl.cdiv(len(x), rows),), in_specs=[spec], out_specs=spec)(x)


def test_it_tunes_each_shape_once(capsys):
    tuned, x = js.pallas.autotune(softmax, rows=[2, 16]), random(40, 100)
    close(tuned(x), jax.nn.softmax(x))
    report = capsys.readouterr().err
    assert "1/2 rows=2" in report
    assert "2/2 rows=16" in report
    assert f"chose rows={tuned.choice(x)['rows']}" in report
    close(jax.jit(tuned)(x), jax.nn.softmax(x))
    assert not capsys.readouterr().err
    close(jax.jit(jax.vmap(tuned))(x.reshape(2, 20, 100)), jax.nn.softmax(x).reshape(2, 20, 100))
    assert "chose" in capsys.readouterr().err


def test_it_chooses_the_fastest_and_skips_failures(capsys):
    tuned = js.pallas.autotune(sleepy, [{"seconds": 0.25}, {"seconds": "no"}, {"seconds": 0.0}])
    assert tuned.choice(f32(3)) == {"seconds": 0.0}
    assert "seconds='no': failed" in capsys.readouterr().err
    np.testing.assert_array_equal(tuned(jnp.ones(3)), np.ones(3))


def test_the_choice_lasts_until_the_code_changes():
    code = """
        sys.stderr = sys.stdout
        @js.pallas.autotune(a=[1, 2], b=[3])
        def f(x, a, b):
            return x * a + b + int(sys.argv[1])
        f(jnp.ones(3))
    """
    assert ["chose a=" in run_python(code, constant) for constant in (0, 0, 1)] == [True, False, True]


def test_any_argument_that_jit_takes():
    tune, x = functools.partial(js.pallas.autotune, k=[1], progress=False), jnp.arange(3.0)
    scaled = lambda w: tune(lambda x, k: x * w * k)(x)
    close(jax.jit(scaled)(x), x * x)
    close(jax.jvp(scaled, [x], [x])[1], x * x)
    key = jax.random.key(1)
    close(jax.jit(tune(lambda key, k: k * jax.random.normal(key)))(key), jax.random.normal(key))
    tune(lambda ref, k: ref.set(ref[...] + k))(ref := jax.new_ref(x))
    close(ref[...], x + 1)
    with jax.disable_jit():
        close(tune(lambda x, k: x - k)(x), x - 1)

    class Layer(typing.NamedTuple):
        weights: jax.Array
        apply = tune(lambda self, x, k: self.weights * x + k)

    close(Layer(x).apply(x), x * x + 1)


def test_quiet(capsys):
    js.pallas.autotune(lambda x, k: x * k, k=[1, 2], progress=False)(1.0)
    assert not capsys.readouterr().err


def test_errors():
    with pytest.raises(js.Error, match="every candidate of sleepy failed"):
        js.pallas.autotune(sleepy, seconds=["no"])(jnp.ones(3))
    with pytest.raises(TypeError, match="list of values to try for rows"):
        js.pallas.autotune(softmax, rows=8)
    with pytest.raises(TypeError, match="dict of keywords"):
        js.pallas.autotune(softmax, [4, 8])
    with pytest.raises(ValueError, match="nothing to try"):
        js.pallas.autotune(softmax, rows=[])
    with pytest.raises(ValueError, match="rows is both"):
        js.pallas.autotune(softmax, [{"rows": 8}], rows=[4])
    with pytest.raises(TypeError, match="only positional arrays, but got rows="):
        js.pallas.autotune(softmax, rows=[4])(1.0, rows=8)
    with pytest.raises(TypeError, match="only arrays"):
        js.pallas.autotune(softmax, rows=[4])("text")
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), np.float32)
    with pytest.raises(ValueError, match="symbolic shapes"):
        jax.eval_shape(js.pallas.autotune(softmax, rows=[1]), spec)

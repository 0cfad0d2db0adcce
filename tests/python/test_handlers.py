"""Other people's FFI handlers are called from fused functions and buffer programs as XLA calls them."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_support import check, operations
from jax import lax
from support import ROOT, f32, fails, random, run

import jaxsplice as js
from jaxsplice import thunks

ATTRIBUTES = {"terms": np.int64([1, 2]), "more": {"scale": np.float32(2)}}


@pytest.fixture(scope="module", autouse=True)
def _handlers(tmp_path_factory):
    source, library = ROOT / "tests/python/handlers.cpp", tmp_path_factory.mktemp("handlers") / "handlers.so"
    run("c++", "-std=c++17", "-w", "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}", source, "-o", library)
    jax.devices()
    for name in ("Affine", "Later", "Misaligned", "First"):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.CDLL(library)[name]))


def after(body, x):
    thunks.jit(body)(ref := jax.new_ref(jnp.asarray(x)))
    return ref[...].tolist()


def test_layouts_and_aliases_in_a_loop():
    def step(x, _):
        transposed = jax.ffi.ffi_call("Affine", f32(4, 3, 2), input_layouts=[(1, 2, 0)], output_layouts=(2, 0, 1))
        layouts = {"input_layouts": [(2, 0, 1)], "output_layouts": (2, 0, 1)}
        in_place = jax.ffi.ffi_call("Affine", x, input_output_aliases={0: 0}, **layouts)
        return in_place(x, mode="fine", **ATTRIBUTES) - x, transposed(x, mode="fine", **ATTRIBUTES)

    f = lambda x: lax.scan(step, x, length=2)
    check(f, random(2, 3, 4))
    assert operations(js.fuse(f), random(2, 3, 4)) == ["module"]


def test_a_failure_keeps_its_message_and_its_code():
    f = lambda x: jax.ffi.ffi_call("Affine", x)(x, mode="odd", **ATTRIBUTES)
    message = "INVALID_ARGUMENT: .*the handler 'Affine' failed: .*the mode is not fine"
    with fails(message):
        js.fuse(f)(random(3)).block_until_ready()
    with fails(message):
        after(lambda x: thunks.custom_call("Affine", [x], [x], {"mode": "odd", **ATTRIBUTES}), random(3))


def test_an_array_without_axes_is_an_array_attribute():
    weights = np.array(2, np.float32)
    check(lambda x: x + jax.ffi.ffi_call("First", f32())(weights=weights), random(2))
    assert after(lambda x: thunks.custom_call("First", [], [x], {"weights": weights}), np.float32(0)) == 2


def test_packed_types_are_left_to_xla():
    f = lambda x: jax.ffi.ffi_call("Misaligned", jax.ShapeDtypeStruct((4,), np.uint8))(x.astype(jnp.uint4))
    with pytest.warns(js.FallbackWarning, match="the FFI handler Misaligned on uint4"):
        assert js.fuse(f)(np.arange(1, 9)).tolist() == jax.jit(f)(np.arange(1, 9)).tolist()


def test_views_are_aligned_and_stay_aliased():
    def body(x):
        thunks.custom_call("Misaligned", [x.at[1:3]], [x.at[3:5]])
        thunks.custom_call("Misaligned", [x.at[5:7]], [x.at[5:7]])

    assert after(body, np.arange(8, dtype=np.uint8)) == [0, 1, 2, 1, 2, 105, 106, 7]


def test_a_handler_that_finishes_later():
    def body(x):
        thunks.custom_call("Later", [], [x.at[1]])
        thunks.custom_call("Affine", [x], [x], {**ATTRIBUTES, "terms": [1, 2], "mode": "fine"})

    assert after(body, np.float32([1, 0])) == [5, 17]

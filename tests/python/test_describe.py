"""js.describe, and the remarks that it shares with js.profile."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import f32, only_xla

import jaxsplice as js
from jaxsplice import thunks


def line_of(function, offset):
    return f"test_describe.py:{function.__code__.co_firstlineno + offset} in {function.__name__}"


def remarks(function, *args, **options):
    return js.describe(js.fuse(function, **options), *args).partition("Module 0")[0]


def test_it_leads_with_a_summary_and_names_lines():
    def shift(x):
        top = x.max(1, keepdims=True)
        return jnp.exp(x - top)

    text = js.describe(js.fuse(shift), f32(4096, 64))
    assert text.startswith("shift, on cpu: 1 module, with 1 piece of generated code, and nothing in it is left to XLA.")
    remark = r"\n +4096 x 64 elements: vectors of \d+ float32; split over threads"
    assert re.search(f"{line_of(shift, 2)}{remark}\\n +{line_of(shift, 1)}{remark}", text)
    assert "routine shift" in text


@pytest.mark.parametrize(
    ("function", "args", "remark"),
    [
        (jnp.sin, [f32(256)], "float32; one thread, because there is too little work at a time to wake others"),
        (jnp.sin, [f32()], "no vectors, because it works on single numbers; one thread, because it has no independent"),
        (jnp.sin, [f32(2)], "2 elements: no vectors, because it works on arrays that are too small"),
        (lambda x: lax.fori_loop(0, 99, lambda _, x: x * x, x), [f32()], "in a loop whose trips run in order"),
        (lambda x: x.at[x.astype(int)].add(1), [f32(999)], "because its updates may hit the same element"),
        (lambda x: jnp.sin(x[x.astype(int)]), [f32(999)], "float32, but gathers one element at a time"),
        (
            lambda x: lax.population_count(x.astype(int)),
            [f32(999)],
            "but computes population_count one element at a time",
        ),
        (lambda x: x.at[3].set(1), [f32(20, 30)], "copies a whole array, float32[20,30]"),
        (lambda x: jnp.zeros(500).at[3].set(x), [f32()], "fills a whole array, float32[500]"),
        (lambda x: jax.scipy.linalg.solve_triangular(x, x[0]), [f32(3, 3)], "because triangular_solve works on"),
        (jnp.matmul, [f32(96, 64), f32(64, 64)], "a matrix product"),
        (jnp.linalg.eigh, [f32(70, 70)], "calls LAPACK's ssyevd"),
        (lambda x: js.pure_callback(abs, x, x), [f32(3)], "calls the Python callback"),
    ],
)
def test_remarks(function, args, remark):
    assert remark in remarks(function, *args, strict=True)


def test_an_update_in_place_is_no_copy():
    assert "copies" not in remarks(lambda x: jnp.sin(x).at[3].set(1), f32(20, 30))


def test_cuts_are_grouped_under_their_cause():
    def network(x, w):
        x = jnp.tanh(x * 2 + 1)
        x = x @ w
        return jnp.exp(x - 1) / 3

    text = remarks(network, f32(512, 512), f32(512, 512))
    cause = (
        "a cut in network: the primitive dot_general of float32[512,512] and float32[512,512], because XLA is faster"
    )
    assert f"for 1 cause.\n\nLeft to XLA:\n  {line_of(network, 2)}\n    {cause}" in text
    assert f"XLA gets 6 operations around it, from {line_of(network, 1)}, {line_of(network, 3)}." in text
    assert text.count("a cut") == 1


def test_a_cause_inside_a_loop_is_named_once():
    def layer(x, w):
        return jnp.tanh(x @ w), None

    text = remarks(lambda x, ws: lax.scan(layer, x * 2, ws)[0] + 1, f32(512, 512), f32(3, 512, 512))
    assert text.count("a cut") == 1 and f"{line_of(layer, 1)}\n    a cut" in text


def test_what_is_not_compiled():
    def partly(x):
        return only_xla(jnp.sin(x))

    with pytest.warns(js.FallbackWarning):
        text = remarks(partly, f32(1000))
    assert "a cut in partly: the primitive only_xla, because jaxsplice does not compile it" in text
    assert "1000 elements: vectors of" in text


def test_keyword_and_static_arguments():
    def model(x, kind, *, count, scale):
        return getattr(jnp, kind)(x[:count]) * scale

    fused = js.fuse(model, static_argnames=("kind", "count"))
    for function in fused, lambda *args, **kwargs: fused(*args, **kwargs):
        text = js.describe(function, f32(999), "sin", count=500, scale=2.0)
        assert "500 elements" in text and "called with (999xf32, f32)" in text


def test_a_long_function_lists_only_the_lines_with_the_most_work():
    scope = {"jnp": jnp}
    exec("def long(x):\n" + "    x = x * x + 1\n" * 40 + "    return jnp.tan(x)", scope)
    text = remarks(scope["long"], f32(999))
    assert "by an estimate:\n  <string>:42 in long" in text and "and 26 lines with less work" in text


def negate(x):
    x[...] = -x[...]


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_the_text_is_the_same_after_the_function_has_been_lowered(platform):
    program = thunks.jit(lambda x: thunks.call_jax(negate, x))
    swing = js.fuse(lambda x: lax.fori_loop(0, 999, lambda _, x: jnp.sin(x), x), platforms=("cpu", "cuda"))

    @jax.jit
    def function(x):
        ref = jax.new_ref(swing(x))
        program(ref)
        return ref[...]

    first = js.describe(function, f32(4096), platform=platform)
    function.trace(f32(4096)).lower(lowering_platforms=(platform,))
    assert js.describe(function, f32(4096), platform=platform) == first
    assert ("PTX for" if platform == "cuda" else "in negate") in first


def test_a_copy_for_each_element_of_a_batch_is_not_blamed_on_a_loop():
    def f(x, count):
        update = lambda: lax.fori_loop(0, count, lambda i, x: x.at[i].add(1), x)
        return lax.cond(count > 0, update, lambda: x)

    text = " ".join(js.describe(jax.vmap(js.fuse(f)), f32(2, 5000), jnp.arange(2)).split())
    assert "for each element of a batch" in text
    assert "in every trip of a loop" not in text

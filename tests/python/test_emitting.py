"""Each optimisation of emit/ shows in the source text, so its test fails if it is switched off."""

import inspect
import re
import textwrap

import jax.numpy as jnp
from fuse_support import check
from jax import lax
from pass_support import assert_documents, compile_fused, listing
from support import f32

from jaxsplice._compiler import ir, tuning
from jaxsplice._compiler.emit import functions, values
from jaxsplice._compiler.emit.source import to_files


def assert_shows_code(module, source):
    """The last example in the module's docstring must be a run of lines of the source."""
    example = re.findall(r"(?:^    .*\n)+", inspect.getdoc(module), re.MULTILINE)[-1]
    assert textwrap.indent(textwrap.dedent(example), "  ") in str(source)


def repeated(operation, times):
    def function(x):
        for _ in range(times):
            x = operation(x)
        return x

    return function


def adding_ones(trips):
    return lambda x: lax.fori_loop(0, trips, lambda i, y: y + 1, x)


def add_until_100(x):
    return lax.while_loop(lambda y: y < 100, lambda y: y + 1, x)


def test_a_value_is_computed_once():
    function = lambda x: (2 * x, lax.fori_loop(0, 3, lambda i, y: y * y, 2 * x))
    piece = compile_fused(function, f32())
    assert listing(piece.final).count("2.0") == 2
    assert str(piece.source).count("float(2.0)") == 1
    check(function, jnp.float32(0.75))


def test_a_load_is_reused_until_its_buffer_changes():
    piece = compile_fused(add_until_100, f32())
    # The loop's condition and its step share a load of the cell. The result needs another, after the step's store.
    assert sum(x.op == "load" for s in ir.nested(piece.final[-2:]) for x in s.nodes) == 3
    assert len(re.findall(r"= c\d+;", str(piece.source))) == 2
    check(add_until_100, jnp.float32(0.5))


def test_an_invariant_value_leaves_its_loop():
    function = lambda x: lax.fori_loop(0, 100, lambda i, y: y / jnp.sqrt(x), x)
    piece = compile_fused(function, f32())
    assert_documents(values, piece.final)
    assert_shows_code(values, piece.source)
    check(function, jnp.float32(1.5))


def test_a_value_stays_in_the_branch_that_needs_it():
    function = lambda x, w: lax.cond(x > 0, lambda: w, lambda: x)
    text = str(compile_fused(function, f32(), f32()).source)
    assert re.search(r"if \(v\d+\) \{\n +const float v\d+ = in\d+\[0\];", text)


def test_long_code_is_cut_into_functions():
    source = compile_fused(repeated(jnp.sqrt, 2000), f32()).source
    assert max(function.weight for function in source.functions) <= tuning.LONG_FUNCTION


def test_equal_functions_are_shared():
    source = compile_fused(repeated(jnp.sqrt, 2000), f32()).source
    assert_shows_code(functions, source)
    assert str(source).count("t::sqrt") < 2000


def test_much_code_is_spread_over_files():
    source = compile_fused(repeated(jnp.sqrt, 1000), f32()).source
    assert len(to_files([source])[0]) == 1
    files, _ = to_files([source] * 8)
    assert len(files) > 1 and all("t::sqrt" in file for file in files)


def test_a_long_loop_polls():
    for function in (adding_ones(1 << 30), add_until_100):
        assert "should_stop" in str(compile_fused(function, f32()).source)


def test_a_brief_loop_does_not_poll():
    text = str(compile_fused(adding_ones(1000), f32()).source)
    assert "for (" in text and "should_stop" not in text


def test_the_loops_of_a_nest_count_their_work_together():
    function = lambda x: lax.fori_loop(0, 10, lambda i, y: adding_ones(1 << 30)(y), x)
    counters = re.findall(r"(work\d+) \+=", str(compile_fused(function, f32()).source))
    assert len(counters) == 2 and len(set(counters)) == 1


def test_much_math_is_called_and_not_inlined():
    function = repeated(jnp.sin, 100)
    assert str(compile_fused(function, f32()).source).count("t::not_inlined<t::sin") == 100
    check(function, jnp.float32(1))


def test_a_little_math_is_inlined():
    assert str(compile_fused(repeated(jnp.sin, 3), f32()).source).count("t::sin(") == 3


def test_a_short_loop_on_a_gpu_is_unrolled_and_a_long_one_is_not():
    short, long = (compile_fused(adding_ones(trips), f32(), platform="cuda").source.text for trips in (10, 1000))
    assert '_Pragma("unroll") for' in short
    assert "for (" in long and "unroll" not in long

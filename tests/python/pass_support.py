"""Runs the compiler as far as its source text, without building that, and shows what one pass did on the way."""

import contextlib
import inspect
import textwrap
from typing import NamedTuple
from unittest import mock

import jax

import jaxsplice as js
from jaxsplice._compiler import ir, pipeline, target
from jaxsplice._compiler.ir.printer import to_text
from jaxsplice._steps import linking


class Compiled(NamedTuple):
    lowered: ir.Program
    final: list  # the body that the source text is written from
    source: object


class _Stop(BaseException):
    pass


def compile_all(function, *specs, cpu=target.AVX2, platform="cpu"):
    """Returns each piece of a function that holds fused functions, Pallas calls or programs."""
    found, bodies = [], []
    compile_program, after = pipeline.compile_program, pipeline._Stages.after

    def compiling(program, *args):
        source = compile_program(program, *args)
        found.append(Compiled(program, bodies[-1], source))
        return source

    def recording(stages, name, body, **options):
        bodies.append(body)
        after(stages, name, body, **options)

    with (
        mock.patch.object(target, "target_for", lambda _: cpu),
        mock.patch.object(pipeline, "compile_program", compiling),
        mock.patch.object(pipeline._Stages, "after", recording),
        mock.patch.object(linking.Linker, "__call__", side_effect=_Stop),
        contextlib.suppress(_Stop),
    ):
        jax.jit(lambda *xs: function(*xs)).trace(*specs).lower(lowering_platforms=(platform,))
    return found


def compile_fused(function, *specs, cpu=target.AVX2, platform="cpu"):
    """Returns the one piece that a plain JAX function becomes."""
    fused = js.fuse(function, strict=True, platforms=(platform,))
    (piece,) = compile_all(fused, *specs, cpu=cpu, platform=platform)
    return piece


@contextlib.contextmanager
def watching(caller, name):
    """Gives a list of the (first argument, result) of each call that the module `caller` makes to `name`."""
    calls, original = [], getattr(caller, name)

    def spy(*args, **kwargs):
        calls.append((args[0], result := original(*args, **kwargs)))
        return result

    with mock.patch.object(caller, name, spy):
        yield calls


def around(name, function, *args):
    """Return the body of a fused function before and after one of the pipeline's passes."""
    with watching(pipeline, name) as calls:
        compile_fused(function, *args)
    return calls[0]


def listing(body):
    return to_text(body, with_sources=False)


def assert_documents(owner, *bodies):
    """The docstring of a module or a function must show each of these bodies, indented by four spaces.

    They must all differ, or else a pass that returns its input would show nothing but its "before".
    """
    assert len(set(map(listing, bodies))) == len(bodies), "the pass has changed nothing"
    texts = [textwrap.indent(listing(body), "    ") for body in bodies]
    wanted = "\n\nAnd after a line of prose:\n\n".join(texts)
    is_shown = lambda text: f"\n\n{text}\n\n" in f"{inspect.getdoc(owner)}\n\n"
    assert all(map(is_shown, texts)), f"{owner.__name__} should show, after a line of prose:\n\n{wanted}"

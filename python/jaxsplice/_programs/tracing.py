"""From a Python function over buffers to a call of a program."""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax

from .. import _call, _compat
from .._callbacks.adapter import name_of
from .._steps import memory, steps
from . import recorder
from .buffer import NO_COMPUTING, ProgramBuffer, Value
from .program import ProgramOp, Recording
from .recorder import Recorder

# Of each leaf of the arguments: which distinct ref or array it views, the offset, the shape and the dtype.
_Layout = tuple[tuple[int, int, tuple[int, ...], Any], ...]


def jit(fn: Callable[..., Any], scratch_shapes: Any) -> Callable[..., None]:
    if not callable(fn):
        raise TypeError(f"thunks.jit takes a function, but got {type(fn).__name__}")
    name = name_of(fn)
    is_plain_tuple = isinstance(scratch_shapes, tuple | list) and not hasattr(scratch_shapes, "shape")
    positional = (
        scratch_shapes if is_plain_tuple else () if isinstance(scratch_shapes, dict | None) else [scratch_shapes]
    )
    named = scratch_shapes if isinstance(scratch_shapes, dict) else {}
    for spec in jax.tree.leaves((positional, named)):
        memory.array_type(f"each of the scratch_shapes of {name}", spec)

    def run_body(tracer: Recorder, args: Any) -> None:
        fresh = lambda label, specs: jax.tree.map(
            lambda spec: tracer.scratch(f"scratch {label} of {name}", spec), specs
        )
        scratch = [fresh(i, specs) for i, specs in enumerate(positional)]
        try:
            returned = fn(*args, *scratch, **{key: fresh(key, specs) for key, specs in named.items()})
        except (TypeError, ValueError) as error:
            if re.search(r"__jax_array__|_programs\.buffer|but got (Value|ProgramBuffer)\. Convert", str(error)):
                raise ValueError(NO_COMPUTING) from error  # JAX's own advice does not apply
            raise
        if jax.tree.leaves(returned):
            raise TypeError(f"{name} returned a value, but a program returns nothing. Copy it to a ref argument")

    def call(tree: Any, layout: _Layout, *bases: Any) -> None:
        tracer, labels = Recorder(), [[base for base, *_ in layout].index(k) for k in range(len(bases))]
        arguments = [memory.argument(f"argument {i} of {name}", x) for i, x in zip(labels, bases, strict=True)]
        args = tree.unflatten(ProgramBuffer(tracer, memory.View(arguments[part[0]], *part[1:])) for part in layout)
        with recorder.using(tracer):
            block = tracer.region(name, lambda: run_body(tracer, args))
        used = steps.variables(block)
        given = {var: x for var, x in (*zip(arguments, bases, strict=True), *tracer.captured.values()) if var in used}
        values = {var: x[...] if var.writable else x for var, x in given.items()}
        program = Recording(list(given), [var for var in given if used[var]], block)
        op = ProgramOp(name, program, [jax.typeof(values[var]) for var in program.written])
        for var, result in zip(program.written, _call.bind(op, *values.values()), strict=True):
            _compat.assign(given[var], result)

    compiled = jax.jit(_compat.named_like(call, fn), static_argnums=(0, 1), inline=True)

    @functools.wraps(fn)
    def program(*args: Any) -> None:
        if recorder.active() is not None:
            tracer = recorder.current(name)
            return run_body(tracer, jax.tree.map(functools.partial(_nested, tracer, name), args))
        mesh = jax.sharding.get_abstract_mesh()
        if not mesh.empty and not mesh.are_all_axes_manual:
            raise ValueError(f"{name} needs all mesh axes to be in manual mode, but has {mesh}. Call it in shard_map")
        leaves, tree = jax.tree.flatten(args, is_leaf=_compat.is_ref)
        bases: dict[int, tuple[int, Any]] = {}
        layout = []
        for i, leaf in enumerate(leaves):
            base, transforms = _compat.split_ref(leaf)
            whole = memory.argument(f"argument {i} of {name}", base).whole
            view = functools.reduce(memory.View.transform, transforms, whole)
            layout.append((bases.setdefault(id(base), (len(bases), base))[0], *view[1:]))
        compiled(tree, tuple(layout), *(base for _, base in bases.values()))

    return program


def _nested(tracer: Recorder, name: str, x: Any) -> ProgramBuffer:
    what = f"an argument of {name}"
    view = tracer.view(what, jax.numpy.asarray(x) if isinstance(x, int | float | complex) else x)
    is_shared = isinstance(x, Value) and view.var.writable  # the program might write its buffer
    return ProgramBuffer(tracer, tracer.copy(view, memory.temporary(view)) if is_shared else view)

"""This is thunks.jit, which turns a Python function over buffers into a call of a program.

An argument may be a view of a ref, such as `x.at[:4]`, and several may view the same ref. So the arguments are split
into their "bases", which are the distinct refs and arrays, and a static layout of views. jax.jit then traces the body
once for each layout and each combination of the bases' types. A program that another program calls is inlined.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .. import _call, _compat
from .._callbacks.adapter import name_of
from .._steps import memory, steps
from .buffer import NO_COMPUTING, ProgramBuffer, Value
from .program import ProgramOp, Recording
from .recorder import Recorder, active, current, using

# For each leaf of the arguments, this has the number of its base, and then the offset, shape and dtype of its view.
_Layout = tuple[tuple[int, int, tuple[int, ...], Any], ...]


def jit(fn: Callable[..., Any], scratch_shapes: Any) -> Callable[..., None]:
    if not callable(fn):
        raise TypeError(f"thunks.jit takes a function, but got {type(fn).__name__}")
    name = name_of(fn)
    positional, named = _split_scratch_shapes(scratch_shapes)
    for spec in jax.tree.leaves((positional, named)):
        memory.array_type(f"each of the scratch_shapes of {name}", spec)

    def run_body(recorder: Recorder, args: Any) -> None:
        def allocate(label: int | str, specs: Any) -> Any:
            return jax.tree.map(functools.partial(recorder.scratch, f"scratch {label} of {name}"), specs)

        scratch = [allocate(i, specs) for i, specs in enumerate(positional)]
        try:
            returned = fn(*args, *scratch, **{key: allocate(key, specs) for key, specs in named.items()})
        except (TypeError, ValueError) as error:
            if re.search(r"__jax_array__|_programs\.buffer|but got (Value|ProgramBuffer)\. Convert", str(error)):
                raise ValueError(NO_COMPUTING) from error  # JAX was given a buffer, and its own advice does not apply
            raise
        if jax.tree.leaves(returned):
            raise TypeError(f"{name} returned a value, but a program returns nothing. Copy it to a ref argument")

    def call(tree: Any, layout: _Layout, *bases: Any) -> None:
        recorder = Recorder()
        # In messages, a base goes by the position of the first leaf that views it.
        base_of_leaf = [base for base, *_ in layout]
        variables = [memory.argument(f"argument {base_of_leaf.index(k)} of {name}", x) for k, x in enumerate(bases)]
        views = (memory.View(variables[base], offset, shape, dtype) for base, offset, shape, dtype in layout)
        args = tree.unflatten(ProgramBuffer(recorder, view) for view in views)
        with using(recorder):
            block = recorder.region(name, lambda: run_body(recorder, args))
        _bind(name, block, dict([*zip(variables, bases, strict=True), *recorder.captured.values()]))

    compiled = jax.jit(_compat.named_like(call, fn), static_argnums=(0, 1), inline=True)

    @functools.wraps(fn)
    def program(*args: Any) -> None:
        if active() is not None:
            recorder = current(name)
            return run_body(recorder, jax.tree.map(functools.partial(_inlined_argument, recorder, name), args))
        mesh = jax.sharding.get_abstract_mesh()
        if not mesh.empty and not mesh.are_all_axes_manual:
            raise ValueError(f"{name} needs all mesh axes to be in manual mode, but has {mesh}. Call it in shard_map")
        leaves, tree = jax.tree.flatten(args, is_leaf=_compat.is_ref)
        layout, bases = _split_into_bases(name, leaves)
        compiled(tree, layout, *bases)

    return program


def _split_scratch_shapes(scratch_shapes: Any) -> tuple[Sequence[Any], dict[str, Any]]:
    """Return the specs of the scratch that is passed by position, and of that which is passed by keyword."""
    if scratch_shapes is None:
        return (), {}
    if isinstance(scratch_shapes, dict):
        return (), scratch_shapes
    if isinstance(scratch_shapes, tuple | list) and not hasattr(scratch_shapes, "shape"):  # a spec may be a named tuple
        return scratch_shapes, {}
    return [scratch_shapes], {}


def _split_into_bases(name: str, leaves: Sequence[Any]) -> tuple[_Layout, list[Any]]:
    bases: dict[int, tuple[int, Any]] = {}  # by identity, each with its number
    layout = []
    for i, leaf in enumerate(leaves):
        base, transforms = _compat.split_ref(leaf)
        whole = memory.argument(f"argument {i} of {name}", base).whole
        view = functools.reduce(memory.View.transform, transforms, whole)
        number, _ = bases.setdefault(id(base), (len(bases), base))
        layout.append((number, view.offset, view.shape, view.dtype))
    return tuple(layout), [base for _, base in bases.values()]


def _bind(name: str, block: steps.Block, given: dict[memory.Var, Any]) -> None:
    """Run the steps, as an operation on the given refs and arrays that they use. Then update the written refs."""
    is_written = steps.variables(block)
    values = {var: x[...] if var.writable else x for var, x in given.items() if var in is_written}
    program = Recording(list(values), [var for var in values if is_written[var]], block)
    op = ProgramOp(name, program, [jax.typeof(values[var]) for var in program.written])
    for var, result in zip(program.written, _call.bind(op, *values.values()), strict=True):
        _compat.assign(given[var], result)


def _inlined_argument(recorder: Recorder, name: str, x: Any) -> ProgramBuffer:
    """Return the buffer that a program gets for an argument, when another program calls it."""
    what = f"an argument of {name}"
    view = recorder.view(what, jax.numpy.asarray(x) if isinstance(x, int | float | complex) else x)
    is_shared = isinstance(x, Value) and view.var.writable  # the program might write its buffer
    return ProgramBuffer(recorder, recorder.copy(view, memory.temporary(view)) if is_shared else view)

"""Records the steps that call code: C++ kernels, Python functions and JAX functions."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from .. import _compat, _kernels
from .._callbacks import ordering, references
from .._callbacks.adapter import name_of
from .._callbacks.convention import Convention
from .._callbacks.leaves import Leaf
from .._callbacks.tracing import check_callable
from .._compiler import tuning
from .._kernels.attributes import convert
from .._kernels.overload import Overload
from .._steps import memory, steps
from .._steps.memory import View
from .._steps.steps import Use, launch_step
from .buffer import ProgramBuffer, Value
from .recorder import Recorder, using


def check_apart(what: str, written: Sequence[View], read: Sequence[View] = ()) -> None:
    """Raise an error if a written view overlaps another written view, or a view that is read."""
    for a, b in itertools.chain(itertools.combinations(written, 2), itertools.product(written, read)):
        if a.overlaps(b):
            raise ValueError(f"{what} is given views of {a.var.label} that overlap, and may write one. Copy one first")


def check_mesh_axes(what: str, names: Iterable[Any]) -> None:
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if unknown := [name for name in names if name not in manual]:
        raise ValueError(
            f"{what} needs the mesh axis {unknown[0]!r}, but has only {manual}. Call the program inside a "
            "jax.shard_map over that axis; an axis of vmap will not do"
        )


def kernel(recorder: Recorder, f: _kernels.Kernel, refs: Sequence[Any], keywords: dict[str, Any]) -> None:
    """Record a launch of a C++ kernel, as thunks.kernel describes it."""
    if not isinstance(f, _kernels.Kernel):
        raise TypeError(
            f"kernel takes a kernel from jaxsplice.cpp, but got {type(f).__name__}. Use call_jax for others"
        )
    name, signature = f.__name__, f._signature
    f._check_keywords(keywords)
    count = len(signature.operands)
    in_place = f._overloads[0].in_place
    if len(refs) == count + len(signature.results) - len(in_place):  # the results that are in place were left out
        refs = [*refs[:count], *(refs[i] for i in in_place), *refs[count:]]
    if len(refs) != count + len(signature.results):
        raise TypeError(f'{name} has the signature "{signature}", so it takes a buffer for each operand and result')
    # A Python number has no view until the overload has given it a dtype.
    is_number = lambda x: type(x) in (bool, int, float, complex)
    given = [None if is_number(x) else recorder.view(f"operand {i} of {name}", x) for i, x in enumerate(refs[:count])]
    results = [recorder.buffer(f"result {i} of {name}", x) for i, x in enumerate(refs[count:])]
    overload = _choose_overload(f, in_place, [*given, *results])
    operands = [
        view or memory.constant(convert(f"operand {i} of {name}", refs[i], overload.operands[i]))
        for i, view in enumerate(given)
    ]

    # A size that a kernel would take by keyword can be read from the shapes of the results' buffers.
    sizes: dict[Any, int] = {}
    for core, view in zip(signature.results, results, strict=True):
        sizes.update(zip(reversed(core), reversed(view.shape), strict=False))
    op = f._op(overload, {key: sizes.get(key, 0) for key in signature.keywords} | keywords, operands)
    batch, shapes = signature.infer(name, [view.shape for view in operands], op.keyword_sizes)
    for i, (view, shape) in enumerate(zip(results, shapes, strict=True)):
        if view.shape != (*batch, *shape):
            raise ValueError(f"result {i} of {name} has the shape {(*batch, *shape)}, but its buffer is {view}")
    check_apart(name, results)
    recorder.add(*launch_step(op, _place_operands(recorder, name, overload, operands, results), results))


def _choose_overload(f: _kernels.Kernel, in_place: tuple[int, ...], views: Sequence[View | None]) -> Overload:
    """Return the first overload whose operands and results have the dtypes of these views. None suits any dtype."""
    for overload in f._overloads:
        pairs = zip(views, overload.operands + overload.results, strict=True)
        if overload.in_place == in_place and all(view is None or view.dtype == dtype for view, dtype in pairs):
            return overload
    dtypes = ", ".join("a number" if view is None else str(view.dtype) for view in views)
    raise TypeError(f"{f.__name__} cannot take buffers of ({dtypes}). It offers {'; '.join(map(str, f._overloads))}")


def _place_operands(
    recorder: Recorder, name: str, overload: Overload, operands: Sequence[View], results: Sequence[View]
) -> list[View]:
    """Record the copies that a kernel needs before it runs, and return the operands that it should then read.

    An operand that a result would overwrite is copied aside. One that is updated in place is copied to its result.
    """
    updated = dict(zip(overload.in_place, results, strict=False))
    placed = list(operands)
    for i, view in enumerate(operands):
        is_staged = (
            overload.is_dense
            and not overload.in_place
            and view in results
            and view.nbytes > tuning.COPIED_OPERAND_BYTES
        )
        if updated.get(i) != view and not is_staged and any(map(view.overlaps, results)):
            placed[i] = recorder.copy(view, memory.temporary(view))
    for i, result in updated.items():
        if placed[i].shape != result.shape:
            raise ValueError(f"{name} updates operand {i} in place, so it cannot be broadcast to {result.shape}")
        if placed[i] != result:
            recorder.copy(placed[i], result)
    return placed


def callback(recorder: Recorder, fn: Callable[..., Any], refs: Sequence[Any]) -> None:
    """Record a call of a Python function, which may update each writable buffer among its arguments."""
    check_callable(fn)
    name = name_of(fn)
    views = [recorder.view(f"argument {i} of {name}", x) for i, x in enumerate(refs)]
    updated = tuple(k for k, view in enumerate(views) if isinstance(refs[k], ProgramBuffer) and view.var.writable)
    written = [views[k] for k in updated]
    check_apart(name, written)
    tree = jax.tree.structure(((0,) * len(views), {}))  # all arguments are positional
    leaves = tuple(Leaf(view.dtype) for view in views)
    result_tree = jax.tree.structure((0,) * len(written))
    result_leaves = tuple(Leaf(view.dtype) for view in written)
    convention = Convention("update", tree, leaves, result_tree, result_leaves, _compat.x64_enabled(), updated)
    ordering.install()
    reference = lambda ctx: references.reference(ctx, name, fn, convention, has_effect=True)
    unordered_io = _compat.IO_EFFECTS[False]
    action = steps.Callback(name, reference, frozenset([unordered_io]))
    recorder.add(action, [*map(Use, views), *(Use(view, written=True) for view in written)])


def call_jax(recorder: Recorder, fn: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Trace a JAX function and record it as one step. Return a new buffer for each of its results."""
    if not callable(fn):
        raise TypeError(f"call_jax takes a function first, but got {type(fn).__name__}")
    tree: Any
    leaves, tree = jax.tree.flatten(tuple(args))
    name = name_of(fn)
    # Each input of the jaxpr is a view, with whether the function gets it as a ref.
    input_of_leaf = {
        k: (recorder.view(f"an argument of {name}", x), isinstance(x, ProgramBuffer))
        for k, x in enumerate(leaves)
        if _is_memory(x)
    }
    # A buffer that is passed twice is one ref, so that the compiler sees its writes.
    inputs = list(dict.fromkeys(input_of_leaf.values()))
    result_tree: Any = None

    def flat(*values: Any) -> list[Any]:
        nonlocal result_tree
        tracers = dict(zip(inputs, values, strict=True))
        arguments = [tracers[input_of_leaf[k]] if k in input_of_leaf else x for k, x in enumerate(leaves)]
        results, result_tree = jax.tree.flatten(fn(*tree.unflatten(arguments)))
        if any(map(_is_memory, results)):
            raise TypeError(f"{name} returned a ref, but must return arrays. Return ref[...] instead")
        return results

    avals = [_compat.buffer_aval(view.shape, view.dtype, is_ref) for view, is_ref in inputs]
    with using(None):
        jaxpr, captured, effects = _compat.trace_untyped(_compat.named_like(flat, fn), avals)
    check_mesh_axes(name, _compat.named_axes(jaxpr))
    views = [*(recorder.view(f"a ref that {name} captures", x) for x in captured), *(view for view, _ in inputs)]
    written_refs = _compat.written_refs(jaxpr.eqns)
    uses = [Use(view, written=v in written_refs) for view, v in zip(views, jaxpr.invars, strict=True)]
    written = [view for view, is_written in uses if is_written]
    # A value must not change when the function writes the buffer that the value was read from.
    for k, (view, is_ref) in enumerate(inputs, len(captured)):
        if not is_ref and any(map(view.overlaps, written)):
            uses[k] = Use(recorder.copy(view, memory.temporary(view)))
    check_apart(name, written, [view for view, is_written in uses if not is_written])
    results = [recorder.scratch(f"a result of {name}", v.aval) for v in jaxpr.outvars]
    recorder.add(steps.Jax(name, jaxpr, effects), [*uses, *(Use(result._view, written=True) for result in results)])
    return result_tree.unflatten(results) if results else None


def _is_memory(x: Any) -> bool:
    return isinstance(x, ProgramBuffer | Value) or _compat.is_ref(x)

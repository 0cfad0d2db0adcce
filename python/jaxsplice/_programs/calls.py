"""Steps that call code: C++ kernels, Python functions and JAX functions."""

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
from .._kernels.attributes import convert
from .._steps import memory, steps
from .._steps.memory import View
from .._steps.steps import Use, launch_step
from .buffer import ProgramBuffer, Value
from .recorder import Recorder, using

# An operand that an elementwise kernel overwrites is copied first if it is small. The runtime stages a larger one.
_COPIED_BYTES = 4096


def check_apart(what: str, written: Sequence[View], read: Sequence[View] = ()) -> None:
    for a, b in itertools.chain(itertools.combinations(written, 2), itertools.product(written, read)):
        if a.overlaps(b):
            raise ValueError(f"{what} is given views of {a.var.label} that overlap, and may write one. Copy one first")


def check_mesh_axes(what: str, names: Iterable[Any]) -> None:
    known = jax.sharding.get_abstract_mesh().manual_axes
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"{what} needs the mesh axis {unknown[0]!r}, but has only {known}. Call the program inside a jax.shard_map "
            "over that axis; an axis of vmap will not do"
        )


def kernel(recorder: Recorder, f: _kernels.Kernel, refs: Sequence[Any], keywords: dict[str, Any]) -> None:
    if not isinstance(f, _kernels.Kernel):
        raise TypeError(
            f"kernel takes a kernel from jaxsplice.cpp, but got {type(f).__name__}. Use call_jax for others"
        )
    name, signature, count = f.__name__, f._signature, len(f._signature.operands)
    f._check_keywords(keywords)
    in_place = f._overloads[0].in_place
    if len(refs) == count + len(signature.results) - len(in_place):
        refs = [*refs[:count], *(refs[i] for i in in_place), *refs[count:]]
    if len(refs) != count + len(signature.results):
        raise TypeError(f'{name} has the signature "{signature}", so it takes a buffer for each operand and result')
    is_number = lambda x: type(x) in (bool, int, float, complex)
    given = [None if is_number(x) else recorder.view(f"operand {i} of {name}", x) for i, x in enumerate(refs[:count])]
    results = [recorder.buffer(f"result {i} of {name}", x) for i, x in enumerate(refs[count:])]
    views = [*given, *results]
    fits = lambda o: all(v is None or v.dtype == dtype for v, dtype in zip(views, o.operands + o.results, strict=True))
    overload = next((o for o in f._overloads if o.in_place == in_place and fits(o)), None)
    if overload is None:
        dtypes = ", ".join("a number" if view is None else str(view.dtype) for view in views)
        raise TypeError(f"{name} cannot take buffers of ({dtypes}). It offers {'; '.join(map(str, f._overloads))}")
    operands = [
        view or memory.constant(convert(f"operand {i} of {name}", refs[i], overload.operands[i]))
        for i, view in enumerate(given)
    ]

    cores = zip(signature.results, results, strict=True)
    sizes = {dim: size for core, view in cores for dim, size in zip(core[::-1], view.shape[::-1], strict=False)}
    op = f._op(overload, {key: sizes.get(key, 0) for key in signature.keywords} | keywords, operands)
    batch, shapes = signature.infer(name, [view.shape for view in operands], op.keyword_sizes)
    for i, (view, core) in enumerate(zip(results, shapes, strict=True)):
        if view.shape != (*batch, *core):
            raise ValueError(f"result {i} of {name} has the shape {(*batch, *core)}, but its buffer is {view}")
    check_apart(name, results)

    homes = dict(zip(in_place, results, strict=False))
    for i, view in enumerate(operands):
        staged = overload.is_dense and not in_place and view in results and view.nbytes > _COPIED_BYTES
        if homes.get(i) != view and not staged and any(map(view.overlaps, results)):
            operands[i] = recorder.copy(view, memory.temporary(view))
    for i, home in homes.items():
        if operands[i].shape != home.shape:
            raise ValueError(f"{name} updates operand {i} in place, so it cannot be broadcast to {home.shape}")
        if operands[i] != home:
            recorder.copy(operands[i], home)
    recorder.add(*launch_step(op, operands, results))


def callback(recorder: Recorder, fn: Callable[..., Any], refs: Sequence[Any]) -> None:
    check_callable(fn)
    name = name_of(fn)
    views = [recorder.view(f"argument {i} of {name}", x) for i, x in enumerate(refs)]
    updated = tuple(k for k, view in enumerate(views) if isinstance(refs[k], ProgramBuffer) and view.var.writable)
    written = [views[k] for k in updated]
    check_apart(name, written)
    leaves, result_leaves = (tuple(Leaf(view.dtype) for view in side) for side in (views, written))
    arguments, results = jax.tree.structure(((0,) * len(views), {})), jax.tree.structure((0,) * len(written))
    convention = Convention("update", arguments, leaves, results, result_leaves, _compat.x64_enabled(), updated)
    ordering.install()
    reference = lambda ctx: references.reference(ctx, name, fn, convention, has_effect=True)
    action = steps.Callback(name, reference, frozenset([_compat.IO_EFFECTS[False]]))
    recorder.add(action, [*map(Use, views), *(Use(view, True) for view in written)])


def call_jax(recorder: Recorder, fn: Callable[..., Any], args: Sequence[Any]) -> Any:
    if not callable(fn):
        raise TypeError(f"call_jax takes a function first, but got {type(fn).__name__}")
    tree: Any
    name, (leaves, tree) = name_of(fn), jax.tree.flatten(tuple(args))
    ours = {k: x for k, x in enumerate(leaves) if isinstance(x, ProgramBuffer | Value) or _compat.is_ref(x)}
    # A buffer that is passed twice is one ref, so that the compiler sees its writes.
    keys = {k: (recorder.view(f"an argument of {name}", x), isinstance(x, ProgramBuffer)) for k, x in ours.items()}
    inputs = list(dict.fromkeys(keys.values()))
    result_tree: Any = None

    def flat(*values: Any) -> list[Any]:
        nonlocal result_tree
        known = dict(zip(inputs, values, strict=True))
        returned = fn(*tree.unflatten(known[keys[k]] if k in keys else x for k, x in enumerate(leaves)))
        results, result_tree = jax.tree.flatten(returned)
        if any(isinstance(x, ProgramBuffer | Value) or _compat.is_ref(x) for x in results):
            raise TypeError(f"{name} returned a ref, but must return arrays. Return ref[...] instead")
        return results

    avals = [_compat.buffer_aval(view.shape, view.dtype, is_ref) for view, is_ref in inputs]
    with using(None):
        jaxpr, captured, effects = _compat.trace_untyped(_compat.named_like(flat, fn), avals)
    check_mesh_axes(name, _compat.named_axes(jaxpr))
    views = [*(recorder.view(f"a ref that {name} captures", x) for x in captured), *(view for view, _ in inputs)]
    changed = _compat.written_refs(jaxpr.eqns)
    uses = [Use(view, v in changed) for view, v in zip(views, jaxpr.invars, strict=True)]
    written = [view for view, is_written in uses if is_written]
    for k, (view, is_ref) in enumerate(inputs, len(captured)):
        if not is_ref and any(map(view.overlaps, written)):
            uses[k] = Use(recorder.copy(view, memory.temporary(view)))
    check_apart(name, written, [view for view, is_written in uses if not is_written])
    results = [recorder.scratch(f"a result of {name}", v.aval) for v in jaxpr.outvars]
    recorder.add(steps.Jax(name, jaxpr, effects), [*uses, *(Use(result._view, True) for result in results)])
    return result_tree.unflatten(results) if results else None

"""JAX's own callbacks, when a fused function makes the call."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from .. import _call, _compat, _module
from .._module.dtypes import carrier
from . import ordering, references
from .adapter import name_of
from .convention import Convention
from .leaves import Leaf
from .op import call_module


def name_in(eqn: Any) -> str:
    function = getattr(eqn.params.get("callback"), "callback_func", None)
    return name_of(function) if function else str(eqn.primitive.name)


def reference(eqn: Any, ctx: _compat.LoweringContext) -> _module.Callback:
    """JAX's own wrapper runs, so the callback gets JAX arrays."""
    function = _compat.callback_function(eqn)
    arguments, results = ([Leaf(v.aval.dtype) for v in side] for side in (eqn.invars, eqn.outvars))
    trees = jax.tree.structure(((0,) * len(arguments), {})), jax.tree.structure([0] * len(results))
    style: Any = "copy" if results else "debug"
    convention = Convention(style, trees[0], tuple(arguments), trees[1], tuple(results), _compat.x64_enabled())
    if eqn.effects:
        ordering.install()
    if not eqn.effects.isdisjoint(_compat.ORDERED_EFFECTS) and not _compat.is_exporting(ctx):
        ctx.module_context.add_host_callback(function)  # or else a function from .compile() would pass no tokens
    return references.reference(ctx, name_in(eqn), function, convention, bool(eqn.effects))


@dataclass(frozen=True, eq=False, repr=False)
class _PureCallbackOp(_call.Op):
    """Stands for an equation of `jax.pure_callback`."""

    name: str
    eqn: Any

    def result_avals(self, avals: Sequence[_compat.Aval]) -> list[_compat.Aval]:
        return [v.aval for v in self.eqn.outvars]

    def lower(self, ctx: _compat.LoweringContext, operands: Sequence[Any]) -> Sequence[Any]:
        module = call_module(reference(self.eqn, ctx), ctx.avals_in, ctx.avals_out)
        return _call.emit_once(ctx, self.name, module, operands, ())

    def batch(self, operands: Sequence[Any], batched: Sequence[bool]) -> Sequence[Any]:
        jaxs_own = functools.partial(self.eqn.primitive.bind, **self.eqn.params)
        return list(jax.vmap(jaxs_own, tuple(0 if is_batched else None for is_batched in batched))(*operands))


def with_our_pure_callbacks(closed: Any) -> Any:
    """Return the jaxpr with each `jax.pure_callback` as a module, which unlike JAX's own call can be exported."""

    def changed(eqn: Any) -> Any:
        if _compat.name_of(eqn) == "jaxsplice_fuse":  # which sees to its own
            return eqn
        if _compat.name_of(eqn) != "pure_callback":
            return _compat.map_jaxprs(eqn, with_our_pure_callbacks)
        is_packed = any(carrier(v.aval.dtype) != v.aval.dtype for v in (*eqn.invars, *eqn.outvars))
        if is_packed or eqn.params["sharding"] is not None:
            return eqn
        return _call.equation(_PureCallbackOp(name_in(eqn), eqn), eqn.invars, eqn.outvars, like=eqn)

    jaxpr = _compat.open_jaxpr(closed)[0]
    if not _compat.has_primitive(jaxpr, "pure_callback"):
        return closed
    return _compat.closed_as(closed, jaxpr.replace(eqns=list(map(changed, jaxpr.eqns))))

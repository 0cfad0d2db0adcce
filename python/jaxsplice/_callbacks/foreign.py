"""JAX's own callbacks, when generated code makes the call."""

from typing import Any

import jax

from .. import _compat, _module
from . import ordering, references
from .adapter import name_of
from .convention import Convention
from .leaves import Leaf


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

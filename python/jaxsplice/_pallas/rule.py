"""The compiler's rules for a Pallas kernel inside other code, such as a call_jax."""

import functools
from typing import Any

from .. import _compat
from .._compiler.lowering.builder import Builder
from .._compiler.lowering.jaxprs import lower_function, rule
from .._compiler.lowering.tile import Ref, Tile
from .arrays import Arrays
from .cores import as_pallas_call
from .grid import lower_grid, written_refs


@rule("pallas_call", "The grid")
def _pallas_call(b: Builder, eqn: Any, *operands: Any) -> list[Tile]:
    if eqn.params["interpret"] or any(_compat.is_ref_aval(v.aval) for v in eqn.invars):
        raise b.unsupported(f"a pallas_call {'with interpret=True' if eqn.params['interpret'] else 'on refs'}")
    if b.platform == "cuda":
        from .._compat import pallas  # importing Pallas is slow

        if pallas.names_gpu_back_end(eqn.params):
            raise b.uncallable("a pallas_call for one of JAX's own back ends")
    # A block of an array that never changes can be read where it is.
    homes = [x.whole if x.whole and x.whole.fixed else None for x in operands]
    arrays = Arrays(b, [v.aval for v in eqn.invars], eqn.params, written_refs(eqn.params), homes)
    for array, operand in zip([*arrays.bounds, *arrays.inputs], operands, strict=True):
        if array.buffer is not operand.whole:
            b.store([(Ref.dense(array.buffer), operand)])
    lower_grid(b, arrays, eqn.params)
    return [Ref.dense(array.buffer).tile() for array in arrays.outputs]


@rule("mpmd_map", "The grid")
def _over_cores(b: Builder, eqn: Any, *operands: Any) -> list[Tile]:
    if eqn.params["interpret"] or len(eqn.params["meshes"]) != 1 or any(isinstance(x, Ref) for x in operands):
        raise b.unsupported("a pl.kernel that is interpreted, takes refs, or has several meshes,")
    if b.platform == "cuda":
        raise b.uncallable("a pl.kernel")
    return lower_function(b, eqn, functools.partial(as_pallas_call, **eqn.params), operands)

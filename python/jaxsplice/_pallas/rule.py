"""These are the compiler's rules for a Pallas kernel, on its own or inside other code such as a fused function."""

import dataclasses
import functools
from typing import Any

from jax.extend.core import Primitive

from .. import _compat
from .._compiler.lowering import Builder, LazyArray, Plan, Ref, Refusal, Setting, defined_as, planner
from .arrays import Arrays, check_arrays
from .cores import as_pallas_call
from .grid import axis_names, lower_grid

# This is a pallas_call that is a whole piece. It has two more parameters: the symbolic sizes, or `symbols`, whose
# values are its last operands, and any `log`, which is its last result.
whole_kernel_p = Primitive("jaxsplice_whole_kernel")


@planner("jaxsplice_whole_kernel", "The grid", takes_keys=True)
def _plan_kernel(setting: Setting, eqn: Any) -> Plan:
    mapping = eqn.params["grid_mapping"]
    check_arrays([v.aval for v in eqn.invars], eqn.params)
    bodies = [*(block.index_map_jaxpr for block in mapping.block_mappings), eqn.params["jaxpr"]]
    sizes = [size if isinstance(size, int) else None for size in mapping.grid]
    grid = {name: sizes[k] for name, k in axis_names(mapping).items()}
    return Plan(_lower_kernel, bodies, dataclasses.replace(setting, grid=grid))


def _lower_kernel(b: Builder, eqn: Any, *operands: LazyArray | Ref) -> list[LazyArray]:
    log = eqn.params.get("log")
    if log:
        log.clear(b)
    arrays = Arrays(b, [v.aval for v in eqn.invars], operands, eqn.params)
    lower_grid(b, arrays, eqn.params, log and log.buffer)
    results = [array.buffer for array in arrays.outputs]
    if log:
        results.append(log.buffer)
    b.result_buffers.update(results)
    return [Ref.dense(buffer).read() for buffer in results]


@planner("pallas_call", "The grid")
def _plan_pallas_call(setting: Setting, eqn: Any) -> Plan:
    if eqn.params["interpret"] or any(_compat.is_ref_aval(v.aval) for v in eqn.invars):
        raise Refusal(f"a pallas_call {'with interpret=True' if eqn.params['interpret'] else 'on refs'}")
    if setting.platform == "cuda":
        from .._compat import pallas  # importing Pallas is slow

        if pallas.names_gpu_back_end(eqn.params):
            raise Refusal("a pallas_call for one of JAX's own back ends", is_call=True)
    return _plan_kernel(setting, eqn)


@planner("mpmd_map", "The grid")
def _plan_over_cores(setting: Setting, eqn: Any) -> Plan:
    takes_refs = any(_compat.is_ref_aval(v.aval) for v in eqn.invars)
    if eqn.params["interpret"] or len(eqn.params["meshes"]) != 1 or takes_refs:
        raise Refusal("a pl.kernel that is interpreted, takes refs, or has several meshes")
    if setting.platform == "cuda":
        raise Refusal("a pl.kernel", is_call=True)
    return defined_as(setting, eqn, functools.partial(as_pallas_call, **eqn.params))

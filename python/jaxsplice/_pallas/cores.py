"""pl.kernel and pl.core_map run a kernel once for each core of a mesh. Here the cores become the steps of a grid."""

from typing import Any

import jax

from .. import _compat
from .._base.errors import UnsupportedError
from .promises import MARK


def as_pallas_call(*operands: Any, **params: Any) -> list[Any]:
    """Do as JAX's primitive mpmd_map does with these operands and parameters, by means of a pallas_call."""
    from jax.experimental import pallas as pl  # importing Pallas is slow

    if len(params["meshes"]) != 1 or params["external_meshes"]:
        raise UnsupportedError("jaxsplice cannot compile a Pallas kernel over several meshes of cores. Use one mesh")
    (mesh,) = params["meshes"]
    (jaxpr,) = params["jaxprs"]
    results = params["out_avals"]
    scratch = [v.aval for v in jaxpr.invars[len(operands) + len(results) :]]

    def kernel(*refs: Any) -> None:
        _compat.evaluate(jaxpr, refs)

    return list(
        pl.pallas_call(
            kernel,
            [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in results],
            grid=tuple(mesh.shape.items()),
            scratch_shapes=[pl.MemoryRef(aval.inner_aval, aval.memory_space) for aval in scratch],
            input_output_aliases=dict(params["input_output_aliases"]),
            name=params["name"] or jaxpr.debug_info.func_name,
            debug=params["debug"],
            metadata={MARK: " ".join(["parallel"] * len(mesh.shape))},
        )(*operands)
    )

"""From a pallas_call to C++, and from generated C++ to an image."""

import os
import shlex
from collections.abc import Sequence
from typing import Any

from .. import _compat, _kernels, _module, _toolchain
from .._codegen import source, text
from .._errors import UnsupportedError
from . import grid

# A call of ours has this key in its metadata, with its dimension semantics. JAX's rules pass metadata on.
MARK = "jaxsplice"


def semantics_of(compiler_params: Any) -> list[str]:
    """From our parameters or the TPU's."""
    kinds = getattr(compiler_params, "dimension_semantics", None) or ()
    return [str(getattr(kind, "value", kind)) for kind in kinds]


def translate(avals: Sequence[Any], params: dict[str, Any], give_scratch: bool) -> tuple[grid.Kernel, source.Source]:
    mark = (params["metadata"] or {}).get(MARK)
    kernel = grid.lower_call(avals, params, (mark or "").split() or semantics_of(params["compiler_params"]))
    name = _compat.kernel_name(params)
    if len(kernel.read) + len(kernel.written) > source.MAX_ARRAYS + (not give_scratch):
        raise UnsupportedError(f"the kernel {name} has over 64 arrays. Stack some of them into one")
    result = source.to_source(kernel.tasks, name, kernel.read, kernel.written, give_scratch)
    if params["debug"]:
        print(f"The kernel {result.name}:\n{params['jaxpr']}\n\nIts grid mapping:\n{params['grid_mapping']}\n")
        print(f"Its tile IR:\n{text.to_text([*kernel.tasks.prologue, *kernel.tasks.body])}\n")
        print(f"Its C++:\n{source.to_library([result])[0]}")
    return kernel, result


def recipe_for(sources: Sequence[source.Source]) -> tuple[_toolchain.Recipe, list[str]]:
    """How to build the kernels into one image, and their names in it."""
    code, names = source.to_library(sources)
    flags = (*source.FLAGS, *shlex.split(os.environ.get("JAXSPLICE_PALLAS_FLAGS", "")))
    return _toolchain.Recipe(_toolchain.host_target(), inline=code, flags=flags), names


def compile_sources(sources: Sequence[source.Source]) -> tuple[_module.Image, list[str]]:
    recipe, names = recipe_for(sources)
    return _kernels.build_image(recipe, f"the generated kernel {names[0]}")[0], names

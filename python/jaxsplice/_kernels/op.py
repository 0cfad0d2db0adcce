"""One call of a C++ kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import _call, _compat, _module
from .._base.errors import UnsupportedError
from .._module import Slice
from . import checking, state
from .attributes import Encoded


@dataclass(frozen=True, repr=False)
class KernelOp(_call.GufuncOp):
    image: _module.Image
    overload: int
    attributes: tuple[Encoded, ...]
    runs_on_gpu: bool
    scratch_bytes: int = field(default=0, kw_only=True)  # that it is likely to ask its context for, where known
    why_serial: str | None = field(default=None, kw_only=True)
    states: tuple[state.Resource, ...] = field(default=(), kw_only=True)  # those that its attributes name

    @property
    def serial(self) -> bool:
        return self.why_serial is not None

    def thunk(self, ctx: _compat.LoweringContext, operands: Sequence[Slice], results: Sequence[Slice]) -> _module.Thunk:
        updated = dict(zip(self.in_place, results, strict=False))
        slices = (
            *(updated.get(i, operand) for i, operand in enumerate(operands)),
            *results[len(updated) :],
            *(Slice(_module.Allocation(dtype, shape, data=data)) for dtype, shape, data in self.attributes),
        )
        return self.launch(ctx, slices)

    def launch(self, ctx: _compat.LoweringContext, slices: tuple[Slice, ...]) -> _module.Launch:
        """With a slice for each of the function's parameters."""
        if _compat.platform_of(ctx) == "cuda" and not self.runs_on_gpu:
            raise self.cpu_only()
        for resource in self.states:
            if _compat.is_exporting(ctx):
                raise UnsupportedError(f"cannot export {self.name}: {self.tie_to_process}")
            ctx.module_context.add_keepalive(resource)
        return _module.Launch(checking.image_for(self.image), self.name, self.overload, slices, self.serial)

    @property
    def tie_to_process(self) -> str | None:
        """Why it cannot run in a process without Python, if so."""
        if not self.states:
            return None
        return f"its {self.states[0].type_name} is an object of this process. Pass what that holds as operands"

    def cpu_only(self) -> UnsupportedError:
        return UnsupportedError(
            f"{self.name} runs only on the CPU, but is being compiled for cuda. Mark its function "
            "JAXSPLICE_HOST_DEVICE and load it from a .cu file; or write a launcher there, with js::Context& and only "
            "js::In, js::Out or js::InOut for arrays, even of rank 0; or move its operands with "
            "jax.device_put(x, jax.devices('cpu')[0])"
        )

    def run_eagerly(self, operands: Sequence[Any]) -> Sequence[Any] | None:
        return state.run_eagerly(self, self.states, operands)

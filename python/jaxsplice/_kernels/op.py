"""One call of a C++ kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .. import _call, _compat, _module
from .._errors import UnsupportedError
from .._module import Slice
from .attributes import Encoded


@dataclass(frozen=True, repr=False)
class KernelOp(_call.GufuncOp):
    image: _module.Image
    overload: int
    attributes: tuple[Encoded, ...]
    runs_on_gpu: bool
    scratch_bytes: int = field(default=0, kw_only=True)  # that it is likely to ask its context for, where known

    def thunk(self, ctx: _compat.LoweringContext, operands: Sequence[Slice], results: Sequence[Slice]) -> _module.Thunk:
        if _compat.platform_of(ctx) == "cuda" and not self.runs_on_gpu:
            raise cpu_only(self.name)
        updated = dict(zip(self.in_place, results, strict=False))
        slices = (
            *(updated.get(i, operand) for i, operand in enumerate(operands)),
            *results[len(updated) :],
            *(Slice(_module.Buffer(dtype, shape, data=data)) for dtype, shape, data in self.attributes),
        )
        return _module.Launch(self.image, self.name, self.overload, slices)


def cpu_only(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} runs only on the CPU, but is being compiled for cuda. Mark its function JAXSPLICE_HOST_DEVICE and "
        "load it from a .cu file; or write a launcher there, with js::Context& and only js::In, js::Out or js::InOut "
        "for arrays; or move its operands with jax.device_put(x, jax.devices('cpu')[0])"
    )

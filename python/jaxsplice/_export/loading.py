"""Makes an export's code known to this process, and calls its function."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from .. import _call, _compat, _existing, _module, _native, _toolchain
from .._base.errors import LoadError
from .._callbacks import ordering, pickles, references, streaming
from .._callbacks.channel import Channel
from .._module import CallbackKind
from . import programs
from .container import Contents
from .saving import PLACEHOLDER, known_variants


def _choose(variants: list[_module.Image], what: str) -> _module.Image:
    host = _toolchain.host_target()
    if variants[0].triple == _module.NATIVE_TRIPLE:
        return variants[0]
    if variants[0].triple == _module.PTX_TRIPLE:  # any others are machine code, each for one kind of GPU
        gpus = tuple(f"sm_{gpu}" for gpu in _toolchain.host_gpus()) if variants[1:] else ()
        return next((image for image in variants[1:] if image.features == gpus), variants[0])
    if variants[0].triple != host.triple:
        raise LoadError(
            f"{what} has code for another architecture, {variants[0].triple}, but this machine is {host.triple}. "
            "Save it again on such a machine"
        )

    def has(feature: str) -> bool:
        is_gpu = feature.startswith("sm_") and feature[3:].isdecimal()
        return all(gpu >= int(feature[3:]) for gpu in _toolchain.host_gpus()) if is_gpu else feature in host.features

    chosen = next((image for image in variants if all(map(has, image.features))), variants[-1])
    _toolchain.check_runs_here(_toolchain.target_of(chosen.data, what), what)
    return chosen


def load_code(contents: Contents, what: str, trust: bool) -> None:
    if (contents.images or contents.pickles) and trust is not True:
        kinds = ["native code"] * bool(contents.images) + ["pickled callbacks"] * bool(contents.pickles)
        raise LoadError(
            f"{what} holds {' and '.join(kinds)}, which can do anything to this machine. If you trust whoever made "
            "it, pass trust=True"
        )
    saved, running = contents.made_with["python"], platform.python_version()
    if contents.pickles and saved.split(".")[:2] != running.split(".")[:2]:
        raise LoadError(
            f"{what} has callbacks that were pickled by Python {saved}, which Python {running} cannot run. Load it "
            "with that version, or save it with callbacks named by jaxsplice.register_callback"
        )
    for variants, chosen in [(variants, _choose(variants, what)) for variants in contents.images]:
        try:
            if chosen.triple == _module.PTX_TRIPLE:
                _native.load_ptx(variants[0].digest, chosen.data)
            elif chosen.triple == _module.NATIVE_TRIPLE:
                _existing.import_named(chosen)
            else:
                _native.load_image(variants[0].digest, chosen.data, b"", b"")
        except RuntimeError as error:
            raise LoadError(f"cannot load the code in {what}: {error}") from None
        known_variants[variants[0].digest] = variants
    for blob in contents.pickles:
        pickles.trust(blob)


@dataclass(frozen=True, repr=False)
class _MarkOp(_call.Op):
    """Does nothing but tell `ordering` that the program has our effects."""

    name: str
    side_effect: _compat.Effect
    mark: ordering.Mark

    @property
    def effect(self) -> _compat.Effect:
        return self.side_effect

    def result_avals(self, avals: Sequence[_compat.Aval]) -> list[_compat.Aval]:
        return []

    def lower(self, ctx: _compat.LoweringContext, operands: Sequence[Any]) -> list[Any]:
        if not _compat.is_exporting(ctx):
            ordering.mark(ctx, self.mark)
        ctx.set_tokens_out(ctx.tokens_in)
        return []

    def batch(self, operands: Sequence[Any], batched: Sequence[bool]) -> list[Any]:
        return []


class Function:
    """A function from `jaxsplice.export.load`. Call it directly, or under `jax.jit` and `jax.grad`.

    `exported` is JAX's own `Exported` object.
    """

    __module__ = "jaxsplice.export"

    def __init__(self, exported: Any, modules: list[_module.Module]) -> None:
        self.exported: jax.export.Exported = exported
        self.__name__ = exported.fun_name
        self._names = list(programs.callbacks(modules, CallbackKind.NAMED))
        self._channel_data = programs.callbacks(modules, CallbackKind.CHANNEL)
        self._channels: dict[str, Channel] = {}
        _call.register()
        if exported.ordered_effects or exported.unordered_effects:
            ordering.install()
        mark = ordering.Mark.CHANNEL if self._channel_data else ordering.Mark.CALLBACK

        def call(*args: Any) -> Any:
            for effect in (*exported.ordered_effects, *exported.unordered_effects):
                _call.bind(_MarkOp("export", effect, mark))
            return exported.call(*args, **PLACEHOLDER if exported.in_tree.children()[1].num_leaves else {})

        self._call = jax.jit(call)

    @property
    def channels(self) -> dict[str, Channel]:
        """Those that it sends to or receives from, by name. Each is the newest of its name at first use."""
        if not self._channels:
            self._channels = {name: streaming.channel_for(name, data) for name, data in self._channel_data.items()}
        return dict(self._channels)

    def __call__(self, *args: Any) -> Any:
        for name in self._names:
            references.registered(name)
        _ = self.channels  # keeps any that it makes alive
        return self._call(*args)

    def __repr__(self) -> str:
        return f"<jaxsplice export of {self.__name__}({', '.join(map(str, self.exported.in_avals))})>"

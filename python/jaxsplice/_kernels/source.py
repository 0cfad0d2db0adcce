"""Where the kernels of a library came from. It is also what a pickle of them holds."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import _module, _toolchain
from .._base.errors import CompileError, LoadError
from .binding import check_libraries
from .derivative_code import ON_DEMAND
from .images import Entry, map_image
from .threads import why_serial

_PICKLE_FORMAT = 1


@dataclass(frozen=True, eq=False)
class Source:
    image: _module.Image
    entries: Mapping[str, Entry]
    what: str  # for messages
    serial: bool | None  # as the user gave it
    why_serial: str | None
    snapshot: _toolchain.Snapshot | None = None
    path: Path | None = None  # of a prebuilt library

    @staticmethod
    def built(recipe: _toolchain.Recipe, what: str, serial: bool | None) -> "Source":
        data, inputs = _toolchain.build_with_inputs(recipe)
        check_libraries(data, inputs.files, what)
        source = Source._of_snapshot(data, what, serial, _toolchain.Snapshot.take(recipe, inputs), recipe)
        if not source.variables_of_derivatives or ON_DEMAND not in recipe.defines:
            return source
        # A derivative that is built later has variables of its own, so this library must hold its derivatives.
        whole = dataclasses.replace(recipe, defines=tuple(x for x in recipe.defines if x != ON_DEMAND))
        try:
            return Source.built(whole, what, serial)
        except CompileError:  # the functions still work, and asking for a derivative raises
            return source

    @functools.cached_property
    def variables_of_derivatives(self) -> Sequence[str]:
        """The variables that one kernel may set and another's derivative may read."""
        if (
            self.snapshot is None
            or len(self.entries) == 1
            or not any(x.is_differentiable for x in self.entries.values())
        ):
            return ()
        return _toolchain.shared_variables(self.image.data, self.snapshot.own_texts()) or ()

    @staticmethod
    def _of_snapshot(
        data: bytes, what: str, serial: bool | None, snapshot: _toolchain.Snapshot, recipe: _toolchain.Recipe
    ) -> "Source":
        image, entries = map_image(data, what, recipe=recipe)
        return Source(image, entries, what, serial, why_serial(serial, data, snapshot.own_texts()), snapshot)

    @staticmethod
    def opened(data: bytes, path: Path, serial: bool | None, is_there: bool = True) -> "Source":
        image, entries = map_image(data, str(path), path if is_there else None)
        return Source(image, entries, str(path), serial, why_serial(serial, data, ()), path=path)

    def to_plain(self) -> dict[str, Any]:
        """Only built-in types, so that every later release can read it."""
        return {
            "format": _PICKLE_FORMAT,
            "image": self.image.data,
            "what": self.what,
            "serial": self.serial,
            "snapshot": self.snapshot and self.snapshot.to_plain(),
            "path": self.path and str(self.path),
        }

    @staticmethod
    def from_plain(fields: Mapping[str, Any]) -> "Source":
        if fields["format"] > _PICKLE_FORMAT:
            raise LoadError(f"these kernels were pickled in format {fields['format']}. Upgrade jaxsplice")
        data, what, serial = fields["image"], fields["what"], fields["serial"]
        if fields["snapshot"] is None:
            path = Path(fields["path"])
            return Source.opened(data, path, serial, is_there=path.is_file() and path.read_bytes() == data)
        snapshot = _toolchain.Snapshot.from_plain(fields["snapshot"])
        recipe, host = snapshot.recipe, _toolchain.host_target()
        if recipe.target.triple != host.triple or not set(recipe.target.features) <= set(host.features):
            snapshot = snapshot.for_target(dataclasses.replace(host, gpus=recipe.target.gpus))
            data, recipe = snapshot.build([], [])
        return Source._of_snapshot(data, what, serial, snapshot, recipe)

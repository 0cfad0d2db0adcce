"""Where the kernels of a library came from. It is also what a pickle of them holds."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import _module, _toolchain
from .._errors import LoadError
from .binding import check_libraries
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
        return Source._of_snapshot(data, what, serial, _toolchain.Snapshot.take(recipe, inputs), recipe)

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

"""Where the kernels of a library came from. It is also what a pickle of them holds."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import _module, _toolchain
from .._errors import LoadError
from .images import Entry, map_image

_PICKLE_FORMAT = 1


@dataclass(frozen=True, eq=False)
class Source:
    image: _module.Image
    entries: Mapping[str, Entry]
    what: str  # for messages
    serial: bool
    snapshot: _toolchain.Snapshot | None = None
    path: Path | None = None  # of a prebuilt library

    @staticmethod
    def built(recipe: _toolchain.Recipe, what: str, serial: bool) -> "Source":
        data, inputs = _toolchain.build_with_inputs(recipe)
        return Source(*map_image(data, what, recipe=recipe), what, serial, _toolchain.Snapshot.take(recipe, inputs))

    @staticmethod
    def opened(data: bytes, path: Path, serial: bool) -> "Source":
        return Source(*map_image(data, str(path), path), str(path), serial, path=path)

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
            is_there = path.is_file() and path.read_bytes() == data
            return Source(*map_image(data, what, path if is_there else None), what, serial, path=path)
        snapshot = _toolchain.Snapshot.from_plain(fields["snapshot"])
        recipe, host = snapshot.recipe, _toolchain.host_target()
        if recipe.target.triple != host.triple or not set(recipe.target.features) <= set(host.features):
            snapshot = snapshot.for_target(dataclasses.replace(host, gpus=recipe.target.gpus))
            data, recipe = snapshot.build([], [])
        return Source(*map_image(data, what, recipe=recipe), what, serial, snapshot)

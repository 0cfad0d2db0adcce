"""Builds more from a source, as it was when it was first built."""

import dataclasses
import functools
import hashlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .._base.errors import CompileError
from .._base.locations import include_dir
from .build import build_with_inputs
from .inputs import Inputs, contents_digest
from .recipe import Recipe
from .target import Target

_BINARY = (b"\x7fELF", b"!<arch>")
_OPTIONS = ("inline", "inline_is_cuda", "defines", "flags", "is_serial")


class Snapshot:
    """Keeps the text of the user's own files, so that an edit or a deletion does not reach later builds."""

    def __init__(self, recipe: Recipe, digests: dict[str, bytes], texts: dict[str, bytes]) -> None:
        self.recipe, self._digests, self._texts = recipe, digests, texts

    @staticmethod
    def take(recipe: Recipe, inputs: Inputs) -> "Snapshot":
        digests, texts = {}, {}
        own = (*(f"{folder}/" for folder in inputs.folders), *map(str, recipe.libraries))
        for name in inputs.files:
            # Our own headers are those of whichever release builds more.
            if not name.startswith(own) or name.startswith(f"{include_dir()}/jaxsplice/"):
                continue
            data = Path(name).read_bytes()
            digests[name] = hashlib.sha256(data).digest()
            if not data.startswith(_BINARY):
                texts[name] = data
        return Snapshot(recipe, digests, texts)

    def own_texts(self) -> Iterator[str]:
        """Yield the text of each of the user's sources and headers."""
        yield self.recipe.inline or ""
        yield from (text.decode(errors="replace") for text in self._texts.values())

    def for_target(self, target: Target) -> "Snapshot":
        return Snapshot(dataclasses.replace(self.recipe, target=target), self._digests, self._texts)

    def to_plain(self) -> dict[str, Any]:
        recipe = self.recipe
        return {
            "target": dataclasses.astuple(recipe.target),
            "paths": {key: list(map(str, getattr(recipe, key))) for key in ("sources", "include_dirs", "libraries")},
            "options": {key: getattr(recipe, key) for key in _OPTIONS},
            "digests": self._digests,
            "texts": self._texts,
        }

    @staticmethod
    def from_plain(fields: Mapping[str, Any]) -> "Snapshot":
        # Only the name of a library is not absolute.
        paths: Any = {
            key: tuple(Path(x) if x.startswith("/") else x for x in xs) for key, xs in fields["paths"].items()
        }
        recipe = Recipe(Target(*fields["target"]), **paths, **fields["options"])
        return Snapshot(recipe, fields["digests"], fields["texts"])

    def build(self, defines: Sequence[str], flags: Sequence[str]) -> tuple[bytes, Recipe]:
        """With more macros and flags. Returns the library, and what it was built from."""
        base = self._copy if self._changed() else self.recipe
        recipe = dataclasses.replace(base, defines=(*base.defines, *defines), flags=(*base.flags, *flags))
        library, inputs = build_with_inputs(recipe)
        if stale := self._changed().intersection(inputs.files):
            raise CompileError(f"{min(stale)} has changed since the kernel was loaded. Load it again")
        return library, recipe

    def _changed(self) -> set[str]:
        return {name for name, digest in self._digests.items() if contents_digest(name) != digest}

    @functools.cached_property
    def _copy(self) -> Recipe:
        """The recipe for a copy of the files, in a folder that stands for the root."""
        self._folder = tempfile.TemporaryDirectory(prefix="jaxsplice-")
        moved = lambda path: Path(self._folder.name, *Path(path).parts[1:])
        for name, text in self._texts.items():
            moved(name).parent.mkdir(parents=True, exist_ok=True)
            moved(name).write_bytes(text)
        recipe = self.recipe
        return dataclasses.replace(
            recipe, sources=tuple(map(moved, recipe.sources)), include_dirs=tuple(map(moved, recipe.include_dirs))
        )

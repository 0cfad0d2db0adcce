"""Builds more from a source, as it was when it was first built."""

import dataclasses
import functools
import hashlib
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .._errors import CompileError
from .build import build_with_inputs
from .inputs import Inputs, contents_digest
from .recipe import Recipe

_BINARY = (b"\x7fELF", b"!<arch>")


class Snapshot:
    """Keeps the text of the user's own files, so that an edit or a deletion does not reach later builds."""

    def __init__(self, recipe: Recipe, inputs: Inputs) -> None:
        self._recipe = recipe
        self._digests: dict[str, bytes] = {}
        self._texts: dict[str, bytes] = {}
        own = (*(f"{folder}/" for folder in inputs.folders), *map(str, recipe.libraries))
        for name in filter(lambda name: name.startswith(own), inputs.files):
            data = Path(name).read_bytes()
            self._digests[name] = hashlib.sha256(data).digest()
            if not data.startswith(_BINARY):
                self._texts[name] = data

    def build(self, defines: Sequence[str], flags: Sequence[str]) -> tuple[bytes, Recipe]:
        """With more macros and flags. Returns the library, and what it was built from."""
        base = self._copy if self._changed() else self._recipe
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
        recipe = self._recipe
        return dataclasses.replace(
            recipe, sources=tuple(map(moved, recipe.sources)), include_dirs=tuple(map(moved, recipe.include_dirs))
        )

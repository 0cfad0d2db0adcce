"""The files that a build read, and whether another build would read the same."""

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

# The preprocessor's mark on entering a file. Unlike a make rule, it can spell any name.
_ENTERED = re.compile(rb'^# \d+ "((?:[^"\\\n]|\\.)*)" 1((?: \d)*)$', re.MULTILINE)
_ESCAPE = re.compile(rb"\\([0-7]{3}|.)")
_PROBE = re.compile(rb'__has_include(?:_next)?\s*\(\s*[<"]([^>"\n]+)')
_EMBEDDED = re.compile(rb'(?:\.incbin\s+\\?|#\s*embed\s*)"([^"\\\n]+)')


@dataclass(frozen=True)
class Inputs:
    files: list[str]
    folders: list[str]  # where a new file could take the place of one of `files`
    names: list[str]  # looked for, and perhaps not found

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name in self.files:
            digest.update(contents_digest(name))
        wanted: dict[str, set[tuple[str, ...]]] = {}
        for name in (*self.files, *self.names):
            parts = tuple(filter(None, name.split("/")))
            for i, part in enumerate(parts):
                wanted.setdefault(part, set()).add(parts[i:])
        for folder in self.folders:
            entries = sorted(wanted.keys() & _listing(folder))
            paths = (os.path.join(folder, *tail) for entry in entries for tail in sorted(wanted[entry]))
            digest.update(b"\0".join(os.fsencode(path) for path in paths if os.path.isfile(path)))
        return digest.hexdigest()

    def changed_since(self, time_ns: int) -> bool:
        try:
            return any(os.stat(name).st_ctime_ns > time_ns for name in self.files)
        except OSError:
            return True


def collect(
    sources: Iterable[Path], preprocessed: Iterable[bytes], linked: bytes, folders: Iterable[Path], work: Path
) -> Inputs:
    """From the output of the preprocessor and of the linker's --trace. Files in `work` do not count."""
    own, system = set(sources), set[Path]()
    for text in preprocessed:
        for name, flags in set(_ENTERED.findall(text)):
            (system if b"3" in flags else own).add(Path(os.fsdecode(_ESCAPE.sub(_unescape, name))).absolute())
    own = {path.resolve() if work in path.parents else path for path in own if path.is_file()}  # nvcc is given links
    places = {*folders, *(path.parent for path in own)} - {work}
    texts = [path.read_bytes() for path in own]
    names = {os.fsdecode(name) for text in texts for name in _PROBE.findall(text)}
    for name in {os.fsdecode(name) for text in texts for name in _EMBEDDED.findall(text)}:
        system.update(place / name for place in (Path.cwd(), *places))
    for line in os.fsdecode(linked).splitlines():
        # A member of an archive is "(archive)member" or "archive(member)", by the linker.
        system.update(Path(name).absolute() for name in (line, *re.split(r"[()]", line)) if name)
    files = sorted(str(path) for path in own | system if os.path.isfile(path) and work not in path.parents)
    names.update(os.path.basename(name)[:-1] + "so" for name in files if name.endswith(".a"))
    return Inputs(files, sorted(map(str, places)), sorted(names))


def _unescape(match: re.Match[bytes]) -> bytes:
    code = match[1]
    return bytes([int(code, 8)]) if len(code) == 3 else {b"n": b"\n", b"t": b"\t"}.get(code, code)


def contents_digest(name: str) -> bytes:
    try:
        with open(name, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError:
        return b"unreadable"


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []

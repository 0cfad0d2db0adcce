"""Built libraries on disk, by the digest of what they were built from.

An entry is one file: a checksum, a line of JSON that lists its inputs, and the library. It appears
by a rename, so there are no locks to go stale, and builders that race only repeat each other's work.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from .._base.errors import Error
from .._base.files import replacing
from .inputs import Inputs

_DEFAULT_MEGABYTES = 512
_ABANDONED_SECONDS = 3600


def folder() -> Path:
    """Each user has a folder of their own, since whoever can write an entry can run code."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("JAXSPLICE_CACHE_DIR") or os.path.join(home, "jaxsplice")
    return Path(os.path.expanduser(root)).absolute() / f"kernels-{os.geteuid()}"


def size_limit() -> int:
    setting = os.environ.get("JAXSPLICE_CACHE_MB") or _DEFAULT_MEGABYTES
    try:
        return int(float(setting) * 2**20)
    except (ValueError, OverflowError):
        raise Error(f"JAXSPLICE_CACHE_MB must be a number of megabytes, not {setting!r}") from None


def entries() -> list[tuple[Path, os.stat_result]]:
    """Least recently used first."""
    found = []
    for path in (*folder().glob("*.kernel"), *folder().glob("*.so")):
        with contextlib.suppress(OSError):
            found.append((path, path.stat()))
    return sorted(found, key=lambda entry: entry[1].st_mtime_ns)


def summary() -> str:
    sizes = [info.st_size for _, info in entries()]
    return f"{folder()}: {len(sizes)} entries, {sum(sizes) / 2**20:.1f} of {size_limit() / 2**20:g} MB"


def find(recipe_key: str, compiler_key: str | None) -> tuple[bytes, Inputs] | None:
    """A library whose inputs have not changed since. With no `compiler_key`, any compiler's will do."""
    paths = [folder() / f"{recipe_key}-{compiler_key}.kernel"]
    for path in paths if compiler_key else folder().glob(f"{recipe_key}-*.kernel"):
        try:
            with path.open("rb") as file:
                info = os.fstat(file.fileno())
                checksum, body = file.read(32), file.read()
        except OSError:
            continue
        if not _is_private(info) or checksum != _checksum(path, body):
            continue
        header, library = body.split(b"\n", 1)
        fingerprint, inputs = json.loads(header)
        if Inputs(**inputs).fingerprint() == fingerprint:
            with contextlib.suppress(OSError):
                os.utime(path)
            return library, Inputs(**inputs)
    return None


def store(recipe_key: str, compiler_key: str, inputs: Inputs, fingerprint: str, library: bytes) -> None:
    path = folder() / f"{recipe_key}-{compiler_key}.kernel"
    body = json.dumps([fingerprint, dataclasses.asdict(inputs)]).encode() + b"\n" + library
    try:
        _write(path, _checksum(path, body) + body)
    except OSError as error:
        warnings.warn(
            f"jaxsplice cannot write to its cache in {path.parent} ({error.strerror}), so it will compile this "
            "source every time. Set JAXSPLICE_CACHE_DIR to a folder that you can write to",
            stacklevel=2,
        )
        return
    trim(size_limit())


def cached_file(library: bytes) -> Path:
    """A file that holds just these bytes, and outlasts the process. Raises OSError."""
    path = folder() / f"{hashlib.sha256(library).hexdigest()[:32]}.so"
    if path.is_file() and _is_private(path.stat()) and path.read_bytes() == library:
        os.utime(path)
    else:
        _write(path, library)
    if not _is_private(path.parent.stat()):
        raise PermissionError(f"others can write to {path.parent}")
    return path


def _is_private(info: os.stat_result) -> bool:
    return info.st_uid == os.geteuid() and not info.st_mode & 0o022


def _write(path: Path, data: bytes) -> None:
    path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with replacing(path, 0o600) as file:
        file.write(data)


def remembered(identity: object, make: Callable[[], bytes]) -> bytes:
    """For something that depends on nothing but `identity`."""
    key, nothing = hashlib.sha256(ascii(identity).encode()).hexdigest()[:32], Inputs([], [], [])
    if found := find(key, "fixed"):
        return found[0]
    store(key, "fixed", nothing, nothing.fingerprint(), data := make())
    return data


def trim(limit: int) -> None:
    """Drops the least recently used entries, and what killed builders left behind."""
    listed = entries()
    excess = sum(info.st_size for _, info in listed) - limit
    for path, info in listed:
        if excess > 0:
            path.unlink(missing_ok=True)
            excess -= info.st_size
    for path in folder().glob("*.partial"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def _checksum(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).digest()

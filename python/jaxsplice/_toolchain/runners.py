"""Where a tool runs: on this machine, or in a container to and from which its files are copied."""

import abc
import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from .._base.errors import CompileError
from . import processes

Done = subprocess.CompletedProcess[bytes]
# A Path is a place on this machine. A str is passed as it is.
Argument = str | Path
_MOUNT = "/jaxsplice-job"


class Runner:
    """Runs tools on this machine."""

    is_local = True

    def run(self, command: Sequence[Argument], inputs: Collection[Path] = (), outputs: Collection[Path] = ()) -> Done:
        return processes.run(command)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, vars(self).values()))})"


class _Isolated(Runner, abc.ABC):
    is_local = False

    def run(self, command: Sequence[Argument], inputs: Collection[Path] = (), outputs: Collection[Path] = ()) -> Done:
        """Each file keeps its whole path, under one folder, so that relative includes still work."""
        with tempfile.TemporaryDirectory(prefix="jaxsplice-job-") as job:
            mirror = lambda path: Path(job + os.path.abspath(path))
            for path in (*inputs, *outputs):
                mirror(path).parent.mkdir(parents=True, exist_ok=True)
            for path in inputs:
                shutil.copyfile(path, mirror(path))
            done = self._run_in([_MOUNT + os.path.abspath(x) if isinstance(x, Path) else x for x in command], job)
            for path in outputs:
                if done.returncode == 0 and mirror(path).is_file():
                    shutil.move(mirror(path), path)
        done.stderr = done.stderr.replace(_MOUNT.encode(), b"")
        return done

    @abc.abstractmethod
    def _run_in(self, command: list[str], job: str) -> Done:
        """With the folder `job` at _MOUNT."""


def _program(names: Sequence[str], remedy: str) -> str:
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    raise CompileError(f"{' or '.join(names)} was not found. {remedy}")


class Bubblewrap(_Isolated):
    """Runs tools under bubblewrap, with `root` as their read-only file system, and no network."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self._root = Path(root).absolute()
        if not self._root.is_dir():
            raise CompileError(f"the root folder {self._root} does not exist")

    def _run_in(self, command: list[str], job: str) -> Done:
        options = [
            "--unshare-all",
            "--die-with-parent",
            "--clearenv",
            "--setenv",
            "PATH",
            "/usr/local/bin:/usr/bin:/bin",
        ]
        for entry in sorted(self._root.iterdir()):
            if entry.name not in ("proc", "dev", "tmp", "sys"):
                source = ["--symlink", os.readlink(entry)] if entry.is_symlink() else ["--ro-bind", str(entry)]
                options += [*source, f"/{entry.name}"]
        options += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--bind", job, _MOUNT, "--chdir", _MOUNT]
        return processes.run(
            [_program(["bwrap"], "Install it (on Debian: apt-get install bubblewrap)"), *options, "--", *command]
        )


class Container(_Isolated):
    """Runs each tool in a new container of a Docker or podman image, without network, and then removes that."""

    def __init__(self, image: str, engine: str | None = None) -> None:
        if not image or image.startswith("-"):
            raise ValueError(f"{image!r} is not the name of an image")
        self._image, self._engines = image, [engine] if engine else ["docker", "podman"]

    def _run_in(self, command: list[str], job: str) -> Done:
        engine = _program(self._engines, f"Install one, to use the image {self._image}")
        name = f"jaxsplice-{secrets.token_hex(8)}"

        def manage(*arguments: str) -> None:
            if (done := processes.run([engine, *arguments])).returncode != 0:
                said = done.stderr.decode(errors="replace").strip()
                raise CompileError(f"{engine} {arguments[0]} failed for the image {self._image}: {said}")

        options = ["--name", name, "--network", "none", "--user", "0", "--entrypoint", command[0]]
        try:
            manage("create", *options, self._image, *command[1:])
            manage("cp", f"{job}/.", f"{name}:{_MOUNT}")
            done = processes.run([engine, "start", "--attach", name])
            manage("cp", f"{name}:{_MOUNT}/.", job)
            return done
        finally:
            processes.run_regardless([engine, "rm", "--force", name])

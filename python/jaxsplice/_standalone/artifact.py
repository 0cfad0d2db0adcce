"""Runs a library that has been built, natively or under QEMU.

The library is linked into a small program, the "driver", which glue.py writes. The driver reads the bytes of the inputs
from its standard input, and writes those of the results to its standard output.
"""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .. import _compat
from .._base.errors import Error, LoadError
from .._base.locations import cpp_dir
from .._base.once import once
from .._steps.memory import Var
from .._toolchain import discovery, ziglang
from .building import FREESTANDING
from .glue import Glue


class Artifact:
    """An artifact is the library that `jaxsplice.aot.build` made.

    It has the paths `library`, `static_library` and `header`, and its `name`, `target` and `workspace_bytes`.
    """

    __module__ = "jaxsplice.aot"

    def __init__(self, glue: Glue, target: str, files: list[Path]) -> None:
        self._glue = glue
        self.name: str = glue.name
        self.target: str = target
        self.library, self.static_library, self.header = files
        self.workspace_bytes: int = glue.workspace_bytes
        self._linked = self.static_library if target.startswith("hexagon") else self.library
        self._digest = _digest(self._linked)
        self._command = once(self._make_driver)

    def __repr__(self) -> str:
        return f"<jaxsplice artifact {self.library} for {self.target}>"

    def run(self, *arrays: Any) -> Any:
        """Runs the library in a new process, under QEMU unless it is for this machine. For testing, not for speed.

        Returns what the function does, with NumPy arrays, and updates any refs.
        """
        plan = self._glue.plan
        leaves, tree = jax.tree.flatten(arrays, is_leaf=_compat.is_ref)
        if tree != plan.input_tree:
            raise TypeError(f"{self.name} was built for arguments like {plan.input_tree}, but got {tree}")
        data = b"".join(self._input_bytes(i, *pair) for i, pair in enumerate(zip(plan.inputs, leaves, strict=True)))
        values = self._run_driver(data, [*plan.written, *plan.outputs])
        for var in plan.written:
            leaves[plan.inputs.index(var)][...] = values[var]
        return plan.output_tree.unflatten(values[var].copy() for var in plan.outputs)

    def _run_driver(self, data: bytes, results: list[Var]) -> dict[Var, np.ndarray]:
        """Run the driver on the bytes of the inputs, and return the value of each result."""
        process = subprocess.run(self._command(), input=data, capture_output=True, check=False)
        # The results come last, after anything that a kernel has printed.
        start = len(process.stdout) - sum(var.whole.nbytes for var in results)
        if process.returncode != 0 or start < 0:
            message = process.stderr.decode(errors="replace").strip()
            if "decode_packet" in message:
                message += ". This QEMU lacks an instruction. Build for hexagon-v68, or use QEMU 8.1 or later"
            outcome = "failed" if process.returncode == 1 else f"ended with {process.returncode}"
            raise Error(f"{self.name} {outcome}: {message}")
        values = {}
        for var in results:
            end = start + var.whole.nbytes
            values[var] = np.frombuffer(process.stdout[start:end], var.dtype).reshape(var.shape)
            start = end
        return values

    def _input_bytes(self, index: int, var: Var, x: Any) -> bytes:
        if var in self._glue.plan.written and not _compat.is_ref(x):
            raise TypeError(f"input {index} of {self.name} is updated in place, so it must be a ref")
        array = np.asarray(x[...] if _compat.is_ref(x) else x)
        if array.shape != var.shape or var.dtype not in (array.dtype, jax.dtypes.canonicalize_dtype(array.dtype)):
            raise TypeError(
                f"input {index} of {self.name} must be {var.whole}, but is {array.dtype}{list(array.shape)}"
            )
        return array.astype(var.dtype, copy=False).tobytes()

    def _make_driver(self) -> list[str]:
        """Build the driver in a temporary folder, and return the command that runs it."""
        if not self._linked.is_file() or _digest(self._linked) != self._digest:
            raise LoadError(f"{self._linked} has been changed or removed since it was built. Build it again")
        is_hexagon = self.target.startswith("hexagon")
        emulator = _emulator(self.target)
        if is_hexagon and ziglang.folder() is None:
            raise LoadError(f"running Hexagon code needs the compiler's builtins. {ziglang.REMEDY}")
        tools = discovery.open_hexagon(self.target, hvx=False) if is_hexagon else discovery.toolchain(self.target)
        self._folder = tempfile.TemporaryDirectory(prefix="jaxsplice-")  # removed along with the artifact
        work = Path(self._folder.name)
        if os.statvfs(work).f_flag & os.ST_NOEXEC:
            raise LoadError(
                f"cannot run {self.name}, because the temporary folder {work.parent} is mounted noexec. Set TMPDIR to "
                "a folder from which programs can run"
            )
        (work / self.header.name).write_text(self._glue.header())
        source = work / "driver.cpp"
        source.write_text(self._glue.driver())
        library = Path(shutil.copy(self._linked, work))
        main = tools.compile(source, work / "driver.o", include_dirs=[cpp_dir()], flags=FREESTANDING)
        flags = ["-static"] if is_hexagon else ["-Wl,-rpath,$ORIGIN"]
        return [*emulator, str(tools._link([main, library], work / "driver", flags))]


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _emulator(target: str) -> list[str]:
    """Return what must go in front of a command for it to run on this machine: QEMU and its options, or nothing."""
    machine = target.partition("-")[0]
    if machine in ("host", platform.machine()):
        return []
    qemu = shutil.which(f"qemu-{machine}") or shutil.which(f"qemu-{machine}-static")
    if qemu is None:
        raise LoadError(f"qemu-{machine} was not found. Install it (on Debian: apt-get install qemu-user)")
    if machine != "hexagon":
        return [qemu, "-L", f"/usr/{machine}-linux-gnu"]
    version = subprocess.run([qemu, "--version"], capture_output=True, text=True, check=False).stdout
    if re.search(r"version ([67]\.|8\.0)", version):  # these versions know no other Hexagon CPU
        return [qemu, "-cpu", "v67"]
    return [qemu]

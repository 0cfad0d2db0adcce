"""Finding and running the host's C++ compiler."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .._base.errors import CompileError
from .runners import Argument, Done, Runner

_MAX_OUTPUT = 50_000
_USUAL_NAMES = ("c++", "g++", "clang++")
_REMEDY = "Install g++ or clang (on Debian or Ubuntu: apt-get install g++), or set CXX to a compiler"


@dataclass(frozen=True)
class Compiler:
    """Or another tool of a toolchain."""

    command: tuple[str, ...]
    runner: Runner = field(default_factory=Runner)
    verbose: bool = False

    @property
    def identity(self) -> list[object]:
        """Changes when the compiler does, and is found without running it."""
        paths = filter(None, map(shutil.which, self.command))
        files = [(os.path.realpath(path), os.stat(path)) for path in paths]
        return [*self.command[1:], *((name, info.st_size, info.st_mtime_ns) for name, info in files)]

    def run(
        self, arguments: Sequence[Argument], failure: str, inputs: Collection[Path] = (), outputs: Collection[Path] = ()
    ) -> Done:
        command = list(map(str, [*self.command, *arguments]))
        if self.verbose:
            print(shlex.join(command), file=sys.stderr)
        try:
            done = self.runner.run([*self.command, *arguments], inputs, outputs)
        except OSError as error:
            raise CompileError(f"cannot run the compiler {command[0]}: {error.strerror}. {_REMEDY}") from None
        if done.returncode != 0:
            output = done.stderr.decode(errors="replace").strip() or f"It ended with status {done.returncode}."
            output = output[:_MAX_OUTPUT]
            if reason := re.search("static.assert(?:ion)? failed.*?(a kernel .*)", output):
                failure += f" ({reason[1]})"
            if re.search("unable to deduce .auto|<overloaded function type>", output):
                output += "\n\nFor a template, give JAXSPLICE_KERNEL each function, as in f<float>, f<double>."
            if re.search(r"expected primary-expression before .>.(?s:.*)JAXSPLICE_DIFFERENTIABLE", output):
                output += "\n\nJAXSPLICE_DIFFERENTIABLE takes the name of a template with the one parameter T."
            if re.search(
                "calling a (constexpr )?__host__ function|is undefined in device code|Unresolved extern", output
            ):
                output += "\n\nIn a .cu file, mark each kernel and all that it calls JAXSPLICE_HOST_DEVICE."
                output += " Define those in that file or a header. For std::complex and the like, use cuda::std."
                output += " A global or a table must be local, or an attribute. A launcher takes js::Context& first."
            if re.search("__(global|device)__. does not name a type|unknown type name .__(global|device)__", output):
                output += "\n\nFor CUDA, name the file .cu, or give load_inline cuda=True."
            raise CompileError(f"{failure}:\n{output}\n\nThe command was: {shlex.join(command)}")
        return done


def find_compiler() -> Compiler | None:
    return find_tool("CXX", _USUAL_NAMES)


def find_tool(variable: str, usual_names: Sequence[str]) -> Compiler | None:
    """The compiler that an environment variable names, or else the first on the PATH."""
    setting = os.environ.get(variable, "").strip()
    if not setting:
        return next((Compiler((path,)) for path in map(shutil.which, usual_names) if path), None)
    try:
        name, *arguments = [setting] if shutil.which(setting) else shlex.split(setting)
    except ValueError as error:
        raise CompileError(f"cannot read {variable}={setting!r}: {error}") from None
    if path := shutil.which(name):
        return Compiler((os.path.abspath(path), *arguments))
    raise CompileError(f"{variable} names the compiler {name!r}, which was not found. Correct {variable}, or unset it")


def no_compiler(is_generated: bool = False) -> CompileError:
    remedy = f"Run pip install 'jaxsplice[compiler]', which brings one. Or: {_REMEDY}" if is_generated else _REMEDY
    return CompileError(f"no C++ compiler was found: the PATH has none of {', '.join(_USUAL_NAMES)}. {remedy}")

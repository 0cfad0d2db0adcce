"""Checks the C++ declarations of Fortran procedures against the prototypes that gfortran writes for them.

The C++ compiler does the comparing, on a file that includes the source and ends in an assertion for each procedure.
So typedefs and macros mean what they do in the real build.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .._base.errors import CompileError
from .compiler import Compiler
from .runners import Argument

_PROTOTYPE = re.compile(r"^([\w ]+?) (\w+) \((.*)\);$", re.MULTILINE)
_PARAMETER = re.compile(r"(?:const )?([\w ]+?) ?(\*?)\w+")
_TYPES = {
    **{name: name for name in ("void", "float", "double", "char", "signed char", "short", "int", "long", "long long")},
    "int_least32_t": "int",  # a logical
    "__GFORTRAN_FLOAT_COMPLEX": "std::complex<float>",
    "__GFORTRAN_DOUBLE_COMPLEX": "std::complex<double>",
}
_NAMESPACE = "::jaxsplice::detail::fortran"
_MARK = "jaxsplice mismatch"


class _Procedure(NamedTuple):
    prototype: str
    types: list[str]  # of the result, and then of the parameters
    strings: int  # among its parameters


def _procedures(prototypes: str) -> dict[str, _Procedure]:
    found = {}
    for match in _PROTOTYPE.finditer(prototypes):
        result, name, listed = match.groups()
        parameters = [text for text in listed.split(", ") if text and text != "void"]
        visible = [text for text in parameters if not re.fullmatch(r"size_t \w+_len", text)]
        if "(" not in listed and "/*" not in listed:  # which gfortran writes for what C cannot express
            types = [_TYPES.get(result, "void"), *map(_parameter_type, visible)]
            found[name] = _Procedure(match[0], types, len(parameters) - len(visible))
    return found


def _parameter_type(text: str) -> str:
    match = _PARAMETER.fullmatch(text)
    is_known = match and match[1] in _TYPES and match[1] != "void"
    return _TYPES[match[1]] + match[2] if match and is_known else f"{_NAMESPACE}::Unknown"


def check(compiler: Compiler, arguments: Sequence[Argument], preprocessed: bytes, prototypes: str, probe: Path) -> None:
    """Raise CompileError if a declaration differs. `arguments` compile a C++ source, and end in its path."""
    words = set(re.findall(r"\w+(?=\s*\()", preprocessed.decode(errors="replace")))
    procedures = {name: procedure for name, procedure in _procedures(prototypes).items() if name in words}
    if not procedures:
        return
    # A qualified name finds what a using-directive brings in only if the source has not declared it.
    stand_ins = "".join(f"extern {_NAMESPACE}::Undeclared* {name};" for name in procedures)
    lines = ["#include <jaxsplice/detail/fortran_check.h>"]
    lines.append(f"namespace jaxsplice_stand_ins {{ {stand_ins} }} using namespace jaxsplice_stand_ins;")
    for name, (_, types, strings) in procedures.items():
        given = f"std::decay_t<decltype(::{name})>(), {_NAMESPACE}::Types<{', '.join(types)}>()"
        lines.append(f'static_assert({_NAMESPACE}::matches<{strings}>({given}), "{_MARK}" " {name}");')
    probe.write_text("\n".join(lines))
    *options, source = arguments
    done = compiler.runner.run([*compiler.command, *options, "-w", "-fsyntax-only", "-include", source, probe], (), ())
    if wrong := dict.fromkeys(re.findall(rf"{_MARK} (\w+)", done.stderr.decode(errors="replace"))):
        raise CompileError(
            f"{source} declares {', '.join(wrong)} otherwise than the Fortran source defines it. Make the types and "
            "the number of the parameters match these, with a pointer or a reference for each *:\n"
            + "\n".join(procedures[name].prototype for name in wrong)
        )

"""Fortran source as people save it, and the two ways in which gfortran would silently drop some of it."""

import re
from pathlib import Path

from .._base.errors import CompileError
from . import texts
from .recipe import FIXED_FORM

_SEQUENCE_COLUMNS = 8  # of a punched card, after column 72
_TRUNCATED = re.compile(r"^(.+):(\d+):(\d+): \w+: Line truncated", re.MULTILINE)
# What the preprocessor must see as it is: its own directives and comments, and strings.
_KEPT = r"""^[ \t]*#(?:.*\\\n)*.*|/\*(?s:.*?)\*/|'[^'\n]*'|"[^"\n]*\""""
_FREE = re.compile(rf"{_KEPT}|(?P<comment>!(?!\$).*)", re.MULTILINE)
_FIXED = re.compile(rf"{_KEPT}|^ {{5}}\S|(?P<comment>(?:^[cC*]|!)(?!\$).*)", re.MULTILINE)
_CONTINUED = {True: re.compile(r"\n {5}[^ 0\n]|\n\t[1-9]"), False: re.compile(r"&\s*\n[ \t]*&?")}  # by fixed form
# jaxspliceConfig.cmake looks for the same three things.
_DECLARATION = re.compile(r"^[ \t]*(?:dimension|real|double|integer|complex|logical)\b.*", re.MULTILINE)
_SIZE_OF_ONE = re.compile(r"(\w+) *\((?:[^()]*,)? *1 *\)")
_ARGUMENTS = re.compile(r"\b(?:subroutine|function|entry) +\w+ *\(([^()]*)\)")


def text_of(path: Path) -> str:
    """Return the text with Unix's line ends, and without the Ctrl-Z by which DOS marks the end of a file."""
    return re.sub(r"\r\n?", "\n", texts.text_of(path).partition("\x1a")[0])


def is_fixed_form(source: Path) -> bool:
    return source.suffix.lower() in FIXED_FORM


def suffix_for_gfortran(source: Path) -> str:
    """Return a suffix of the same meaning that gfortran knows. One in capitals asks for the preprocessor."""
    suffix = source.suffix.replace("77", "")
    return suffix if suffix.isupper() else suffix.lower()


def with_harmless_comments(text: str, fixed_form: bool) -> str:
    """Blank each `\\` and `/*` in a Fortran comment. The preprocessor would let those hide the lines that follow."""

    def cleaned(match: re.Match[str]) -> str:
        return re.sub(r"\\|/(?=\*)", " ", match[0]) if match["comment"] else match[0]

    return (_FIXED if fixed_form else _FREE).sub(cleaned, text)


def without_comments(text: str, fixed_form: bool) -> str:
    return (_FIXED if fixed_form else _FREE).sub(lambda match: "" if match["comment"] else match[0], text)


def has_sizes_of_one(text: str, fixed_form: bool) -> bool:
    """Whether it declares an argument as `A(1)`, which is how old code spells `A(*)`. gfortran would refuse `A(2)`."""
    code = _CONTINUED[fixed_form].sub(" ", without_comments(text, fixed_form)).lower()
    arguments = set(re.findall(r"\w+", " ".join(_ARGUMENTS.findall(code))))
    return not arguments.isdisjoint(_SIZE_OF_ONE.findall("\n".join(_DECLARATION.findall(code))))


def check_truncations(said: str, source: Path, files: dict[Path, str]) -> None:
    """Raise CompileError if gfortran says that it cut anything but a sequence number off a line."""
    for name, number, column in _TRUNCATED.findall(said):
        path = next((path for path in files if path.name == Path(name).name), source)
        line, width = [*files[path].split("\n")[int(number) - 1 :], ""][0].rstrip(), int(column)
        label, tab, code = line.partition("\t")
        if tab and len(label) < 6:  # the tab stands for the columns of the label
            line = " " * (5 if code[:1] in "123456789" else 6) + code
        lost, is_apart = line[width:], " " in line[width - 1 : width + 1]
        is_number = re.fullmatch(r"[A-Za-z0-9 ./_$#-]{1,8}", lost) and not re.match(r" *[./-]", lost)
        if not (is_number and (is_apart or len(lost) == _SEQUENCE_COLUMNS)):
            raise CompileError(
                f"{path}:{number} goes on past column {width}, and fixed-form Fortran would drop the rest. Continue it "
                'on another line, or pass flags=["-ffixed-line-length-none"]'
            )

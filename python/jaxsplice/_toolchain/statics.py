"""Finds the variables that all calls of a library's code share, and so would race for on several threads."""

import re
from collections.abc import Iterable

from . import elf

# What compilers, C++'s library, Eigen and jaxsplice put among the variables. Those are constant or thread-safe.
_NOT_THE_USERS = re.compile(
    r"_Z(GV|T[VTISC])|_ZZ?N?K?(St|9__gnu_cxx|9jaxsplice|5Eigen|5boost)|.*jaxsplice_|DW\.ref\.|completed\.|\.gomp_"
    r"|(options|jumptable|A)\.[\d.]+$|(dtor_idx|object)\.\d+$"
)
# The names that C and C++ keep for compilers, though a user's source may have one too. Fortran's are mangled like them.
_RESERVED = re.compile(r"_(?!Z|_BLNK__$|_\w+_MOD_[a-z])[_A-Z]")
_CONST = r"const\s+(?:[^;=(){}*&<]|<[^;={}]*>)*?\b"
_STATIC_CONSTANT = re.compile(rf"\b(?:static|inline)\s+{_CONST}(\w+)\s*[=({{\[]")
_ANY_CONSTANT = re.compile(rf"\b{_CONST}(\w+)\s*[=({{\[]")
_STATIC = re.compile(r"\bstatic\s+(?!const)[^;=(){}]*?\b(?<!const )(\w+)\s*[;=\[]")
_CONSTANT_POINTER = re.compile(r"\*\s*const\s+(\w+)")
_POINTER_TO_CONSTANT = re.compile(r"\bconst\s[^;=(){}*]*\*\s*const\s+(\w+)")
# A smart pointer that is const does not make its object so, any more than a plain one does.
_OWNER = re.compile(
    r"_ptr<(?!const\b)[^;=]*>\s*(\w+)\s*[=({]|\bauto\s+(\w+)\s*=[^;]*?(?:make_(?:unique|shared)<|new )(?!const\b)"
)
# Functions of the C and Fortran runtimes that keep a state of their own between calls.
_STATEFUL = re.compile(r"s?rand(om)?|[dlms]rand48|seed48|strtok|_gfortran_([si]?rand|random_seed_i\d)")
_OF_FORTRAN = re.compile(r"[a-z]\w*_|__\w+_MOD_[a-z]\w*|__BLNK__")  # a COMMON block or a module's variable


def shared_variables(library: bytes, sources: Iterable[str]) -> list[str] | None:
    """Return the names of the variables that are not known to be constant, or None if the symbols were stripped.

    A C++ constant with a constructor is in writable memory too, so only the `sources` can tell that it is one.
    """
    symbols = elf.Library(library).variables()
    if symbols is None:
        return None
    names = {symbol: _plain_name(symbol) for symbol in symbols if not _NOT_THE_USERS.match(symbol)}
    text = "\n".join(sources) if names else ""
    words = set(re.findall(r"\w+", text))
    names = {symbol: name for symbol, name in names.items() if not _RESERVED.match(symbol) or name in words}
    changing = {*_STATIC.findall(text), *map("".join, _OWNER.findall(text))}
    changing |= set(_CONSTANT_POINTER.findall(text))
    static_constants, constants = (set(x.findall(text)) - changing for x in (_STATIC_CONSTANT, _ANY_CONSTANT))
    static_constants |= set(_POINTER_TO_CONSTANT.findall(text))
    constants |= static_constants
    # A constant at namespace scope need not say `static`, but then its symbol has an L for internal linkage.
    found = {
        name
        for symbol, name in names.items()
        if name not in (constants if f"L{len(name)}{name}" in symbol else static_constants)
    }
    if b".nv_fatbin\0" in library:  # CUDA's runtime is linked in, with variables of its own
        found &= words
    return sorted(found)


def stateful_calls(library: bytes) -> list[str]:
    """Return the functions that it calls, such as rand, that share a state between all their callers."""
    return sorted(filter(_STATEFUL.fullmatch, elf.Library(library).imported()))


def visible_variables(library: bytes) -> list[str]:
    """The same for a library that someone else built. If it was stripped, only Fortran's exported ones are known."""
    if (names := shared_variables(library, ())) is not None:
        return names
    exported = elf.Library(library).variables(only_exported=True) or ()
    return sorted(_plain_name(symbol) for symbol in exported if _OF_FORTRAN.fullmatch(symbol))


def _plain_name(symbol: str) -> str:
    """Return the name that the source has for a variable."""
    if not symbol.startswith("_Z"):
        return re.sub(r"^__\w+_MOD_|\.\d+$", "", symbol).rpartition(".")[2].replace("__BLNK__", "blank COMMON")
    unmarked = re.sub(r"(B5cxx11)?E?(\.\d+)?$", "", symbol)
    for candidate in unmarked, re.sub(r"_\d$", "", unmarked):  # two locals of one name are numbered
        for start in reversed(range(len(candidate))):
            name = candidate[start:]
            if name.isidentifier() and candidate[:start].endswith(str(len(name))):
                return name
    return symbol

"""What to build, and the compiler arguments that follow from it."""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from .._base.locations import include_dir
from .target import Target

# Nothing here lets the compiler reorder arithmetic or assume that values are finite.
COMPILE_FLAGS = (
    "-O3",
    "-fPIC",
    "-fvisibility=hidden",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fopenmp-simd",
    "-fdiagnostics-color=never",
)
_NVCC_FLAGS = (
    "--",
    "-arch",
    "-code",
    "-gencode",
    "-ccbin",
    "-G",
    "-lineinfo",
    "-maxrreg",
    "-use_fast",
    "-fmad",
    "-Xptxas",
    "-Xcompiler",
)
FIXED_FORM = (".f", ".for", ".ftn", ".f77", ".fpp")
_FORTRAN = (*FIXED_FORM, ".f90", ".f95", ".f03", ".f08")
_FORTRAN_FLAG = re.compile(
    r"-(no)?cpp$|-std=(legacy|gnu|f\d+)$|-f(no-)?(fixed-(form|line)|free-(form|line)|default-(real|double|integer)|real-"
    r"|integer-|dec|allow-(arg|inv)|automatic|recursive|init-|implicit-none|check=|backslash|cray-pointer|dollar-ok"
    r"|range-check|underscoring|second-underscore|max-stack-var-size|f2c|convert=|d-lines|align-commons|stack-arrays)"
)
_UNCHECKED = "JAXSPLICE_UNCHECKED"  # as in view.h
_KEEPS_SUBNORMALS = "JAXSPLICE_DETAIL_KEEPS_SUBNORMALS"  # as in context.h
_COPIES_OPERANDS = "JAXSPLICE_DETAIL_COPIES_OPERANDS"  # as in loop.h
# What takes the const off an operand: `const_cast`, or a cast such as `(double*)x.data()` or `(T*)&x[0]`.
_CAST = re.compile(rb"const_cast|\(\s*(?!const\b)[\w:<> ]+\*\s*\)\s*\(?(\w+\.(data|begin)\(|&\s*\w+\s*[\[(])")
_INCLUDE_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
ENVIRONMENT = (*_INCLUDE_VARIABLES, "LIBRARY_PATH", "LD_RUN_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX")


@dataclass(frozen=True)
class Recipe:
    """All paths are absolute."""

    target: Target
    sources: tuple[Path, ...] = ()
    inline: str | None = None
    include_dirs: tuple[Path, ...] = ()
    defines: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    libraries: tuple[str | Path, ...] = ()
    inline_is_cuda: bool = field(default=False, repr=False)
    is_serial: bool = field(default=False, repr=False)  # Fortran may then keep local arrays in static memory
    more_inline: tuple[str, ...] = field(default=(), repr=False)  # further files of C++, which build in parallel
    # For generated code: the recipe whose code suits another target.
    rewritten: Callable[[Target], "Recipe"] | None = field(default=None, repr=False, compare=False)

    def write_inline(self, folder: Path, prefix: str = "") -> list[Path]:
        paths = []
        for k, code in enumerate([] if self.inline is None else [self.inline, *self.more_inline]):
            paths.append(folder / f"{prefix}inline{k or ''}{'.cu' if self.inline_is_cuda else '.cpp'}")
            paths[-1].write_bytes(code.encode(errors="surrogateescape"))
        return paths

    @property
    def has_cuda(self) -> bool:
        return self.inline_is_cuda or any(source.suffix == ".cu" for source in self.sources)

    @property
    def has_fortran(self) -> bool:
        return any(map(is_fortran, self.sources))

    @property
    def is_checked(self) -> bool:
        return _UNCHECKED not in self.defines

    def with_checks(self, is_checked: bool) -> "Recipe":
        others = tuple(define for define in self.defines if define != _UNCHECKED)
        return replace(self, defines=others if is_checked else (*others, _UNCHECKED))

    def with_guards(self) -> "Recipe":
        """Return it with what existing code needs: subnormal floats, and copies of operands that it might write."""
        has_c = any(source.suffix == ".c" for source in self.sources)
        has_existing_code = self.has_fortran or has_c or self.libraries or self._folders("-l")
        may_write = self.has_fortran or has_c or any(map(_CAST.search, self._texts()))
        macros = {_KEEPS_SUBNORMALS: has_existing_code, _COPIES_OPERANDS: may_write}
        return replace(self, defines=(*self.defines, *(macro for macro, is_needed in macros.items() if is_needed)))

    @property
    def rounding_flags(self) -> list[str]:
        """For C and Fortran. On x86-64 their compilers fuse no multiply-add by default, and code counts on that."""
        return ["-ffp-contract=off"] if self.target.triple.startswith("x86_64") else []

    def fortran_flags(self) -> list[str]:
        """Those of `flags` that are for gfortran, but for the folders to search."""
        is_shared = lambda flag: _compiles(flag, is_c=False) and not flag.startswith(("-std=", "-I", "-i", "-Wno-unk"))
        shared = [word for flag in self._grouped_flags() if is_shared(flag[0]) for word in flag]
        return [*shared, *filter(_FORTRAN_FLAG.match, self.flags)]

    def cuda_flags(self) -> tuple[list[str], list[str]]:
        """Those of `flags` that are for nvcc, and those that it passes on to the host's compiler."""
        flags = [flag for flag in self._grouped_flags(for_nvcc=True) if _compiles(flag[0], is_c=False)]
        is_own = lambda flag: flag[0].startswith((*_NVCC_FLAGS, "-D", "-I", "-O", "-std=", "-isystem", "-include"))
        return [word for flag in flags if is_own(flag) for word in flag], ["".join(f) for f in flags if not is_own(f)]

    def compile_flags(self, is_c: bool) -> list[str]:
        language = ["-x", "c", "-std=gnu11"] if is_c else ["-x", "c++", "-std=gnu++17"]
        return [
            *language,
            *COMPILE_FLAGS,
            *(self.rounding_flags if is_c else ()),
            *self.target.flags,
            *(f"-I{folder}" for folder in (include_dir(), *self.include_dirs)),
            *(f"-D{define}" for define in self.defines),
            *self.own_flags(is_c),
        ]

    def own_flags(self, is_c: bool) -> list[str]:
        """Those of `flags` that are for the compiler."""
        return [word for flag in self._grouped_flags() if _compiles(flag[0], is_c) for word in flag]

    def link_flags(self) -> list[str]:
        """To stand after the objects."""
        # A sanitizer's runtime comes from the process, not from the library.
        sanitized = any(flag.startswith("-fsanitize") for flag in self.flags)
        return ["-shared", "-Wl,-Bsymbolic", *["-Wl,-z,defs"] * (not sanitized), *self.own_link_flags()]

    def own_link_flags(self) -> list[str]:
        shared = [item.parent for item in self.libraries if isinstance(item, Path) and ".so" in item.name]
        return [
            *(word for flag in self._grouped_flags() if not flag[0].startswith("-std=") for word in flag),
            *(str(item) if isinstance(item, Path) else f"-l{item}" for item in self.libraries),
            *(word for folder in (*shared, *self._folders("-L")) for word in ("-Xlinker", f"-rpath={folder}")),
        ]

    def bare_link_flags(self) -> list[str]:
        """For a linker that is run without a compiler, and so knows none of a compiler's options."""
        linking = [word for flag in self._grouped_flags() if not _compiles(flag[0], is_c=False) for word in flag]
        return replace(self, flags=tuple(linking)).own_link_flags()

    def mentions(self, word: str) -> bool:
        return any(word.encode() in text for text in self._texts())

    def _texts(self) -> Iterator[bytes]:
        yield (self.inline or "").encode(errors="surrogateescape")
        yield from (source.read_bytes() for source in self.sources if source.is_file())

    def search_dirs(self) -> list[Path]:
        """The user's folders, where a new header or library would be found before the one now used."""
        listed = [os.environ.get(name, "").split(os.pathsep) for name in (*_INCLUDE_VARIABLES, "LIBRARY_PATH")]
        return [
            *self.include_dirs,
            *(source.parent for source in self.sources),
            *(folder for option in ("-I", "-iquote", "-isystem", "-L") for folder in self._folders(option)),
            *(Path(folder).absolute() for folders in listed for folder in folders if folder),
        ]

    def _grouped_flags(self, for_nvcc: bool = False) -> Iterator[tuple[str, ...]]:
        """Keeps an option together with a value that is given as the next word."""
        words = iter(self.flags)
        for word in words:
            takes_value = word in ("-I", "-iquote", "-isystem", "-L", "-l", "-Xlinker", "-D", "-include")
            is_nvccs = self.has_cuda and word.startswith(_NVCC_FLAGS)
            takes_value |= is_nvccs and word in ("-arch", "-code", "-gencode", "-Xptxas", "-Xcompiler", "-ccbin")
            flag = (word, next(words, "")) if takes_value else (word,)
            if (for_nvcc or not is_nvccs) and not (self.has_fortran and _FORTRAN_FLAG.match(word)):
                yield flag

    def _folders(self, option: str) -> list[Path]:
        flags = ("".join(flag) for flag in self._grouped_flags())
        return [Path(flag.removeprefix(option)).absolute() for flag in flags if flag.startswith(option)]


def is_fortran(source: Path) -> bool:
    return source.suffix.lower() in _FORTRAN


def _compiles(flag: str, is_c: bool) -> bool:
    if flag.startswith("-std="):
        return ("++" in flag) != is_c
    is_object = not flag.startswith("-") and (flag.endswith((".a", ".o", ".so")) or ".so." in flag)
    return not is_object and not flag.startswith(("-l", "-L", "-Wl,", "-Xlinker", "-static-lib", "-fuse-ld"))


def flags_for_generated_code() -> list[str]:
    """Return the flags that the user wants added for generated C++."""
    try:
        return shlex.split(os.environ.get("JAXSPLICE_GENERATED_CXXFLAGS", ""))
    except ValueError as error:
        raise ValueError(f"cannot read JAXSPLICE_GENERATED_CXXFLAGS: {error}. Quote its flags as for a shell") from None

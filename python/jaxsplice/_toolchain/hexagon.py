"""Keeps LLVM's Hexagon back end away from two things that it gets wrong, as of versions 14 to 22.

It turns `x < y ? x : y` into a minimum that drops NaNs, and it loses lanes when it moves vectors of bools about. So
a source is first compiled to LLVM's text, which is checked and mended here.
"""

import itertools
import re
from collections.abc import Iterable

_FLOAT_SELECT = re.compile(rb"^(\s+%\S+ = select [a-z ]*i1 )(%\S+)(, (?:float|double) )", re.MULTILINE)
_BOOLS = rb"<\d+ x i1>"
_MISHANDLED = re.compile(
    rb"= (?:bitcast|phi|shufflevector|insertelement|extractelement) %s|vector\.reduce\.\w+\.v\d+i1\b"
    rb"|= bitcast .* to %s|= select [a-z ]*%s \S+, <\d+ x (?:float|double)>" % (_BOOLS, _BOOLS, _BOOLS)
)
SCALAR_FLAGS = ("-fno-vectorize", "-fno-slp-vectorize", "-fno-openmp-simd")


def needs_scalar_code(ir: bytes) -> bool:
    return _MISHANDLED.search(ir) is not None


def keep_nans(ir: bytes) -> bytes:
    """Hides the condition of each choice between floats behind an empty instruction."""
    numbers = itertools.count()

    def hidden(match: re.Match[bytes]) -> bytes:
        steps = (
            b"  %@.wide = zext i1 " + match[2] + b" to i32\n"
            b'  %@.hidden = call i32 asm "", "=r,0"(i32 %@.wide) nounwind readnone\n'
            b"  %@ = icmp ne i32 %@.hidden, 0\n"
        )
        return (steps + match[1] + b"%@" + match[3]).replace(b"%@", b"%%jaxsplice.%d" % next(numbers))

    return _FLOAT_SELECT.sub(hidden, ir)


def missing_from_cpp(undefined: Iterable[bytes]) -> list[str]:
    """Those symbols that only a built C++ library would have."""
    return sorted(
        name.decode() for name in undefined if name.startswith((b"_Z", b"__cxa_")) and name != b"__cxa_atexit"
    )

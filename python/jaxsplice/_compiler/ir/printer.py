"""Prints the IR as text, for `debug=True` and for the examples in docstrings.

This is `x - x.max(1, keepdims=True)`, just after lowering:

    reduce max over i < 64 for j < 4096
      tmp[j] <- in[j, i]
    map k < 4096, l < 64
      out[k, l] <- sub(in[k, l], tmp[k])

An operation is written where it is used, unless it is used twice or its text is long. Then it is named, as `v = ...`.
"""

import collections
import itertools
import os
from collections.abc import Iterable, Iterator, MutableMapping

from . import expr
from . import statements as ir
from .expr import Access, Buffer, Expr, Index
from .location import Location

_MAX_INLINED_WIDTH = 60  # characters
_COMMENT_COLUMN = 72
_COUNTERS = "ijklmn"

_Row = tuple[str, set[Location | None]]  # a line of the listing, and the locations that it came from


def to_text(body: ir.Body, with_sources: bool = True) -> str:
    """Return a listing of a body. With sources, each row ends with the user's lines that it came from."""
    rows = _Printer().rows(body, indent="", named={})
    return "\n".join(_with_comment(text, locations if with_sources else []) for text, locations in rows)


def _with_comment(text: str, locations: Iterable[Location | None]) -> str:
    """Return the text with a comment such as `# model.py:3,7`, if any of the locations has a line."""
    lines = sorted({(os.path.basename(frame.file), frame.line) for x in locations if x and (frame := x.own_line)})
    files = itertools.groupby(lines, lambda line: line[0])
    comment = " ".join(f"{file}:{','.join(str(number) for _, number in group)}" for file, group in files)
    return f"{text:{_COMMENT_COLUMN}}  # {comment}" if comment else text


def _kind_of_loop(loop: ir.Loop) -> str:
    if loop.threaded:
        return "threads"
    if loop.variable.lane:
        return "lanes"
    return "each" if loop.independent else "loop"


class _Printer:
    """Names things in the order that they appear, so that equal programs read the same."""

    def __init__(self) -> None:
        self._names: dict[Expr | Buffer, str] = {}
        self._counts = collections.Counter[str]()
        self._texts: MutableMapping[Expr, str] = {}  # how the current statement refers to each of its operations

    def _name(self, thing: Expr | Buffer, stem: str) -> str:
        """Return the name of an expression or a buffer, such as `tmp`, `tmp1` or `tmp2`. Counters get a letter each."""
        if thing not in self._names:
            number = self._counts[stem]
            self._counts[stem] += 1
            if stem == "counter":
                number, letter = divmod(number, len(_COUNTERS))
                stem = _COUNTERS[letter]
            self._names[thing] = f"{stem}{number or ''}"
        return self._names[thing]

    def _value(self, x: Expr) -> str:
        if x.op == "const":
            return str(x.value)
        return self._texts.get(x) or self._name(x, "lane" if x.lane is x else "counter")

    def _index(self, index: Index) -> str:
        terms = [self._value(x) if factor == 1 else f"{self._value(x)}*{factor}" for x, factor in index.terms.items()]
        if index.constant or not terms:
            terms.append(str(index.constant))
        return " + ".join(terms)

    def _element(self, access: Access) -> str:
        return f"{self._name(access.buffer, access.buffer.name)}[{', '.join(map(self._index, access.point))}]"

    def _axes(self, axes: Iterable[ir.Axis]) -> str:
        return ", ".join(f"{self._value(variable)} < {self._index(extent)}" for variable, extent in axes)

    def _masked(self, text: str, mask: Expr | None) -> str:
        return f"{text} if {self._value(mask)}" if mask else text

    def _operation(self, x: Expr) -> str:
        if x.op == "index":
            return f"({self._index(x.data)})"
        if x.op == "load":
            return self._masked(self._element(x.data), expr.mask_of(x))
        args = ", ".join(map(self._value, x.args))
        if x.op == "across":
            return f"across_{x.data}({args})" if isinstance(x.data, str) else f"across_{x.data[0]}_{x.data[1]}({args})"
        return f"{x.dtype.name if x.op == 'convert' else x.op}({args})"

    def _head(self, s: ir.Statement) -> str:
        """Return the row above a statement that has axes."""
        match s:
            case ir.Reduce():
                return f"reduce {s.op} over {self._axes(s.inner)}" + (f" for {self._axes(s.axes)}" if s.axes else "")
            case ir.Map():
                return f"map {self._axes(s.axes)}" + (" in order" if s.ordered else "")
        return f"over {self._axes(s.all_axes)}"

    def _actions(self, s: ir.Statement) -> list[str]:
        """Return the rows that say what a statement does at each point. The body of a loop or a branch is left out."""
        match s:
            case ir.Let():
                return [f"let {self._name(s.variable, 'v')} = {self._value(s.value)}"]
            case ir.Check():
                return [f"check {self._value(s.condition)}: {s.message!r}"]
            case ir.Break():
                return [f"break unless {self._value(s.condition)}"]
            case ir.Barrier():
                return ["barrier"]
            case ir.If():
                return [f"if {self._value(s.condition)}"]
            case ir.Loop():
                kind = _kind_of_loop(s)
                return [f"{kind} {self._axes([(s.variable, s.count)])}" if s.count else kind]
            case ir.Call():
                read = ", ".join(self._element(x.corner) for x in s.arguments if x.is_read)
                written = ", ".join(self._element(x.corner) for x in s.arguments if x.is_written)
                return [f"call {s.name}({read}) -> ({written})"]
            case ir.Matmul():
                a, b, c = (self._element(matrix.corner) for matrix in (s.a, s.b, s.c))
                return [f"matmul {' x '.join(map(self._index, s.sizes))}: {c} {'+=' if s.adds else '<-'} {a} @ {b}"]
        return [self._store(store) for store in s.own_stores]

    def _store(self, store: ir.Store) -> str:
        arrow = "<- atomically" if store.atomic else "<-"
        return self._masked(f"{self._element(store.targets[0])} {arrow} {self._value(store.value)}", store.mask)

    def rows(self, body: ir.Body, indent: str, named: dict[Expr, str]) -> Iterator[_Row]:
        """Yield the rows of a body. `named` has the operations that have a name in this scope, and read no memory."""
        for s in body:
            yield from self._own_rows(s, indent, named)
            if isinstance(s, ir.Region):
                yield from self.rows(s.body, indent + "  ", dict(named))

    def _own_rows(self, s: ir.Statement, indent: str, named: dict[Expr, str]) -> Iterator[_Row]:
        """Yield the rows of a statement without its body, and add to `named` what later statements can refer to."""
        self._texts = collections.ChainMap({}, named)
        operations = [x for x in expr.walk(s.roots, named) if x.op not in ("const", "var")]
        # The head is the first row, so the operations in its extents are always written in place.
        in_extents = set(expr.walk(term for _, extent in s.all_axes for term in extent.terms))
        self._texts.update((x, self._operation(x)) for x in operations if x in in_extents)
        if s.all_axes:
            yield indent + self._head(s), {s.location}
            indent += "  "

        uses = collections.Counter([*s.roots, *(arg for x in operations for arg in x.args)])
        unshown: dict[Expr, set[Location | None]] = {}  # the locations of the operations that are in no row yet
        for x in (x for x in operations if x not in in_extents):
            text = self._texts[x] = self._operation(x)
            unshown[x] = {x.location}.union(*(unshown.pop(arg, ()) for arg in x.args))
            if len(text) > _MAX_INLINED_WIDTH or (uses[x] > 1 and x.op not in ("load", "index")):
                self._texts[x] = self._name(x, "v")
                yield f"{indent}{self._texts[x]} = {text}", unshown.pop(x)
                if not s.all_axes and not x.reads:
                    named[x] = self._texts[x]
        for k, action in enumerate(self._actions(s)):
            # Each store of a Map shows only the lines of its own value.
            shown = [unshown.get(s.stores[k].value, set())] if isinstance(s, ir.Map) else unshown.values()
            yield indent + action, set[Location | None]().union(*shown) - {None} or {s.location}

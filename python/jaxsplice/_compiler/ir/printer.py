"""The IR as text."""

import os
from collections.abc import Iterable, Iterator

from . import expr
from . import statements as ir
from .expr import Access, Buffer, Expr, Index
from .location import Location


def to_text(body: ir.Body, with_sources: bool = True) -> str:
    """With sources, each operation and each statement is followed by the user's line that it came from."""
    rows = list(_Printer().lines(body, set()))
    lines = (location.line if location and with_sources else None for _, location in rows)
    return "\n".join(
        f"{text:64}  # {os.path.basename(line.file)}:{line.line}" if line else text
        for (text, _), line in zip(rows, lines, strict=True)
    )


class _Printer:
    """Numbers things in the order that they appear, so equal programs read the same."""

    def __init__(self) -> None:
        self._names: dict[Expr | Buffer, str] = {}

    def _name(self, thing: Expr | Buffer) -> str:
        if isinstance(thing, Buffer):
            stem = thing.name
        elif thing.op == "index":
            return f"({self._index(thing.data)})"
        elif thing.op == "const":
            return str(thing.value)
        else:
            stem = "lane" if thing.lane is thing else "i" if thing.op == "var" else "v"
        return self._names.setdefault(thing, f"{stem}{len(self._names)}")

    def _index(self, index: Index) -> str:
        terms = [self._name(x) if factor == 1 else f"{self._name(x)}*{factor}" for x, factor in index.terms.items()]
        if index.constant or not terms:
            terms.append(str(index.constant))
        return " + ".join(terms)

    def _element(self, access: Access) -> str:
        return f"{self._name(access.buffer)}[{', '.join(map(self._index, access.point))}]"

    def _axes(self, axes: Iterable[ir.Axis]) -> str:
        return ", ".join(f"{self._name(variable)} < {self._index(extent)}" for variable, extent in axes)

    def _definition(self, x: Expr) -> str:
        kind = f"{x.dtype}x{x.lane.data.count}" if x.lane else x.dtype
        if x.op != "load":
            return f"{self._name(x)}: {kind} = {x.op}({', '.join(map(self._name, x.args))})"
        return f"{self._name(x)}: {kind} = {self._element(x.data)}{self._condition(expr.mask_of(x))}"

    def _condition(self, mask: Expr | None) -> str:
        return f" if {self._name(mask)}" if mask else ""

    def _head(self, s: ir.Statement) -> str:
        """The line above a statement that has axes."""
        match s:
            case ir.Reduce():
                return f"reduce {s.op} over {self._axes(s.inner)}" + (f" for {self._axes(s.axes)}" if s.axes else "")
            case ir.Map(ordered=True):
                return f"map {self._axes(s.axes)} in order"
        return f"{'map' if isinstance(s, ir.Map) else 'over'} {self._axes(s.all_axes)}"

    def _actions(self, s: ir.Statement) -> list[str]:
        match s:
            case ir.Let():
                return [f"let {self._name(s.variable)} = {self._name(s.value)}"]
            case ir.Check():
                return [f"check {self._name(s.condition)}: {s.message!r}"]
            case ir.Break():
                return [f"break unless {self._name(s.condition)}"]
            case ir.Barrier():
                return ["barrier"]
            case ir.If():
                return [f"if {self._name(s.condition)}"]
            case ir.Loop():
                kind = "threads" if s.threaded else "lanes" if s.variable.lane else "each" if s.independent else "loop"
                return [f"{kind} {self._axes([(s.variable, s.count)])}" if s.count else kind]
            case ir.Call():
                read = ", ".join(self._element(x.corner) for x in s.arguments if x.is_read)
                return [f"call ({read}) -> ({', '.join(self._element(x.corner) for x in s.arguments if x.is_written)})"]
            case ir.Matmul():
                a, b, c = (self._element(matrix.corner) for matrix in (s.a, s.b, s.c))
                return [f"matmul {' x '.join(map(self._index, s.sizes))}: {c} {'+=' if s.adds else '<-'} {a} @ {b}"]
        arrow = lambda store: "<- atomically" if store.atomic else "<-"
        return [
            f"{self._element(x.targets[0])} {arrow(x)} {self._name(x.value)}{self._condition(x.mask)}"
            for x in s.own_stores
        ]

    def lines(self, body: ir.Body, shown: set[Expr]) -> Iterator[tuple[str, Location | None]]:
        for s in body:
            if s.all_axes:
                yield self._head(s), s.location
            nodes = [] if isinstance(s, ir.Matmul | ir.Call) else list(expr.walk(s.roots, shown))
            own = [(self._definition(x), x.location) for x in nodes if x.op not in ("const", "var", "index")]
            own += [(action, s.location) for action in self._actions(s)]
            yield from ((f"  {text}" if s.all_axes else text, location or s.location) for text, location in own)
            if not s.all_axes:
                shown.update(x for x in nodes if not x.reads)
            if isinstance(s, ir.Region):
                yield from ((f"  {text}", location) for text, location in self.lines(s.body, set(shown)))

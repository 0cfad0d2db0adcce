"""Checks that a body obeys the rules of the IR. The tests run it after each stage."""

from collections.abc import Collection

from . import expr
from . import statements as ir
from .algebra import UNROUNDED
from .expr import BOOL, COMPARISONS, Buffer, Expr


class MalformedError(AssertionError):
    """A bug in the compiler."""


def verify(body: ir.Body, read: Collection[Buffer], written: Collection[Buffer], is_final: bool = False) -> None:
    """In a body that `is_final`, only loops and products remain, and control depends on no vector."""
    _Verifier(read, written, is_final).block(body, set(), can_break=False)


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise MalformedError(problem)


class _Verifier:
    def __init__(self, read: Collection[Buffer], written: Collection[Buffer], is_final: bool) -> None:
        self._read, self._is_final = set(read), is_final
        self._filled = {*read, *written}
        self._seen: set[Expr] = set()

    def block(self, body: ir.Body, outer: set[Expr], can_break: bool) -> None:
        scope = set(outer)
        for s in body:
            own = {v for v, _ in s.all_axes} | {store.atomic for store in s.own_stores if store.atomic}
            _require(
                all(v in own or v in scope or (self._is_final and v.lane is v) for x in s.roots for v in x.variables),
                "a variable is used outside its scope",
            )
            _require(s.defines.isdisjoint(scope), "a variable is defined within its own scope")
            _require(can_break or not isinstance(s, ir.Break), "a break is not in the body of a loop that can end")
            _require(s.location or (isinstance(s, ir.Region) and not s.body), f"a {type(s).__name__} has no location")
            self._statement(s)
            if isinstance(s, ir.Let):
                scope.add(s.variable)
            elif isinstance(s, ir.If):
                self.block(s.body, scope, can_break=False)
            elif isinstance(s, ir.Loop):
                self.block(s.body, scope | {s.variable}, can_break=not s.independent)

    def _statement(self, s: ir.Statement) -> None:
        for x in expr.walk(s.roots, self._seen):
            self._seen.add(x)
            self._expression(x)
        is_sum = isinstance(s, ir.Reduce) and s.op == "add"
        _require(is_sum or all(x.op != UNROUNDED for x in s.roots), "an unrounded product is used as a value")
        for store in s.own_stores:
            _require(store.buffer not in self._read and store.buffer.value is None, "an input is written")
            _require(len(store.point) == len(store.buffer.shape), f"a store to {store.buffer.name} has the wrong rank")
            _require(store.value.dtype == store.buffer.dtype, f"a store to {store.buffer.name} has the wrong dtype")
            _require(store.mask is None or store.mask.dtype == BOOL, "a mask is not a bool")
            if self._is_final:  # a store that keeps the lanes that do not run reads even a new buffer
                self._filled.add(store.buffer)
        unfilled = [b.name for x in s.roots for b in x.reads if b not in self._filled and b.value is None]
        _require(not unfilled, f"{unfilled} is read before anything has been stored in it")
        self._filled.update(target.buffer for store in s.own_stores for target in store.targets)
        if isinstance(s, ir.Let):
            _require(s.variable.dtype == s.value.dtype, "a variable has another dtype than its value")
        if isinstance(s, ir.If | ir.Check | ir.Break):
            _require(s.condition.dtype == BOOL, "a condition is not a bool")
        if self._is_final:
            _require(not s.all_axes and not isinstance(s, ir.Reduce), "a statement still has axes")
            _require(isinstance(s, ir.Map | ir.Let) or not any(x.lane for x in s.roots), "control depends on a vector")
            _require(not isinstance(s, ir.Let) or s.variable.lane or not s.value.lane, "a scalar holds a vector")

    def _expression(self, x: Expr) -> None:
        _require(len({arg.lane for arg in x.args} - {None}) <= 1, f"{x.op} mixes the lanes of two loops")
        products = sum(arg.op == UNROUNDED for arg in x.args)
        _require(products <= (1 if x.op in ("add", "sub") else 0), f"{x.op} takes an unrounded product")
        if x.op == "load":
            _require(
                len(x.data.point) == len(x.data.buffer.shape), f"a load of {x.data.buffer.name} has the wrong rank"
            )
        elif x.op == "index":
            _require(all(arg.dtype.kind in "iu" for arg in x.args), "an index has a term that is not an integer")
        elif x.args and x.op not in ("convert", "bit_cast", "round_to_odd"):
            operands = x.args[1:] if x.op == "select" else x.args
            _require(len({arg.dtype for arg in operands}) == 1, f"the operands of {x.op} differ in dtype")
            _require(x.dtype == (BOOL if x.op in COMPARISONS else operands[0].dtype), f"{x.op} has the wrong dtype")

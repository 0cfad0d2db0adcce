"""Checks that a body obeys the rules of the IR. The tests run it after each stage."""

from collections.abc import Collection

from . import expr
from . import statements as ir
from .algebra import UNROUNDED
from .dtypes import BOOL
from .expr import COMPARISONS, Buffer, Expr


class MalformedError(AssertionError):
    """A body breaks a rule of the IR, which is a bug in the compiler."""


def verify(body: ir.Body, read: Collection[Buffer], written: Collection[Buffer], is_final: bool = False) -> None:
    """Raise MalformedError unless the body is well formed. `read` and `written` are the buffers of its Program.

    A body that `is_final` is ready to be written as source text. Loops have replaced all of its axes and reductions,
    and its control flow depends on no vector.
    """
    _Verifier(read, written, is_final=is_final).check_body(body, set(), can_break=False)


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise MalformedError(problem)


class _Verifier:
    def __init__(self, read: Collection[Buffer], written: Collection[Buffer], is_final: bool) -> None:
        self._inputs = set(read)
        self._is_final = is_final
        self._filled = {*read, *written}  # the buffers that may be read by now
        self._checked: set[Expr] = set()

    def check_body(self, body: ir.Body, outer_scope: set[Expr], can_break: bool) -> None:
        scope = set(outer_scope)
        for s in body:
            bound = {v for v, _ in s.all_axes} | {store.atomic for store in s.own_stores if store.atomic}
            unbound = {v for x in s.roots for v in x.variables if v not in bound and v not in scope}
            # In a final body, the variable that numbers the lanes needs no loop to define it.
            _require(all(self._is_final and v.lane is v for v in unbound), "a variable is used outside its scope")
            _require(s.defines.isdisjoint(scope), "a variable is defined within its own scope")
            _require(can_break or not isinstance(s, ir.Break), "a break is not in the body of a loop that can end")
            _require(s.location or (isinstance(s, ir.Region) and not s.body), f"a {type(s).__name__} has no location")
            self._check_statement(s)
            if isinstance(s, ir.Let):
                scope.add(s.variable)
            elif isinstance(s, ir.If):
                self.check_body(s.body, scope, can_break=False)
            elif isinstance(s, ir.Loop):
                self.check_body(s.body, scope | {s.variable}, can_break=not s.independent)

    def _check_statement(self, s: ir.Statement) -> None:
        for x in expr.walk(s.roots, self._checked):
            self._checked.add(x)
            self._check_expression(x)
        is_sum = isinstance(s, ir.Reduce) and s.op == "add"
        _require(is_sum or all(x.op != UNROUNDED for x in s.roots), "an unrounded product is used as a value")
        for store in s.own_stores:
            _require(store.buffer not in self._inputs and store.buffer.value is None, "an input is written")
            _require(len(store.point) == len(store.buffer.shape), f"a store to {store.buffer.name} has the wrong rank")
            _require(store.value.dtype == store.buffer.dtype, f"a store to {store.buffer.name} has the wrong dtype")
            _require(store.mask is None or store.mask.dtype == BOOL, "a mask is not a bool")
            # A store may load the old elements to keep them in the lanes that do not run, even from a new buffer.
            if self._is_final:
                self._filled.add(store.buffer)
        loaded = (buffer for x in s.roots for buffer in x.reads)
        unfilled = [buffer.name for buffer in loaded if buffer not in self._filled and buffer.value is None]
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

    def _check_expression(self, x: Expr) -> None:
        _require(len({arg.lane for arg in x.args} - {None}) <= 1, f"{x.op} mixes the lanes of two loops")
        unrounded = [arg for arg in x.args if arg.op == UNROUNDED]
        _require(len(unrounded) <= (1 if x.op in ("add", "sub") else 0), f"{x.op} takes an unrounded product")
        if x.op == "load":
            buffer, point = x.data
            _require(len(point) == len(buffer.shape), f"a load of {buffer.name} has the wrong rank")
        elif x.op == "index":
            _require(all(arg.dtype.kind in "iu" for arg in x.args), "an index has a term that is not an integer")
        elif x.args and x.op not in ("convert", "bit_cast", "round_to_odd"):
            operands = x.args[1:] if x.op == "select" else x.args
            _require(len({arg.dtype for arg in operands}) == 1, f"the operands of {x.op} differ in dtype")
            _require(x.dtype == (BOOL if x.op in COMPARISONS else operands[0].dtype), f"{x.op} has the wrong dtype")

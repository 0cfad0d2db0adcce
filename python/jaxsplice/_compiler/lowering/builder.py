"""The Builder, with which rules emit statements. It also keeps lazy arrays correct while memory changes.

A lazy array (see values.py) loads from memory when a statement uses it, which may be long after the array was made.
A JAX value never changes, so no buffer may be overwritten while a lazy array that reads it is still needed.

Frames say what is still needed. Each jaxpr that is being lowered has a *frame*: a dict from each variable that has a
later use to its value. A call's frame is stacked on its caller's. An operand leaves the frame just before the rule of
its last use runs, so a rule's own operands may be in no frame at all.

To *settle* a buffer is to find every lazy array in the frames that reads the buffer, store it in new memory, and put
the stored array in its place. The buffer is then free to change. A rule must settle a ref before it writes the ref.

An update of a value is *in place* when `writable` can reuse the operand's memory. Otherwise `writable` makes a copy. It
reuses the memory if all of these hold:

- The operand is exactly the contents of one buffer. If the rule allows it, they may be reshaped or transposed.
- The buffer is *reusable*: a temporary of the current body, a donated input, or a buffer that the enclosing loop or
  branch has handed to its body. The memory of a ref never is.
- The operand is in no frame, so this update is its last use.
- The operand has at least tuning.IN_PLACE_SIZE elements.

For example, with 32 elements in x:

    y = jnp.concatenate([x, x])    # y is stored in tmp.
    z = y * 2                      # z is lazy, and reads tmp.
    w = y.at[8:12].set(0)          # This is the last use of y, so w takes tmp. First, z is settled into tmp1.
    return w + z

lowers to:

    map i < 32
      tmp[i] <- in[i]
    map j < 32
      tmp[j + 32] <- in[j]
    map k < 64
      tmp1[k] <- mul(tmp[k], 2.0)
    map l < 4
      tmp[l + 8] <- 0.0
    map m < 64
      out[m] <- add(tmp[m], tmp1[m])

A rule for such an update goes like this. It passes its other operands through `writable`, because they may read the
same buffer, and settling finds only what is in a frame. A scatter goes through updates.py, which avoids the copy.

    ref, (update,) = b.writable(x, [update])
    b.store([(ref.part(0, start, update.shape[:1]), update)])
    return ref.read()
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ... import _compat
from .. import ir, tuning
from ..ir import INT32, Buffer, Expr, Index, Point, expr
from ..ir.dtypes import fits_in
from ..ir.location import at, current_line
from .patches import Patched
from .registry import Lower
from .values import LazyArray, Ref, uniform

NUMBER = "\1"  # stands for a number in the message of a check, as in message.h


def _is_index_arithmetic(array: LazyArray) -> bool:
    """Return whether an array is a little integer or boolean arithmetic on positions, which reads no memory.

    Such an array is better left lazy, so that the passes can prove bounds and see that loads are contiguous.
    """
    if array.reads or array.dtype.kind not in "iub":
        return False
    if array.size == 1:
        return True
    if array.depth > tuning.INDEX_DEPTH:
        return False
    _, point = ir.new_axes(array.shape)
    return len(list(expr.walk([array.at(point)]))) <= tuning.INDEX_NODES


def _as_positions(value: np.ndarray) -> LazyArray | None:
    """Return integers that rise or fall evenly along each axis as arithmetic on positions, or None for other values.

    A gather or a scatter at such indices is then as good as a slice.
    """
    if value.dtype not in (ir.INT32, ir.INT64) or not fits_in((int(value.min()), int(value.max())), ir.INT32):
        return None
    first = int(value.flat[0])
    steps = [int(value.take(min(1, n - 1), k).flat[0]) - first for k, n in enumerate(value.shape)]
    positions = np.indices(value.shape, sparse=True)
    if not np.array_equal(value, first + sum(map(np.multiply, steps, positions))):
        return None
    at = lambda point: expr.convert(sum(map(Index.__mul__, point, steps), Index(first)).expr(), value.dtype)
    return LazyArray(value.shape, value.dtype, at)


class Builder:
    """Collects the statements of one piece in `body`.

    `plans` has the function that lowers each equation. The piece may later be sharded over `devices` devices.
    """

    def __init__(self, plans: Mapping[Any, Lower], devices: int) -> None:
        self.plans = plans
        self.body: ir.Body = []
        self.frames: list[dict[Any, Any]] = []  # outermost first
        # For each axis of the enclosing Pallas grid, by number or name: the current position, and the axis's size.
        self.grid: dict[Any, tuple[Expr, Expr]] = {}
        # A rule adds a buffer here if it can be a result of the whole piece without being copied.
        self.result_buffers: set[Buffer] = set()
        self.gave_up: Buffer | None = None  # the cell for Program.gave_up, once `give_up` has been called
        self.captured: dict[int, LazyArray] = {}  # the large constants that are inputs, by the id of their values
        self.origins: dict[Any, Any] = {}  # the cache of origins.py
        self.is_nested = False  # whether the current body is that of a loop or a branch
        self._devices = devices
        self._constants: dict[tuple[Any, ...], Buffer] = {}
        # Nothing but the values of the current body reads these buffers, so settling makes them safe to change.
        self._reusable: set[Buffer] = set()
        self._value_buffers: set[Buffer] = set()  # the temporaries of all bodies, except those of refs

    def may_shard(self, *sizes: int) -> bool:
        """Return whether devices could share an axis of one of these sizes. A rule should not split such an axis."""
        return any(size > 0 and math.gcd(size, self._devices) > 1 for size in sizes)

    # Giving values memory

    def temporary(self, shape: Sequence[int], dtype: np.dtype, fixed: bool = False) -> Ref:
        """Return new, uninitialised memory for a value.

        Pass `fixed` if the calling rule only fills it, and never updates it. A later `writable` may still reuse it.
        """
        buffer = Buffer("tmp", dtype, tuple(map(int, shape)), fixed)
        self._reusable.add(buffer)
        self._value_buffers.add(buffer)
        return Ref.dense(buffer)

    def result(self, aval: Any) -> Ref:
        """Return a fixed temporary for a value of this JAX type."""
        aval = _compat.physical(aval)
        return self.temporary(aval.shape, aval.dtype, fixed=True)

    def constant(self, value: np.ndarray) -> LazyArray:
        """Return a lazy array of known elements. Equal constants share a buffer, and a regular constant needs none."""
        data = value.tobytes()
        if value.size <= 1 or data == value.flat[0].tobytes() * value.size:
            return uniform(expr.const(value.flat[0] if value.size else 0, value.dtype), value.shape)
        if counted := _as_positions(value):
            return counted
        buffer = Buffer("constant", value.dtype, value.shape, fixed=True, value=value)
        return Ref.dense(self._constants.setdefault((value.dtype, value.shape, data), buffer)).read()

    def jax_constant(self, value: Any, aval: Any) -> LazyArray:
        """Return a lazy array of a jaxpr's literal or constant. One that is `captured` is never copied or looked at."""
        return self.captured.get(id(value)) or self.constant(_compat.constant_data(value, aval))

    def let(self, value: Expr) -> Expr:
        """Evaluate a scalar here, and return an expression that keeps this value whatever happens to memory later."""
        if value.op in ("const", "var"):
            return value
        variable = expr.var(value.dtype, value.bounds)
        self.body.append(ir.Let(variable, value))
        return variable

    def index(self, array: LazyArray) -> Index:
        """Return a scalar as an Index that reads no memory. Arithmetic on loop variables stays visible, for proofs."""
        return Index.of(self.let(array.scalar()) if array.reads else array.scalar())

    def copy(self, array: LazyArray, fixed: bool = False) -> Ref:
        """Store an array in a new temporary, and return that temporary."""
        ref = self.temporary(array.shape, array.dtype, fixed)
        self.store([(ref, array)])
        return ref

    def materialize(self, array: LazyArray) -> LazyArray:
        """Evaluate an array here, and return a lazy array that only reads the result. A scalar gets no buffer."""
        if array.size == 1:
            stored = uniform(self.let(array.scalar()), array.shape)
        else:
            stored = self.copy(array, fixed=True).read()
        return dataclasses.replace(stored, is_mask=array.is_mask)

    def store_if_costly(self, array: LazyArray, limit: int = 0) -> LazyArray:
        """Return an equal array whose elements are cheap to use many times. It is stored if it costs over `limit`."""
        return self.materialize(array) if array.cost > limit and not _is_index_arithmetic(array) else array

    def in_memory(self, array: LazyArray) -> Buffer:
        """Return a buffer that holds exactly this array. It may be the array's own, so only read it, and at once."""
        return array.whole or self.copy(array, fixed=True).buffer

    def reads_temporary(self, array: LazyArray) -> bool:
        """Return whether an array reads a value that the piece has stored, and not only inputs, constants and refs."""
        return not array.reads.isdisjoint(self._value_buffers)

    # Changing memory safely

    def settle(self, will_change: Callable[[Buffer], bool]) -> None:
        """Store each lazy array in the frames that reads a buffer which is about to change.

        An operand that the calling rule holds is not replaced, and still reads the old buffer.
        """
        # Several variables may have the same value.
        stored = functools.cache(lambda x: self.materialize(x) if any(map(will_change, x.reads)) else x)
        repatched = functools.cache(lambda x: x.with_arrays(stored))
        for frame in self.frames:
            for v, value in frame.items():
                if isinstance(value, LazyArray | Patched) and any(map(will_change, value.reads)):
                    frame[v] = stored(value) if isinstance(value, LazyArray) else repatched(value)

    @contextlib.contextmanager
    def holding(self, values: list[Any]) -> Iterator[dict[int, Any]]:
        """Give some values a frame of their own for a `with` block. Afterwards the list has what they have become."""
        self.frames.append(frame := dict(enumerate(values)))
        yield frame
        values[:] = self.frames.pop().values()

    def can_update_in_place(self, value: Any, as_view: bool = False) -> bool:
        """Return whether `writable` would reuse this value's memory, under the conditions in the module's docstring."""
        if not isinstance(value, LazyArray) or value.size < tuning.IN_PLACE_SIZE:
            return False
        is_reusable = (value.permuted if as_view else value.whole) in self._reusable
        return is_reusable and not any(live is value for frame in self.frames for live in frame.values())

    def is_free(self, array: LazyArray, apart_from: object = None) -> bool:
        """Return whether `writable` would take over an array's memory, as a view, without storing anything large.

        The value `apart_from` is about to leave the frames, so it does not count.
        """
        if not self.can_update_in_place(array, as_view=True):
            return False
        live = (x for frame in self.frames for x in frame.values() if x is not apart_from)
        arrays = (x for value in live if isinstance(value, LazyArray | Patched) for x in Patched.of(value).arrays)
        return not any(array.permuted in x.reads and x.size > tuning.SMALL_PART * array.size for x in arrays)

    def writable(self, array: LazyArray, others: Sequence[Any], as_view: bool = False) -> tuple[Ref, list[Any]]:
        """Return a ref that holds the array and may be overwritten. It is the array's own memory, or else a copy.

        `others` are the other values that the rule still needs. They are returned too, made safe from writes to the
        ref, and the rule must use the returned ones from then on. Only with `as_view` may the ref be other than dense.
        """
        others = list(others)
        if not self.can_update_in_place(array, as_view):
            return self.copy(array), others
        with self.holding(others):
            self.settle(lambda buffer: buffer is array.permuted)
        return Ref.under(array), others

    def mark_reusable(self, buffers: Iterable[Buffer]) -> None:
        """Make these buffers reusable, so that the values in them can be updated in place."""
        self._reusable.update(buffers)

    def mark_as_ref(self, ref: Ref) -> Ref:
        """Turn a temporary into the memory of a jaxpr's ref, which `writable` never reuses. Return the ref."""
        self._reusable.discard(ref.buffer)
        self._value_buffers.discard(ref.buffer)
        return ref

    def is_ref(self, buffer: Buffer) -> bool:
        """Return whether a buffer belongs to one of the jaxpr's refs, so that an equation with effects may write it."""
        return not buffer.fixed and buffer not in self._value_buffers

    # Emitting statements

    def store(
        self, pairs: Sequence[tuple[Ref, LazyArray]], mask: LazyArray | None = None, ordered: bool = False
    ) -> None:
        """Write each array to its ref, where the mask is true, in one statement. All must have the same shape.

        The arrays and the mask may read the refs, and see them as they were before the statement. The frames are not
        settled here. Pass `ordered` if several points may write the same element; the last of them then wins.
        """
        shape = pairs[0][0].shape
        if 0 in shape:
            return
        axes, point = ir.new_axes(shape)
        written_at = {ref.buffer: ref.locate(point) for ref, _ in pairs}

        def may_be_overwritten(load: expr.Access) -> bool:
            # A point can safely read the element that it writes itself, unless other points write that element too.
            return load.buffer in written_at and (ordered or load.point != written_at[load.buffer])

        def is_unsafe(array: LazyArray) -> bool:
            if not axes or array.reads.isdisjoint(written_at):
                return False
            return any(may_be_overwritten(x.data) for x in expr.walk([array.at(point)]) if x.op == "load")

        # The unsafe arrays are stored first, and by one statement, so that they share what they have in common.
        arrays = dict.fromkeys([*filter(None, [mask]), *(array for _, array in pairs)])
        copies = {x: self.temporary(shape, x.dtype, fixed=True) for x in arrays if is_unsafe(x)}
        if copies:
            self.store([(copy, x) for x, copy in copies.items()])
        element = lambda x: (copies[x].read() if x in copies else x).at(point)
        condition = element(mask) if mask else None
        stores = [ir.Store(ref.buffer, written_at[ref.buffer], element(x), condition) for ref, x in pairs]
        self.body.append(ir.Map(axes, stores, ordered))

    def each(
        self, shape: Sequence[int | Index], stores: Callable[[Point], list[ir.Store]], ordered: bool = False
    ) -> None:
        """Emit a Map that does `stores(point)` at each point of a shape.

        Unlike `store`, it checks nothing. Unless it is `ordered`, no point may touch an element that another writes.
        """
        if 0 not in shape:
            axes, point = ir.new_axes(shape)
            self.body.append(ir.Map(axes, stores(point), ordered))

    def check(self, condition: Expr, problem: str, axes: Sequence[ir.Axis] = (), numbers: Sequence[Expr] = ()) -> None:
        """Emit a check that fails the call unless the condition holds at every point of the axes.

        `problem` is the message, with a NUMBER for each of the `numbers`. The position in the grid and the user's line
        are added to it.
        """
        if condition is expr.TRUE:
            return
        positions = [position for axis, (position, _) in self.grid.items() if isinstance(axis, int)]
        prefix = f"in step ({', '.join([NUMBER] * len(positions))}) of the grid, " if positions else ""
        used_axes = [axis for axis in axes if any(axis[0] in x.variables for x in (condition, *numbers))]
        message = f"{prefix}{problem}{at(current_line())}"
        self.body.append(ir.Check(condition, used_axes, message, [*positions, *numbers]))

    def give_up(self) -> None:
        """End the program here, so that its caller runs it again in another way."""
        self.gave_up = self.gave_up or Buffer("gave_up", INT32, ())
        self.body.append(ir.Check(expr.FALSE))

    # Nested bodies

    @contextlib.contextmanager
    def separate_body(self, own: Iterable[Buffer] = ()) -> Iterator[ir.Body]:
        """Collect the statements of a `with` block in a new body, which the caller then puts where it belongs.

        The body may run many times or never, so it cannot store a value for the code around it. It therefore starts
        with no frames, and of the buffers from outside only those in `own` are reusable. Before the block, settle
        every outer buffer that the body may write.
        """
        outer = self.body, self.frames, self._reusable, self.is_nested
        self.body, self.frames, self._reusable, self.is_nested = [], [], set(own), True
        try:
            yield self.body
        finally:
            self.body, self.frames, self._reusable, self.is_nested = outer

    @contextlib.contextmanager
    def when(self, condition: Expr, own: Iterable[Buffer] = ()) -> Iterator[None]:
        """Emit the statements of a `with` block under a condition. The contract of `separate_body` applies."""
        with self.separate_body(own) as body:
            yield
        self.body.append(ir.If(condition, body))

    @contextlib.contextmanager
    def loop(self, count: int | Index, own: Iterable[Buffer] = (), independent: bool = False) -> Iterator[Index]:
        """Emit the statements of a `with` block in a loop, and yield the trip's number.

        The contract of `separate_body` applies. `independent` promises that the trips can run in any order, or at once.
        """
        count = Index() + count
        variable = expr.counter(count.most)
        with self.separate_body(own) as body:
            yield Index.of(variable)
        self.body += body if count == Index(1) else [ir.Loop(variable, count, body, independent)]

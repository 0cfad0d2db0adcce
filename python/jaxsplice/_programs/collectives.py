"""Records collectives. Each is a step that is left to XLA, and so is a cut in the program."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._steps import steps
from .._steps.steps import Use
from .calls import check_apart, check_mesh_axes
from .recorder import current

Groups = Sequence[Sequence[int]] | None
_ALL_REDUCES = {"sum": lax.psum, "min": lax.pmin, "max": lax.pmax}
_FOLDS: dict[str, Any] = {"sum": jnp.sum, "min": jnp.min, "max": jnp.max, "prod": jnp.prod, "product": jnp.prod}


class _Collective:
    """Checks the arguments of one collective, and records its step.

    `members` lists the devices of each group, and has one group of all devices if no `groups` were given. `size` is the
    number of devices in a group.
    """

    def __init__(self, name: str, sources: Sequence[Any], targets: Sequence[Any], axis: Any, groups: Groups) -> None:
        self.name = name
        self.axis = tuple(axis) if isinstance(axis, list) else axis
        self._recorder = current(name)
        self.sources = [self._recorder.view(f"the source of {name}", x) for x in sources]
        self.targets = [self._recorder.buffer(f"the destination of {name}", x) for x in targets]
        check_apart(name, self.targets)
        check_mesh_axes(name, self.axis if isinstance(self.axis, tuple) else [self.axis])
        total = int(lax.axis_size(self.axis))
        self.groups = None if groups is None else [list(map(int, group)) for group in groups]
        self.members = self.groups or [list(range(total))]
        self.size = len(self.members[0])
        listed = sorted(device for group in self.members for device in group)
        if listed != list(range(total)) or any(len(group) != self.size for group in self.members):
            raise ValueError(f"axis_index_groups must divide the {total} devices into equal groups, but is {groups}")

    def check_sizes(self, source_parts: int, target_parts: int) -> None:
        """Raise an error unless a source and its destination divide into these numbers of parts, all of one size."""
        for source, target in zip(self.sources, self.targets, strict=True):
            parts_match = source.nbytes * target_parts == target.nbytes * source_parts
            if source.dtype != target.dtype or not parts_match or math.prod(source.shape) % source_parts:
                raise ValueError(
                    f"{self.name} has a shape or dtype mismatch: from {source} to {target}. It needs one dtype, "
                    f"and {source_parts} equal parts in the source for {target_parts} in the destination"
                )

    def add(self, function: Callable[..., Any]) -> None:
        """Record the step. `function` takes the flat sources, and returns the elements of all the destinations."""
        num_sources = len(self.sources)
        shapes = [target.shape for target in self.targets]

        def run(*values: Any) -> list[Any]:
            result = function(*(x.ravel() for x in values[:num_sources])).astype(values[0].dtype)
            return [x.reshape(shape) for x, shape in zip(jnp.split(result.ravel(), len(shapes)), shapes, strict=True)]

        uses = [*map(Use, self.sources), *(Use(target, written=True) for target in self.targets)]
        self._recorder.add(steps.Xla(f"{self.name} is a collective, and XLA runs those", run), uses)

    def fold(self, reduction: str) -> Callable[..., Any]:
        """Return a function that reduces an array with a row for each device."""
        if reduction not in _FOLDS:
            raise ValueError(f'reduction must be "sum", "prod", "min" or "max", but got {reduction!r}')
        return functools.partial(_FOLDS[reduction], axis=0)

    def exchange(self, x: jax.Array) -> Any:
        """Send part k of a flat array to device k. Return what arrives, with a row for each sender."""
        return lax.all_to_all(x.reshape(self.size, x.size // self.size), self.axis, 0, 0, axis_index_groups=self.groups)


def all_reduce(src: Any, dst: Any, axis_name: Any, *, reduction: str = "sum", axis_index_groups: Groups = None) -> None:
    """Leaves the "sum", "prod", "min" or "max" of every device's `src` in each `dst`."""
    c = _Collective("all_reduce", [src], [dst], axis_name, axis_index_groups)
    c.check_sizes(1, 1)
    fold = c.fold(reduction)
    if reduction in _ALL_REDUCES and c.groups is None:
        c.add(lambda x: _ALL_REDUCES[reduction](x, c.axis))
    else:  # JAX has no product, and no groups for a reduction under shard_map
        c.add(lambda x: fold(lax.all_gather(x, c.axis, axis_index_groups=c.groups)))


def all_gather(src: Any, dst: Any, axis_name: Any, *, axis_index_groups: Groups = None) -> None:
    """Fills each `dst` with every device's `src`, one after another."""
    c = _Collective("all_gather", [src], [dst], axis_name, axis_index_groups)
    c.check_sizes(1, c.size)
    c.add(lambda x: lax.all_gather(x, c.axis, axis_index_groups=c.groups))


def reduce_scatter(
    src: Any, dst: Any, axis_name: Any, *, reduction: str = "sum", axis_index_groups: Groups = None
) -> None:
    """Reduces `src` over the devices, and leaves part k of the result in the `dst` of device k."""
    c = _Collective("reduce_scatter", [src], [dst], axis_name, axis_index_groups)
    c.check_sizes(c.size, 1)
    fold = c.fold(reduction)
    if reduction == "sum" and c.sources[0].dtype != bool:
        c.add(lambda x: lax.psum_scatter(x, c.axis, axis_index_groups=c.groups, tiled=True))
    else:
        c.add(lambda x: fold(c.exchange(x)))


def all_to_all(
    src: Any, dst: Any, axis_name: Any, *, axis_index_groups: Groups = None, has_split_dimension: bool = True
) -> None:
    """Sends part k of `src` to device k, where it becomes the sender's part of `dst`.

    Without `has_split_dimension`, `src` and `dst` are lists with a buffer for each part.
    """
    sources, targets = (x if isinstance(x, list | tuple) else [x] for x in (src, dst))
    c = _Collective("all_to_all", sources, targets, axis_name, axis_index_groups)
    count = 1 if has_split_dimension else c.size
    if len(sources) != count or len(targets) != count or len({(x.nbytes, x.dtype) for x in c.sources}) > 1:
        raise ValueError(
            f"all_to_all with has_split_dimension={has_split_dimension} requires {count} src and {count} dst "
            f"buffers, all of one size and dtype, but got {len(sources)} and {len(targets)}"
        )
    c.check_sizes(c.size // count, c.size // count)
    c.add(lambda *parts: c.exchange(jnp.concatenate(parts)))


def collective_permute(
    src: Any,
    dst: Any,
    axis_name: Any,
    source_target_pairs: Sequence[tuple[int, int]] = ((0, 1), (1, 0)),
    *,
    axis_index_groups: Groups = None,
) -> None:
    """Sends `src` from the first device of each pair to the `dst` of the second. Any other `dst` is zeroed."""
    c = _Collective("collective_permute", [src], [dst], axis_name, axis_index_groups)
    c.check_sizes(1, 1)
    pairs = [(source % c.size, target % c.size) for source, target in source_target_pairs]
    if any(len(set(ends)) != len(pairs) for ends in zip(*pairs, strict=True)):
        raise ValueError(f"collective_permute's sources and destinations must be unique, but got {source_target_pairs}")
    c.add(lambda x: lax.ppermute(x, c.axis, [(group[a], group[b]) for group in c.members for a, b in pairs]))


def collective_group(fn: Callable[[], None]) -> None:
    """Runs the collectives that `fn` calls, and nothing else, in one cut of the program."""
    recorder = current("collective_group")
    body = recorder.region("the function of collective_group", fn)
    if not all(isinstance(step.action, steps.Xla) for step in body):
        raise ValueError("collective_group can only contain collective operations. Move the other steps out of it")
    for step in body:
        recorder.add(*step)

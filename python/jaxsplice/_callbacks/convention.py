"""How a callable takes its arguments and gives its results, and that as data for a named reference."""

import json
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from .leaves import Leaf

# "copy": it returns its results. "gufunc": the same, and floats of another width are rounded.
# "debug": what it returns is ignored. "buffer": it writes its results into lent memory.
# "update": it changes the arguments at the places in `updated`, which become its results.
Style = Literal["copy", "gufunc", "debug", "buffer", "update"]


class Loop(NamedTuple):
    """How a host_op's batch is cut up."""

    ranks: tuple[int, ...]  # of the operands' cores
    vectorize: bool
    threads: bool


@dataclass(frozen=True)
class Convention:
    style: Style
    arguments: Any  # the tree of (args, kwargs)
    argument_leaves: tuple[Leaf, ...]
    results: Any  # the tree of the results
    result_leaves: tuple[Leaf, ...]
    x64: bool
    updated: tuple[int, ...] = ()
    loop: Loop | None = None

    @property
    def is_positional(self) -> bool:
        return bool(self.arguments == jax.tree.structure(((0,) * len(self.argument_leaves), {})))

    def to_json(self) -> bytes:
        """Raises TypeError if a tree holds anything but tuples, lists, None and dicts with plain keys."""
        arguments = encode_tree(self.arguments, iter(self.argument_leaves))
        results = encode_tree(self.results, iter(self.result_leaves))
        fields = {"style": self.style, "arguments": arguments, "results": results, "x64": self.x64}
        if self.updated:
            fields["updated"] = self.updated
        # Nested, so that a release that knows no loops fails, and does not call the function on the whole batch.
        return json.dumps({"loop": self.loop._asdict(), "call": fields} if self.loop else fields).encode()

    @staticmethod
    def from_json(data: bytes) -> "Convention":
        fields, loop = json.loads(data), None
        if given := fields.get("loop"):
            fields, loop = fields["call"], Loop(tuple(given["ranks"]), given["vectorize"], given["threads"])
        argument_leaves, arguments = jax.tree.flatten(decode_tree(fields["arguments"]))
        result_leaves, results = jax.tree.flatten(decode_tree(fields["results"]))
        return Convention(
            fields["style"],
            arguments,
            tuple(argument_leaves),
            results,
            tuple(result_leaves),
            fields["x64"],
            tuple(fields.get("updated", ())),
            loop,
        )


def encode_tree(tree: Any, leaves: Any) -> Any:
    if tree.node_data() is None:
        leaf = next(leaves)
        if not leaf.is_key:
            return ["dtype", "float0" if leaf.dtype == jax.float0 else leaf.dtype.name]
        if not isinstance(leaf.key_impl, str):
            raise TypeError("it takes or returns a PRNG key of a custom kind")
        return ["key", leaf.key_impl]
    kind, keys = tree.node_data()
    children = [encode_tree(child, leaves) for child in tree.children()]
    if kind is dict and all(type(key) in (str, int) for key in keys):
        return ["dict", list(zip(keys, children, strict=True))]
    if kind in (tuple, list, type(None)):
        return [kind.__name__, children]
    raise TypeError(f"it takes or returns a {kind.__name__} that cannot be written down")


def decode_tree(node: Any) -> Any:
    match node:
        case ["dtype", name]:
            return Leaf(jax.float0 if name == "float0" else np.dtype(name))
        case ["key", impl]:
            return Leaf(jax.eval_shape(lambda: jax.random.key(0, impl=impl)).dtype)
        case ["dict", items]:
            return {key: decode_tree(child) for key, child in items}
        case ["tuple", children]:
            return tuple(map(decode_tree, children))
        case ["list", children]:
            return list(map(decode_tree, children))
        case ["NoneType", _]:
            return None
    raise ValueError(f"the callback's convention holds the unknown part {node!r}")

"""Checks that an operation behaves under JAX's transformations."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._checks import Unavailable, compare, derivatives, kernels, transforms

__all__ = ["Report", "check_op"]


class Report(Mapping[str, bool]):
    """Maps the name of each check to whether it holds. As text, it also says why not."""

    def __init__(self, outcomes: Mapping[str, tuple[str, str]]) -> None:
        self._outcomes = dict(outcomes)

    def __getitem__(self, name: str) -> bool:
        return self._outcomes[name][0] == "holds"

    def __iter__(self) -> Iterator[str]:
        return iter(self._outcomes)

    def __len__(self) -> int:
        return len(self._outcomes)

    def __repr__(self) -> str:
        return "\n".join(f"{name:13}{state}{note and ': '}{note}" for name, (state, note) in self._outcomes.items())


def check_op(f: Callable[..., Any], *args: Any, reference: Callable[..., Any] | None = None) -> Report:
    """Tries `f(*args)` under each transformation, and reports which of them hold.

    The checks are "outputs" (each is written in full, no operand is, and no index is out of range), "reference" if
    one is given, "jit", "vmap" (for kernels, also on a batch large enough to show a race), "derivatives",
    "sharding" and "export". One that `f` does not support, such as derivatives without a
    rule, is reported as unavailable. Some checks scale float arguments by a few percent, so give values
    that are well inside the domain of `f`.

    Args:
      f: a pure function of arrays. Bind attributes with `functools.partial`.
      reference: the same function in NumPy, SciPy or JAX. It is called with NumPy arrays.

    Raises:
      AssertionError: a check gave a wrong answer. Its message is the whole report.
    """
    args = jax.tree.map(jnp.asarray, args)
    failure = f"{getattr(f, '__name__', 'the operation')} fails a check"
    try:
        before = [compare.widened(x).copy() for x in jax.tree.leaves(args)]
        has_kernels = kernels.check_indices(f, args)  # first, since a bad index may spoil any memory
        jax.block_until_ready(f(*args))  # a call that cannot work at all fails with its own error
        transforms.operands_kept(args, before)
    except AssertionError as error:
        raise AssertionError(f"{failure}:\n{Report({'outputs': ('FAILS', str(error))})}") from None

    def against_reference(f: Callable[..., Any], args: Any) -> None:
        assert reference is not None
        host = jax.tree.map(lambda x: np.array(x) if isinstance(x.dtype, np.dtype) else x, args)
        compare.assert_same(f(*args), reference(*host), "against the reference")

    checks: dict[str, Callable[..., str | None]] = {
        "outputs": transforms.outputs_written,
        **({"reference": against_reference} if reference is not None else {}),
        "jit": transforms.jit,
        "vmap": functools.partial(transforms.vmap, has_kernels=has_kernels),
        "derivatives": derivatives.derivatives,
        "sharding": transforms.sharding,
        "export": transforms.export,
    }
    outcomes = {}
    for name, check in checks.items():
        try:
            outcomes[name] = ("holds", check(f, args) or "")
        except Unavailable as reason:
            outcomes[name] = ("unavailable", str(reason))
        except Exception as error:
            outcomes[name] = ("FAILS", str(error) if isinstance(error, AssertionError) else repr(error))
            if name == "outputs":  # the rest would compare leftover memory
                break
    if any(state == "FAILS" for state, _ in outcomes.values()):
        raise AssertionError(f"{failure}:\n{Report(outcomes)}")
    return Report(outcomes)

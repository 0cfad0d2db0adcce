"""JAX's own test harnesses for lax, fused with strict=True, against XLA.

A few are drawn from each group. JAXSPLICE_HARNESSES says how many.
"""

import collections
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_support import assert_same
from jax._src.internal_test_util import test_harnesses

import jaxsplice as js

COUNT = int(os.environ.get("JAXSPLICE_HARNESSES", "2"))
TOGETHER = 30  # in one function, which shares the cost of a build
GROUPS = collections.defaultdict(list)
for each in test_harnesses.all_harnesses:
    if each.filter("cpu") and "isstable_False_num_keys" not in each.name:  # ties may then come in any order
        GROUPS[each.group_name].append(each)
CHOSEN = [h for name, group in GROUPS.items() for h in random.Random(name).sample(group, min(COUNT, len(group)))]
PARTS = [CHOSEN[k : k + TOGETHER] for k in range(0, len(CHOSEN), TOGETHER)]


def test_there_are_many_groups():
    assert len(GROUPS) >= 132


def tolerance(arrays):
    """By the least precise type that takes part."""
    floats = [x.dtype for x in jax.tree.leaves(arrays) if jnp.issubdtype(x.dtype, jnp.inexact)]
    return max([1e-4, *(8 * float(jnp.finfo(dtype).eps) for dtype in floats)])


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("part", PARTS, ids=[f"{part[0].group_name} to {part[-1].group_name}" for part in PARTS])
def test_harnesses(part):
    arguments = [harness.dyn_args_maker(np.random.RandomState(0)) for harness in part]
    run = lambda arguments: [harness.dyn_fun(*own) for harness, own in zip(part, arguments, strict=True)]
    wrong = []
    for harness, given, *results in zip(
        part, arguments, js.fuse(run, strict=True)(arguments), jax.jit(run)(arguments), strict=True
    ):
        if harness.group_name == "approx_top_k":  # XLA puts equal elements in any order
            results = [values for values, _ in results]
        try:
            assert_same(*results, tolerance([results, list(map(jnp.asarray, jax.tree.leaves(given)))]))
        except AssertionError as error:
            wrong.append(f"{harness.fullname}: {error}")
    assert not wrong, "\n".join(wrong)

"""JAX's own test harnesses for lax, fused with strict=True, against XLA.

A few are drawn from each group. JAXSPLICE_HARNESSES says how many.
"""

import collections
import os
import random

import numpy as np
import pytest
from fuse_support import assert_computes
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


def run(harness, arguments):
    results = harness.dyn_fun(*arguments)
    return results[0] if harness.group_name == "approx_top_k" else results  # XLA puts equal elements in any order


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("part", PARTS, ids=[f"{part[0].group_name} to {part[-1].group_name}" for part in PARTS])
def test_harnesses(part):
    arguments = {harness.fullname: harness.dyn_args_maker(np.random.RandomState(0)) for harness in part}
    run_all = lambda arguments: {harness.fullname: run(harness, arguments[harness.fullname]) for harness in part}
    assert_computes(js.fuse(run_all, strict=True)(arguments), run_all, arguments)

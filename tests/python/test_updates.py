"""An update of a few elements costs the same however large its array is. Work is counted in the IR, with no clock."""

import jax
import loop_generator
import numpy as np
import pytest
from pass_support import compile_fused
from support import seeds

import jaxsplice as js
from jaxsplice._base import observing
from jaxsplice._compiler import ir
from jaxsplice._compiler.analysis.cost import work


def work_in_trips(body, trips):
    """Return the operations of one trip of the loops that make so many trips, or an unknown number."""
    is_main = lambda s: isinstance(s, ir.Loop) and (s.count is None or s.count.most == trips)
    inside = (work(s.body) if is_main(s) else work_in_trips(s.body, trips) for s in body if isinstance(s, ir.Region))
    return sum(inside)


@pytest.mark.parametrize("seed", seeds(80))
def test_the_work_of_a_trip_does_not_grow_with_the_array(seed):
    name, function = loop_generator.generate(seed)
    pieces = (compile_fused(function, *loop_generator.arguments(name, rows)) for rows in (2_000, 200_000))
    small, large = (work_in_trips(piece.lowered.body, loop_generator.TRIPS) for piece in pieces)
    assert large <= 1.5 * small, name


@pytest.mark.parametrize("seed", seeds(40))
def test_generated_loops_give_xlas_results(seed):
    name, function = loop_generator.generate(seed)
    args = loop_generator.arguments(name, 64)
    with observing.observed(observing.Observer(leaves_all_to_xla=True)):
        expected = jax.jit(lambda *xs: function(*xs))(*args)
    for got, wanted in zip(js.fuse(function, strict=True)(*args), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, err_msg=name)

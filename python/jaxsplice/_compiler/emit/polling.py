"""Decides when a loop asks whether it should stop, so that Ctrl-C takes effect soon and costs next to nothing.

A loop is *brief* if it is certain to end soon, and then it never asks. Every other loop is *long*. It adds the work of
each trip to a counter, and asks when that reaches POLL_INTERVAL. The loops of a nest share one counter, so many short
inner loops add up as one long loop does. In outline:

    for (i = 0, work = 0; i < a; ++i) {
      for (j = 0; j < b; ++j) { ...; work += 40; if (work >= POLL_INTERVAL) ask and reset; }
      work += 3; if (work >= POLL_INTERVAL) ask and reset;
    }

Work is counted in instructions.
"""

import math

from .. import ir, tuning


def work_to_count(loop: ir.Loop) -> int | None:
    """Return what each trip adds to the counter, or None if the loop is brief."""
    if _is_over_sparse_row(loop):
        return None
    work, has_long_loop = _uncounted_work(loop.body)
    is_brief = not has_long_loop and _work_of_all_trips(loop, work) < tuning.BRIEF_LOOP
    return None if is_brief else min(max(work, 1), tuning.POLL_INTERVAL)


def _is_over_sparse_row(s: ir.Statement) -> bool:
    """Return whether a statement loops over one row of a sparse array. Counting would slow its few instructions."""
    return isinstance(s, ir.Loop) and s.count is not None and s.count.bounds == ir.UNKNOWN_COUNT


def _work_of_all_trips(loop: ir.Loop, trip_work: int) -> int:
    """Return a bound on a loop's work. A loop without a count gets enough to make it long."""
    return max(trip_work, 1) * (loop.count.most if loop.count else tuning.BRIEF_LOOP)


def _uncounted_work(body: ir.Body) -> tuple[int, bool]:
    """Return the work that no loop in the body counts, and whether any loop in it is long."""
    total, has_long_loop = 0, False
    for s in body:
        if _is_over_sparse_row(s):
            total += tuning.POLLED_ROW
            has_long_loop = True
        elif isinstance(s, ir.Region):
            work, is_long = _uncounted_work(s.body)
            if isinstance(s, ir.Loop):
                work = _work_of_all_trips(s, work)
                is_long = is_long or work >= tuning.BRIEF_LOOP
                if is_long:
                    # A long loop counts its own work. On threads, though, it does so in counters that are then lost.
                    work = tuning.POLL_INTERVAL if s.threaded else 1
            total += work
            has_long_loop |= is_long
        elif isinstance(s, ir.Matmul):
            total += math.prod(size.most for size in s.sizes) // tuning.PRODUCTS_PER_INSTRUCTION
        elif isinstance(s, ir.Call):
            total += tuning.POLLED_CALL
        else:
            total += len(s.nodes)
    return total, has_long_loop

"""Lays out scratch memory, for the temporaries of generated code and for the variables of steps alike.

The allocator goes through the items in the order of their first use, and puts each in the lowest hole that is large
enough. If there is none, the scratch grows. Here `c` and `d` reuse the memory of `a`, so 192 bytes do for 306:

    a: 128 bytes, used from 0 to 1, at offset 0
    b: 64 bytes, used from 1 to 3, at offset 128
    c: 50 bytes, used from 2 to 3, at offset 0
    d: 64 bytes, used from 3 to 4, at offset 64

An item never moves, and two items never share memory if one starts at the very time that the other ends.
"""

import bisect
import heapq
from collections.abc import Callable, Mapping
from typing import TypeVar

from ..analysis.liveness import Life

ALIGNMENT = 64  # bytes, which is a cache line and the widest vector

_Item = TypeVar("_Item")


def aligned(nbytes: int, alignment: int = ALIGNMENT) -> int:
    return -(-nbytes // alignment) * alignment


def allocate(lives: Mapping[_Item, Life], nbytes: Callable[[_Item], int]) -> tuple[dict[_Item, int], int]:
    """Return each item's offset, and the bytes of the whole scratch. Only items whose lives overlap are kept apart."""
    offsets: dict[_Item, int] = {}
    live: list[tuple[int, int, int]] = []  # a heap of (last use, start, end)
    holes: list[tuple[int, int]] = []  # (start, end), in order and never adjacent
    total = 0
    for item, (first, last) in sorted(lives.items(), key=lambda pair: pair[1].first):
        while live and live[0][0] < first:
            _, start, end = heapq.heappop(live)
            _add_hole(holes, start, end)
        size = aligned(max(nbytes(item), 1))
        # A hole at the end of the scratch is always large enough, since the scratch can grow.
        k = next((k for k, (start, end) in enumerate(holes) if end - start >= size or end == total), None)
        offset, hole_end = (total, total) if k is None else holes.pop(k)
        if offset + size < hole_end:
            _add_hole(holes, offset + size, hole_end)
        offsets[item] = offset
        total = max(total, offset + size)
        heapq.heappush(live, (last, offset, offset + size))
    return offsets, total


def _add_hole(holes: list[tuple[int, int]], start: int, end: int) -> None:
    """Insert a free range into the sorted holes, and merge it with any neighbour that it touches."""
    k = bisect.bisect(holes, (start, end))
    if k < len(holes) and holes[k][0] == end:
        end = holes.pop(k)[1]
    if k > 0 and holes[k - 1][1] == start:
        k -= 1
        start = holes.pop(k)[0]
    holes.insert(k, (start, end))


def pack(contents: Mapping[_Item, bytes], alignment: int = ALIGNMENT) -> tuple[bytearray, dict[_Item, int]]:
    """Return the contents laid end to end, each at a multiple of the alignment, and the offset of each."""
    data = bytearray()
    offsets = {}
    for item, content in contents.items():
        data += bytes(-len(data) % alignment)
        offsets[item] = len(data)
        data += content
    return data, offsets

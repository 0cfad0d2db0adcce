"""The allocator of scratch, for the temporaries of generated code and for the variables of steps alike.

It goes through the items in the order of their first use, and puts each in the lowest hole that is large enough.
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
    """Return each item's offset, and the bytes that all need. Items share memory if their lives do not overlap."""
    offsets: dict[_Item, int] = {}
    ending: list[tuple[int, int, int]] = []  # a heap of (last use, offset, end)
    holes: list[tuple[int, int]] = []  # in order, and never adjacent
    total = 0
    for item, (first, last) in sorted(lives.items(), key=lambda pair: pair[1].first):
        while ending and ending[0][0] < first:
            _release(holes, *heapq.heappop(ending)[1:])
        size = aligned(max(nbytes(item), 1))
        k = next((k for k, (start, end) in enumerate(holes) if end - start >= size or end == total), None)
        offset, end = (total, total) if k is None else holes.pop(k)
        if offset + size < end:
            _release(holes, offset + size, end)
        offsets[item], total = offset, max(total, offset + size)
        heapq.heappush(ending, (last, offset, offset + size))
    return offsets, total


def _release(holes: list[tuple[int, int]], start: int, end: int) -> None:
    k = bisect.bisect(holes, (start, end))
    if k < len(holes) and holes[k][0] == end:
        end = holes.pop(k)[1]
    if k > 0 and holes[k - 1][1] == start:
        k -= 1
        start = holes.pop(k)[0]
    holes.insert(k, (start, end))


def pack(contents: Mapping[_Item, bytes], alignment: int = ALIGNMENT) -> tuple[bytearray, dict[_Item, int]]:
    """Return constants laid end to end, and the offset of each."""
    data, offsets = bytearray(), {}
    for item, content in contents.items():
        data += bytes(-len(data) % alignment)
        offsets[item] = len(data)
        data += content
    return data, offsets

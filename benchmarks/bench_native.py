"""js.fuse against specialised native tools: MuJoCo, celerite2, numbalsoda, numba and SciPy."""

from collections.abc import Iterator

from duels import duel
from harness import Row, faster
from native_programs import CASES


def rows() -> Iterator[Row]:
    for name, (make, target) in CASES.items():
        ours, peer = duel(make)
        yield faster(name, ours.seconds, peer.seconds, target)

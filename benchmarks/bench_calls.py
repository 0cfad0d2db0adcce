"""The cost of calling a kernel, on 16 floats inside a fori_loop."""

from collections.abc import Iterator

import plain_ffi
from harness import HERE, Row, costs, per_step

import jaxsplice as js


def rows() -> Iterator[Row]:
    kernel = js.cpp.load(HERE / "small.cpp").increment
    times = per_step((kernel, 100_000), (lambda x: plain_ffi.call("Increment", x), 100_000))
    yield costs("kernel call / bare FFI handler", *times, target=2)

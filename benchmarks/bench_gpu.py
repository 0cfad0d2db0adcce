"""The CUDA back end: generated code, a launch, the bandwidth of an elementwise kernel, and a callback."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import gpu_workloads
import jax
import jax.numpy as jnp
import numpy as np
from harness import HERE, Row, costs, faster, per_step, race

import jaxsplice as js
from jaxsplice._toolchain.nvcc import find_nvcc

Function = Callable[[jax.Array], jax.Array]


def plain_handlers() -> list[Function]:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++17", "-O3", "-w", "-arch=native", "-shared", "-Xcompiler=-fPIC", f"-I{jax.ffi.include_dir()}"]
        subprocess.run([*find_nvcc().command, *flags, HERE / "plain_ffi.cu", "-o", "peer.so"], cwd=folder, check=True)
        library = ctypes.CDLL(Path(folder, "peer.so"))

    def register(name: str) -> Function:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="CUDA")
        return lambda x: jax.ffi.ffi_call(name, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    return [register("GpuIncrement"), register("GpuCopy")]


def against_xla(workload: gpu_workloads.Workload) -> Row:
    """Checks the result too. A solver's steps depend on rounding, so a few elements may be further off."""
    arrays = [jax.random.normal(jax.random.key(k), shape) for k, shape in enumerate(workload.shapes)]
    with jax.default_matmul_precision("highest"):  # XLA would otherwise multiply floats with 10 bits
        functions = [jax.jit(f).lower(*arrays).compile() for f in (workload.ours, workload.plain)]
    for actual, expected in zip(*(jax.tree.leaves(f(*arrays)) for f in functions), strict=True):
        is_close = abs(actual - expected) <= 1e-3 * abs(expected).max()
        assert is_close.mean() > 0.99, f"{workload.name} differs from XLA's result"
    times = race(*(lambda f=f: f(*arrays) for f in functions), rounds=7 if workload.target > 1 else 41)
    return faster(f"{workload.name} / XLA", *times, target=workload.target)


def rows() -> Iterator[Row]:
    jax.devices("cuda")
    yield from map(against_xla, gpu_workloads.WORKLOADS)
    ours, (increment, copy) = js.cpp.load(HERE / "small.cu").increment, plain_handlers()
    yield costs("launch / plain FFI handler", *per_step((ours, 10_000), (increment, 10_000)), target=1.1)
    x = jnp.ones(1 << 28)
    four_times = [jax.jit(lambda x, f=f: f(f(f(f(x))))) for f in (ours, copy)]
    yield faster("elementwise on 1 GiB / a copy", *race(*(lambda f=f: f(x) for f in four_times)), target=0.85)
    steps = [(lambda x, call=call: call(np.sin, x, x), 1000) for call in (js.pure_callback, jax.pure_callback)]
    yield faster("pure_callback / JAX's", *per_step(*steps), target=3)

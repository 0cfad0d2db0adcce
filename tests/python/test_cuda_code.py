"""Generated CUDA, examined without running it on a GPU: its resources, its accesses, and races between its threads."""

import dataclasses
import functools
import re
import subprocess
import sys
from unittest import mock

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cuda.bindings import nvrtc as bindings
from jax import lax
from pallas_support import as_kernel, preferring
from support import ROOT, f32, run_python
from test_pallas_random import run_random_kernel

import jaxsplice as js
from jaxsplice._base.locations import include_dir
from jaxsplice._compiler import ir, pipeline
from jaxsplice._compiler.gpu import prices, teams
from jaxsplice._export import loading
from jaxsplice._toolchain import nvrtc

sys.path += [str(ROOT / "benchmarks"), str(ROOT / "tests/gpu")]
import gpu_workloads
import program_workloads
from simulator import generated

on_a_gpu = gpu_workloads.on_a_gpu
WORKLOADS = {workload.name: workload for workload in gpu_workloads.WORKLOADS}


@dataclasses.dataclass
class Generated:
    program: object
    kernels: list
    source: object


def generate(function, *specs):
    """Returns the function's one piece of CUDA."""
    found, to_cuda = [], pipeline.to_cuda

    def record(program, kernels):
        found.append(Generated(program, kernels, to_cuda(program, kernels)))
        return found[-1].source

    with mock.patch.object(pipeline, "to_cuda", record):
        jax.jit(lambda *xs: function(*xs)).trace(*specs).lower(lowering_platforms=("cuda",))
    (piece,) = found
    return piece


@functools.cache
def of_workload(name):
    return generate(WORKLOADS[name].ours, *(f32(*shape) for shape in WORKLOADS[name].shapes))


def resources(text, architecture):
    """What ptxas, which NVRTC runs, says of a source with one kernel."""
    flags = [flag.encode() for flag in (*nvrtc._FLAGS, f"-arch={architecture}", f"-I{include_dir()}", "-Xptxas=-v")]
    _, program = bindings.nvrtcCreateProgram(text.encode(), b"test.cu", 0, [], [])
    assert bindings.nvrtcCompileProgram(program, len(flags), flags) == (0,)
    log = bytearray(bindings.nvrtcGetProgramLogSize(program)[1])
    bindings.nvrtcGetProgramLog(program, log)
    figure = lambda name: max(map(int, re.findall(rf"(\d+) {name}", log.decode())))
    return {name: figure(name) for name in ("registers", "bytes spill stores", "bytes stack frame")}


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_each_benchmark_is_one_kernel_that_stays_in_registers(name, architecture):
    source = of_workload(name).source
    (entry,), used = source.entries, resources(source.text, architecture)
    # With up to 32 registers, a multiprocessor holds all the threads that it can.
    is_bound_by_memory = name.startswith("Pallas")
    assert used["registers"] <= (32 if is_bound_by_memory else 168 if "diffrax" in name else 96)
    assert used["bytes spill stores"] == 0
    assert used["bytes stack frame"] <= (2048 if "diffrax" in name else 0)  # it holds the saved states there
    assert entry.shared_bytes <= teams.FOLDING_BYTES and source.given_bytes == 0 and not entry.can_fail


def strides_in_global_memory(kernel, body):
    """How many elements lie between those that adjacent threads touch, in each access of the body."""
    moving = kernel.member if kernel.team_size > 1 else kernel.team
    accesses = (access for s in ir.nested(body) for access in s.accesses)
    return {
        prices.stretches(x, moving)
        for x in accesses
        if x.buffer not in kernel.private and x.buffer not in kernel.shared
    }


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name.startswith("Pallas")])
def test_adjacent_threads_touch_adjacent_elements(name):
    (kernel,) = of_workload(name).kernels
    assert strides_in_global_memory(kernel, kernel.body) == {1}


def test_a_solver_touches_global_memory_only_at_its_ends():
    (kernel,) = of_workload("65,536 Lorenz systems").kernels
    (time_loop,) = (s for s in kernel.body if isinstance(s, ir.Loop))
    assert strides_in_global_memory(kernel, [time_loop]) == set()
    assert strides_in_global_memory(kernel, kernel.body) == {3}  # so a warp's three loads cover one stretch


def test_large_temporaries_have_the_batch_axis_last():
    gradient = jax.vmap(jax.grad(lambda y: program_workloads.lorenz_path(y, 1000)[-1].sum()))
    kernel = generate(on_a_gpu(gradient), f32(20_000, 3)).kernels[-1]
    loops = [s for s in ir.nested(kernel.body) if isinstance(s, ir.Loop) and s.count.most == 1000]
    assert kernel.team_size == 1 and kernel.scratch and strides_in_global_memory(kernel, loops) == {1}


@pytest.mark.parametrize(("shape", "sizes"), [((1 << 20, 3), [1]), ((1 << 20, 64), [8, 16]), ((4096, 8192), [1024])])
def test_the_team_grows_with_the_row(shape, sizes):
    (kernel,) = generate(on_a_gpu(jax.nn.softmax, strict=True), f32(*shape)).kernels
    assert kernel.team_size in sizes


def sanitize(piece, sanitizer, folder, edit=lambda text: text):
    """Runs the kernels on threads, each array in an allocation of just its size. Returns what the sanitizer said."""
    program, source, rng = piece.program, piece.source, np.random.default_rng(0)
    filled = lambda buffers: [rng.integers(0, 4, x.shape).astype(x.dtype).tobytes() for x in buffers]
    arrays = [*filled(program.read), *[source.constants] * bool(source.constants), *filled(program.written)]
    arrays.append(bytes(source.given_bytes))
    rows = [f"char* a{k} = (char*)malloc({len(x)}); fread(a{k}, 1, {len(x)}, stdin);" for k, x in enumerate(arrays)]
    for name, blocks, threads, shared_bytes, places, _ in source.entries:
        listed = ", ".join(f"a{k}" for k in places)
        rows.append(f"{{ char* a[] = {{{listed}}}; launch_{name}({blocks}, {threads}, {shared_bytes}, a); }}")
    text = generated.with_launchers(source.text).replace(source.text, edit(source.text))
    text += "int main() {\n" + "\n".join(rows) + "\n_Exit(0); }"
    generated.compile_for_host(
        text, folder / "kernels", f"-fsanitize={sanitizer}", "-DSIMULATE_WITH_THREADS", "-pthread"
    )
    # Older sanitizers crash at start if the kernel randomises addresses too widely.
    command = ["setarch", "--addr-no-randomize"]
    command = command if subprocess.run([*command, "true"], capture_output=True).returncode == 0 else []
    result = subprocess.run([*command, folder / "kernels"], input=b"".join(arrays), capture_output=True, timeout=200)
    assert result.returncode == 0 or result.stderr
    return result.stderr.decode()


def stencil(x):
    def step(u, _):
        u = (jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1)) / u.max(1, keepdims=True)
        return u, u[:, 0]

    return lax.scan(step, x + 1, length=3)


def in_teams(size, function, *specs):
    with preferring(lambda choice: choice.team == size):
        piece = generate(on_a_gpu(function, strict=True), *specs)
    assert {kernel.team_size for kernel in piece.kernels} == {size}
    return piece


@pytest.mark.parametrize("sanitizer", ["thread", "address"])
@pytest.mark.parametrize(("size", "width"), [(16, 50), (64, 150)])
def test_a_stencil_under_sanitizers(size, width, sanitizer, tmp_path):
    assert sanitize(in_teams(size, stencil, f32(21, width)), sanitizer, tmp_path) == ""


@pytest.mark.parametrize("sanitizer", ["thread", "address"])
@pytest.mark.parametrize("seed", [1, 4])
def test_random_kernels_under_sanitizers(seed, sanitizer, tmp_path):
    with preferring(lambda choice: 1 < choice.team <= 64):
        piece = generate(lambda: run_random_kernel(js.pallas.pallas_call, seed))
    assert sanitize(piece, sanitizer, tmp_path) == ""


def test_the_sanitizers_see_a_missing_barrier_and_a_missing_guard(tmp_path):
    piece = in_teams(64, stencil, f32(21, 150))
    assert "data race" in sanitize(piece, "thread", tmp_path, lambda text: text.replace("g::barrier<64>();", ""))
    assert "overflow" in sanitize(piece, "address", tmp_path, lambda text: re.sub(r"if \(v\d+\)", "if (true)", text))


def test_describe_shows_the_grid_and_the_blocks():
    text = js.describe(on_a_gpu(stencil), f32(500, 2000), platform="cuda")
    assert re.search(r"500: a team of (\d+) (?s:.*)grid \(500, 1, 1\), block \(\1, 1, 1\), \d+ bytes of shared", text)
    assert "for a GPU: PTX for sm_75" in text


def test_describe_says_when_the_platform_was_not_asked_for():
    assert "not among the platforms given to fuse" in js.describe(js.fuse(stencil), f32(5, 20), platform="cuda")
    with pytest.raises(TypeError, match="must be one name"):
        js.describe(js.fuse(stencil), f32(5, 20), platform=("cuda",))


def test_equinoxs_checks_are_exported_for_a_gpu(tmp_path):
    function = jax.vmap(on_a_gpu(lambda x: lax.fori_loop(0, 9, lambda _, x: equinox.error_if(x - 1, x < 0, "low"), x)))
    js.export.save(tmp_path / "f", function, f32(3), platforms=["cpu", "cuda"], pickle_callbacks=True)
    assert js.export.load(tmp_path / "f", trust=True)(np.float32([9, 10, 11])).tolist() == [0, 1, 2]


def test_too_many_arrays_for_a_launch_are_left_to_xla():
    function = lambda xs: lax.fori_loop(0, 99, lambda _, xs: [x * x for x in xs], xs)
    with pytest.warns(js.FallbackWarning, match="over 512 operands and results"):
        assert "ptx" not in js.describe(on_a_gpu(function), [f32()] * 257, platform="cuda")


def test_builds_are_cached(monkeypatch):
    lower = lambda: jax.jit(lambda x: as_kernel(lambda x: [x * 7], x)).trace(f32(9)).lower(lowering_platforms=("cuda",))
    first = lower().as_text()
    monkeypatch.setattr(nvrtc, "_compile", None)
    assert lower().as_text() == first


def test_an_export_keeps_machine_code_beside_its_ptx(monkeypatch, tmp_path):
    monkeypatch.setattr("jaxsplice._toolchain.host_gpus", lambda: (90,))
    assert "machine code for sm_90" in js.describe(on_a_gpu(stencil), f32(5, 20), platform="cuda")
    js.export.save(tmp_path / "f", on_a_gpu(stencil), f32(5, 20), platforms=["cuda"])
    with mock.patch.object(loading._native, "load_ptx") as load:
        for gpus, start in ((90,), b"\x7fELF"), ((86,), b"//"), ((86, 90), b"//"):
            monkeypatch.setattr("jaxsplice._toolchain.host_gpus", lambda gpus=gpus: gpus)
            js.export.load(tmp_path / "f", trust=True)
            assert load.call_args.args[1].startswith(start)
    assert len({call.args[0] for call in load.call_args_list}) == 1


def test_what_is_built_for_which_gpus():
    built = {(): "compute_75", (90,): "sm_90", (80, 90): "compute_75", (990,): "compute_75"}
    assert {gpus: nvrtc.architecture_for(gpus) for gpus in built} == built
    with pytest.raises(js.CompileError, match="a GPU here has 6.1. Hide that GPU"):
        nvrtc.architecture_for((61, 90))


def test_without_nvrtc_the_error_names_the_extra():
    code = """
        sys.modules["cuda"] = None
        fused = js.fuse(lambda x: jax.lax.fori_loop(0, 9, lambda _, x: jnp.sin(x), x), platforms=("cpu", "cuda"))
        fused(1.0)
        try:
            fused.trace(1.0).lower(lowering_platforms=("cuda",))
        except js.CompileError as error:
            print(error)
    """
    assert "Install jaxsplice[cuda13]" in run_python(code)


@pytest.mark.parametrize("platforms", [("gpu",), ("cpu", "tpu"), None, 3, ()])
def test_other_platforms_are_refused(platforms):
    with pytest.raises(ValueError, match='platforms must list "cpu", "cuda" or both'):
        js.fuse(jnp.sin, platforms=platforms)


def test_only_the_platforms_that_are_listed_get_generated_code():
    for platforms in ("cpu",), "cuda", ["cuda", "cpu"]:
        traced = js.fuse(stencil, platforms=platforms).trace(f32(5, 20))
        for platform in "cpu", "cuda":
            is_generated = "jaxsplice.module" in traced.lower(lowering_platforms=(platform,)).as_text()
            assert is_generated == (platform in platforms)


def test_what_pallas_cannot_compile_for_a_gpu_is_named():
    call = lambda x: as_kernel(lambda x: [jax.pure_callback(np.sin, x, x)], x)
    with pytest.raises(js.UnsupportedError, match=f"pure_callback for a GPU, at {re.escape(__file__)}"):
        jax.jit(call).trace(f32(3)).lower(lowering_platforms=("cuda",))

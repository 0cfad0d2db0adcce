"""The format, from Python's writer through XLA to the C++ runtime."""

import struct

import jax
import numpy as np
import pytest
from support import ROOT, f32, fails, mesh, run_python, sharded

import jaxsplice as js
from jaxsplice import _module as m
from jaxsplice import _native
from jaxsplice._call import find_modules, registration

F32 = np.dtype(np.float32)
GOLDEN = (ROOT / "tests/golden/v1/moves.module").read_bytes()


def moves():
    """The golden module. It uses every role of buffer, and every thunk that needs no code."""
    x, y = m.Allocation(F32, (4,)), m.Allocation(F32, (6,))
    fresh, updated, scratch = m.Allocation(F32, (4,)), m.Allocation(F32, (6,), alias=1), m.Allocation(F32, (4,))

    def part(buffer, first, count, written=False):
        return m.Slice(buffer, written, (F32, (count,), 4 * first))

    inner = m.Sequence(
        (
            m.Copy(part(updated, 0, 3), part(updated, 1, 3, True)),
            m.Fill(part(updated, 4, 2, True), np.float32(-1).tobytes()),
        )
    )
    steps = (
        m.Copy(m.Slice(x), m.Slice(scratch, True)),
        m.Copy(part(scratch, 2, 2), part(fresh, 0, 2, True)),
        m.Copy(m.Slice(m.constant(np.float32([0.5, 0.25]))), part(fresh, 2, 2, True)),
        inner,
    )
    return m.Module((x, y), (fresh, updated), m.Sequence(steps), (scratch,))


def call(data, x=(1, 2, 3, 4), aliased=1):
    registration.register()
    function = jax.ffi.ffi_call("jaxsplice.module", (f32(6), f32(4), f32(4)), input_output_aliases={1: 0})
    counts = {"num_aliased_outputs": np.int64(aliased), "num_scratch": np.int64(1)}
    return jax.block_until_ready(function(np.float32(x), np.arange(10, 16, dtype=F32), module=data, **counts))


def test_writer_reproduces_the_golden_file():
    assert m.write(moves()) == GOLDEN


def test_reader_inverts_the_writer(lib):
    lowered = jax.jit(lambda x: js.pure_callback(np.sin, x, lib.center(x, scale=2))).lower(f32(3))
    spread = jax.jit(lambda x: js.io_callback(np.sin, x, x)).lower(sharded(np.ones(4), mesh(4), "x"))
    modules = [data for program in (lowered, spread) for data, _ in find_modules(program.compiler_ir())]
    assert len(modules) == 4
    for data in [GOLDEN, *modules]:
        assert m.write(m.read(data)) == data


def test_golden_file_runs():
    updated, fresh, _ = call(GOLDEN)
    assert updated.tolist() == [10, 10, 11, 12, -1, -1]
    assert fresh.tolist() == [3, 4, 0.5, 0.25]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"something else entirely, and long enough", "not a jaxsplice module"),
        (GOLDEN[:20], "damaged"),
        (GOLDEN[:-1], "damaged.* where its header says"),
        (GOLDEN[:-1] + b"\x01", "damaged: its checksum"),
        (GOLDEN[:8] + struct.pack("<I", 7) + GOLDEN[12:], "version 7, but .* up to version 1. Upgrade"),
    ],
    ids=["foreign", "header", "truncated", "changed", "newer"],
)
def test_bad_modules_are_refused(data, message):
    with fails(message):
        call(data)
    with pytest.raises(js.LoadError, match=message):
        m.read(data)


def test_values_of_the_wrong_size_are_refused():
    out, ragged = m.Allocation(F32, (4,)), m.Allocation(F32, (4,), data=bytes(15))
    for thunk in (m.Fill(m.Slice(out, True), b""), m.Copy(m.Slice(ragged), m.Slice(out, True))):
        with pytest.raises(js.LoadError, match="wrong size"):
            m.read(m.write(m.Module((), (out,), thunk)))


def test_call_is_checked_against_the_module():
    with fails(r"operand 0 is float32\[3\], but the module expects float32\[4\]"):
        call(GOLDEN, x=(1, 2, 3))
    with fails("num_aliased_outputs"):
        call(GOLDEN, aliased=0)


def test_code_from_another_process_is_not_run(lib, tmp_path):
    ((data, _),) = find_modules(jax.jit(lib.hypot2).lower(1.0, 1.0).compiler_ir())
    (tmp_path / "module").write_bytes(data)
    code = """
        js._call.registration.register()
        call = jax.ffi.ffi_call("jaxsplice.module", jnp.zeros(()))
        try:
            call(1.0, 1.0, module=open(sys.argv[1], "rb").read(), num_aliased_outputs=0, num_scratch=0)
        except jax.errors.JaxRuntimeError as error:
            print(error)
    """
    assert "not trusted" in run_python(code.replace("=0", "=np.int64(0)"), tmp_path / "module")


def test_newer_ffi_headers_are_refused_before_registering(monkeypatch):
    monkeypatch.setattr(_native, "FFI_VERSION", (0, 99))
    with pytest.raises(js.Error, match="built for version 0.99 of XLA's FFI"):
        registration.check_ffi_version()


def test_text_shows_every_thunk():
    text = m.to_text(moves())
    for line in ["out1: float32[6], aliases in1", "copy in0 -> scratch0", "const0: float32[2] = 0.5, 0.25"]:
        assert line in text
    assert "fill out1+16 as float32[2] with -1.0" in text


def test_describe_finds_modules_inside_control_flow(lib):
    def function(x):
        x = jax.lax.fori_loop(0, 3, lambda _, x: lib.center(x, scale=2.5), x)
        return js.pure_callback(np.sin, x, x)

    text = js.describe(function, f32(2, 3))
    for phrase in ["kernel center(in0, const0) -> (out0)", "float64[] = 2.5", "image0", "callback sin#", "2x3xf32"]:
        assert phrase in text
    assert "no jaxsplice modules. To see what fusing" in js.describe(jax.numpy.sin, 1.0)


def test_other_platforms_are_refused(lib):
    with pytest.raises(js.UnsupportedError, match="hypot2 runs only on the CPU.* cuda"):
        js.describe(lib.hypot2, 1.0, 1.0, platform="cuda")

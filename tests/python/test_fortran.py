"""Fortran sources, and code that is not thread-safe."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from support import HEADER, close, f32, fails, mesh, random, run, sharded

import jaxsplice as js

WRAPPER = f"""{HEADER} extern "C" float model_(const float&);
    JAXSPLICE_KERNEL(model, "()->()", model_);"""
COMMON = """\
C     Passes its argument through a block that all calls share.
      REAL FUNCTION MODEL(X)
      COMMON /WORK/ W(200)
      VOLATILE W
      DO 10 I = 1, 200
   10 W(I) = X
      MODEL = 0
      DO 20 I = 1, 200
   20 MODEL = MODEL + W(I) / 200
      END
"""


def load(folder, files, **options):
    for name, text in {"wrap.cpp": WRAPPER, **files}.items():
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return js.cpp.load([folder / name for name in ("wrap.cpp", *files) if ".inc" not in name], **options).model


def function(body, before=""):
    return f"real function model(x)\n{before}\nreal :: x\n{body}\nend function\n"


def test_modules_build_in_order_and_again_after_an_edit(tmp_path, monkeypatch):
    (folder := tmp_path / 'my "model" é').mkdir()
    (folder / "units.mod").write_text("left by an older compiler")
    monkeypatch.chdir(folder)
    files = {
        "main.F90": function("#ifdef TWICE\nmodel = 2 * scaled(x)\n#endif", "USE Physics, only: scaled"),
        "physics.f90": "module physics ! é\nuse, non_intrinsic :: units\ncontains\nreal function scaled(x)\n"
        "scaled = x * rate\nend function\nend module".replace("\n", "\r\n").encode("utf-16"),
        "units.f90": "module units\ninclude 'rate.inc'\nend module".encode("utf-8-sig"),
    }
    for rate in (3, 5):
        model = load(folder, {**files, "rate.inc": f"real, parameter :: rate = {rate}\n"}, defines=["TWICE"])
        assert model(1.5) == 3 * rate
    assert {path.name for path in folder.iterdir()} == {*files, "wrap.cpp", "rate.inc", "units.mod"}
    monkeypatch.setenv("PATH", "")
    assert js.cpp.load([folder / name for name in ("wrap.cpp", *files)], defines=["TWICE"]).model(1.0) == 10


def test_each_compiler_gets_its_own_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    flags = ["-std=c++20", "-fdefault-integer-8", "-Werror", "-O1"]
    assert load(tmp_path, {"f.f90": function("model = kind(1) * x")}, flags=flags)(1.0) == 8


def test_errors(tmp_path, monkeypatch):
    with pytest.raises(js.CompileError, match=rf"{tmp_path}/f.f90:4"):
        load(tmp_path, {"f.f90": function("model = (x")})
    large = {"f.f90": function("real, volatile :: w(1000000)\nw = x\nmodel = w(7)")}
    with pytest.raises(js.CompileError, match="local array 'w' is too large.*serial=True"):
        load(tmp_path, large)
    model = load(tmp_path, large, serial=True)
    assert model(2.0) == 2
    with pytest.raises(js.UnsupportedError, match="has Fortran"):
        js.aot.build(model, f32(), out_dir=tmp_path)
    monkeypatch.setenv("FC", "missing-fortran")
    with pytest.raises(js.CompileError, match="FC names the compiler"):
        load(tmp_path, large)


def test_stop_and_a_bad_index_fail_only_the_call(tmp_path):
    body = "real :: w(3)\nif (x < 0) stop 'x is negative'\nif (x > 9) error stop 7\nw = 1\nmodel = w(int(x))"
    model = load(tmp_path, {"f.f90": function(body)}, checked=True)
    for x, message in [(-1.0, "STOP x is negative"), (10.0, "ERROR STOP 7"), (4.0, "'4' .* 'w' .*line 8 .*f.f90")]:
        with fails(message):
            model(x).block_until_ready()
    assert model(2.0) == 1


def test_input_and_output_that_fail(tmp_path):
    body = """real :: w(3)
        character(8) :: text
        w = 1
        text = merge("1.5     ", "nonsense", x /= 5)
        if (x == 6) open(7, file="no such table", status="old")
        if (x == 7) call exit(1)
        if (x == 8) open(7, file="no such table", status="old", err=9)
        if (x == 8) stop
        9 read(text, *) model
        read(text, "(I8)", iostat=k) n
        if (x < 5) print *, w(int(x))"""
    model = load(tmp_path, {"f.f90": function(body)}, checked=True)
    for x, message in [
        (4, "upper bound"),
        (5, "Bad real number.*line 12 of .*f.f90"),
        (6, "no such table"),
        (7, "EXIT"),
    ]:
        with fails(message):
            model(x).block_until_ready()
        assert model(1) == model(8) == 1.5


@pytest.mark.slow
def test_stop_in_a_library_from_cmake(tmp_path):
    (tmp_path / "wrap.cpp").write_text(WRAPPER)
    (tmp_path / "f.F90").write_text(function("if (x < 0) stop 3\nmodel = x"))
    (tmp_path / "CMakeLists.txt").write_text("""cmake_minimum_required(VERSION 3.18)
        project(model LANGUAGES CXX Fortran)
        find_package(jaxsplice REQUIRED)
        jaxsplice_add_kernels(model wrap.cpp f.F90)""")
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-Djaxsplice_DIR={js.cpp.include_dir()}/../cmake")
    run("cmake", "--build", tmp_path / "build")
    with fails("STOP 3"):
        js.cpp.load_library(tmp_path / "build/libmodel.so").model(-1.0).block_until_ready()


def test_a_common_block_needs_serial(tmp_path):
    with pytest.raises(AssertionError, match=r"(?s)vmap +FAILS: on a large batch.*serial=True"):
        js.testing.check_op(load(tmp_path, {"f.f": COMMON}), 1.0)
    model, x = load(tmp_path, {"f.f": COMMON}, serial=True), random(20_000)
    assert js.testing.check_op(model, 1.0)["vmap"]
    js.export.save(tmp_path / "saved", model, x)
    ways = [
        jax.jit(model),
        js.fuse(lambda x: model(x * 2) / 2),
        js.fuse(jax.vmap(lambda x: jax.lax.fori_loop(0, 2, lambda _, y: model(y), x))),
        lambda x: jax.jit(model)(sharded(x, mesh(4), "x")),
        js.export.load(tmp_path / "saved", trust=True),
    ]
    with ThreadPoolExecutor(len(ways)) as pool:
        for result in pool.map(lambda way: np.asarray(way(x)), ways * 2):
            close(result, x, 1e-4)


def test_serial_code_of_different_libraries_takes_turns(tmp_path):
    """They may well call the same code."""
    source = f"""{HEADER} #include <unistd.h>
        int32_t f(js::In<uint32_t, 1> address) {{
          auto* inside = reinterpret_cast<int*>(uint64_t{{address[1]}} << 32 | address[0]);
          const int others = __atomic_fetch_add(inside, 1, __ATOMIC_SEQ_CST);
          usleep(PAUSE);
          __atomic_fetch_sub(inside, 1, __ATOMIC_SEQ_CST);
          return others;
        }}
        JAXSPLICE_KERNEL(f, "(2)->()", f);"""
    inside = np.zeros(1, np.int32)
    addresses = np.full((100, 1), inside.ctypes.data, np.uint64).view(np.uint32)

    def overlaps(serial):
        kernels = [js.cpp.load_inline(source, defines={"PAUSE": pause}, serial=serial).f for pause in (1000, 1001)]
        with ThreadPoolExecutor(2) as pool:
            return sum(
                pool.map(lambda f, device: int(f(jax.device_put(addresses, device)).sum()), kernels, jax.devices())
            )

    assert overlaps(serial=False) > 0 == overlaps(serial=True)


def test_serial_in_a_standalone_library(tmp_path):
    source = f'{HEADER} float f(float x) {{ return x + 1; }} JAXSPLICE_KERNEL(f, "()->()", f);'
    f = js.cpp.load_inline(source, serial=True).f
    close(js.aot.build(lambda x: f(f(x)), x := random(3), out_dir=tmp_path).run(x), x + 2)

"""Fortran sources, and code that is not thread-safe."""

import ctypes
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
    with pytest.raises(js.CompileError, match="local array 'w' is too large.*serial=False"):
        load(tmp_path, large, serial=False)
    model = load(tmp_path, large)
    assert model(2.0) == 2 and "share the variables w" in js.describe(model, 2.0)
    with pytest.raises(js.UnsupportedError, match="has Fortran"):
        js.aot.build(model, f32(), out_dir=tmp_path)
    monkeypatch.setenv("FC", "missing-fortran")
    with pytest.raises(js.CompileError, match="FC names the compiler"):
        load(tmp_path, large)


def test_stop_and_a_bad_index_fail_only_the_call(tmp_path):
    body = "real :: w(3)\nif (x < 0) stop 'x is negative'\nif (x > 9) error stop 7\nw = 1\nmodel = w(int(x))"
    model = load(tmp_path, {"f.f90": function(body)})
    for x, message in [(-1.0, "STOP x is negative"), (10.0, "ERROR STOP 7"), (4.0, "'4' .* 'w' .*line 8 .*f.f90")]:
        with fails(message):
            model(x).block_until_ready()
    assert model(2.0) == 1


def test_an_array_declared_with_size_one_is_not_checked(tmp_path):
    old = """      REAL FUNCTION MODEL(X)
      REAL W(3)
      W(3) = X
      MODEL = THIRD(W)
      END
      FUNCTION THIRD(A)
      INTEGER LOCAL(1)
      REAL B,
     &     A(1)
      K = 3
      THIRD = A(K)
      END
"""
    assert load(tmp_path, {"old.f": old})(2.0) == 2
    with fails("'3' .* 'a' above upper bound of 2.*checked=False"):
        load(tmp_path, {"old.f": old.replace("A(1)", "A(2)")})(2.0).block_until_ready()
    assert load(tmp_path, {"old.f": old.replace("A(1)", "A(2)")}, checked=False)(2.0) == 2


def test_input_and_output_that_fail(tmp_path):
    body = """real :: w(3)
        character(8) :: text
        w = 1
        text = merge("1.5     ", "nonsense", x /= 5)
        if (x == 6) open(7, file="no such table", status="old")
        if (x == 7) call exit(1)
        if (x == 9) backspace(17)
        if (x == 10) flush(17)
        if (x == 8) open(7, file="no such table", status="old", err=9)
        if (x == 8) stop
        9 read(text, *) model
        read(text, "(I8)", iostat=k) n
        if (x < 5) print *, w(int(x))"""
    model = load(tmp_path, {"f.f90": function(body)})
    for x, message in [
        (4, "upper bound"),
        (5, "Bad real number.*line 14 of .*f.f90"),
        (6, "no such table"),
        (7, "EXIT"),
        (9, "line 10 of"),
        (10, "FLUSH"),
    ]:
        with fails(message):
            model(x).block_until_ready()
        assert model(1) == model(8) == 1.5


def allocated_megabytes():
    """What malloc has handed out, which unlike the resident size falls as soon as a block is freed."""

    class Statistics(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Statistics
    _, _, _, _, mapped, _, _, in_heaps, _, _ = mallinfo2().counts
    return (mapped + in_heaps) / 1e6


def test_stop_frees_local_arrays_and_keeps_the_others(tmp_path):
    tables = """module tables
        type :: row
          real, allocatable :: values(:)
        end type
        type(row), allocatable :: rows(:)
        end module
        """
    body = """real, allocatable, save :: saved(:)
        real, allocatable, volatile :: work(:)
        real, volatile :: automatic(int(1e6 + x))
        type(row), volatile :: local
        if (.not. allocated(rows)) allocate(rows(3))
        if (x == -1) saved = [(2.0, i = 1, 1000000)]
        if (x == -2) allocate(rows(2)%values(1000000), source=3.0)
        allocate(work(1000000), local%values(1000000))
        automatic(1) = x
        if (x < 0) stop
        work = 0
        model = sum(saved) + sum(rows(2)%values)"""
    wrapper = f"""{HEADER} #include <vector>
        extern "C" float model_(const float&);
        float f(float x) {{ return model_(std::vector<float>(1000000, x)[7]); }}
        JAXSPLICE_KERNEL(model, "()->()", f);"""
    model = load(tmp_path, {"wrap.cpp": wrapper, "f.f90": tables + function(body, "use tables")})
    sizes = []
    for x in [-1.0, -2.0, *[-3.0] * 20]:
        with fails("STOP"):
            model(x).block_until_ready()
        sizes.append(allocated_megabytes())
    assert sizes[-1] - sizes[2] < 20 and model(1.0) == 5e6


def test_stop_keeps_the_components_of_an_array_that_an_intrinsic_made(tmp_path):
    before = "type :: row\nreal, allocatable :: values(:)\nend type"
    body = """type(row), allocatable, save :: rows(:)
        type(row) :: empty(2)
        if (x < 0) then
          rows = pack(empty, [x < 0, x > 0])
          allocate(rows(1)%values(10000000), source=3.0)
          stop
        end if
        model = rows(1)%values(7)"""
    model = load(tmp_path, {"f.f90": function(body, before)})
    with fails("STOP"):
        model(-1.0).block_until_ready()
    assert model(1.0) == 3


def test_stop_frees_nothing_that_cpp_may_have_kept(tmp_path):
    source = """subroutine make(handle) bind(c)
          use iso_c_binding
          type(c_ptr) :: handle
          real, pointer :: values(:)
          allocate(values(10000000), source=4.0)
          handle = c_loc(values)
          stop
        end subroutine"""
    wrapper = f"""{HEADER} extern "C" void make(void**);
        float f(float x) {{
          static void** const handle = new void*;
          if (x < 0) make(handle);
          return static_cast<float*>(*handle)[0];
        }}
        JAXSPLICE_KERNEL(model, "()->()", f);"""
    model = load(tmp_path, {"wrap.cpp": wrapper, "f.f90": source})
    with fails("STOP"):
        model(-1.0).block_until_ready()
    assert model(1.0) == 4


def fixed(*lines):
    return "\n".join(["      REAL FUNCTION MODEL(X)", *lines, "      END", ""])


@pytest.mark.parametrize(
    "name, text",
    [
        ("Model.For", fixed("      MODEL = X + 100").replace("\n", "\r\n") + "\x1a"),
        ("cards.f", fixed(f"{'      MODEL = X +':69}100MODL0020", f"{'      CONTINUE':72}      30", "C" + "-" * 90)),
        ("TABLES.FOR", fixed("      MODEL = X", "C     SEE C:\\DATA\\", "      MODEL = MODEL + 100")),
        (
            "glob.F90",
            function("model = x ! in data/*.txt\nmodel = model + 100 ! and */ too\\\n/* the preprocessor's */"),
        ),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
def test_files_as_they_were_saved(tmp_path, name, text):
    assert load(tmp_path, {name: text})(1.0) == 101


@pytest.mark.parametrize(
    "line", [f"{'      MODEL = X':72}+ 100.0", f"{'      MODEL = X +':70}100", "\tMODEL = X" + " " * 60 + "+ 100"]
)
def test_code_past_column_72_is_refused(tmp_path, line):
    with pytest.raises(js.CompileError, match="f.f:2 goes on past column 72"):
        load(tmp_path, {"f.f": fixed(line)})
    assert load(tmp_path, {"f.f": fixed(line)}, flags=["-ffixed-line-length-none"])(1.0) == 101


@pytest.mark.parametrize(
    "source",
    [
        "real function model(x)\ndouble precision :: x\nmodel = x\nend function",
        "real function model(x)\ninteger :: x\nmodel = x\nend function",
        "real function model(x)\nreal, value :: x\nmodel = x\nend function",
        "real function model(x, y)\nmodel = x + y\nend function",
        "double precision function model(x)\nmodel = x\nend function",
    ],
    ids=["width", "kind", "value", "count", "result"],
)
def test_a_declaration_must_match(tmp_path, source):
    with pytest.raises(js.CompileError, match=r"(?s)wrap.cpp declares model_ otherwise.*model_ \("):
        load(tmp_path, {"f.f90": source})


def test_it_computes_as_outside_jax(tmp_path):
    body = "real, volatile :: same\nsame = x\nmodel = (x * x - same * same) + exp(-100 - x) / exp(-100 - same)"
    np.testing.assert_array_equal(load(tmp_path, {"f.f90": function(body)})(np.linspace(0.1, 1, 999, dtype="f4")), 1)


def test_small_locals_use_threads_and_many_large_ones_leave_the_stack(tmp_path):
    def with_arrays(count):
        uses = "".join(f"w{k} = x\nmodel = model + w{k}(500, 500)\n" for k in range(count))
        declared = ", ".join(f"w{k}" for k in range(count))
        return load(
            tmp_path, {"f.f90": function(f"real, volatile, dimension(500, 500) :: {declared}\nmodel = 0\n{uses}")}
        )

    for count, is_serial in (2, False), (12, True):
        model = with_arrays(count)
        assert (model(np.ones(8, np.float32)) == count).all() and ("serial" in js.describe(model, 1.0)) == is_serial


@pytest.mark.parametrize("length", [3, 1000])
def test_an_operand_that_fortran_writes_to_is_a_copy(tmp_path, length):
    wrapper = f"""{HEADER} extern "C" float model_(const float*, const float&);
        float f(js::In<float, 1> x, float step) {{ return model_(x.data(), step); }}
        JAXSPLICE_KERNEL(model, "(n),()->()", f);"""
    source = "real function model(x, step)\nreal :: x(*)\nx(1) = x(1) + step\nmodel = x(1)\nend function"
    model, x = load(tmp_path, {"wrap.cpp": wrapper, "f.f90": source}), jax.numpy.ones(length)
    assert model(x, np.arange(5, dtype="f4")).tolist() == [1, 2, 3, 4, 5] and (x + 0 == 1).all()


@pytest.mark.slow
def test_stop_and_a_bad_index_in_a_library_from_cmake(tmp_path):
    (tmp_path / "wrap.cpp").write_text(WRAPPER)
    (tmp_path / "f.F90").write_text(function("real :: w(2) = 1\nif (x < 0) stop 3\nmodel = w(int(x))"))
    (tmp_path / "CMakeLists.txt").write_text("""cmake_minimum_required(VERSION 3.18)
        project(model LANGUAGES CXX Fortran)
        find_package(jaxsplice REQUIRED)
        jaxsplice_add_kernels(model wrap.cpp f.F90)""")
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-Djaxsplice_DIR={js.cpp.include_dir()}/../cmake")
    run("cmake", "--build", tmp_path / "build")
    for x, message in [(-1.0, "STOP 3"), (3.0, "above upper bound")]:
        with fails(message):
            js.cpp.load_library(tmp_path / "build/libmodel.so").model(x).block_until_ready()


def test_a_common_block_makes_it_serial(tmp_path):
    with pytest.raises(AssertionError, match=r"(?s)vmap +FAILS: on a large batch.*serial=True"):
        js.testing.check_op(load(tmp_path, {"f.f": COMMON}, serial=False), 1.0)
    model, x = load(tmp_path, {"f.f": COMMON}), random(20_000)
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

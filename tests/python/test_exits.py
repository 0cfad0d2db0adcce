"""Foreign code that would end the process. Each test runs its cases in a process of their own."""

import ctypes.util
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import HEADER, PRELUDE, run, run_python

import jaxsplice as js

HELPERS = """
import ctypes, os, re
from concurrent.futures import ThreadPoolExecutor

def fails(match, f, *arguments):
    try:
        jax.block_until_ready(f(*arguments))
    except (jax.errors.JaxRuntimeError, ValueError, js.Error) as error:
        assert re.search(match, str(error)), (match, str(error))
    else:
        raise AssertionError(f"nothing failed with {match}")

def fails_every_way(f, messages):
    '''f(0) is 1, and f(k) fails with the k-th message. Each does so again on the same thread, and on others.'''
    def check(case):
        for _ in range(3):
            fails(case[1], f, case[0])
            assert f(0) == 1
    cases = list(enumerate(messages, 1))
    list(map(check, cases))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, cases * 2))
    fused = js.fuse(lambda k: jax.lax.fori_loop(0, 2, lambda _, total: total + f(k).sum(), 0))
    for k, message in cases:
        batch = np.where(np.arange(100_000) % 1000 == 999, k, 0).astype(np.int32)
        fails(message, f, batch)
        fails(message, fused, batch)
    assert fused(batch * 0) == 200_000

def native(path, name, by_reference=False):
    function = getattr(ctypes.CDLL(path), name)
    function.argtypes = [ctypes.POINTER(ctypes.c_int) if by_reference else ctypes.c_int]
    function.restype = ctypes.c_int
    return js.native_op(function, "()->()")

def growth_in_megabytes(action, times):
    # Otherwise malloc would keep a freed block for each thread. -3 is M_MMAP_THRESHOLD.
    ctypes.CDLL(None).mallopt(-3, 1 << 20)
    resident = lambda: int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
    action()
    before = resident()
    for _ in range(times):
        action()
    return resident() - before
"""

C = """\
#include <assert.h>
#include <err.h>
#include <errno.h>
#include <error.h>
#include <pthread.h>
#include <stdlib.h>
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
void (*on_failure)(int) = exit;
int pick(int k) {
  pthread_mutex_lock(&mutex);
  if (k == 1) exit(0);
  if (k == 2) abort();
  assert(k != 3);
  if (k == 4) errx(3, "no table %d", 7);
  if (k == 5) error(4, ENOENT, "no table %d", 8);
  if (k == 6) on_failure(5);
  if (k == 7) quick_exit(6);
  pthread_mutex_unlock(&mutex);
  return 1;
}
"""
C_MESSAGES = [
    r"called exit\(0\)",
    r"called abort\(\)",
    "the assertion `k != 3` failed, at .*pick.c:13",
    r"exit\(3\): no table 7",
    r"exit\(4\): no table 8: No such file",
    r"exit\(5\)",
    r"exit\(6\)",
]
C_KERNEL = f'{HEADER}extern "C" int pick(int);\nJAXSPLICE_KERNEL(pick, "()->()", pick);'

FORTRAN = """\
integer function pick(k)
  real, allocatable :: a(:, :), b(:, :)
  character(8) :: text
  pick = 1
  if (k == 0) return
  allocate(a(40, 39 + k), b(40, 40), source=1.0)
  text = "nonsense"
  select case (k)
  case (1)
    stop
  case (2)
    pick = int(sum(matmul(a, b)))
  case (3)
    read(text, *) pick
  case (4)
    open(17, file="no such table", status="old")
  case (5)
    write(*, "(I0)", advance="no") stopping()
  case (6)
    allocate(a(1, 1))
  case (7)
    !$omp critical
    error stop 9
    !$omp end critical
  end select
contains
  integer function stopping()
    stop "while printing"
  end function
end function
"""
FORTRAN_MESSAGES = [
    "Fortran reached STOP",
    "Incorrect extent in argument B in MATMUL",
    "Bad integer.*line 14 of",
    "no such table",
    "STOP while printing",
    "already allocated",
    "ERROR STOP 9",
]
FORTRAN_KERNEL = f'{HEADER}extern "C" int pick_(const int&);\nJAXSPLICE_KERNEL(pick, "()->()", pick_);'


def script(code, **values):
    return HELPERS + "".join(f"{name} = {value!r}\n" for name, value in values.items()) + textwrap.dedent(code)


def passes(folder, code, **values):
    return run_python(script(code, **values), cwd=folder, timeout=120)


def ending(folder, code, **values):
    """Returns the exit status and the standard error of a process that need not succeed."""
    command = [sys.executable, "-c", PRELUDE + script(code, **values)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120, check=False)
    return done.returncode, done.stderr


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A folder with pick.c and pick.f90, and libraries of them that are linked in various ways."""
    folder = tmp_path_factory.mktemp("exits")
    files = {"pick.c": C, "pick.f90": FORTRAN, "c.cpp": C_KERNEL, "fortran.cpp": FORTRAN_KERNEL}
    files["outer.c"] = "int pick(int); int outer(int k) { return pick(k); }"
    for name, text in files.items():
        (folder / name).write_text(text)
    for command in [
        "gcc -fPIC -c pick.c -o c.o",
        "ar rcs libc_static.a c.o",
        "gcc -shared c.o -Wl,-z,lazy -o liblazy.so",
        "gcc -shared c.o -Wl,-z,lazy -o libinner.so",
        "gcc -shared -fPIC outer.c -L. -linner -Wl,-rpath,$ORIGIN -o libouter.so",
        "gcc -shared -fPIC -fno-plt pick.c -Wl,-z,now,-z,relro -o libsealed.so",
        f"g++ -std=c++17 -shared -fPIC -I{js.cpp.include_dir()} c.cpp c.o -o libprebuilt.so",
        "gfortran -shared -fPIC -fopenmp pick.f90 -o libfortran.so",
    ]:
        run(*command.split(), cwd=folder)
    return folder


def test_c_in_a_kernel(built):
    code = """
        fails_every_way(js.cpp.load(["c.cpp", "pick.c"]).pick, messages)
        fails_every_way(js.cpp.load("c.cpp", libraries=["./libc_static.a"], serial=False).pick, messages)
        fails_every_way(js.cpp.load("c.cpp", libraries=["./libsealed.so"]).pick, messages)
        fails_every_way(js.cpp.load_library("libprebuilt.so").pick, messages)
    """
    passes(built, code, messages=C_MESSAGES)


def test_c_in_a_native_op(built):
    code = """
        import cffi
        # Python itself binds every name at once, and this keeps them lazy.
        ffi = cffi.FFI()
        ffi.cdef("int pick(int);")
        lazy = ffi.dlopen("./liblazy.so", ffi.RTLD_LAZY)
        fails_every_way(js.native_op(lazy.pick), messages)
        outer = native("./libouter.so", "outer")
        fails_every_way(outer, messages)
        fails("pick in libinner.so called abort", outer, 2)
        fails(r"exit\\(3\\)", native("libc.so.6", "exit"), 3)
    """
    passes(built, code, messages=C_MESSAGES)


def test_fortran_in_a_library(built):
    code = """
        fails_every_way(js.cpp.load("fortran.cpp", libraries=["./libfortran.so"]).pick, messages)
        fails_every_way(native("./libfortran.so", "pick_", by_reference=True), messages)
    """
    passes(built, code, messages=FORTRAN_MESSAGES)


def test_two_copies_of_the_fortran_runtime(built, tmp_path):
    runtime = Path(run("gfortran", "-print-file-name=libgfortran.so").strip())
    for source, copy in (runtime, "libgfortrax.so.5"), (built / "libfortran.so", "libother.so"):
        (tmp_path / copy).write_bytes(source.read_bytes().replace(b"libgfortran.so.5", b"libgfortrax.so.5"))
    code = """
        runtime = ctypes.CDLL("./libgfortrax.so.5")
        both = [native(path, "pick_", by_reference=True) for path in (first, "./libother.so")]
        for pick in both:
            fails_every_way(pick, messages)
    """
    passes(tmp_path, code, first=str(built / "libfortran.so"), messages=FORTRAN_MESSAGES)


def test_fortran_below_code_that_expects_no_exception(built):
    source = f"""{HEADER} #include <string>
        extern "C" int pick_(const int&);
        int f(int k) noexcept {{ return pick_(k) * std::to_string(k).size(); }}
        JAXSPLICE_KERNEL(pick, "()->()", f);"""
    code = """
        for flags in [], ["-fno-exceptions"]:
            fails_every_way(js.cpp.load_inline(source, libraries=["./libfortran.so"], flags=flags).pick, messages)
    """
    passes(built, code, source=source, messages=FORTRAN_MESSAGES[:3])


def test_fortran_in_a_source(built):
    code = 'fails_every_way(js.cpp.load(["fortran.cpp", "pick.f90"], flags=["-fopenmp"]).pick, messages)'
    passes(built, code, messages=FORTRAN_MESSAGES)


def test_cpp(tmp_path):
    source = f"""{HEADER} #include <jaxsplice/state.h>
        #include <cassert>
        #include <cfenv>
        #include <cstdlib>
        #include <mutex>
        #include <stdexcept>
        #include <string>
        std::mutex mutex;
        int table(int k) {{ return k == 2 ? (std::exit(2), 0) : 1; }}
        void thrower() {{ throw std::runtime_error("thrown"); }}
        void never_throws() noexcept {{ thrower(); }}
        int pick(js::Context& context, int k) {{
          if (k == 0) return std::fegetround() == FE_TONEAREST;
          if (k == 1) {{
            const std::lock_guard<std::mutex> lock(mutex);
            std::fesetround(FE_UPWARD);
            std::abort();
          }}
          if (k == 2) {{
            static const int made = table(k);
            return made;
          }}
          if (k == 3) context.parallel_for(1000, [](int64_t i) {{ assert(i % 100 != 99); }});
          if (k == 4) never_throws();
          if (k == 5) try {{ thrower(); }} catch (...) {{ std::exit(5); }}
          __builtin_memset(context.scratch<char>(8 << 20), 1, 8 << 20);
          std::exit(6);
        }}
        JAXSPLICE_KERNEL(pick, "()->()", pick);
        std::string make(int size) {{
          assert(size > 0);
          return std::string(size, 'x');
        }}
        JAXSPLICE_STATE(make, "size", make);"""
    code = r"""
        for serial in True, False:
            lib = js.cpp.load_inline(source, serial=serial)
            fails_every_way(lib.pick, ["abort", r"exit\(2\)", "i % 100", "thrown", r"exit\(5\)", r"exit\(6\)"])
            assert growth_in_megabytes(lambda: fails("exit", lib.pick, 6), 30) < 60
            fails("size > 0", lib.make, 0)
            lib.make(1).close()
    """
    passes(tmp_path, code, source=source)


@pytest.mark.skipif(not ctypes.util.find_library("gsl"), reason="needs GSL")
def test_the_error_handler_of_gsl(tmp_path):
    code = """
        jax.config.update("jax_enable_x64", True)
        function = ctypes.CDLL(name).gsl_sf_debye_3
        function.argtypes, function.restype = [ctypes.c_double], ctypes.c_double
        debye = js.native_op(function)
        for _ in range(2):
            fails("gsl_error in libgsl.* called abort", debye, -1.0)
            assert debye(0.0) == 1
    """
    passes(tmp_path, code, name=ctypes.util.find_library("gsl"))


def test_copies_of_operands_are_freed(tmp_path):
    (tmp_path / "f.c").write_text("#include <stdlib.h>\nfloat f(float* x) { exit(1); }")
    run("gcc", "-shared", "-fPIC", "f.c", "-o", "libf.so", cwd=tmp_path)
    code = """
        function = ctypes.CDLL("./libf.so").f
        function.argtypes, function.restype = [ctypes.POINTER(ctypes.c_float)], ctypes.c_float
        f, x = js.native_op(function, "(n)->()"), jnp.ones(2_000_000)
        assert growth_in_megabytes(lambda: fails("exit", f, x), 30) < 60
    """
    passes(tmp_path, code)


@pytest.mark.parametrize(
    "call, status, said",
    [
        ('ctypes.CDLL("./liblazy.so").pick(5)', 4, "no table 8: No such file"),
        ('ctypes.CDLL("./libfortran.so").pick_(ctypes.byref(ctypes.c_int(2)))', 2, "Fortran runtime error: Incorrect"),
    ],
    ids=["c", "fortran"],
)
def test_outside_a_call_the_process_ends_as_ever(built, call, status, said):
    code = f"""
        fails("exit", native("./liblazy.so", "pick"), 1)
        fails("MATMUL", native("./libfortran.so", "pick_", by_reference=True), 2)
        {call}
    """
    found, text = ending(built, code)
    assert found == status and said in text and "jaxsplice" not in text


def test_a_worker_of_a_library_ends_the_process_with_a_failure(tmp_path):
    source = """integer function f(k)
          use omp_lib
          !$omp parallel num_threads(2)
          if (omp_get_thread_num() == 1) stop
          !$omp end parallel
        end function"""
    (tmp_path / "f.f90").write_text(source)
    run("gfortran", "-shared", "-fPIC", "-fopenmp", "f.f90", "-o", "libf.so", cwd=tmp_path)
    status, text = ending(tmp_path, 'native("./libf.so", "f_", by_reference=True)(0).block_until_ready()')
    assert status == 2 and "Fortran reached STOP. That ends the process" in text


def test_a_forked_child_exits(tmp_path):
    source = f"""{HEADER} #include <stdlib.h>
        #include <sys/wait.h>
        #include <unistd.h>
        int f(int code) {{
          const int child = fork();
          if (child == 0) quick_exit(code);
          waitpid(child, &code, 0);
          return code;
        }}
        JAXSPLICE_KERNEL(f, "()->()", f);"""
    passes(tmp_path, "f = js.cpp.load_inline(source).f; assert (f(0), f(7)) == (0, 7 << 8)", source=source)


@pytest.mark.parametrize(
    "statement, status, said",
    [
        ('_Pragma("omp parallel num_threads(2)") if (omp_get_thread_num() == 0) exit(0);', 1, "a parallel region"),
        ('_Pragma("omp parallel num_threads(2)") if (omp_get_thread_num() == 1) exit(0);', 1, "outside any call"),
        ("reinterpret_cast<void (*)()>(uint64_t{address[1]} << 32 | address[0])();", 1, "had entered Python"),
        ("signal(SIGUSR1, [](int) { exit(3); }); raise(SIGUSR1);", 3, ""),
    ],
    ids=["openmp", "openmp worker", "python", "signal"],
)
def test_where_leaving_is_unsafe_the_process_ends_with_a_failure(built, statement, status, said):
    source = f"""{HEADER} #include <omp.h>
        #include <signal.h>
        #include <stdlib.h>
        int f(js::In<uint32_t, 1> address) {{ {statement} return 0; }}
        JAXSPLICE_KERNEL(f, "(2)->()", f);"""
    code = """
        native("./liblazy.so", "pick")
        callback = ctypes.CFUNCTYPE(None)(lambda: ctypes.CDLL("./liblazy.so").pick(1))
        address = np.array([ctypes.cast(callback, ctypes.c_void_p).value], np.uint64).view(np.uint32)
        js.cpp.load_inline(source, flags=["-fopenmp"]).f(address).block_until_ready()
    """
    found, text = ending(built, code, source=source)
    assert found == status and said in text

"""From source files to a loaded library: the compiler, its errors and the cache."""

import os
import shutil
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from support import HEADER, PRELUDE, ROOT, close, offset_kernel, random, run, run_python

import jaxsplice as js
from jaxsplice import _toolchain
from jaxsplice._toolchain import cache

pytestmark = pytest.mark.slow
LOAD = "print(js.cpp.load(sys.argv[1]).f(0.0))"


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("JAXSPLICE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(params=["g++", "clang++"])
def each_compiler(request, monkeypatch):
    monkeypatch.setenv("CXX", request.param)


@pytest.fixture
def wrap_compiler(tmp_path_factory, monkeypatch):
    """Runs shell code after each run of the compiler."""

    def wrap(code):
        compiler = os.environ.get("CXX", "c++")
        script = tmp_path_factory.mktemp("bin") / "cxx"
        script.write_text(f'#!/bin/sh\n{compiler} "$@" || exit\n{code}\n')
        script.chmod(0o755)
        monkeypatch.setenv("CXX", str(script))

    return wrap


@pytest.fixture
def builds(wrap_compiler, tmp_path_factory):
    """Returns how many libraries have been linked."""
    log = tmp_path_factory.mktemp("log") / "runs"
    log.touch()
    wrap_compiler(f'echo "$@" >> {log}')
    return lambda: log.read_bytes().count(b"-shared")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def value(*args, **kwargs):
    return float(js.cpp.load(*args, **kwargs).f(0.0))


def test_test_kernels_build_cleanly_with_clang(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    lib = js.cpp.load(ROOT / "tests/python/kernels.cpp", flags=["-Wall", "-Wextra", "-Werror"])
    close(lib.matvec(random(3, 4), random(4)), random(3, 4) @ random(4))


def test_batch_loop_is_vectorised(each_compiler):
    names = [f"x{i}" for i in range(12)]
    source = (
        f"{HEADER}void f({', '.join(f'float {x}' for x in names)}, float& y, float& z, float c) "
        f"{{ y = {' + '.join(names)}; z = x0 > c ? __builtin_sqrtf(x0) : x1; }}\n"
        f'JAXSPLICE_KERNEL(f, "{",".join(["()"] * 12)}->(),(); c", f);'
    )
    flag = "-Rpass=loop-vectorize" if "clang" in os.environ["CXX"] else "-fopt-info-vec-optimized"
    with pytest.warns(UserWarning, match="loop.h.*(loop vectorized|vectorized loop)"):
        js.cpp.load_inline(source, flags=[flag])


def test_cached_build_runs_no_compiler(builds, tmp_path):
    source = write(tmp_path / "k.cpp", offset_kernel(1))
    assert value(source) == value(source) == 1
    assert run_python(LOAD, source) == "1.0\n"
    assert builds() == 1


def test_cache_serves_a_machine_with_no_compiler(tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    source = write(tmp_path / "k.cpp", offset_kernel(1))
    value(source)
    monkeypatch.setenv("PATH", "")
    assert value(source) == 1
    with pytest.raises(js.CompileError, match=r"no C\+\+ compiler was found.*apt-get install"):
        js.cpp.load_inline(offset_kernel(2))


def test_equal_sources_give_equal_images():
    recipe = _toolchain.Recipe(_toolchain.host_target(), inline=offset_kernel("sizeof __FILE__"))
    first = _toolchain.build(recipe)
    cache.trim(0)
    assert cache.entries() == []
    assert _toolchain.build(recipe) == first


def test_edits_take_effect_and_old_functions_keep_their_code(each_compiler, tmp_path):
    source = write(tmp_path / "k.cpp", '#include "a.h"\n' + offset_kernel("A"))
    write(tmp_path / "a.h", '#include "deep/b.h"\n')
    header = write(tmp_path / "deep/b.h", "#define A 1\n")
    old = js.cpp.load(source).f
    compiled = jax.jit(old)
    assert compiled(0.0) == 1
    times = header.stat()
    header.write_text("#define A 2\n")
    os.utime(header, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert value(source) == 2
    write(source, '#include "a.h"\n' + offset_kernel("A + 1"))
    assert value(source) == 3
    assert compiled(0.0) == old(np.zeros(2))[0] == 1


def test_new_header_that_hides_another(tmp_path):
    text = '#include <sub/a.h>\n#if __has_include("b.h")\n#include "b.h"\n#else\n#define B 0\n#endif\n'
    source = write(tmp_path / "k.cpp", text + offset_kernel("A + B"))
    folders = [tmp_path / "first", tmp_path / "second"]
    write(folders[1] / "sub/a.h", "#define A 1\n")
    assert value(source, include_dirs=folders) == 1
    write(folders[0] / "sub/a.h", "#define A 2\n")
    assert value(source, include_dirs=folders) == 2
    write(tmp_path / "b.h", "#define B 10\n")
    assert value(source, include_dirs=folders) == 12


def test_header_saved_during_the_build_is_not_cached_as_built(wrap_compiler, tmp_path):
    header = write(tmp_path / "a.h", "#define A 1\n")
    source = write(tmp_path / "k.cpp", '#include "a.h"\n' + offset_kernel("A"))
    wrap_compiler(f'case "$*" in *-shared*) echo "#define A 2" > {header};; esac')
    assert [value(source), value(source)] == [1, 2]


def test_options_are_in_the_key(tmp_path):
    source = write(tmp_path / "k.cpp", offset_kernel("A"))
    assert value(source, defines={"A": 1}) == 1
    assert value(source, defines=["A=2"]) == 2
    assert value(source, flags=["-DA=3"]) == 3
    assert value(source, flags=["-std=c++20"], defines={"A": "__cplusplus / 100"}) == 2020


def test_short_macro_names_do_not_clash_with_the_headers():
    assert (
        js.cpp.load_inline(offset_kernel("N + T"), defines=dict.fromkeys("NTIPMKS", 2), libraries=["-lm"]).f(0.0) == 4
    )


def test_fast_math_leaves_python_alone():
    js.cpp.load_inline(offset_kernel(1), flags=["-ffast-math"])
    assert (np.float32(1e-30) * np.float32(1e-10)).view("i4") > 0


def test_cpu_features_are_in_the_key(builds):
    host = _toolchain.host_target()
    for target in (host, _toolchain.Target(host.triple), host):
        _toolchain.build(_toolchain.Recipe(target, inline=offset_kernel(1)))
    assert builds() == 2
    with pytest.raises(js.LoadError, match="needs quantum, which this CPU lacks"):
        _toolchain.check_runs_here(_toolchain.Target(host.triple, ("quantum",)), "it")


def test_several_sources_with_c(each_compiler, tmp_path):
    c = write(tmp_path / "c/util.c", "float from_c(void) { float new = 4; return new; }\n")
    first = write(tmp_path / "util.cpp", 'extern "C" float from_c();\n' + offset_kernel("from_c()"))
    second = write(
        tmp_path / "g.cc", offset_kernel(1).replace(" f(", " g(").replace("(f,", "(g,").replace(" f)", " g)")
    )
    lib = js.cpp.load([first, c, second], flags=["-std=c++20", "-Werror"])
    assert (list(lib), lib.f(0.0), lib["g"](0.0)) == (["f", "g"], 4, 1)


def test_outside_libraries(tmp_path):
    source = write(tmp_path / "k.cpp", 'extern "C" float outside();\n' + offset_kernel("outside()"))
    folder = tmp_path / "my, libs"

    def make(number):
        write(folder / "o.c", f"float outside(void) {{ return {number}; }}\n")
        run("c++", "-x", "c", "-c", "-fPIC", "o.c", cwd=folder)
        run("ar", "rc", "libstatic.a", "o.o", cwd=folder)

    for number in (1, 2):
        make(number)
        assert value(source, libraries=[folder / "libstatic.a"]) == number
        assert value(source, libraries=["static"], flags=["-L", str(folder)]) == number
    run("c++", "-shared", "o.o", "-Wl,-soname,libjaxsplicetest.so", "-o", "libjaxsplicetest.so", cwd=folder)
    assert value(source, libraries=["jaxsplicetest"], flags=[f"-L{folder}"]) == 2
    with pytest.raises(js.CompileError, match="(?s)libraries.*undefined.*outside"):
        js.cpp.load(source)


@pytest.mark.parametrize(
    "name", ["with space", "q'uo\"te $(x) #;", "нет 🪐", "back\\slash", "new\nline", "-o", "\udce9"]
)
def test_any_folder_name(each_compiler, builds, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    source = write(tmp_path / name / "k.cpp", '#include "a.h"\n' + offset_kernel("A")).relative_to(tmp_path)
    for number in (1, 2, 2):
        write(tmp_path / name / "a.h", f"#define A {number}\n")
        assert value(source) == number
    assert builds() == 2


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("cp1252", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_files_as_editors_save_them(each_compiler, tmp_path, encoding, newline):
    write(tmp_path / "a.h", "#define A 5\n")
    text = '// café\n#include "a.h"\n' + offset_kernel("A").rstrip()
    (tmp_path / "k.cpp").write_text(text, encoding=encoding, newline=newline)
    assert value(tmp_path / "k.cpp") == 5
    (tmp_path / "k.cpp").write_text(text + "\noops", encoding=encoding, newline=newline)
    with pytest.raises(js.CompileError, match=r"k\.cpp:7"):
        value(tmp_path / "k.cpp")


def test_compile_error_points_at_the_users_line(each_compiler, tmp_path):
    source = write(tmp_path / "bad.cpp", offset_kernel("undeclared"))
    with pytest.raises(js.CompileError, match=f"(?s){source}:3:.*undeclared.*The command was"):
        js.cpp.load(source)
    with pytest.raises(js.CompileError, match=r"\ninline\.cpp:3:"):
        js.cpp.load_inline(offset_kernel("undeclared"))


@pytest.mark.parametrize(
    ("function", "signature", "message"),
    [
        ("void f(float, float&)", "(n)->()", r"parameter 1 is an input of rank 0.* needs js::In<T, 1>"),
        ("void f(float, float)", "()->()", "parameter 2 is an input .* makes it a result .* needs a reference"),
        ("void f(float, float&, float)", "()->()", "has 3 parameters, but the signature needs 2"),
        ("void f(float, float&)", "()->(); a, b, c", "has 2 parameters"),
        ("void f(float, float&, float&)", "()->(); a", "makes it the attribute a"),
        ("void f(js::InOut<float, 1>)", "(n)->(m)", "updated in place"),
        ("void f(float, float&)", "()()", 'exactly one "->"'),
        ("void f(float, float&)", "(n->()", "not a list of shapes"),
        ("void f(float, float&)", "(n^2)->()", "neither a name nor a size"),
        ("void f(float, float&)", "()->", "no result"),
        ("void f(js::In<float, 1>, float&, int)", "(n)->(); n", "used twice"),
        ("template <class T> void f(T, T&)", "()->()", "as in f<float>"),
        ("float f(float, float&)", "()->()", "What it returns counts as the last result"),
        ("void f(float*, float&)", "()->()", "a kernel parameter must be"),
    ],
)
def test_signature_that_does_not_match(function, signature, message):
    with pytest.raises(js.Error, match=message):
        js.cpp.load_inline(f'{HEADER}{function} {{ throw 0; }}\nJAXSPLICE_KERNEL(f, "{signature}", f);')


def test_other_mistakes(tmp_path, monkeypatch):
    with pytest.raises(js.CompileError, match="cannot read the source file .*absent.cpp"):
        js.cpp.load(tmp_path / "absent.cpp")
    with pytest.raises(ValueError, match="use load_inline"):
        js.cpp.load(offset_kernel(1))
    with pytest.raises(TypeError, match="flags must be a list"):
        js.cpp.load_inline("", flags="-O2 -g")
    for source in ("", HEADER):
        with pytest.raises(js.LoadError, match="no kernels.*JAXSPLICE_KERNEL"):
            js.cpp.load_inline(source)
    with pytest.raises(js.LoadError, match="cannot be told apart"):
        js.cpp.load_inline(offset_kernel(1).replace(", f)", ", f, f)"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(js.CompileError, match="CXX names the compiler 'no-such-compiler'"):
        js.cpp.load_inline(offset_kernel(1))


@pytest.mark.parametrize("damage", [lambda data: data[:-100], lambda data: b"", lambda data: data[:-1] + b"\xff"])
def test_damaged_entry_is_rebuilt(builds, damage):
    js.cpp.load_inline(offset_kernel(1))
    ((entry, _),) = cache.entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [js.cpp.load_inline(offset_kernel(1)).f(0.0) for _ in range(2)] == [1, 1]
    assert builds() == 2


def test_cache_is_private(builds):
    js.cpp.load_inline(offset_kernel(1))
    ((entry, info),) = cache.entries()
    assert info.st_mode & 0o077 == entry.parent.stat().st_mode & 0o077 == 0
    entry.chmod(0o666)
    js.cpp.load_inline(offset_kernel(1))
    assert builds() == 2


def test_cache_drops_the_least_recently_used(builds, monkeypatch):
    js.cpp.load_inline(offset_kernel(1))
    monkeypatch.setenv("JAXSPLICE_CACHE_MB", str(2.5 * cache.entries()[0][1].st_size / 2**20))
    for number in (2, 1, 3, 1):
        js.cpp.load_inline(offset_kernel(number))
    assert (len(cache.entries()), builds()) == (2, 3)


def test_unwritable_cache_warns_and_works(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSPLICE_CACHE_DIR", str(write(tmp_path / "a file", "")))
    with pytest.warns(UserWarning, match="JAXSPLICE_CACHE_DIR"):
        assert js.cpp.load_inline(offset_kernel(1)).f(0.0) == 1


def test_builders_that_race_or_are_killed(wrap_compiler, tmp_path):
    source = write(tmp_path / "k.cpp", offset_kernel(6))
    wrap_compiler('if [ -n "$STALL" ]; then touch "$STALL"; sleep 100; fi')

    def start(**env):
        command = [sys.executable, "-c", PRELUDE + LOAD, source]
        environment = {**os.environ, "TMPDIR": str(tmp_path), **env}
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, start_new_session=True)

    doomed = start(STALL=str(tmp_path / "stalled"))
    while not (tmp_path / "stalled").exists():
        assert doomed.poll() is None
        time.sleep(0.05)
    os.killpg(doomed.pid, signal.SIGKILL)
    doomed.communicate()
    assert [process.communicate()[0] for process in [start() for _ in range(3)]] == [b"6.0\n"] * 3
    assert len(cache.entries()) == 1


def test_library_outlives_its_source_and_the_cache(tmp_path):
    lib = js.cpp.load(write(tmp_path / "src/k.cpp", offset_kernel(8)))
    shutil.rmtree(tmp_path / "src")
    shutil.rmtree(cache.folder())
    assert jax.jit(lib.f)(1.0) == 9


@pytest.mark.parametrize(
    "build", ["js.cpp.load_inline(sys.argv[1])", "js.aot.build(lambda x: x + 1, 1.0, out_dir=sys.argv[2])"]
)
def test_an_interrupt_of_python_alone_stops_the_compiler(wrap_compiler, tmp_path, build):
    wrap_compiler(f'case "$*" in *" -c "*) sleep 100 & echo $! >> {tmp_path}/pids; wait;; esac')
    code = f"{PRELUDE}import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {build}"
    command = [sys.executable, "-c", code, offset_kernel(1), tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not (tmp_path / "pids").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=30)[1]
    for pid in (tmp_path / "pids").read_text().split():
        assert not os.path.exists(f"/proc/{pid}/exe")

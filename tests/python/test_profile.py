"""js.profile. In each program, one line does far more work than all others, and is marked `# costly`."""

import dataclasses
import html.parser
import inspect
import itertools
import re
import runpy
import signal
import sys
import threading
import time

import diffrax
import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from support import HEADER, PRELUDE, random, run

import jaxsplice as js
from jaxsplice import thunks
from jaxsplice._base import observing
from jaxsplice._tools.profile import sampling, timing

X = jnp.linspace(0.5, 1.5, 4096, dtype=jnp.float32)


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(sampling, "_SECONDS", 0.3)
    monkeypatch.setattr(timing, "_ROUNDS", 1)


def marked_line(function):
    rows, first = inspect.getsourcelines(function)
    (line,) = (first + k for k, row in enumerate(rows) if row.rstrip().endswith("# costly"))
    return line


def finds(report, function, *words):
    """Asserts that the costliest line is the marked one, and that its remark has these words. Returns its stacks."""
    top = report.lines[0]
    assert (top.file, top.line) == (__file__, marked_line(function)), report
    assert top.seconds > 0.4 * report.fused_seconds, report
    assert all(word in top.remarks[0] for word in words), report
    assert sum(line.seconds for line in report.lines) == pytest.approx(report.fused_seconds)
    assert [line.seconds for line in report.lines] == sorted((line.seconds for line in report.lines), reverse=True)
    stacks = [place.stack for place in report.costs if any(frame[:2] == (top.file, top.line) for frame in place.stack)]
    return [[frame.function.rpartition(".")[2] for frame in stack] for stack in stacks]


def force(x):
    near = x * 0.5 + 0.25
    strong = jnp.tan(jnp.sin(near**1.7) ** 1.3) ** 0.9  # costly
    return strong - near


def simulate(x, steps=200):
    def step(x, _):
        return x + 1e-3 * force(x), None

    return lax.scan(step, x, length=steps)[0].sum()


def test_the_costly_line_and_the_calls_above_it():
    report = js.profile(simulate, X)
    assert all(stack == ["simulate", "step", "force"] for stack in finds(report, force, "vectors of", "float32"))
    assert report.lines[0].function == "force"
    assert report.speedup == report.jit_seconds / report.fused_seconds
    assert 0 <= report.relative_difference < 1e-4
    assert {"tracing", "optimising", "compiling C++", "XLA's compiling", "running"} <= report.first_call.keys()
    text = str(report)
    assert f"test_profile.py:{marked_line(force)} in force:  strong = jnp.tan(" in text
    assert len(text.splitlines()) < 40 and max(map(len, text.splitlines())) <= 120


@pytest.mark.parametrize(
    "transform",
    [jax.grad, lambda f: jax.vmap(jax.grad(f)), lambda f: jax.grad(js.fuse(f)), lambda f: jax.vmap(js.fuse(f))],
    ids=["grad", "vmap_of_grad", "grad_of_fused", "vmap_of_fused"],
)
def test_through_transformations(transform):
    stacks = finds(js.profile(transform(lambda x: simulate(x, steps=40)), X), force, "vectors of")
    assert all(stack[-3:] == ["simulate", "step", "force"] for stack in stacks)


def test_through_diffrax():
    def field(t, y, args):
        waves = jnp.arange(1.0, 200.0)
        return -y + 1e-3 * jnp.sum(jnp.tan(jnp.abs(jnp.sin(y[:, None] * waves)) ** 1.3), 1)  # costly

    def solve(y):
        return diffrax.diffeqsolve(diffrax.ODETerm(field), diffrax.Heun(), 0, 1, 0.01, y).ys

    for stack in finds(js.profile(solve, X[:64]), field):
        assert stack[0] == "solve" and stack[-1] == "field" and len(stack) > 3


def test_time_inside_a_library_counts_for_the_line_that_calls_it():
    def model(x):
        x = x + 1
        return jax.vmap(network)(x)  # costly

    network = equinox.nn.MLP(24, 24, 24, 8, key=jax.random.key(0))
    report = js.profile(js.fuse(model, strict=True), random(20_000, 24))
    finds(report, model)
    assert re.search(r"inside a library: equinox's _linear.py:\d+ in", str(report))


def test_one_helper_is_told_apart_by_its_callers():
    def both(x):
        cheap = force(x[:64])
        dear = force(jnp.tile(x, 64))
        return cheap, dear

    report = js.profile(both, X)
    costliest = max(report.costs, key=report.costs.get)
    assert [frame.line for frame in costliest.stack] == [both.__code__.co_firstlineno + 2, marked_line(force)]


def test_time_in_libm_counts_for_its_caller():
    def model(x):
        y = jnp.cos(x) + 2
        z = lax.rem(y * 1e20, y)  # costly
        return jnp.exp(z)

    finds(js.profile(model, jnp.tile(X, 16)), model)


def test_time_in_a_micro_kernel_counts_for_its_caller():
    def model(a, b):
        c = a[0] + 1
        d = a @ b  # costly
        return c, d

    finds(js.profile(js.fuse(model, strict=True), random(512, 512), random(512, 512)), model, "a matrix product")


def test_a_loop_of_single_numbers_says_why_it_has_no_vectors_or_threads():
    def chain(x):
        def step(_, x):
            return jnp.tan(jnp.sin(x) ** 1.3)  # costly

        return lax.fori_loop(0, 20_000, step, x)

    finds(js.profile(chain, 0.5), chain, "no vectors, because it works on single numbers", "one thread, because")


def test_a_copy_of_a_whole_array_is_named():
    def history(table):
        def step(table, i):
            return table, table.at[i].set(0.0)  # costly

        return lax.scan(step, table, jnp.arange(100))[1]

    report = js.profile(history, jnp.ones(50_000))
    assert "copies a whole array, float32[50000], in every trip of a loop" in report.lines[0].remarks[0]
    assert re.search(r"goes to: copies of whole arrays \d\d+%", str(report))


def test_a_kernel():
    lib = js.cpp.load_inline(
        HEADER
        + """float spin(float x) { volatile float y = x; for (int i = 0; i < 300; ++i) y = y * 0.5f + 1; return y; }
        JAXSPLICE_KERNEL(spin, "()->()", spin);"""
    )

    def model(x):
        y = lib.spin(x + 1)  # costly
        return y * 2

    finds(js.profile(model, X), model, "calls the kernel spin")


@pytest.mark.parametrize("callback", [js.pure_callback, jax.pure_callback])
def test_a_callback(callback):
    def nap(x):
        time.sleep(0.01)
        return x

    def model(x):
        y = callback(nap, x, x + 1)  # costly
        return y * 2

    finds(js.profile(model, X), model, "calls the Python callback", "nap")


def test_lapack():
    def model(a):
        b = a @ a.T
        return jnp.linalg.eigh(b)  # costly

    finds(js.profile(js.fuse(model, strict=True), random(150, 150)), model, "calls LAPACK's ssyevd")


def test_xlas_part_is_divided_among_its_lines():
    def model(a, b):
        small = jnp.cumsum(a[:256, :256] @ b[:256, :256], 1)
        large = a @ b  # costly
        return small, large, a[:300] @ b[:, :200]

    report = js.profile(model, random(1024, 1024), random(1024, 1024))
    assert finds(report, model, "left to XLA, as dot_general") == [["model"]]
    assert "goes to: XLA's part" in str(report)


def test_a_function_that_is_only_partly_fused_says_so():
    def model(x):
        return lax.fori_loop(0, 99, lambda _, x: jnp.sin(x) ** 1.3, js.fuse(jnp.cos)(x))  # costly

    report = js.profile(model, X)
    finds(report, model, "left to XLA")
    assert "Only part of the function is inside js.fuse" in str(report) and "outside js.fuse" in js.describe(model, X)


def test_a_pallas_kernel():
    def kernel(x_ref, out_ref):
        x = x_ref[...] + 1
        out_ref[...] = lax.fori_loop(0, 99, lambda _, x: jnp.sin(x) ** 1.3, x)  # costly

    call = js.pallas.pallas_call(kernel, jax.ShapeDtypeStruct(X.shape, X.dtype), in_specs=[pl.BlockSpec()])
    finds(js.profile(call, X), kernel)


def test_a_buffer_program_that_has_run_before():
    def update(x):
        x[...] = lax.fori_loop(0, 99, lambda _, x: jnp.sin(x) ** 1.3, x[...])  # costly

    program = thunks.jit(lambda x: thunks.call_jax(update, x))

    def model(x):
        ref = jax.new_ref(x)
        program(ref)
        return ref[...]

    js.fuse(model)(X)
    finds(js.profile(model, X), update)


def test_a_tiny_function_is_all_dispatch():
    assert "JAX's dispatch" in js.profile(lambda x: x + 1, 1.0).lines[0].remarks[0]


def test_another_threads_work_is_not_counted():
    other, done = js.fuse(simulate), threading.Event()
    other(X)

    def work():
        while not done.is_set():
            other(X).block_until_ready()

    def model(x):
        return lax.fori_loop(0, 200, lambda _, x: jnp.sin(x) ** 1.3, x)  # costly

    thread = threading.Thread(target=work)
    thread.start()
    try:
        report = js.profile(model, X)
    finally:
        done.set()
        thread.join()
    assert {line.function.partition(".")[0] for line in report.lines} <= {"model", "<lambda>"}


def test_static_and_keyword_arguments():
    def model(x, kind, *, steps, options):
        return getattr(jnp, kind)(x[:steps]) * options["scale"], "a label"

    report = js.profile(model, np.asarray(X), "sin", steps=7, options={"scale": 2.0})
    assert report.static_numbers == {"steps": 7} and "static: steps=7." in str(report)
    assert js.profile(js.fuse(simulate, static_argnums=1), X, 3).static_numbers == {"steps": 3}
    assert js.profile(lambda x, n: x * n, X, 3).static_numbers == {}


def test_an_equinox_module_and_a_donated_argument():
    network = equinox.nn.MLP(3, 3, 8, 2, key=jax.random.key(0))
    x = jnp.ones(3)
    assert js.profile(equinox.filter_jit(lambda model, x: model(x), donate="all"), network, x).difference < 1e-5
    assert js.profile(jax.jit(jnp.sin, donate_argnums=0), x).difference < 1e-5 and not x.is_deleted()


def test_effects_are_refused_unless_they_may_be_repeated():
    calls = []

    def bump(ref):
        ref[...] += 1

    def model(x):
        js.io_callback(calls.append, None, x[0])  # costly
        return x + 1

    with pytest.raises(
        js.UnsupportedError, match=rf"effect, at .*test_profile.py:{marked_line(model)}.*repeat_effects"
    ):
        js.profile(model, X)
    ref = jax.new_ref(jnp.zeros(3))
    for function, args in [(bump, [ref]), (lambda: bump(ref), [])]:
        with pytest.raises(js.UnsupportedError, match="writes to a ref"):
            js.profile(function, *args)
    assert not calls and not ref[...].any()
    js.profile(model, X, repeat_effects=True)
    js.profile(bump, ref, repeat_effects=True)
    assert len(calls) > 2 and ref[0] > 2
    assert js.profile(lambda r: r[...] * 2, ref).difference == 0


def test_the_difference_is_that_between_the_two_results():
    calls = itertools.count()

    def drifting(x):
        return x + np.float32(0.25 * next(calls))

    report = js.profile(lambda x: (x, js.pure_callback(drifting, x, x)), jnp.float32([1, -4]))
    assert (report.difference, report.relative_difference) == (0.25, 0.25 / 4)
    assert "differ by at most 0.25" in str(report)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (np.float32([np.nan, np.inf, 1]), np.float32([np.nan, np.inf, 1]), (0, 0)),
        (np.float32([np.nan, np.inf, 2]), np.float32([np.nan, np.inf, 1]), (1, 0.5)),
        (np.float32([np.nan]), np.float32([1]), (np.inf, np.inf)),
        (np.uint8([0]), np.uint8([255]), (255, 1)),
        (np.int64([2**62]), np.int64([2**62 + 1]), (1, 2.0**-62)),
        (np.complex64([3]), np.complex64([4j]), (5, 1.25)),
        (np.array([True]), np.array([False]), (1, 1)),
        (jnp.bfloat16([1, 2]), jnp.bfloat16([1, 4]), (2, 0.5)),
        (np.float32([]), np.float32([]), (0, 0)),
    ],
)
def test_differences(a, b, expected):
    assert timing._difference(a, b) == pytest.approx(expected)


def test_keys_are_compared_by_their_bits():
    assert js.profile(jax.random.split, jax.random.key(0)).difference == 0


def test_bad_input():
    with pytest.raises(TypeError, match="must be a function"):
        js.profile(X)
    with pytest.raises(TypeError, match="needs real arrays"):
        js.profile(jnp.sin, jax.ShapeDtypeStruct((3,), jnp.float32))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: js.profile(jnp.sin, x))(X)
    with pytest.raises(jax.errors.TracerBoolConversionError, match="argument flag"):
        js.profile(lambda x, flag: x if flag[0] > 0 else -x, X, X)
    with pytest.raises(ZeroDivisionError):
        js.profile(lambda x, n: 1 / 0, X, 3)


def test_a_failure_while_sampling_leaves_nothing_behind(monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    received = []
    previous = signal.signal(signal.SIGURG, lambda *_: received.append(1))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sampling, "repeat", fail)
        js.profile(jnp.sin, X)
    assert js.profile(jnp.sin, X).lines and observing.current() is None
    signal.raise_signal(signal.SIGURG)
    assert signal.signal(signal.SIGURG, previous) and received


def test_ordinary_code_is_the_same_before_and_after_a_profile():
    lowered = lambda: jax.jit(lambda x: js.fuse(simulate)(x)).lower(X).as_text()
    before = lowered()
    js.profile(simulate, X)
    assert lowered() == before and "test_profile" not in before and "jaxsplice-places" not in before


def test_jaxs_own_trace_may_be_running(tmp_path):
    with jax.profiler.trace(tmp_path):
        report = js.profile(lambda a: a @ a, random(512, 512))
    assert "left to XLA" in report.lines[0].remarks[0] and list(tmp_path.rglob("*.xplane.pb"))


@dataclasses.dataclass
class Page(html.parser.HTMLParser):
    tags: list = dataclasses.field(default_factory=list)
    text: str = ""

    def __post_init__(self):
        super().__init__()

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


HOSTILE = """# coding: latin-1
import jax.numpy as jnp
def modèle(x):
    return jnp.tan(jnp.sin(x) ** 1.3)  # "><script>alert(1)</script> &amp; \x1b[2J é
"""


def test_the_page_stands_alone_and_keeps_source_as_text(tmp_path):
    source = tmp_path / 'a "b" <i>\\é.py'
    source.write_bytes(HOSTILE.replace("\n", "\r\n").encode("latin-1"))
    report = js.profile(runpy.run_path(str(source))["modèle"], jnp.tile(X, 64))
    source.write_text("# edited since")
    report.save(tmp_path / "profile.html")
    for text in (tmp_path / "profile.html").read_text(encoding="utf-8"), report._repr_html_():
        page = Page()
        page.feed(text)
        assert '# "><script>alert(1)</script> &amp;' in page.text and f"{source.name}:4 in modèle" in page.text
        assert not {"script", "i", "link", "img", "iframe"} & {tag for tag, _ in page.tags} and "url(" not in text
        anchors = {f"#{attributes['id']}" for _, attributes in page.tags if "id" in attributes}
        links = {attributes["href"] for _, attributes in page.tags if "href" in attributes}
        assert links and links <= anchors
        assert any(attributes.get("class") == "box own" for _, attributes in page.tags)
    assert "\x1b" not in str(report) and report.lines[0].file == str(source)
    with pytest.raises(FileNotFoundError, match="missing"):
        report.save(tmp_path / "missing" / "profile.html")


def test_a_function_without_a_source_file():
    scope = {"jnp": jnp}
    exec("def model(x):\n    return jnp.sin(x) ** 1.3", scope)
    report = js.profile(scope["model"], jnp.tile(X, 64))
    assert report.lines[0].line == 2 and "&lt;string&gt;:2 in model" in report._repr_html_()


@pytest.mark.parametrize("compiler", ["clang++", "ziglang"])
def test_other_compilers(compiler, monkeypatch):
    if compiler == "ziglang":
        monkeypatch.setattr(sys.modules["jaxsplice._toolchain.build"], "find_compiler", lambda: None)
    else:
        monkeypatch.setenv("CXX", compiler)
    finds(js.profile(simulate, X), force)


SWING = f"""{PRELUDE}
def step(_, angle):
    return jax.numpy.sin(angle) ** 1.3 + 0.5
print(js.fuse(lambda angle: jax.lax.fori_loop(0, 10, step, angle))(1.0))
"""


@pytest.mark.slow
def test_gdb_names_the_users_function_and_line(tmp_path):
    (tmp_path / "model.py").write_text(SWING)
    line = SWING.count("\n") - 1
    commands = ["set debuginfod enabled off", "set breakpoint pending on", f"break model.py:{line}", "run", "backtrace"]
    options = [word for command in commands for word in ("-ex", command)]
    flags = {"JAXSPLICE_GENERATED_CXXFLAGS": "-g -O0"}
    said = run("gdb", "-batch", "-nx", *options, "--args", sys.executable, "model.py", cwd=tmp_path, env=flags)
    assert re.search(rf"step_at_model_py_{line}_f0 \(.*\) at .*model.py:{line}", said), said
    assert "return jax.numpy.sin(angle) ** 1.3 + 0.5" in said

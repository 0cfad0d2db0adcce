"""How jaxsplice stands on JAX: its versions, its private names, and leaving other code alone."""

import ast
import pkgutil
import re
import subprocess
import sys
import textwrap
import tomllib

import jax
import pytest
from support import PRELUDE, ROOT, offset_kernel, run, run_python

import jaxsplice as js
from jaxsplice._base import versions

MESH_OPTIONS = "jax._src.config" if hasattr(jax._src.config, "device_context") else "jax._src.mesh"
# Those that are not reached from an import. repairs.py lists its own, and test_repairs.py checks them.
OTHER_PRIVATE_NAMES = [
    "jax._src.checkify.Error.__dataclass_fields__:_pred",
    "jax.export.Exported.__dataclass_fields__:_get_vjp",
    "jax.extend.core.Primitive.is_high",
    "jax.extend.core.Primitive.to_lojax",
    "jax.default_device.swap_local",
    "jax.default_device.set_local",
    "jax.enable_x64.get_global",
    *(f"jax._src.lax.special.{name}_impl" for name in ("bessel_i0e", "igamma", "igammac", "igamma_grad_a")),
    "jax._src.lax.special.regularized_incomplete_beta_impl",
    *(f"{MESH_OPTIONS}.{name}" for name in ("device_context", "abstract_mesh_context_manager")),
]


def private_names(path):
    tree, imported = ast.parse(path.read_text()), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(("jax._src", "jaxlib")):
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", dotted := ast.unparse(node)):
            first, _, rest = dotted.partition(".")
            if first in imported:
                yield f"{imported[first]}.{rest}"


def exists(name):
    name, _, key = name.partition(":")
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return not key or key in found


def test_every_private_name_exists():
    names = {name for path in (ROOT / "python/jaxsplice").rglob("*.py") for name in private_names(path)}
    assert "jax._src.pallas.pallas_call.pallas_call_p" in names
    assert [name for name in (*sorted(names), *OTHER_PRIVATE_NAMES) if not exists(name)] == []


def test_the_declared_range_ends_at_the_newest_version_tested():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert f"jax>=0.10.2,<={versions.NEWEST}" in dependencies
    for page in ("README.md", "docs/compatibility.md"):
        assert f"JAX 0.10.2 to {versions.NEWEST}" in (ROOT / page).read_text()


@pytest.mark.parametrize(("version", "warnings"), [(versions.NEWEST, 0), ("0.99.0", 1)])
def test_a_newer_jax_gets_one_warning(version, warnings):
    code = f"""
        import jax
        jax.__version__, jax.__version_info__ = {version!r}, {tuple(map(int, version.split(".")))}
        import jaxsplice as js
        for x in (1, 2):
            jax.jit(lambda x: js.debug_print("{{}}", x, ordered=True))(x)
    """
    command = [sys.executable, "-W", "always", "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.stdout, done.stderr.count("UserWarning: jaxsplice has been tested up to JAX")) == ("1\n2\n", warnings)


OTHER_CODE = """
import re, sys
import jax, jax.numpy as jnp, numpy as np
from jax.experimental import io_callback, pallas as pl

def double(x, o):
    o[...] = 2 * x[...]

def call(**options):
    return jax.jit(lambda x: pl.pallas_call(double, x, **options)(pl.pallas_call(double, x, **options)(x)))

def refs_in_custom_jvp():
    f = jax.custom_jvp(lambda x: jax.freeze(jax.new_ref(x)))
    f.defjvp(lambda primals, tangents: (primals[0], tangents[0]))
    return jax.jit(f)(1.0)

def differentiated_scan():
    step = lambda x, _: (2 * x, io_callback(print, None))
    return jax.make_jaxpr(jax.grad(lambda x: jax.lax.scan(step, x, length=3)[0]))(1.0)

def token_only_call():
    inner = jax.jit(lambda: jax.debug.print("", ordered=True))
    return re.findall("call @.*", jax.jit(lambda: inner()).lower().as_text())

def report(function):
    try:
        print(re.sub("0x[0-9a-f]+", "", str(function())))
    except Exception as error:
        print(type(error).__name__, str(error).splitlines()[0])

x = jnp.ones((8, 128))
if len(sys.argv) > 1:
    import jaxsplice as js
    from jaxsplice._tools import trials
    for name in sys.argv[1:]:
        getattr(trials, name)()
    with js.pallas.enable():
        call()(x)
for function in [
    refs_in_custom_jvp,
    differentiated_scan,
    token_only_call,
    lambda: call()(x),
    lambda: call(interpret=True).lower(x).as_text(),
    lambda: call(interpret=True).trace(x).lower(lowering_platforms=("cpu", "tpu")).as_text(),
    lambda: jax.grad(lambda x: call()(x).sum())(x),
    lambda: jax.linear_transpose(call(interpret=True), x)(x),
]:
    report(function)
# Whether a failure passes through a token depends on timing. That the tokens stay JAX's own does not.
from jax._src.dispatch import runtime_tokens
jax.effects_barrier()
runtime_tokens.clear()
jax.jit(lambda x: io_callback(lambda x: None, None, x, ordered=True))(x)
print([type(token._buf).__name__ for token in runtime_tokens.current_tokens.values()])
print([type(token).__name__ for token in runtime_tokens.output_runtime_tokens.values()])
"""


def test_other_code_behaves_as_if_jaxsplice_had_not_been_used():
    lines = lambda *trials: sorted(run(sys.executable, "-c", OTHER_CODE, *trials).splitlines())
    untouched = lines()
    assert "ValueError Only interpret mode is supported on CPU backend." in untouched
    assert lines("effects", "channels", "derivatives", "programs") == untouched
    assert lines("pallas_kernels") == untouched


def test_defining_anything_starts_no_backend_and_no_thread(tmp_path):
    js.export.save(tmp_path / "saved", lambda x: js.io_callback(abs, x, x, ordered=True), 1.0, pickle_callbacks=True)
    code = """
        import os
        threads = lambda: len(os.listdir("/proc/self/task"))
        before = threads()
        js.register_callback("negative", np.negative)
        op = js.with_derivatives(js.host_op(np.sin, "()->()"), jvp=lambda p, t: t[0])
        kernel, spec = js.cpp.load_inline(sys.argv[1]).f, jax.ShapeDtypeStruct((), np.float32)
        js.linear(op, op), js.Channel("c"), js.buffer_callback(print, spec), js.thunks.jit(print)
        js.pallas.enable(), js.pallas.pallas_call(print, spec), js.pallas.autotune(print, size=[1])
        loaded = js.export.load(sys.argv[2], trust=True)
        print(threads() - before)
        jax.config.update("jax_num_cpu_devices", 3)
        print(len(jax.devices()), jax.jit(lambda x: loaded(js.pure_callback(np.negative, x, kernel(x))))(1.0))
    """
    assert run_python(code, offset_kernel(2), tmp_path / "saved") == "0\n3 3.0\n"


def test_doctor_fails_if_a_front_end_does():
    code = """
del js._callbacks.ordering.install
from jaxsplice.__main__ import _main
sys.exit(_main())
"""
    done = subprocess.run([sys.executable, "-c", PRELUDE + code, "doctor"], capture_output=True, text=True, timeout=200)
    states = dict(line.split()[1::-1] for line in done.stdout.splitlines() if line.startswith(("ok", "PROBLEM")))
    assert done.returncode == 1
    assert {states[name] for name in ("effects", "channels", "exports", "programs")} == {"PROBLEM"}
    assert {states[name] for name in ("derivatives", "kernels", "Pallas", "libraries")} == {"ok"}

"""What each folder may depend on, as docs/architecture.md lists it."""

import ast
import re

import pytest
from support import ROOT, run_python

PACKAGE = ROOT / "python/jaxsplice"
PYTHON = {
    "_module": {"_errors"},
    "_toolchain": {"_errors", "_locations", "_native"},
    "_call": {"jax", "_compat", "_errors", "_module", "_native"},
    "_kernels": {"jax", "_call", "_compat", "_errors", "_module", "_native", "_toolchain"},
    "_callbacks": {"jax", "_call", "_compat", "_errors", "_keywords", "_module", "_native"},
    "_codegen": {"jax", "_compat", "_errors"},
    "_pallas": {"jax", "_call", "_callbacks", "_codegen", "_compat", "_errors", "_kernels", "_module", "_toolchain"},
    "_programs": {
        "jax",
        "_call",
        "_callbacks",
        "_codegen",
        "_compat",
        "_errors",
        "_kernels",
        "_module",
        "_native",
        "_pallas",
    },
    "_export": {"jax", "_call", "_callbacks", "_compat", "_errors", "_kernels", "_module", "_native", "_toolchain"},
    "_standalone": {
        "jax",
        "_callbacks",
        "_compat",
        "_errors",
        "_kernels",
        "_locations",
        "_module",
        "_pallas",
        "_programs",
        "_toolchain",
    },
    "_checks": {"jax", "_call", "_compat", "_errors"},
    "_derivatives": {"jax", "_compat", "_errors", "_keywords"},
}
CPP = {
    "runtime": {"jaxsplice"},
    "standalone": {"jaxsplice", "runtime"},
    "host": {"jaxsplice", "runtime"},
    "cuda": {"jaxsplice", "runtime", "host"},
    "ffi": {"jaxsplice", "runtime", "host", "cuda", "xla"},
    "bindings": {"jaxsplice", "runtime", "host", "cuda", "ffi"},
}


def imports(path):
    package = ["jaxsplice", *path.relative_to(PACKAGE).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names)


@pytest.mark.parametrize("folder", PYTHON)
def test_python_folders(folder):
    names = [name for path in (PACKAGE / folder).rglob("*.py") for name in imports(path) if name.startswith("jax")]
    used = {name.split(".")[1] if name.startswith("jaxsplice.") else "jax" for name in names}
    assert used - {folder, "_once", "_files"} == PYTHON[folder]


def test_only_compat_imports_jax_internals():
    users = {
        path.parent.name for path in PACKAGE.rglob("*.py") if any(name.startswith("jax._src") for name in imports(path))
    }
    assert users == {"_compat"}


@pytest.mark.parametrize("folder", CPP)
def test_cpp_folders(folder):
    text = "".join(path.read_text() for path in (ROOT / "cpp" / folder).rglob("*.*"))
    assert set(re.findall(r'#include "(\w+)/', text)) - {folder} <= CPP[folder]


def test_source_list_is_complete():
    found = {str(path.relative_to(ROOT / "cpp")) for path in (ROOT / "cpp").rglob("*.cc")}
    assert found == set((ROOT / "cpp/sources.txt").read_text().split())


def test_import_needs_no_compiler_and_starts_no_backend():
    # Configuring the devices fails once a backend has started.
    code = "jax.config.update('jax_num_cpu_devices', 3); print(len(jax.devices()))"
    assert run_python(code, env={"PATH": ""}) == "3\n"

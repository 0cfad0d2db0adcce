"""What each folder may depend on, as docs/architecture.md lists it."""

import ast
import re

import pytest
from support import ROOT, run_python

PACKAGE = ROOT / "python/jaxsplice"
SHARED = {"_errors", "_files", "_keywords", "_locations", "_native", "_once", "_progress", "_wrapper"}
ARROWS = {
    folder: set(re.findall(r"\w+", used))
    for folder, used in re.findall(r"^ {6}(\w+)/ .*→(.*)", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
}
PYTHON = [folder for folder in ARROWS if folder.startswith("_")]
CPP = [folder for folder in ARROWS if folder not in PYTHON]


def test_every_folder_is_listed_after_those_that_it_uses():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(PYTHON)
    assert {path.name for path in (ROOT / "cpp").iterdir() if path.is_dir()} == set(CPP)
    for place, used in enumerate(ARROWS.values()):
        assert used <= {"JAX", "XLA", *list(ARROWS)[:place]}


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
    used = {name.split(".")[1] if name.startswith("jaxsplice.") else "JAX" for name in names}
    assert used - {folder} - SHARED == ARROWS[folder]


def test_only_compat_imports_jax_internals():
    users = {
        path.parent.name for path in PACKAGE.rglob("*.py") if any(name.startswith("jax._src") for name in imports(path))
    }
    assert users == {"_compat"}


@pytest.mark.parametrize("folder", CPP)
def test_cpp_folders(folder):
    text = "".join(path.read_text() for path in (ROOT / "cpp" / folder).rglob("*.*"))
    used = {{"jaxsplice": "include", "xla": "XLA"}.get(name, name) for name in re.findall(r'#include "(\w+)/', text)}
    assert used - {folder, "detail"} == ARROWS[folder]


def test_source_list_is_complete():
    found = {str(path.relative_to(ROOT / "cpp")) for path in (ROOT / "cpp").rglob("*.cc")}
    assert found == set((ROOT / "cpp/sources.txt").read_text().split())


def test_import_needs_no_compiler_and_starts_no_backend():
    # Configuring the devices fails once a backend has started.
    code = "jax.config.update('jax_num_cpu_devices', 3); print(len(jax.devices()))"
    assert run_python(code, env={"PATH": ""}) == "3\n"

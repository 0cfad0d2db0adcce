"""What each folder may depend on, as docs/architecture.md lists it."""

import ast
import re

import pytest
from support import ROOT, run_python

PACKAGE = ROOT / "python/jaxsplice"
COMPILER = PACKAGE / "_compiler"
SHARED = {"_base", "_native", "_wrapper"}
FRONT_ENDS = {"_fuse", "_pallas", "_programs", "_standalone", "_switch"}


def arrows(heading):
    """What each entry below a heading of the list may use."""
    listing = re.search(
        rf"^    {heading}/\n((?: {{6}}.*\n)+)", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE
    )
    return {
        name: set(re.findall(r"\w+", used)) for name, used in re.findall(r"^ +(\w+).*→(.*)", listing[1], re.MULTILINE)
    }


CPP, PYTHON, LAYERS = arrows("cpp"), arrows("python/jaxsplice"), arrows("python/jaxsplice/_compiler")


def test_every_folder_is_listed_after_those_that_it_uses():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(PYTHON)
    assert {path.stem for path in COMPILER.glob("[a-z]*")} == set(LAYERS)
    assert {path.name for path in (ROOT / "cpp").iterdir() if path.is_dir()} == set(CPP)
    for listed in (CPP, PYTHON, LAYERS):
        for place, used in enumerate(listed.values()):
            assert used <= {"XLA", "anything", *list(listed)[:place]}


def test_no_private_module_is_loose_at_the_top():
    assert {path.name for path in PACKAGE.glob("_*.py")} == {"__init__.py", "__main__.py"}


def imports(path):
    package = ["jaxsplice", *path.relative_to(PACKAGE).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names)


def imported_below(package, place):
    """The entries of a package that a file, or the files of a folder, import."""
    names = (name for path in ([place] if place.is_file() else place.rglob("*.py")) for name in imports(path))
    return {name.removeprefix(f"{package}.").split(".")[0] for name in names if name.startswith(f"{package}.")}


@pytest.mark.parametrize("folder", [folder for folder, used in PYTHON.items() if used != {"anything"}])
def test_python_folders(folder):
    assert imported_below("jaxsplice", PACKAGE / folder) - {folder} - SHARED == PYTHON[folder]


@pytest.mark.parametrize("layer", LAYERS)
def test_layers_of_the_compiler(layer):
    (place,) = COMPILER.glob(f"{layer}*")
    assert imported_below("jaxsplice._compiler", place) - {layer} == LAYERS[layer]


def test_no_front_end_uses_another():
    assert all(PYTHON[folder].isdisjoint(FRONT_ENDS) for folder in FRONT_ENDS)


@pytest.mark.parametrize("entry", ["lower_piece", "compile_program"])
def test_only_the_route_enters_the_compiler(entry):
    outside = (path for path in PACKAGE.rglob("*.py") if COMPILER not in path.parents)
    assert [path.name for path in outside if f"{entry}(" in path.read_text()] == ["route.py"]


def test_every_tuning_figure_is_explained_and_used():
    text = (COMPILER / "tuning.py").read_text()
    figures = [node for node in ast.parse(text).body if isinstance(node, ast.Assign)]
    assert all(text.splitlines()[node.lineno - 2].startswith("# ") for node in figures)
    defined = {name.id for node in figures for name in ast.walk(node.targets[0]) if isinstance(name, ast.Name)}
    assert defined == {
        name for path in PACKAGE.rglob("*.py") for name in re.findall(r"tuning\.([A-Z][A-Z_0-9]*)", path.read_text())
    }


def test_only_compat_imports_jax_internals():
    users = {
        path.parent.name for path in PACKAGE.rglob("*.py") if any(name.startswith("jax._src") for name in imports(path))
    }
    assert users == {"_compat"}


@pytest.mark.parametrize("folder", CPP)
def test_cpp_folders(folder):
    text = "".join(path.read_text() for path in (ROOT / "cpp" / folder).rglob("*.*"))
    used = {{"jaxsplice": "include", "xla": "XLA"}.get(name, name) for name in re.findall(r'#include "(\w+)/', text)}
    assert used - {folder, "detail"} == CPP[folder]


def test_source_list_is_complete():
    found = {str(path.relative_to(ROOT / "cpp")) for path in (ROOT / "cpp").rglob("*.cc")}
    assert found == set((ROOT / "cpp/sources.txt").read_text().split())


def test_import_needs_no_compiler_and_starts_no_backend():
    # Configuring the devices fails once a backend has started.
    code = "jax.config.update('jax_num_cpu_devices', 3); print(len(jax.devices()))"
    assert run_python(code, env={"PATH": ""}) == "3\n"

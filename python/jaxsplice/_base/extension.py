"""Provides jaxsplice._native. With JAXSPLICE_DEV=1, cppimport builds it from the checkout's sources.

cppimport takes long to import, and tracks only the files that it was told of last time. So a digest of
everything under cpp/ names each build, and cppimport runs, in a process of its own, only for a new one.
"""

import hashlib
import importlib.util
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from .locations import checkout

_NAME = "jaxsplice._native"
_TEMPLATE = """\
// cppimport
<%
import json
with open(filedirname + "/settings.json") as file:
    cfg.update(json.load(file))
%>
"""


def _package_dir(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or not spec.submodule_search_locations:
        raise ImportError(f"JAXSPLICE_DEV=1 needs {name}. Run `pip install {name}`")
    return Path(spec.submodule_search_locations[0])


def _sources(cpp: Path) -> list[str]:
    return (cpp / "sources.txt").read_text().split()


def _settings(cpp: Path, files: list[Path]) -> dict[str, object]:
    _package_dir("cppimport")
    outside = [("pybind11", "include"), ("jaxlib", "include"), ("numpy", "_core/include")]
    system = [_package_dir(name) / folder for name, folder in outside]
    return {
        "sources": [str(cpp / name) for name in _sources(cpp) if not name.startswith("bindings/")],
        "dependencies": list(map(str, files)),
        "include_dirs": [str(cpp), str(cpp / "include")],
        "extra_compile_args": ["-std=c++17", "-O2", "-g0", "-fvisibility=hidden", *(f"-isystem{d}" for d in system)],
        "libraries": ["dl", "pthread"],
        "parallel": True,
    }


def _build(cpp: Path, settings: dict[str, object], output: Path) -> None:
    print("jaxsplice: building the C++ extension, which takes up to a minute", file=sys.stderr)
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent) as work:
        Path(work, "settings.json").write_text(json.dumps(settings))
        # As one file, because most of the time of each goes to pybind11's headers.
        bindings = (f'#include "{name}"\n' for name in _sources(cpp) if name.startswith("bindings/"))
        Path(work, "_native.cpp").write_text(_TEMPLATE + "".join(bindings))
        command = [sys.executable, "-c", "import cppimport; cppimport.build_filepath('_native.cpp')"]
        done = subprocess.run(command, cwd=work, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode != 0:
            raise ImportError(f"cppimport could not build jaxsplice's extension:\n{done.stderr or done.stdout}")
        for stale in output.parent.glob("*.so"):
            stale.unlink(missing_ok=True)
        Path(work, "_native" + sysconfig.get_config_var("EXT_SUFFIX")).replace(output)


def _import_from_checkout() -> None:
    root = checkout()
    if root is None:
        raise ImportError(
            f"JAXSPLICE_DEV=1 needs a checkout, but jaxsplice is installed in {Path(__file__).parents[1]}. Run "
            "`pip install -e .` in the checkout, or put its python/ folder on PYTHONPATH, or unset JAXSPLICE_DEV"
        )
    files = sorted(
        path for path in (root / "cpp").rglob("*") if path.suffix in (".h", ".cc", ".txt") and path.is_file()
    )
    settings = _settings(root / "cpp", files)
    digest = hashlib.sha256(json.dumps([settings, os.environ.get("CXX")]).encode())
    for path in [*files, _package_dir("jaxlib") / "version.py"]:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    library = root / "build" / f"dev-{sys.implementation.cache_tag}" / f"{digest.hexdigest()[:16]}.so"
    if not library.exists():
        _build(root / "cpp", settings, library)
    spec = importlib.util.spec_from_file_location(_NAME, library)
    assert spec is not None and spec.loader is not None
    module = sys.modules[_NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(sys.modules["jaxsplice"])["_native"] = module


if os.environ.get("JAXSPLICE_DEV") == "1":
    _import_from_checkout()
elif importlib.util.find_spec(_NAME) is None:
    raise ImportError("jaxsplice's C++ extension is not built. Run `pip install -e .`, or set JAXSPLICE_DEV=1")

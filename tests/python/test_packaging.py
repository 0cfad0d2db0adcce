import os
import re
import shutil
import sys
import tarfile
import zipfile

import pytest
from support import ROOT, offset_kernel, run, run_python

pytestmark = pytest.mark.packaging

OFFLINE = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"]


def test_wheel_builds_offline_from_the_sdist(tmp_path):
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--skip-dependency-check", "-o", tmp_path, ROOT)
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if ".venv" in name or "/build/" in name]
    hasty = "--config-settings=cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0"  # All other tests run the optimised wheel.
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, hasty, "-w", tmp_path, sdist, timeout=280)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        names = archive.namelist()
    for name in ["py.typed", "_native.pyi", "include/jaxsplice/kernel.h", "cmake/jaxspliceConfigVersion.cmake"]:
        assert f"jaxsplice/{name}" in names
    assert any(name.endswith("licenses/LICENSE") for name in names)

    # It must load beside any C++ library that jaxlib accepts.
    (extension,) = (tmp_path / "site/jaxsplice").glob("_native*.so")
    assert "libstdc++" not in run("readelf", "--dynamic", extension)
    assert re.search(
        r'consistent with the\s+following\s+platform\s+tag:\s+"manylinux',
        run(sys.executable, "-m", "auditwheel", "show", wheel).replace("\n", " "),
    )

    # Without site's hooks, an editable install cannot stand in for the wheel.
    path = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    code = "print(js.__file__.startswith(sys.argv[1]), js.cpp.load_inline(sys.argv[2]).f(1.0))"
    output = run_python(code, tmp_path, offset_kernel(2), options=["-S"], env={"PYTHONPATH": path}, cwd=tmp_path)
    assert output == "True 3.0\n"


def test_downstream_wheel_runs_with_no_compiler(tmp_path):
    project = shutil.copytree(ROOT / "examples/downstream", tmp_path / "a project")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "-w", tmp_path, project)
    (wheel,) = tmp_path.glob("rmsnorm-*-py3-none-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    code = """
        from rmsnorm import rms_norm
        reference = lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)
        x = np.random.default_rng(0).standard_normal((4, 50))
        print(all(js.testing.check_op(lambda x: rms_norm(x, eps=1e-5), x, reference=reference).values()))
    """
    env = {"PYTHONPATH": tmp_path / "site", "PATH": "", "CXX": "", "JAXSPLICE_CACHE_DIR": tmp_path / "unused"}
    assert run_python(code, env=env, cwd=tmp_path) == "True\n"


@pytest.mark.timeout(600)
def test_development_mode_rebuilds_after_a_header_changes(tmp_path):
    copy = tmp_path / "a checkout"
    for folder in ("cpp", "python"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    shutil.copy(ROOT / ".gitignore", copy)
    for words in (["init", "-q"], ["add", "."]):
        run("git", *words, cwd=copy)
    staged = run("git", "status", "--porcelain", cwd=copy)
    code = """
        assert jax.jit(lambda x: js.pure_callback(np.negative, x, x))(1.0) == -1
        try:
            jax.ffi.ffi_call("jaxsplice.module", jnp.ones(1))(module=b"JXSPLICE")
        except jax.errors.JaxRuntimeError as error:
            print(js._native.__file__, error)
    """

    (hasty := tmp_path / "unoptimised").write_text(f'#!/bin/sh\nexec {shutil.which("c++")} "$@" -O0\n')
    hasty.chmod(0o755)

    def attempt(**env):
        path, env = os.pathsep.join([str(copy / "python"), *sys.path]), {"CC": hasty, "CXX": hasty, **env}
        return run_python(code, options=["-S"], env={"PYTHONPATH": path, "JAXSPLICE_DEV": 1, **env}, timeout=280)

    first = attempt()
    assert str(copy / "build") in first
    assert "the module is damaged" in first
    assert attempt(PATH="") == first
    header = copy / "cpp/runtime/module.h"
    original = header.read_text()
    header.write_text(original.replace("the module is damaged", "the module is mangled"))
    assert "the module is mangled" in attempt()
    header.write_text(original)
    assert run("git", "status", "--porcelain", cwd=copy) == staged

"""python -m jaxsplice run."""

import os
import subprocess
import sys

import pytest
from support import run

SCRIPT = """
import multiprocessing, os, sys
os.environ["JAX_ENABLE_X64"] = "1"
import jax, jax.numpy as jnp

def work(_):
    f = jax.jit(lambda x: jax.lax.fori_loop(0, 3_000_000, lambda _, x: jnp.cos(x), x))
    return f"{f(1.0):.12f} {'jaxsplice.module' in f.lower(1.0).as_text()}"

if __name__ == "__main__":
    print(work(0), sys.argv[1:], sys.hidden)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.map(work, [0]))
    sys.exit(3)
"""


def launch(*words, folder):
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-u", "-m", "jaxsplice", "run", *words]
    environment = {**os.environ, "PYTHONPATH": path}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200)


def test_an_unchanged_script_with_workers(tmp_path):
    (tmp_path / "my job.py").write_text(SCRIPT)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.hidden = 'ran'")
    done = launch("-v", "--profile", "page.html", "my job.py", "--profile", "-v", folder=tmp_path)
    assert done.stdout == "0.739085133215 True ['--profile', '-v'] ran\n0.739085133215 True\n", done.stderr
    assert done.returncode == 3 and "jaxsplice: fused lambda into 1 piece" in done.stderr
    page = (tmp_path / "page.html").read_text()
    assert "my job.py took" in page and "my job.py:7" in page


def test_a_module_that_imports_jaxsplice_first(tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, jaxsplice; print(jaxsplice._switch.api._platforms.value, sys.argv[1:])"
    )
    assert launch("-m", "job", "-m", folder=tmp_path).stdout == "('cpu',) ['-m']\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name a script"),
        (["missing.py"], "can't open file"),
        (["--profile", "job.py", "argument"], "would overwrite job.py"),
        (["--profile", "missing/page.html", "job.py"], "cannot write the profile"),
    ],
)
def test_bad_command_lines(words, message, tmp_path):
    done = launch(*words, folder=tmp_path)
    assert done.returncode == 2 and message in done.stderr


def test_the_scripts_files_may_have_the_names_of_standard_modules(tmp_path):
    (tmp_path / "statistics.py").write_text("import jax, graphlib; print('ran once', graphlib.whose)")
    (tmp_path / "graphlib.py").write_text("whose = 'mine'")
    command = [sys.executable, "-m", "jaxsplice", "run", tmp_path / "statistics.py"]
    assert run(*command) == "ran once mine\n"

"""Many threads, many processes, and no room on the disk."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest
from support import PRELUDE, ROOT, offset_kernel, run, run_python

from jaxsplice._toolchain import cache


def test_a_short_soak():
    assert run(sys.executable, ROOT / "tests/soak.py", 12).endswith("ok\n")


@pytest.mark.slow
def test_eight_builders_of_which_some_are_killed(tmp_path, monkeypatch):
    """Each builds the same series of kernels, and the doomed die at a random moment of that."""
    monkeypatch.setenv("JAXSPLICE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (source := tmp_path / "k.cpp").write_text(offset_kernel("N"))
    code = (
        "print(flush=True); input(); print([int(js.cpp.load(sys.argv[1], defines={'N': n}).f(0.0)) for n in range(4)])"
    )
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    builders = [subprocess.Popen([sys.executable, "-c", PRELUDE + code, source], **options) for _ in range(8)]
    for builder in builders:
        builder.stdout.readline()
    for builder in builders:
        print(file=builder.stdin, flush=True)
    rng = random.Random(0)
    for builder in builders[:4]:
        time.sleep(rng.uniform(0, 0.6))
        os.killpg(builder.pid, signal.SIGKILL)
    assert [builder.communicate()[0] for builder in builders][4:] == ["[0, 1, 2, 3]\n"] * 4
    assert len(cache.entries()) == 4
    assert run_python(code, source, input="\n", env={"PATH": ""}) == "\n[0, 1, 2, 3]\n"


@pytest.mark.cross
def test_a_full_disk(tmp_path):
    """Each use of the disk meets it with more and more room, from none."""
    code = f"""
import os, shutil, tempfile, warnings
small, roomy = sys.argv[1:]
def cached(n):
    os.environ["JAXSPLICE_CACHE_DIR"] = small + "/cache"
    return [js.cpp.load_inline({offset_kernel("N")!r}, defines={{"N": n}}).f(0.0) for _ in range(2)][1]
def built(n):
    tempfile.tempdir = os.environ["TMPDIR"] = small
    return js.cpp.load_inline({offset_kernel("N")!r}, defines={{"N": n}}, flags=["-O2"]).f(0.0)
def exported(n):
    js.export.save(small + "/export", lambda: jnp.asarray(np.arange(2000.0) + n).min())
    return js.export.load(small + "/export")()
def standalone(n):
    return js.aot.build(lambda x: x + n, 0.0, out_dir=small + "/library").run(np.float32(0))

for use in (cached, built, exported, standalone):
    for room in (0, 4, 20, 1000):
        with open(small + "/filler", "wb") as file:
            file.write(bytes((1024 - room) * 1024))
        tempfile.tempdir = os.environ["TMPDIR"] = os.environ["JAXSPLICE_CACHE_DIR"] = roomy
        with warnings.catch_warnings(record=True) as warned:
            try:
                print(use.__name__, room, use(room) == room, *{{str(w.message) for w in warned}})
            except (js.Error, OSError) as error:
                print(use.__name__, room, repr(str(error)))
        for name in os.listdir(small):
            (shutil.rmtree if os.path.isdir(path := small + "/" + name) else os.remove)(path)
"""
    (small := tmp_path / "small").mkdir()
    sandbox = ["bwrap", "--dev-bind", "/", "/", "--size", 2**20, "--tmpfs", small]
    lines = run(*sandbox, sys.executable, "-c", PRELUDE + code, small, tmp_path).splitlines()
    print(*lines, sep="\n")
    assert len(lines) == 16
    for line in lines:
        use, room, outcome = line.split(" ", 2)
        assert room != "0" or "No space left" in outcome, line
        assert outcome.startswith("True") or ("No space left" in outcome and use != "cached" and room != "1000"), line

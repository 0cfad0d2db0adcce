"""Finding tools, and running them here and in containers."""

import ctypes
import json
import os
import shutil
import sys
import tempfile

import numpy as np
import pytest
from support import close, f32, random

import jaxsplice as js
from jaxsplice._toolchain import ziglang

pytestmark = [pytest.mark.cross, pytest.mark.xdist_group("cross")]


def script(path, code):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{sys.executable}\nimport json, os, shutil, subprocess, sys\n{code}")
    path.chmod(0o755)


@pytest.fixture
def sdk(tmp_path, monkeypatch):
    """Qualcomm's layout, with tools that note their arguments and pass them to ziglang's."""
    root, zig, log = tmp_path / "sdk", ziglang.folder() / "zig", tmp_path / "log"
    note = f"print(json.dumps(sys.argv), file=open({str(log)!r}, 'a'), flush=True)\n"
    version = "if '--version' in sys.argv: print('QuIC LLVM Hexagon Clang version', os.environ['VERSION']); exit()\n"
    target = "'--target=hexagon-unknown-linux-musl', '-ffreestanding', " + repr(f"-isystem{zig.parent}/lib/include")
    script(
        root / "bin/hexagon-clang++",
        f"{version}{note}os.execv({str(zig)!r}, ['zig', 'clang', {target}, *sys.argv[1:]])",
    )
    script(root / "bin/hexagon-link", f"{note}os.execv({str(zig)!r}, ['zig', 'ld.lld', *sys.argv[1:]])")
    for folder in ("target/hexagon/lib/v68/G0/pic", "incs", "rtos/qurt/computev68/include"):
        (root / folder).mkdir(parents=True)
    (root / "target/hexagon/lib/v68/G0/pic/libgcc.so").write_text("/* an empty linker script */")
    for name, value in {"HEXAGON_TOOLCHAIN": root, "HEXAGON_SDK_ROOT": root, "VERSION": "8.10.01"}.items():
        monkeypatch.setenv(name, str(value))
    return root, lambda: [json.loads(line) for line in log.read_text().splitlines()]


def test_qualcomms_layout(sdk, tmp_path, monkeypatch):
    root, calls = sdk
    monkeypatch.setenv("HEXAGON_SHARED_LINK_FLAGS", "-soname 'a b'")
    artifact = js.aot.build(lambda x: x * x + 1, f32(5), target="hexagon-v68", out_dir=tmp_path)
    close(artifact.run(random(5)), random(5) ** 2 + 1)
    assert f"-I{root}/rtos/qurt/computev68/include/qurt" in calls()[0]
    assert {"a b", f"{root}/target/hexagon/lib/v68/G0/pic/libgcc.so", "-shared"} <= set(calls()[-1])
    with pytest.raises(js.CompileError, match="has no target/hexagon/lib/v73/G0/pic/libgcc.so"):
        js.aot.toolchain("hexagon-v73")
    monkeypatch.setenv("VERSION", "8.4.11")
    with pytest.raises(js.CompileError, match="8.4.11.*8.5 or later"):
        js.aot.toolchain("hexagon-v68")


def test_installed_clang_without_ziglang(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ziglang, "folder", lambda: None)
        artifact = js.aot.build(lambda x: x / 3, f32(5), target="hexagon-v66", out_dir=tmp_path)
        with pytest.raises(js.LoadError, match="pip install ziglang"):
            artifact.run(random(5))
        patch.setenv("PATH", "")
        for target in ("hexagon-v68", "aarch64"):
            with pytest.raises(js.CompileError, match="apt-get install clang lld"):
                js.aot.toolchain(target)
    close(artifact.run(random(5)), random(5) / 3)
    with pytest.raises(ValueError, match="hexagon-v73, but got 'arm'"):
        js.aot.toolchain("arm")


def small_library(tools, folder):
    """Builds and calls one, from files with awkward names."""
    (folder / "s r'c").mkdir()
    (folder / "k.h").write_text("enum { K = 1 };")
    source = folder / "s r'c" / "$(x).c"
    code = '__attribute__((visibility("default"))) long f(void) { return blob[K] + blob_size; }'
    source.write_text(f'#include "../k.h"\nextern const char blob[];\nextern const long blob_size;\n{code}')
    objects = [tools.compile(source, folder / "f.o"), tools.pack(b"\1\2\3", folder / "b.o", symbol="blob")]
    return ctypes.CDLL(tools.link_shared(objects, folder / "f.so")).f()


def test_steps_and_a_registered_linker(tmp_path, capsys):
    tools = js.aot.toolchain(verbose=True)
    assert small_library(tools, tmp_path) == 5 and " -shared " in capsys.readouterr().err
    js.aot.register_linker("host", lambda output, objects, flags: output.write_text(f"{len(objects)} {flags}"))
    try:
        assert tools.link_shared([tmp_path / "f.o"], tmp_path / "g.so", flags=["-s"]).read_text() == "1 ['-s']"
    finally:
        js.aot.register_linker("host", None)


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    """Lists what is left in the folder for temporary files."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return lambda: os.listdir(folder)


def test_bubblewrap(tmp_path, jobs):
    tools = js.aot.toolchain(runner=js.aot.Bubblewrap("/"))
    assert small_library(tools, tmp_path) == 5
    (tmp_path / "hidden.c").write_text('#define NAME "k.h"\n#include NAME')
    with pytest.raises(js.CompileError, match="k.h"):  # it sees only what was copied in
        tools.compile(tmp_path / "hidden.c", tmp_path / "hidden.o")
    assert jobs() == []


def test_bubblewrap_on_a_root_with_nothing_but_the_tools(tmp_path, monkeypatch, jobs):
    binaries = tmp_path / "root/sdk/bin"
    binaries.mkdir(parents=True)
    (tmp_path / "tool.c").write_text('int puts(const char*); int main() { puts("Hexagon Clang version 8.6.06"); }')
    assert os.spawnvp(os.P_WAIT, "cc", ["cc", "-static", tmp_path / "tool.c", "-o", binaries / "hexagon-clang++"]) == 0
    shutil.copy(binaries / "hexagon-clang++", binaries / "hexagon-ar")
    monkeypatch.setenv("HEXAGON_TOOLCHAIN", "/sdk")
    assert js.aot.toolchain("hexagon-v68", runner=js.aot.Bubblewrap(tmp_path / "root")).version.endswith("8.6.06")


ENGINE = """
verb, *words = sys.argv[1:]
box = os.environ["BOXES"] + "/"
if verb == "create":
    os.mkdir(box + words[1])
    json.dump([words[7], *words[9:]], open(box + words[1] + "/command", "w"))
elif verb == "cp":
    shutil.copytree(*(box + x.replace(":", "") if ":" in x else x for x in words), dirs_exist_ok=True)
elif verb == "start":
    box += words[1]
    command = [x.replace("/jaxsplice-job", box + "/jaxsplice-job") for x in json.load(open(box + "/command"))]
    exit(subprocess.call(command, env={**os.environ, "HEXAGON_TOOLCHAIN": os.environ["HEXAGON_SDK_ROOT"]}))
else:
    shutil.rmtree(box + words[1])
"""


def test_a_container_engine(sdk, tmp_path, monkeypatch, jobs):
    """The engine is a stand-in that knows create, cp, start and rm."""
    script(tmp_path / "engine/docker", ENGINE)
    (tmp_path / "boxes").mkdir()
    monkeypatch.delenv("HEXAGON_TOOLCHAIN")
    monkeypatch.setenv("PATH", str(tmp_path / "engine"), prepend=os.pathsep)
    monkeypatch.setenv("BOXES", str(tmp_path / "boxes"))
    monkeypatch.setenv("HEXAGON_SDK_DOCKER_IMAGE", "sdk:5")
    shutil.copy(shutil.which("ar"), sdk[0] / "bin/hexagon-ar")
    artifact = js.aot.build(lambda x: x + np.arange(50), f32(50), target="hexagon-v68", out_dir=tmp_path)
    (tmp_path / "bad.c").write_text("not C")
    with pytest.raises(js.CompileError, match="bad.c:1"):
        js.aot.toolchain("hexagon-v68").compile(tmp_path / "bad.c", tmp_path / "bad.o")
    assert os.listdir(tmp_path / "boxes") == jobs() == []
    close(artifact.run(random(50)), random(50) + np.arange(50))

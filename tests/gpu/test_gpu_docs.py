"""The examples that promise to work on a GPU."""

import re
import runpy
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["channels.md", "cuda.md", "gpu-code.md", "programs.md", "derivatives.md"])
def test_page(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)
    for language, code in blocks:
        if language == "cpp":
            with Path(code.split()[1]).open("a") as file:
                file.write(code)
    # LAPACK's handlers exist only for the CPU.
    Path("page.py").write_text("\n".join(code for kind, code in blocks if kind == "python" and "lapack_" not in code))
    runpy.run_path("page.py")
    jax.effects_barrier()
    assert capsys.readouterr().out


def test_streaming_training(capsys):
    pytest.importorskip("tqdm", reason="the example draws its progress bar with it")
    runpy.run_path(ROOT / "examples/streaming_training.py")["main"]()
    assert "The weights match" in capsys.readouterr().out

"""Runs each page's code blocks, in order and in one process."""

import re
import runpy
import sys

import pytest
from support import ROOT, run

from jaxsplice._toolchain.nvcc import find_nvcc

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda p: p.name)
def test_code_runs(page, tmp_path):
    if page.name == "cuda.md" and find_nvcc() is None:
        pytest.skip("a GPU test: nvcc is not installed")
    blocks = BLOCK.findall(page.read_text())
    for language, code in blocks:
        if language in ("c", "cpp", "fortran") and (name := re.match(r"(?://|!) (\S+\.(c|cpp|cu|f90))\b", code)):
            with (tmp_path / name[1]).open("a") as file:
                file.write(code)
    (tmp_path / "page.py").write_text("\n".join(code for language, code in blocks if language == "python"))
    assert run(sys.executable, "page.py", cwd=tmp_path)


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CONTRIBUTING.md"]:
        for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", BLOCK.sub("", page.read_text())):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_chart_shows_the_tables():
    drawn = runpy.run_path(ROOT / "benchmarks/chart.py")["draw"]()
    assert drawn == (ROOT / "docs/fuse-speed.svg").read_text(), "run benchmarks/chart.py"

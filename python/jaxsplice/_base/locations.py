"""Where the package's C++ files are: in the checkout if it is run from one, or else inside it."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]


def checkout() -> Path | None:
    root = _PACKAGE.parents[1]
    return root if _PACKAGE.parent.name == "python" and (root / "cpp" / "sources.txt").is_file() else None


def cpp_dir() -> Path:
    root = checkout()
    return _PACKAGE if root is None else root / "cpp"


def include_dir() -> Path:
    return cpp_dir() / "include"


def cmake_dir() -> Path:
    return cpp_dir() / "cmake"

"""The public Python API only grows. tests/golden/api.txt lists what has been released."""

import inspect
import runpy

import pytest
from support import ROOT

REFERENCE = runpy.run_path(ROOT / "scripts/api_reference.py")
CURRENT = {name: REFERENCE["parameters"](item) for name, item in REFERENCE["public"]()}
RELEASED = dict(line.partition(" ")[::2] for line in (ROOT / "tests/golden/api.txt").read_text().splitlines())


def accepts(new, old):
    """Whether every call that suited the old parameters means the same with the new."""
    new, old = (inspect.signature(eval(f"lambda {text[1:-1]}: None")).parameters for text in (new, old))
    by_place = lambda parameters: [p for p in parameters.values() if p.kind <= p.VAR_POSITIONAL]
    is_optional = lambda p: p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    return (
        by_place(new)[: len(by_place(old))] == by_place(old)
        and all(new.get(name) == parameter for name, parameter in old.items())
        and all(is_optional(parameter) for name, parameter in new.items() if name not in old)
    )


@pytest.mark.parametrize(
    "new", ["(b, a=1, *, c)", "(a, b=2, *, c)", "(a, x=0, b=1, *, c)", "(a, b=1, *, c, d)", "(a, b=1)"]
)
def test_the_check_sees_a_break(new):
    assert not accepts(new, "(a, b=1, *, c)")
    assert accepts("(a, b=1, x=0, *, c, d=0)", "(a, b=1, *, c)")


def test_what_was_released_still_works():
    for name, old in RELEASED.items():
        assert name in CURRENT
        assert not old or accepts(CURRENT[name], old), name


def test_every_public_name_is_listed():
    lines = [f"{name} {text or ''}".strip() for name, text in CURRENT.items() if RELEASED.get(name) != (text or "")]
    assert not lines, "add these to tests/golden/api.txt:\n" + "\n".join(lines)


def test_the_reference_is_current():
    assert REFERENCE["render"]() == REFERENCE["PAGE"].read_text(), "run scripts/api_reference.py"

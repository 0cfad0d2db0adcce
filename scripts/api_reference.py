"""Writes docs/api.md from the package's signatures and docstrings.

python scripts/api_reference.py
"""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxsplice

PAGE = Path(__file__).parents[1] / "docs/api.md"
_START = """# Python API

This page is made from the docstrings, by `scripts/api_reference.py`. `js` is `jaxsplice`. For the C++ side, see
[C++ kernels](kernels.md) and the headers in [`cpp/include/jaxsplice`](../cpp/include/jaxsplice).
"""


def public(module: Any = jaxsplice, prefix: str = "js") -> Iterator[tuple[str, Any]]:
    """Each public name with its object: a module's own, and then those of its submodules."""
    items = [(f"{prefix}.{name}", getattr(module, name)) for name in module.__all__]
    for name, item in sorted(items, key=lambda pair: (inspect.ismodule(pair[1]), inspect.isclass(pair[1]))):
        yield name, item
        if inspect.ismodule(item):
            yield from public(item, name)
        elif inspect.isclass(item):
            # Only Profile inherits methods that are meant for users.
            bases = reversed(item.__mro__) if item is jaxsplice.Profile else [item]
            for key, member in {key: x for base in bases for key, x in vars(base).items()}.items():
                is_code = inspect.isfunction(member) or isinstance(member, property)
                if is_code and (key == "__call__" or not key.startswith("_")):
                    yield f"{name}.{key}", member


def parameters(item: Any) -> str | None:
    """Without annotations. None for what users do not call, such as a class that only jaxsplice constructs."""
    if not inspect.isfunction(item) and item not in _CONSTRUCTED:
        return None
    listed = inspect.signature(item).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in listed if p.name != "self"])).replace(
        "(/, ", "("
    )


_CONSTRUCTED = (jaxsplice.Channel, jaxsplice.pallas.CompilerParams, jaxsplice.aot.Bubblewrap, jaxsplice.aot.Container)


def _markdown(doc: str) -> str:
    doc = re.sub(r"^(Args|Attributes|Raises|Returns):\n", r"\1:\n\n", doc, flags=re.MULTILINE)
    return re.sub(r"^  (\w[\w, ]*):", r"- `\1`:", doc, flags=re.MULTILINE).replace("\n    ", "\n  ")


def render() -> str:
    parts = [_START]
    for name, item in (pair for pair in public() if not pair[0].endswith(".__call__")):  # its class describes it
        doc = _markdown(inspect.cleandoc(item.__doc__ or ""))
        parts.append(f"{'##' if inspect.ismodule(item) else '###'} `{name}{parameters(item) or ''}`\n")
        parts += [f"{doc}\n"] * bool(doc)
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render())

"""Describes a file as text, without running, mapping or unpickling any of it."""

import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from .. import _kernels, _module, _toolchain
from .._base.errors import LoadError
from .._export import container, programs
from .._standalone import manifest


def inspect(path: Path) -> str:
    data = path.read_bytes()
    if data.startswith(container.MAGIC):
        lines = _export(container.read(data, str(path)), str(path))
    elif data.startswith(_module.records.MAGIC):
        lines = _modules([_module.read(data)])
    elif data.startswith((b"\x7fELF", b"!<arch>")):
        lines = _library(data, str(path))
    else:
        raise LoadError(f"{path} is not an export, a library or a module")
    # A name in the file must not be able to steer the terminal.
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in "\n".join(lines))


def _modules(modules: Iterable[_module.Module], images: Iterable[_module.Image] = ()) -> Iterator[str]:
    whole = {image.digest: image for image in images}
    for i, module in enumerate(modules):
        yield f"\nmodule {i}\n{textwrap.indent(_module.to_text(module, whole), '  ')}"


def _export(contents: container.Contents, what: str) -> Iterator[str]:
    exported, modules = programs.deserialize(contents, what)
    sides = (", ".join(map(str, avals)) for avals in (exported.in_avals, exported.out_avals))
    yield "export of {}({}) -> ({})".format(exported.fun_name, *sides)
    yield f"platforms: {', '.join(exported.platforms)}"
    yield f"made with: {', '.join(' '.join(pair) for pair in contents.made_with.items())}"
    yield f"gradients: {'yes' if exported.has_vjp() else 'no'}"
    yield f"needs trust=True: {'yes' if contents.images or contents.pickles else 'no'}"
    for variants in contents.images:
        for image in variants:
            if image.triple == _module.NATIVE_TRIPLE:
                yield f"imports: {image.data.decode(errors='replace')}"
                continue
            needs = " ".join(image.features) or "baseline"
            yield f"code {variants[0].digest.hex()[:16]}: {image.triple}, {len(image.data)} bytes, {needs}"
    yield from (f"pickled callback: {len(blob)} bytes" for blob in contents.pickles)
    for kind in (_module.CallbackKind.NAMED, _module.CallbackKind.CHANNEL, _module.CallbackKind.HANDLER):
        yield from (f"{kind.name.lower()}: {key}" for key in programs.callbacks(modules, kind))
    yield from _modules(modules, (variants[0] for variants in contents.images))


def _library(data: bytes, what: str) -> Iterator[str]:
    for fields, module in (found := manifest.find_all(data)):
        try:
            yield f"standalone library {fields['name']}, for {fields['target']}, by {fields['compiler']}"
            yield from map(str, fields["arrays"])
            yield f"workspace: {fields['workspace_bytes']} bytes\nweights: {fields['weight_bytes']} bytes"
        except (KeyError, TypeError):
            raise LoadError(f"{what} is damaged: its description is incomplete. Build it again") from None
        yield from _modules([_module.read(module)])
    if found:
        return
    if b"jaxsplice_get_library" not in data:
        raise LoadError(f"{what} was not built with jaxsplice")
    target = _toolchain.target_of(data, what)
    yield f"kernel library for {target.triple}, {' '.join(target.features) or 'baseline'}"
    names = {name.decode() for name in re.findall(rb"\0jaxsplice_kernel_(\w+)(?=\0)", data)}
    names -= {name + _kernels.SUFFIX for name in names}
    yield f"kernels: {', '.join(sorted(names)) or 'not listed, because it is stripped'}"

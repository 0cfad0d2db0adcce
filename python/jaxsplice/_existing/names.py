"""How a module refers to a native function: as an object of this process, or in an export, by importable name."""

import collections
import itertools
import json
import pickle
import pkgutil
import sys
from collections.abc import Iterator
from typing import Any

from .. import _module
from .._base.errors import Error, LoadError, UnsupportedError
from . import reading
from .code import Code

_ordinals: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
# By an image's digest. What can be imported lives as long as its module does, so these are kept too.
_named: dict[bytes, Code] = {}


def _image(fields: dict[str, Any]) -> _module.Image:
    return _module.Image(json.dumps(fields).encode(), _module.NATIVE_TRIPLE)


def live_image(code: Code) -> _module.Image:
    """The same in each run of a program, so that JAX's compilation cache hits; never reused in one."""
    image = _image({"live": f"{code.name}#{next(_ordinals[code.name])}"})
    code.kernel.publish(image.digest)
    return image


def named_image(fn: Any, code: Code, overload: int) -> _module.Image:
    """It has just the one overload, since another version of a library may list its loops in another order."""
    dtypes = [param.dtype.name for param in code.overloads[overload]]
    image = _image({"import": _importable_name(fn, code.name), "signature": str(code.signature), "dtypes": dtypes})
    import_named(image)
    return image


def _importable_name(fn: Any, name: str) -> str:
    """In the outermost package that has it, which is the likeliest to stay."""
    defined = getattr(fn, "__wrapped__", None) or getattr(fn, "_pyfunc", fn)  # numba's objects hold the Python function
    module = getattr(defined, "__module__", None) or pickle.whichmodule(fn, name)  # type: ignore[attr-defined]
    for package in itertools.accumulate(module.split("."), "{}.{}".format):
        if package not in ("__main__", "__mp_main__") and getattr(sys.modules.get(package), name, None) is fn:
            return f"{package}:{name}"
    raise UnsupportedError(
        f"cannot export {name}: another process could not import it, as no module but __main__ has it under that "
        "name. Define a numba function in a module, or call a C function from a kernel of jaxsplice.cpp"
    )


def import_named(image: _module.Image) -> None:
    """Importing runs code, so this is only for an image that is trusted."""
    fields = json.loads(image.data)
    try:
        code = reading.read(pkgutil.resolve_name(fields["import"]), fields["signature"], fields["dtypes"])
    except (ImportError, AttributeError, TypeError, ValueError, Error) as error:
        raise LoadError(f"cannot use {fields['import']}: {error}. Install the package that the export used") from None
    code.kernel.publish(image.digest)
    _named[image.digest] = code

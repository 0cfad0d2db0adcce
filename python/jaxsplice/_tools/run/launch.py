"""Starts a script for `python -m jaxsplice run`.

The script runs in a fresh interpreter, in which JAX is not imported until the script has set any environment
variables for it. startup/sitecustomize.py turns the switch on at that point. It
is found through PYTHONPATH, so it also reaches the processes that the script starts.
"""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

SUMMARY = "run an unchanged script under jaxsplice.enable()"
_STARTUP = Path(__file__).with_name("startup")


def main(words: Sequence[str]) -> NoReturn:
    """Read the words that follow `run`, and replace this process by the script's."""
    usage = "%(prog)s [--profile FILE] [-v] (script.py | -m module) [arguments ...]"
    parser = argparse.ArgumentParser("python -m jaxsplice run", usage, SUMMARY)
    parser.add_argument("--profile", type=Path, metavar="FILE", help="write a page that shows where the time went")
    parser.add_argument("-v", "--verbose", action="store_true", help="say what is fused, what is left to XLA, and why")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script or the module, and its arguments")
    options = parser.parse_args(words)
    if not options.script:
        parser.error("name a script, or -m and a module")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("it cannot work with Python's options -E, -I and -S. Drop them, or call jaxsplice.enable()")
    if page := options.profile:
        if page.suffix == ".py":
            parser.error(f"--profile takes the name of the page to write, and would overwrite {page}")
        if page.is_dir() or not os.access(page.absolute().parent, os.W_OK):
            parser.error(f"cannot write the profile to {page}. Name a file in a folder that you can write to")
    _launch(["-m", *options.script] if options.is_module else options.script, page, options.verbose)


def _launch(arguments: Sequence[str], profile: Path | None, is_verbose: bool) -> NoReturn:
    settings = {
        "prefix": sys.prefix,
        "process": os.getpid(),
        "profile": profile and os.fspath(profile.absolute()),
        "is_verbose": is_verbose,
    }
    path = os.pathsep.join(filter(None, [os.fspath(_STARTUP), os.environ.get("PYTHONPATH")]))
    # What stands between Python and "-m jaxsplice" is its own options, such as -u.
    options = [word for word in sys.orig_argv[1 : -len(sys.argv)] if word != "-m"]
    environment = {**os.environ, "PYTHONPATH": path, "JAXSPLICE_RUN": json.dumps(settings)}
    os.execve(sys.executable, [sys.executable, *options, *arguments], environment)


# Python imports the package before its __main__.py, with "-m" as the first argument. Starting the script from here
# saves it the second that JAX takes to import.
if sys.argv[:2] == ["-m", "run"] and sys.orig_argv[-len(sys.argv)] == "jaxsplice":
    main(sys.argv[2:])

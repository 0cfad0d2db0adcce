"""The command line: python -m jaxsplice."""

import argparse
import sys
from pathlib import Path

from . import __version__
from ._base import locations
from ._base.errors import Error
from ._toolchain import cache
from ._tools import doctor, inspect
from ._tools.run import launch


def _main() -> int:
    if sys.argv[1:2] == ["run"]:
        launch.main(sys.argv[2:])
    parser = argparse.ArgumentParser(prog="python -m jaxsplice", description="Runs a script, or checks jaxsplice.")
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("--include-dir", action="store_true", help="print the folder that holds jaxsplice/kernel.h")
    parser.add_argument("--cmake-dir", action="store_true", help="print the folder for CMake's jaxsplice_DIR")
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("run", help=launch.SUMMARY)
    commands.add_parser("doctor", help="show versions and compilers, and what is missing")
    cache_parser = commands.add_parser("cache", help="show the cache of built kernels")
    cache_parser.add_argument("--clear", action="store_true", help="empty it first")
    inspect_parser = commands.add_parser("inspect", help="describe an export or a library, without running it")
    inspect_parser.add_argument("file", type=Path)
    options = parser.parse_args()

    if options.include_dir:
        print(locations.include_dir())
    if options.cmake_dir:
        print(locations.cmake_dir())
    if options.command == "doctor":
        return 0 if doctor.examine() else 1
    if options.command:
        try:
            if options.command == "cache" and options.clear:
                cache.trim(0)
            print(cache.summary() if options.command == "cache" else inspect.inspect(options.file))
        except (Error, OSError) as error:
            parser.exit(1, f"{error}\n")
    elif not (options.include_dir or options.cmake_dir):
        parser.print_help()
    return 0


if __name__ == "__main__":
    sys.exit(_main())

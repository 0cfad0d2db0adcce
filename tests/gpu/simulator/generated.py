"""Builds generated CUDA for the host, with device.h."""

import hashlib
import re
import subprocess
from pathlib import Path

from jaxsplice._base.locations import include_dir

HERE = Path(__file__).parent
FLAGS = ["-std=c++17", "-O1", "-w", "-march=native", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-builtin"]


def with_launchers(text):
    """Adds, for each kernel, a function that runs a grid of it, and its number of parameters."""
    kernels = re.findall(r"__launch_bounds__\((\d+)\) (\w+)\((.*?)\) {$(.*?)^}", text, re.MULTILINE | re.DOTALL)
    for threads, name, parameters, body in kernels:
        waiting = re.search(r"g::(?:barrier<|across<\d+, )(\d+)>", body)
        team = min(int(waiting[1]), 32) if waiting else 0
        count = len(parameters.split(",")) if parameters else 0
        arguments = ", ".join(f"arrays[{k}]" for k in range(count))
        text += f"""
            extern "C" const unsigned parameters_of_{name} = {count};
            extern "C" void launch_{name}(unsigned blocks, unsigned threads, unsigned shared, char* const* arrays) {{
              if (threads > {threads}) simulator::fail("a block has more threads than its kernel allows");
              const auto call = [](char* const* arrays) {{ {name}({arguments}); }};
              simulator::run({{call, blocks, threads, shared, {team}, arrays}});
            }}
        """
    return text


def compile_for_host(text, output, *flags):
    command = ["g++", *FLAGS, *flags, f"-I{include_dir()}", "-include", HERE / "device.h", "-xc++", "-", "-o", output]
    subprocess.run(command, input=text.encode(), check=True)


def build_library(text, folder):
    """Returns what stands for the PTX: the path of a library, which the simulated driver loads."""
    path = folder / f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.so"
    if not path.exists():
        compile_for_host(with_launchers(text), path, "-shared", "-fPIC", "-Wl,-Bsymbolic", "-fno-gnu-unique")
    return bytes(path)

"""These tests need an NVIDIA GPU. With --simulate-gpu, they run against simulator/ instead."""

import ctypes
import os
import sys
from pathlib import Path

import jax
import pytest

import jaxsplice as js

os.environ["JAXSPLICE_VERIFY"] = "1"
sys.path += [str(Path(__file__).parents[2] / folder) for folder in ("tests/python", "benchmarks")]
jax.config.update("jax_default_matmul_precision", "highest")  # XLA is the oracle, so it must not round to 10 bits


def pytest_addoption(parser):
    parser.addoption("--simulate-gpu", action="store_true")
    parser.addoption("--seeds", type=int, default=6, help="how many programs each random test tries")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--seeds")))


@pytest.fixture(scope="session", autouse=True)
def simulated(request, tmp_path_factory):
    """The stand-in for the driver, or None on a real GPU."""
    os.environ["JAXSPLICE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    if request.config.getoption("--simulate-gpu"):
        import simulator

        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)
        jax.config.update("jax_cpu_enable_async_dispatch", False)  # a call on a GPU does not return first
        return simulator.install(tmp_path_factory.mktemp("simulator"))
    if jax.default_backend() != "gpu":
        pytest.skip("JAX finds no GPU")


@pytest.fixture(autouse=True)
def _nothing_is_loaded_during_a_call(simulated):
    count = lambda: ctypes.c_int.in_dll(simulated, "late_loads").value if simulated else 0
    before = count()
    yield
    assert count() == before


@pytest.fixture
def real_gpu(simulated):
    if simulated:
        pytest.skip("the simulator cannot stand in for a GPU here")


@pytest.fixture(scope="session")
def lib(simulated):
    return js.cpp.load(Path(__file__).with_name("kernels.cu"))

import gc
import importlib.util
import os
import zlib

import jax
import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAXSPLICE_VERIFY"] = "1"
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
# JAX's caches hold millions of objects. At Python's usual rate, looking for cycles slows the tests by a twentieth.
gc.set_threshold(100_000)

# JAX 0.12.2 removed Pallas's back end for Triton, with its atomics and its kernels.
collect_ignore = [] if importlib.util.find_spec("jax.experimental.pallas.triton") else ["test_pallas_triton.py"]

# What is most likely to differ between versions of JAX.
ON_EVERY_JAX = (
    "test_api",
    "test_effects",
    "test_enable",
    "test_host_op",
    "test_jax",
    "test_kernel_transforms",
    "test_pure_callback",
    "test_repairs",
)


def pytest_collection_modifyitems(config, items):
    """With JAXSPLICE_HALF=0 or 1, only half of the other tests run. CI gives each JAX a half."""
    if half := os.environ.get("JAXSPLICE_HALF"):
        runs_once = lambda item: any(map(item.get_closest_marker, ("packaging", "cross", "slow")))
        shared = [item for item in items if not item.path.name.startswith(ON_EVERY_JAX) and not runs_once(item)]
        # By name and not by place, since some tests exist on one JAX only.
        others = [item for item in shared if zlib.crc32(f"{item.path.name} {item.name}".encode()) % 2 != int(half)]
        config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if item not in others]


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """The processes of one run share it, so that they build the fixtures' kernels once."""
    own = tmp_path_factory.getbasetemp()
    os.environ["JAXSPLICE_CACHE_DIR"] = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "kernels")


@pytest.fixture(autouse=True)
def _private_callback_names(monkeypatch):
    """A name that one test gives np.sin would change how the next one refers to it."""
    monkeypatch.setattr("jaxsplice._callbacks.references._registered", {})


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(scope="session")
def lib(_private_cache):
    """The kernels of kernels.cpp."""
    import jaxsplice as js

    return js.cpp.load(os.path.join(os.path.dirname(__file__), "kernels.cpp"), flags=["-Wall", "-Wextra", "-Werror"])


@pytest.fixture(scope="session")
def steps(_private_cache):
    """The kernels of programs.cpp."""
    import jaxsplice as js

    return js.cpp.load(os.path.join(os.path.dirname(__file__), "programs.cpp"))

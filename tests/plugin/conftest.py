"""These tests compile with JAX's real CUDA plugin, for two H100s that are not there."""

import os
from pathlib import Path

import jax
import pytest
from jax.experimental import topologies

import jaxsplice as js

jax.config.update("jax_platforms", "cpu")


@pytest.fixture(scope="session")
def gpus():
    description = Path(__file__).with_name("h100.txtpb").read_text()
    return topologies.get_topology_desc(platform="cuda", target_config=description, topology="1x1x2").devices


@pytest.fixture(scope="session")
def lib(tmp_path_factory):
    os.environ["JAXSPLICE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    return js.cpp.load(Path(__file__).parents[1] / "gpu/kernels.cu", flags=["-arch=sm_90"])

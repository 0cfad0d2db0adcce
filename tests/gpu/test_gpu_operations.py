"""Each operation of generated CUDA at the edges of its type. The CPU's tests run, with only the kernel on the GPU."""

import jax
import pallas_support
import pytest
import test_pallas_operations as operations


@pytest.fixture(autouse=True)
def _oracle_on_the_cpu(monkeypatch):
    """XLA divides only approximately on a GPU."""
    gpu, as_kernel = jax.devices()[0], pallas_support.as_kernel

    def on_the_gpu(function, *args):
        return jax.device_get(as_kernel(function, *jax.device_put(args, gpu)))

    for module in pallas_support, operations:
        monkeypatch.setattr(module, "as_kernel", on_the_gpu)
    with jax.enable_x64(), jax.default_device("cpu"):
        yield


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "float16", "bfloat16", "float32", "float64"])
def test_exact_operations(dtype):
    operations.test_exact_operations_at_the_edges(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_math(dtype):
    operations.test_math_at_the_edges(dtype)
    operations.test_special_functions(dtype)

"""Neural networks as standalone libraries, at batch 1 on one core, against jax.jit and ONNX Runtime on that core."""

import ctypes
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import onnxruntime
from flax import linen as nn
from harness import HERE, Row, faster, race
from huggingface_hub import hf_hub_download

import jaxsplice as js

sys.path.append(str(HERE.parent / "examples"))
import sentence_embeddings as minilm


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features in 16, 32, 64:
            x = nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(features, (3, 3))(x)))
            x = nn.max_pool(x, (2, 2), (2, 2))
        return nn.Dense(10)(x.reshape(len(x), -1))


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(10)(nn.RNN(nn.OptimizedLSTMCell(128))(x)[:, -1])


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
        return x + nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(512)(nn.LayerNorm()(x))))


MODELS = {
    "CNN, 32x32": (Convolutional(), (1, 32, 32, 3)),
    "LSTM, 100 steps of 128": (Recurrent(), (1, 100, 40)),
    "transformer block, 64x128": (Transformer(), (1, 64, 128)),
}


def as_library(function: Callable[..., jax.Array], *inputs: np.ndarray) -> Callable[[], np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        artifact = js.aot.build(function, *inputs, out_dir=folder)
        run = ctypes.CDLL(str(artifact.library)).model_run
        size = int(artifact.header.read_text().split("define MODEL_WORKSPACE_BYTES")[1].split()[0])
    arrays = np.empty(size, np.uint8), *inputs, np.empty(jax.eval_shape(function, *inputs).shape, np.float32)
    pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in arrays]

    def call() -> np.ndarray:
        assert run(*pointers) == 0
        return arrays[-1]

    return call


def against(name: str, ours: Callable[[], Any], theirs: Callable[[], Any], target: float) -> Row:
    np.testing.assert_allclose(ours(), theirs(), atol=1e-4)
    return faster(name, *race(ours, theirs, rounds=51), target)


def flax_model(name: str) -> Row:
    model, shape = MODELS[name]
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    weights, on_device = jax.jit(model.init)(jax.random.key(0), x), jax.device_put(x)
    jitted = jax.jit(lambda x: model.apply(weights, x))
    return against(f"{name} / jax.jit", as_library(jitted, x), lambda: jitted(on_device), 1)


def pretrained(length: int) -> Row:
    weights, (tokens, mask) = minilm.load_weights(), minilm.tokenize("A man is playing the guitar. " * 20, length)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), options)
    feed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * tokens}
    feed = {name: np.int64([value]) for name, value in feed.items()}

    def theirs() -> np.ndarray:
        total = session.run(None, feed)[0][0, mask].sum(0)
        return total / np.linalg.norm(total)

    ours = as_library(lambda *inputs: minilm.embed(weights, *inputs), tokens, mask)
    return against(f"MiniLM, {length} tokens / ONNX Runtime", ours, theirs, 0.7)


def rows() -> Iterator[Row]:
    core = str(min(os.sched_getaffinity(0)))  # XLA sizes its pool by the cores that its process starts with
    output = subprocess.check_output(["taskset", "-c", core, sys.executable, __file__])
    for fields in json.loads(output):
        yield Row(**fields)


if __name__ == "__main__":
    measured = [*map(flax_model, MODELS), *map(pretrained, (32, 128))]
    print(json.dumps([dataclasses.asdict(row) for row in measured]))

"""Takes a pretrained transformer to a C library that needs no Python, and checks what the library returns.

The model is all-MiniLM-L6-v2, by the Sentence Transformers project (Apache 2.0). It is a 90 MB download.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Padding, Tokenizer, Truncation

import jaxsplice as js

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS = 6, 12


def load_weights() -> dict[str, np.ndarray]:
    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def tokenize(sentence: str, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, and which of them are not padding."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    encoded = tokenizer.compile().encode(sentence, padding=Padding(length=length), truncation=Truncation(length))
    return np.int32(encoded.ids), np.bool_(encoded.attention_mask)


def embed(weights: Mapping[str, np.ndarray], tokens: jax.Array, mask: jax.Array) -> jax.Array:
    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def normalise(name: str, x: jax.Array) -> jax.Array:
        x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-12)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    def attend(name: str, x: jax.Array) -> jax.Array:
        q, k, v = (dense(f"{name}.{part}", x).reshape(len(x), HEADS, -1) for part in ("query", "key", "value"))
        scores = jnp.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1])
        return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(jnp.where(mask, scores, -1e9)), v).reshape(x.shape)

    x = jnp.asarray(weights["embeddings.word_embeddings.weight"])[tokens]
    x += weights["embeddings.position_embeddings.weight"][: len(tokens)]
    x = normalise("embeddings", x + weights["embeddings.token_type_embeddings.weight"][0])
    for layer in (f"encoder.layer.{index}" for index in range(LAYERS)):
        attended = attend(f"{layer}.attention.self", x)
        x = normalise(f"{layer}.attention.output", x + dense(f"{layer}.attention.output.dense", attended))
        hidden = jax.nn.gelu(dense(f"{layer}.intermediate.dense", x), approximate=False)
        x = normalise(f"{layer}.output", x + dense(f"{layer}.output.dense", hidden))
    total = jnp.where(mask[:, None], x, 0).sum(0)
    return total / jnp.linalg.norm(total)


def main() -> None:
    weights = load_weights()
    sentences = "A man is playing the guitar.", "Someone performs music on stage.", "The invoice is due on Friday."
    inputs = [tokenize(sentence, 32) for sentence in sentences]

    def model(tokens: jax.Array, mask: jax.Array) -> jax.Array:
        return embed(weights, tokens, mask)

    artifact = js.aot.build(model, *inputs[0], out_dir="build", name="minilm")
    embeddings = np.stack([artifact.run(*each) for each in inputs])
    for sentence, similarity in zip(sentences, embeddings @ embeddings[0], strict=True):
        print(f"{similarity:5.2f}  {sentence}")

    np.testing.assert_allclose(embeddings, [jax.jit(embed)(weights, *each) for each in inputs], atol=1e-5)
    assert embeddings[0] @ embeddings[1] > embeddings[0] @ embeddings[2] + 0.2
    print(f"The embeddings from {artifact.library} match JAX's. Its header is {artifact.header}.")


if __name__ == "__main__":
    main()

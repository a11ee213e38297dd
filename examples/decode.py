"""Decode with distilgpt2 until each sentence ends, and differentiate the result.

Each layer's key-value cache is a Buffer. Attention reads it in windows, so a token costs the
cache's length and not its capacity. The prompts stop at different lengths under `vmap`, and the
gradient of the generated text's log-probability says which prompt tokens mattered. The first run
downloads the model, about 350 MB, from Hugging Face.
"""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import treeloops as tl

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The capital of France is", "My favourite animal is the", "In 1969, astronauts"]

# Attention reads this many entries of the cache at a time.
WINDOW = 16

Affine = tuple[jax.Array, jax.Array]


def linear(layer: Affine, x: jax.Array) -> jax.Array:
    return x @ layer[0] + layer[1]


def normalise(layer: Affine, x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-5, algorithm="stable") * layer[0] + layer[1]


def attend(query: jax.Array, cache: tl.Buffer) -> jax.Array:
    """Attention with a running softmax. An entry of `cache` is `(stack([key, value]), True)`."""

    def add(sums: tuple, window: tuple) -> tuple:
        (most, weight, total), (memory, present) = sums, window
        scores = jnp.einsum("hd,thd->th", query, memory[:, 0]) * query.shape[-1] ** -0.5
        scores = jnp.where(present[:, None], scores, -jnp.inf)
        new = jax.lax.stop_gradient(jnp.maximum(most, scores.max(0)))
        decay, weights = jnp.exp(most - new), jnp.exp(scores - new)
        total = decay[:, None] * total + jnp.einsum("th,thd->hd", weights, memory[:, 1])
        return (new, decay * weight + weights.sum(0), total), None

    # The last window is padded with zeros, so its spare rows are not `present`.
    windows = tl.sliding_windows(cache, WINDOW, stride=WINDOW, padding=(0, WINDOW - 1))
    zeros = jnp.zeros_like(query)
    (_, weight, total), _ = tl.scan(add, (zeros[:, 0] - jnp.inf, zeros[:, 0], zeros), windows)
    return total / weight[:, None]


class Block(eqx.Module):
    norm_1: Affine
    attention_in: Affine
    attention_out: Affine
    norm_2: Affine
    mlp_in: Affine
    mlp_out: Affine
    heads: int = eqx.field(static=True)

    def project(self, x: jax.Array) -> jax.Array:
        """One token's query, key and value, as `(3, heads, size)`."""
        return linear(self.attention_in, normalise(self.norm_1, x)).reshape(3, self.heads, -1)

    def mix(self, x: jax.Array, attended: jax.Array) -> jax.Array:
        """One token's output, from its input and the result of its attention."""
        x += linear(self.attention_out, attended.ravel())
        return x + linear(self.mlp_out, jax.nn.gelu(linear(self.mlp_in, normalise(self.norm_2, x))))


class GPT2(eqx.Module):
    tokens: jax.Array
    positions: jax.Array
    blocks: list[Block]
    norm: Affine

    @staticmethod
    def from_weights(weights: dict[str, np.ndarray], heads: int) -> "GPT2":
        get = lambda name: jnp.asarray(weights[f"transformer.{name}"])
        affine = lambda name: (get(f"{name}.weight"), get(f"{name}.bias"))
        parts = "ln_1 attn.c_attn attn.c_proj ln_2 mlp.c_fc mlp.c_proj".split()
        depth = sum(name.endswith("ln_1.weight") for name in weights)
        blocks = [Block(*(affine(f"h.{i}.{p}") for p in parts), heads) for i in range(depth)]
        return GPT2(get("wte.weight"), get("wpe.weight"), blocks, affine("ln_f"))

    def log_probabilities(self, x: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(self.tokens @ normalise(self.norm, x))


class Decoding(NamedTuple):
    caches: list[tl.Buffer]
    text: tl.Buffer
    log_probability: jax.Array


def decode(
    prompt: jax.Array, length: jax.Array, model: GPT2, end: int, max_tokens: int
) -> tuple[jax.Array, tl.Buffer]:
    """Greedy decoding from the first `length` embeddings of a padded prompt."""

    def step(state: Decoding) -> Decoding:
        t, caches = state.caches[0].length, []
        x = jnp.where(t < length, prompt[t], model.tokens[state.text.get(-1)]) + model.positions[t]
        for block, cache in zip(model.blocks, state.caches):
            projected = block.project(x)
            caches.append(cache.append((projected[1:], True)))
            x = block.mix(x, attend(projected[0], caches[-1]))
        scores, writing = model.log_probabilities(x), t >= length - 1
        return Decoding(
            caches,
            state.text.append(jnp.argmax(scores).astype(jnp.int32), where=writing),
            state.log_probability + jnp.where(writing, scores.max(), 0),
        )

    entry = model.blocks[0].project(prompt[0])[1:], True
    start = Decoding(
        [tl.Buffer.empty(entry, max_tokens) for _ in model.blocks],
        tl.Buffer.empty(jnp.int32(0), max_tokens),
        jnp.zeros((), prompt.dtype),
    )
    unfinished = lambda state: state.text.get(-1, default=-1) != end
    state = tl.bounded_while_loop(unfinished, step, start, max_steps=max_tokens)
    return state.log_probability, state.text


@jax.jit
def all_scores(model: GPT2, embeddings: jax.Array) -> jax.Array:
    """The reference: the whole sequence at once, with no cache."""
    x = embeddings + model.positions[: len(embeddings)]
    for block in model.blocks:
        queries, keys, values = jax.vmap(block.project, out_axes=1)(x)
        scores = jnp.einsum("shd,thd->hst", queries, keys) * queries.shape[-1] ** -0.5
        weights = jax.nn.softmax(scores, where=jnp.tri(len(x), dtype=bool)[None])
        x = jax.vmap(block.mix)(x, jnp.einsum("hst,thd->shd", weights, values))
    return jax.vmap(model.log_probabilities)(x)


def decode_uncached(
    model: GPT2, prompt: Sequence[int], end: int, max_tokens: int
) -> tuple[list[int], jax.Array, jax.Array]:
    ids, n = list(prompt), len(prompt)
    embed = lambda: model.tokens[np.array((ids + [0] * max_tokens)[:max_tokens])]
    while len(ids) <= max_tokens and (len(ids) == n or ids[-1] != end):
        ids.append(int(all_scores(model, embed())[len(ids) - 1].argmax()))
    total = lambda x: all_scores(model, x)[np.arange(n - 1, len(ids) - 1), np.array(ids[n:])].sum()
    value, gradient = jax.value_and_grad(total)(embed())
    return ids[n:], value, gradient[:n]


class Result(NamedTuple):
    text: list[int]
    log_probability: float
    # The gradient's norm for each token of the prompt.
    saliency: np.ndarray
    # The largest difference from the reference's gradient, relative to its largest entry.
    gradient_error: float


def run(model: GPT2, prompts: Sequence[list[int]], end: int, max_tokens: int) -> list[Result]:
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    padded = np.array([prompt + [0] * (lengths.max() - len(prompt)) for prompt in prompts])
    batched = eqx.filter_vmap(
        jax.value_and_grad(decode, has_aux=True), in_axes=(0, 0, None, None, None)
    )
    (values, texts), gradients = eqx.filter_jit(batched)(
        model.tokens[padded], lengths, model, end, max_tokens
    )

    results = []
    for i, prompt in enumerate(prompts):
        text, gradient = (texts.data[i, : texts.length[i]].tolist(), gradients[i, : len(prompt)])
        expected_text, value, expected = decode_uncached(model, prompt, end, max_tokens)
        np.testing.assert_array_equal(text, expected_text)
        np.testing.assert_allclose(values[i], value, rtol=1e-3)
        error = jnp.abs(gradient - expected).max() / jnp.abs(expected).max()
        results.append(
            Result(text, float(values[i]), np.linalg.norm(gradient, axis=1), float(error))
        )
    return results


def main() -> None:
    model = GPT2.from_weights(load_file(hf_hub_download(MODEL, "model.safetensors")), heads=12)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    prompts = [tokenizer.encode(prompt).ids for prompt in PROMPTS]
    (full_stop,) = tokenizer.encode(".").ids
    for ids, result in zip(prompts, run(model, prompts, full_stop, 40)):
        print(f"{tokenizer.decode(ids)} [{tokenizer.decode(result.text)} ]")
        print(f"  {len(result.text)} tokens, log-probability {result.log_probability:.3f}")
        sizes = (
            f"{tokenizer.decode([i]).strip()} {size:.1f}" for i, size in zip(ids, result.saliency)
        )
        print(f"  gradient norms: {', '.join(sizes)}")
        print(f"  uncached: the same text, and a gradient within {result.gradient_error:.0e}")


if __name__ == "__main__":
    main()

"""Quantizes a published language model to 4 bits, and compares it with the float one.

python -m examples.serve WIKITEXT_FOLDER [--model NAME] [--recipe NAME] [--out FILE.safetensors]

The folder holds valid.txt to calibrate on and test.txt to measure on. Any two texts will do.
"""

import argparse
import functools
import pathlib
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tokenizers import Tokenizer

import qjax
from examples.language_models import LanguageModel, fetch, pretrained

WINDOW = 512


def tokenizer_of(name: str) -> Any:
    return Tokenizer.from_file(str(fetch(name, "tokenizer.json"))).compile()


def windows(tokenizer: Any, file: pathlib.Path, count: int) -> np.ndarray:
    """Evenly spaced batches of one row: (count, 1, WINDOW)."""
    tokens = np.array(tokenizer.encode(file.read_text("utf-8-sig")).ids, np.int32)
    if len(tokens) < count * WINDOW:
        raise ValueError(f"{file} has {len(tokens)} tokens, fewer than {count} x {WINDOW}.")
    return tokens[np.arange(count)[:, None, None] * (len(tokens) // count) + np.arange(WINDOW)]


def perplexity(model: LanguageModel, batches: np.ndarray) -> float:
    @nnx.jit
    def loss(model: LanguageModel, tokens: jax.Array) -> jax.Array:
        losses = optax.softmax_cross_entropy_with_integer_labels
        return losses(model(tokens), jnp.roll(tokens, -1, 1))[:, :-1].mean()

    return float(np.exp(np.mean([float(loss(model, tokens)) for tokens in batches])))


class Sampler:
    """Greedy decoding with a KV cache."""

    def __init__(self, model: LanguageModel) -> None:
        graph, state = nnx.split(model)
        self._model, (self._leaves, tree) = model, jax.tree.flatten(state)

        @functools.partial(jax.jit, donate_argnums=2)
        def step(leaves: list[jax.Array], tokens: jax.Array, caches: Any, start: int) -> Any:
            logits, caches = nnx.merge(graph, tree.unflatten(leaves)).decode(tokens, caches, start)
            return logits.argmax(-1)[:, None], caches

        self._step = step

    def __call__(self, prompt: list[int], count: int) -> Iterator[int]:
        caches = self._model.empty_caches(1, len(prompt) + count)
        tokens, start = jnp.array([prompt]), 0
        for _ in range(count):
            following, caches = self._step(self._leaves, tokens, caches, start)
            tokens, start = following, start + tokens.shape[1]
            yield tokens.item()


def tokens_per_second(tokens: Iterator[int]) -> float:
    """By the median step, which leaves the prompt out."""
    return float(1 / np.median(np.diff([time.perf_counter() for _ in tokens])))


def megabytes(model: LanguageModel) -> float:
    return sum(x.nbytes for x in jax.tree.leaves(nnx.state(model))) / 1e6


def run(
    model: LanguageModel,
    tokenizer: Any,
    recipe: Any,
    calibration: np.ndarray,
    test: np.ndarray,
    prompt: str,
    count: int = 48,
) -> LanguageModel:
    start = time.perf_counter()
    wrapped = qjax.wrap(model, recipe, calibration[0])
    if qjax.Recipe.load(recipe).fits_weights:
        qjax.calibrate(wrapped, calibration)
    quantized = qjax.convert(wrapped)
    del wrapped
    print(f"Quantized in {time.perf_counter() - start:.0f} s.\n")
    print(f"{'':10}{'perplexity':>12}{'MB':>8}{'tokens/s':>10}")
    ids, samples = list(tokenizer.encode(prompt).ids), {}
    for name, own in {"float32": model, "quantized": quantized}.items():
        sample = Sampler(own)
        samples[name] = tokenizer.decode(list(sample(ids, count)))
        speed = tokens_per_second(sample(ids, count))
        print(f"{name:10}{perplexity(own, test):12.2f}{megabytes(own):8.1f}{speed:10.1f}")
    for name, text in samples.items():
        print(f"\n{name}: {prompt}{text}")
    return quantized


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", type=pathlib.Path, help="a folder with valid.txt and test.txt")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--recipe", default="w4-gptq", help="a preset or a YAML file")
    parser.add_argument("--windows", type=int, default=32, help="of 512 tokens, to calibrate on")
    parser.add_argument("--prompt", default="The history of the city begins")
    parser.add_argument("--out", type=pathlib.Path, help="a .safetensors file to write")
    options = parser.parse_args()
    tokenizer = tokenizer_of(options.model)
    calibration = windows(tokenizer, options.texts / "valid.txt", options.windows)
    test = windows(tokenizer, options.texts / "test.txt", 16)
    model = pretrained(options.model)
    quantized = run(model, tokenizer, options.recipe, calibration, test, options.prompt)
    if options.out:
        qjax.export(quantized, options.out)


if __name__ == "__main__":
    main()

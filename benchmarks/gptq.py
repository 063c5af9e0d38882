"""The accuracy and the time of w4-gptq, beside w4 and textbook GPTQ, on a language model's blocks.

python -m benchmarks.gptq WIKITEXT_FOLDER [--model NAME] [--windows COUNT] [--head]

Goals, on distilgpt2: a perplexity at most 0.9% above float, at most 4.3 bits for a weight, and
at most 300 s on two cores.
"""

import argparse
import functools
import pathlib
import time

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import qjax
from benchmarks.textbook_gptq import textbook_gptq
from examples.language_models import LanguageModel, pretrained
from examples.serve import tokenizer_of, windows
from qjax.serving.weight import is_packed


def for_blocks(preset: str) -> qjax.Recipe:
    recipe = qjax.Recipe.load(preset)
    rules = tuple(rule.model_copy(update={"match": "blocks"}) for rule in recipe.rules)
    return recipe.model_copy(update={"rules": rules})


def bits_per_weight(model: LanguageModel) -> str:
    """Of the packed weights, if it has any."""
    packed = [x for x in jax.tree.leaves(nnx.state(model), is_packed) if is_packed(x)]
    count = sum(x.size for x in packed)
    return f"{8 * sum(x.nbytes for x in packed) / count:.2f}" if count else ""


@nnx.jit
def log_shares(model: LanguageModel, tokens: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(model(tokens)[0])


@jax.jit
def loss_and_divergence(own: jax.Array, exact: jax.Array, tokens: jax.Array) -> jax.Array:
    loss = -own[jnp.arange(len(own) - 1), tokens[0, 1:]].mean()
    return jnp.stack([loss, (jnp.exp(exact) * (exact - own)).sum(-1).mean()])


def converted(preset: str, head: bool, model: LanguageModel, batches: np.ndarray) -> LanguageModel:
    wrapped = qjax.wrap(model, preset if head else for_blocks(preset), batches[0])
    if preset == "w4-gptq":
        qjax.calibrate(wrapped, batches)
    return qjax.convert(wrapped)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", type=pathlib.Path, help="a folder with valid.txt and test.txt")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--windows", type=int, default=32, help="of 512 tokens, to calibrate on")
    parser.add_argument("--test-windows", type=int, default=16, help="to measure on")
    parser.add_argument("--head", action="store_true", help="quantize the tied head too")
    options = parser.parse_args()
    tokenizer, model = tokenizer_of(options.model), pretrained(options.model)
    calibration = windows(tokenizer, options.texts / "valid.txt", options.windows)
    methods = {name: functools.partial(converted, name, options.head) for name in ("w4", "w4-gptq")}
    if not options.head:
        methods["textbook"] = textbook_gptq
    models, times = {"float32": model}, {"float32": (0.0, 0.0)}
    for name, method in methods.items():
        wall, cpu = time.perf_counter(), time.process_time()
        models[name] = jax.block_until_ready(method(model, calibration))
        times[name] = (time.perf_counter() - wall, time.process_time() - cpu)

    found: dict[str, list[np.ndarray]] = {name: [] for name in models}
    for tokens in windows(tokenizer, options.texts / "test.txt", options.test_windows):
        exact = log_shares(model, tokens)
        for name, own in models.items():
            logs = exact if own is model else log_shares(own, tokens)
            found[name].append(np.asarray(loss_and_divergence(logs, exact, tokens)))
    print(f"{'':9}{'perplexity':>11}{'over float':>17}{'KL':>8}{'bits':>7}{'s':>6}{'CPU s':>7}")
    for name, own in models.items():
        losses, divergences = np.transpose(found[name])
        rise = losses - np.transpose(found["float32"])[0]
        error = rise.std(ddof=1) / np.sqrt(len(rise))  # Of the mean over the windows.
        print(
            f"{name:9}{np.exp(losses.mean()):11.2f}{np.expm1(rise.mean()):+9.2%} ± {error:5.2%}"
            f"{divergences.mean():8.4f}{bits_per_weight(own):>7}"
            f"{times[name][0]:6.0f}{times[name][1]:7.0f}"
        )


if __name__ == "__main__":
    main()

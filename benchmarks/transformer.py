"""The QAT step of a transformer, beside float and Qwix in the same run.

python -m benchmarks.transformer [small] [large] [trace-xla] [trace-integer]
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx

import qjax
from benchmarks.integer import mlp
from benchmarks.steps import (
    ON_CPU,
    compiled_step,
    print_row,
    run_parts,
    seconds,
    traced_step,
    verdict,
)
from benchmarks.timing import median_seconds
from examples.transformer import HEAD_WIDTH, VOCABULARY, Transformer


class Size(NamedTuple):
    layers: int
    width: int
    batch: int
    length: int


SMALL, LARGE = (
    (Size(2, 256, 4, 64), Size(1, 512, 8, 128))
    if ON_CPU
    else (Size(2, 1024, 16, 512), Size(1, 4096, 16, 512))
)
# Both libraries quantize the four dense layers of each block, symmetrically, and no gradient.
FORMATS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "W8A8": (
        {"weights": {"format": "int8"}, "activations": {"format": "int8"}},
        {"weight_qtype": "int8", "act_qtype": "int8"},
    ),
    "W4": (
        {"weights": {"format": "int4", "block_size": 128}},
        {"weight_qtype": "int4", "tile_size": 128},
    ),
}
STATIC = {"weights": {"format": "int8"}, "activations": {"format": "int8", "static": True}}


def tokens_for(size: Size) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).integers(VOCABULARY, size=size[2:]), jnp.int32)


def recipe_for(rule: dict[str, Any]) -> qjax.Recipe:
    return qjax.Recipe(target="xla", rules=[{"match": "blocks", "ops": "dense", **rule}])


def with_qwix(model: nnx.Module, rule: dict[str, Any], tokens: jax.Array) -> nnx.Module:
    provider = qwix.QtProvider([qwix.QtRule(module_path="blocks/.*/(qkv|out|up|down)", **rule)])
    # It calls the model once, which would otherwise run op by op.
    return nnx.jit(lambda model: qwix.quantize_model(model, provider, tokens))(nnx.clone(model))


def first_step(model: nnx.Module, tokens: jax.Array) -> tuple[float, Any]:
    """The time to trace, compile and take one step, and a function that takes another."""
    jax.clear_caches()
    compiling, (_, step) = seconds(lambda: compiled_step(model, tokens))
    return compiling + seconds(lambda: jax.block_until_ready(step()))[0], step


def training(size: Size) -> None:
    print(f"  {size}")
    model, tokens = Transformer(size.layers, size.width, nnx.Rngs(0)), tokens_for(size)
    in_float = first_step(model, tokens)
    for name, (ours, theirs) in FORMATS.items():
        steps = {
            "float": in_float,
            "qjax": first_step(qjax.wrap(model, recipe_for(ours), tokens), tokens),
            "Qwix": first_step(with_qwix(model, theirs, tokens), tokens),
        }
        times = median_seconds({key: step for key, (_, step) in steps.items()}, rounds=15)
        # Where Qwix beats float, half of its overhead would be a weaker goal than all of it.
        met = times["qjax"] <= min(times["Qwix"], (times["Qwix"] + times["float"]) / 2)
        print_row(f"{name} step", times, "ms", 1e-3, verdict("of half Qwix's overhead", met))
        print_row(f"{name} first step", {key: first for key, (first, _) in steps.items()}, "s", 1)


def tracing(make: Callable[[int], nnx.Module], recipe: Any, x: jax.Array) -> None:
    """Wrapping, tracing and lowering a step. XLA's compilation is not counted."""

    def lowering(model: nnx.Module, wrap: Callable[[nnx.Module], nnx.Module]) -> float:
        jax.clear_caches()
        return seconds(lambda: traced_step(wrap(model), x)[0].lower())[0]

    wraps = {"float": lambda model: model, "qjax": lambda model: qjax.wrap(model, recipe, x)}
    for layers in (24, 240):
        model = make(layers)
        print_row(f"{layers} layers", {k: lowering(model, f) for k, f in wraps.items()}, "s", 1)


def main() -> None:
    parts = {
        "small": functools.partial(training, SMALL),
        "large": functools.partial(training, LARGE),
        "trace-xla": lambda: tracing(
            lambda layers: Transformer(layers, HEAD_WIDTH, nnx.Rngs(0)),
            recipe_for(STATIC),
            jnp.zeros((1, 8), jnp.int32),
        ),
        "trace-integer": lambda: tracing(
            functools.partial(mlp, nnx.Rngs(0)), "int8", jnp.ones((8, 256))
        ),
    }
    run_parts(__doc__, parts)


if __name__ == "__main__":
    main()

"""An integer-only vision transformer, beside float and Qwix in the same run.

python -m benchmarks.integer_transformer [training] [inference]
"""

import functools
import pathlib
import tempfile

import jax
import jax.numpy as jnp
import qwix
from flax import nnx

import qjax
from benchmarks.integer import QWIX_RULES, images
from benchmarks.steps import compiled_step, print_row, run_parts
from benchmarks.timing import median_seconds
from examples.vision_transformer import VisionTransformer
from qjax.runtimes.litert import open_litert

RECIPES = ("int8", "int16x8")


def models(x: jax.Array) -> dict[str, nnx.Module]:
    found: dict[str, nnx.Module] = {"float": VisionTransformer(28, 64, 2, nnx.Rngs(0))}
    for recipe in RECIPES:
        found[recipe] = qjax.wrap(found["float"], recipe, x)
        qjax.calibrate(found[recipe], [x], progress=False)
    return found


def plain_attention(q: jax.Array, k: jax.Array, v: jax.Array, **options: object) -> jax.Array:
    """Flax's own uses vmap, inside which Qwix cannot keep its ranges."""
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q / q.shape[-1] ** 0.5, k))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def training() -> None:
    """Qwix rounds around float ops. Its norms and softmax are not what a runtime computes."""
    x = images(100, 28, 28, 1)
    found = models(x)
    provider = qwix.OdmlQatProvider(QWIX_RULES, strict=False)
    peer = nnx.clone(found["float"])
    peer.set_attributes(attention_fn=plain_attention)
    found["Qwix"] = qwix.quantize_model(peer, provider, x)
    for model in found.values():
        model.train()
    steps = {name: compiled_step(model, x)[1] for name, model in found.items()}
    print_row("step, batch 100", median_seconds(steps), "ms", 1e-3)


def inference() -> None:
    x = images(100, 28, 28, 1)
    found = models(x)
    converted = {recipe: qjax.convert(found[recipe]) for recipe in RECIPES}
    graphdef, state = nnx.split(found["float"])
    in_float = functools.partial(jax.jit(lambda s, x: nnx.merge(graphdef, s)(x)), state)
    calls = {name: functools.partial(f, x) for name, f in ({"float": in_float} | converted).items()}
    print_row("JAX, batch 100", median_seconds(calls), "ms", 1e-3)
    with tempfile.TemporaryDirectory() as folder:
        calls = {}
        for recipe, model in converted.items():
            qjax.export(model, path := pathlib.Path(folder, f"{recipe}.tflite"), batch_size=1)
            calls[recipe] = functools.partial(
                open_litert(path, "AUTO"), model.quantize_inputs(x[:1])
            )
        print_row("LiteRT, batch 1", median_seconds(calls), "ms", 1e-3)


if __name__ == "__main__":
    run_parts(__doc__, {"training": training, "inference": inference})

"""Converted models and products with quantized weights. Qwix uses its `PtqProvider`."""

import functools
import pathlib
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx
from jax import lax

import qjax
from benchmarks.speed import models
from benchmarks.speed.feature import DTYPE, ON_CPU, Call, Feature, normal, sizes
from examples.resnet18 import ResNet18
from qjax.runtimes.litert import open_litert

WIDTH, LAYERS = (2048, 8) if ON_CPU else (8192, 24)  # Their codes outgrow most caches.
CHAINS = {
    "small": (1, LAYERS, 256),
    "odd": (3, LAYERS, 1003),
    "large": (1, LAYERS, WIDTH),
    "large, 16 rows": (16, LAYERS, WIDTH),
    "large, prefill": (256, LAYERS, WIDTH),
    "tenfold": (1, LAYERS, round(WIDTH * 10**0.5 / 128) * 128),
}
GOALS = (
    {"w4": {"large": 0.7}, "w8": {"large": 0.5, "large, 16 rows": 0.5}}
    if ON_CPU
    else {"w4": {"large": LAYERS * 15e-6, "large, 16 rows": LAYERS * 16e-6}}
)
# Our presets, and Qwix's rules for the same formats.
PRESETS = {
    "w4": {"weight_qtype": jnp.int4, "tile_size": 128, "weight_calibration_method": "minmax"},
    "w8": {"weight_qtype": jnp.int8},
    "nf4": {"weight_qtype": "nf4", "tile_size": 64},
    "mxfp4": {"weight_qtype": "mxfp4", "tile_size": 32},
    "int8-dynamic": {"weight_qtype": jnp.int8, "act_qtype": jnp.int8},
}


def chain(layers: int, width: int, rngs: nnx.Rngs) -> nnx.Module:
    dense = functools.partial(nnx.Linear, use_bias=False, param_dtype=DTYPE, rngs=rngs)
    return nnx.Sequential(*(dense(width, width) for _ in range(layers)))


@functools.lru_cache(1)
def served(preset: str, layers: int, width: int) -> dict[str, nnx.Module]:
    model, x, rule = (
        models.filled(chain, layers, width),
        normal(1, width, dtype=DTYPE),
        PRESETS[preset],
    )
    found = {"float": model, "qjax": qjax.convert(qjax.wrap(model, preset, x))}
    if width % rule.get("tile_size", 1) == 0:
        provider = qwix.PtqProvider([qwix.QuantizationRule(**rule)])
        found["Qwix"] = qwix.quantize_model(nnx.clone(model), provider, x)
    return found


def serving(preset: str, rows: int, layers: int, width: int) -> dict[str, Call]:
    x = normal(rows, width, dtype=DTYPE)
    return {name: models.forward(model, x) for name, model in served(preset, layers, width).items()}


def products(operation: str, x: jax.Array, w: jax.Array, **options: Any) -> dict[str, Call]:
    """With int8 weights by output."""
    weights = {
        "float": (lax, w),
        "qjax": (qjax, qjax.quantize(w, qjax.Spec("int8", axis=-1))),
        "Qwix": (qwix, qwix.quantize(w, jnp.int8, channelwise_axes=[w.ndim - 1])),
    }
    return {
        name: Call(functools.partial(getattr(library, operation), **options), (x, own))
        for name, (library, own) in weights.items()
    }


def dot(inputs: int, outputs: int, rows: int) -> dict[str, Call]:
    x, w = normal(rows, inputs, dtype=DTYPE), normal(inputs, outputs, dtype=DTYPE)
    return products("dot_general", x, w, dimension_numbers=(((1,), (0,)), ((), ())))


def conv(batch: int, side: int, channels: int) -> dict[str, Call]:
    x = normal(batch, side, side, channels, dtype=DTYPE)
    w, numbers = normal(3, 3, channels, channels, dtype=DTYPE), ("NHWC", "HWIO", "NHWC")
    options = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": numbers}
    return products("conv_general_dilated", x, w, **options)


def integer(build: Any, recipe: str, channels: int, batch: int, side: int) -> dict[str, Call]:
    x = normal(batch, side, side, channels)
    model, converted = models.converted(build, recipe, *x.shape[1:])
    calls = {"float": models.forward(model, x), "qjax": models.forward(converted, x)}
    if not ON_CPU:  # Qwix's int8 convolutions do not compile on a GPU.
        return calls
    if recipe == "int8":
        peer = models.with_qwix(model, qwix.PtqProvider(models.QWIX_INT8), x[:1])
        calls["Qwix"] = models.forward(peer, x)
    with tempfile.TemporaryDirectory() as folder:
        qjax.export(converted, path := pathlib.Path(folder, "net.tflite"), batch_size=batch)
        codes = np.asarray(converted.quantize_inputs(x))
        return calls | {"LiteRT": Call(open_litert(path, "AUTO", threads=2), (codes,), False)}


FEATURES = [
    *(
        Feature(
            f"`{preset}`",
            functools.partial(serving, preset),
            "{} by {} layers of {}",
            CHAINS,
            GOALS.get(preset, {}),
        )
        for preset in PRESETS
    ),
    Feature(
        "`dot_general`, int8 weights",
        dot,
        "{2} by {0}x{1}",
        sizes((256, 256, 1), (1001, 1003, 3), (2 * WIDTH, 2 * WIDTH, 1)),
    ),
    Feature(
        "`conv_general_dilated`, int8 weights",
        conv,
        "{0}x{1}x{1}x{2}",
        sizes((1, 8, 16), (3, 37, 19), (4, 56, 64)),
    ),
    Feature(
        "`int8` ResNet-18",
        functools.partial(integer, ResNet18, "int8", 3),
        "{0}x{1}x{1}",
        {"odd": (3, 97), "small": (1, 224)}
        | ({"large": (3, 224), "tenfold": (32, 224)} if ON_CPU else {"large": (256, 224)}),
        {"tenfold": 0.5} if ON_CPU else {},
        eager=["small"],
    ),
    *(
        Feature(
            f"`{recipe}` vision transformer",
            functools.partial(integer, models.vision_transformer, recipe, 1),
            "{0}x{1}x{1}",
            sizes((1, 28), (13, 28), (100, 28)),
            eager=["small", "large"],
        )
        for recipe in ("int8", "int16x8")
    ),
]

"""Trains a small vision transformer on Fashion-MNIST, and ships it in integers alone.

python -m examples.vision_transformer FOLDER [--steps N] [--out FOLDER]
"""

import argparse
import functools
import pathlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from rich.progress import track

import qjax
from examples.datasets import Dataset, fashion_mnist
from examples.shipping import run_everywhere

BATCH = 100
CHECKED = 100  # How many test images each outside runtime gets.


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm1, self.norm2 = nnx.LayerNorm(width, rngs=rngs), nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
        self.up = nnx.Linear(width, 2 * width, rngs=rngs)
        self.down = nnx.Linear(2 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.norm1(x))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class VisionTransformer(nnx.Module):
    """On 4 by 4 patches, with a class token."""

    def __init__(self, side: int, width: int, depth: int, rngs: nnx.Rngs) -> None:
        patch = (side // 4, side // 4)
        self.patches = nnx.Conv(1, width, patch, patch, rngs=rngs)
        self.token = nnx.Param(0.1 * rngs.normal((1, 1, width)))
        self.positions = nnx.Param(0.1 * rngs.normal((17, width)))
        self.blocks = nnx.Sequential(*(Block(width, rngs) for _ in range(depth)))
        self.norm, self.head = nnx.LayerNorm(width, rngs=rngs), nnx.Linear(width, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.patches(images).reshape(len(images), 16, -1)
        x = jnp.concatenate([jnp.tile(self.token[...], (len(x), 1, 1)), x], 1)
        return self.head(self.norm(self.blocks(x + self.positions[...])[:, 0]))


def train(model: nnx.Module, data: Dataset, steps: int, rate: float) -> None:
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 10, steps)
    optimizer = nnx.Optimizer(model, optax.adamw(schedule, weight_decay=0.05), wrt=nnx.Param)

    @nnx.jit
    def step(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> None:
        def loss(model: nnx.Module) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

        optimizer.update(model, nnx.grad(loss)(model))

    rng = np.random.default_rng(0)
    model.train()
    for _ in track(range(steps), "Training", transient=True):
        rows = rng.integers(len(data.train_labels), size=BATCH)
        step(model, optimizer, data.train_images[rows], data.train_labels[rows])
    model.eval()


def run(model: nnx.Module, data: Dataset, recipes: list[str], steps: int, out: pathlib.Path) -> int:
    """Prints the results, and returns how many logits differ between the integer forms."""
    images, differing = data.test_images, 0

    def logits(forward: Callable[[np.ndarray], jax.Array]) -> np.ndarray:
        return np.concatenate(
            [forward(images[i : i + BATCH]) for i in range(0, len(images), BATCH)]
        )

    def accuracy(results: np.ndarray) -> str:
        return f"{np.mean(results.argmax(-1) == data.test_labels):.2%}"

    print(f"{'float':28} {accuracy(logits(functools.partial(nnx.jit(lambda m, x: m(x)), model)))}")
    for recipe in recipes:
        qmodel = qjax.wrap(model, recipe, images[:1])
        qjax.calibrate(qmodel, np.split(data.train_images[: 10 * BATCH], 10))
        if steps:
            train(qmodel, data, steps, 5e-5)
        imodel, expected = qjax.convert(qmodel), logits(qmodel)
        results = {"converted, JAX": logits(imodel)}
        for name, (_, y) in run_everywhere(imodel, images[:CHECKED], out / f"vit-{recipe}").items():
            results[name] = y
        size = (out / f"vit-{recipe}.tflite").stat().st_size
        print(
            f"{recipe + ', wrapped':28} {accuracy(expected)}; the .tflite has {size / 1e3:.0f} kB"
        )
        for name, y in results.items():
            count = int(np.sum(y != expected[: len(y)]))
            print(f"  {name:26} {count} of {y.size:,} logits differ")
            differing += count
    return differing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=pathlib.Path, help="a folder with the four .gz files")
    parser.add_argument("--steps", type=int, default=0, help="of training through quantization")
    parser.add_argument("--out", type=pathlib.Path, default="out", metavar="FOLDER")
    options = parser.parse_args()
    data, model = fashion_mnist(options.data), VisionTransformer(28, 64, 4, nnx.Rngs(0))
    train(model, data, 3000, 2e-3)
    raise SystemExit(run(model, data, ["int8", "int16x8"], options.steps, options.out) > 0)


if __name__ == "__main__":
    main()

"""Trains a CNN in float, then through int8, exports it, and checks the files in their runtimes.

python -m examples.demo [--fashion-mnist FOLDER] [--out FOLDER]
"""

import argparse
import pathlib
from collections.abc import Callable

import jax
import numpy as np
import optax
from flax import nnx
from rich.console import Console
from rich.progress import track
from rich.table import Table

import qjax
from examples import datasets
from examples.shipping import run_everywhere

BATCH, TEST_BATCH = 64, 100


class ResidualCnn(nnx.Module):
    """An ordinary Flax model. Nothing in it knows about quantization."""

    def __init__(self, image_size: int, rngs: nnx.Rngs) -> None:
        def conv_norm(inputs: int, outputs: int, size: int, groups: int = 1) -> nnx.Sequential:
            conv = nnx.Conv(
                inputs, outputs, (size, size), feature_group_count=groups, use_bias=False, rngs=rngs
            )
            return nnx.Sequential(conv, nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs))

        self.stem = conv_norm(1, 16, 3)
        self.widen = conv_norm(16, 32, 3)
        self.depthwise = conv_norm(32, 32, 3, groups=32)
        self.pointwise = conv_norm(32, 32, 1)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(32 * (image_size // 4) ** 2, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.max_pool(nnx.relu(self.stem(x)), (2, 2), (2, 2))
        x = nnx.relu6(self.widen(x))
        x = nnx.relu(x + self.pointwise(nnx.silu(self.depthwise(x))))
        x = nnx.avg_pool(x, (2, 2), (2, 2))
        return self.head(self.dropout(x.reshape(len(x), -1)))


@nnx.jit
def train_step(
    model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array
) -> jax.Array:
    def loss(model: nnx.Module) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def train(model: nnx.Module, data: datasets.Dataset, steps: int, rate: float, title: str) -> None:
    """The same loop serves the float model and the wrapped one."""
    schedule = optax.cosine_decay_schedule(rate, steps)
    optimizer = nnx.Optimizer(model, optax.adamw(schedule), wrt=nnx.Param)
    rng = np.random.default_rng(steps)
    model.train()
    for _ in track(range(steps), f"{title:16}"):
        rows = rng.integers(len(data.train_images), size=BATCH)
        loss = train_step(model, optimizer, data.train_images[rows], data.train_labels[rows])
        loss.block_until_ready()
    model.eval()


def predict(run: Callable[[np.ndarray], jax.Array], images: np.ndarray) -> np.ndarray:
    return np.concatenate([run(x) for x in np.split(images, len(images) // TEST_BATCH)])


def run(data: datasets.Dataset, float_steps: int, qat_steps: int, out: pathlib.Path) -> int:
    """Prints the results, and returns how many logits differ between the int8 forms."""
    model = ResidualCnn(data.train_images.shape[1], nnx.Rngs(0))
    train(model, data, float_steps, 3e-3, "Float training")

    qmodel = qjax.wrap(model, "int8", data.train_images[:1])
    qjax.calibrate(qmodel, np.split(data.train_images[: 16 * BATCH], 16))
    train(qmodel, data, qat_steps, 2e-4, "int8 training")
    imodel = qjax.convert(qmodel)

    forward = nnx.jit(lambda model, x: model(x))
    forms = {
        "float": lambda x: forward(model, x),
        "wrapped, eval": qmodel,
        "converted, JAX": imodel,
    }
    logits = {name: predict(form, data.test_images) for name, form in forms.items()}
    sizes = {"float": sum(x.nbytes for x in jax.tree.leaves(nnx.state(model, nnx.Param)))}
    for name, (file, y) in run_everywhere(imodel, data.test_images, out / "net").items():
        logits[name], sizes[name] = y, file.stat().st_size
    differing = {name: int((y != logits["wrapped, eval"]).sum()) for name, y in logits.items()}
    del differing["float"]

    table = Table("Model", "Accuracy", "Bytes", "Differing logits")
    for name, y in logits.items():
        table.add_row(
            name,
            f"{np.mean(y.argmax(-1) == data.test_labels):.2%}",
            f"{sizes[name]:,}" if name in sizes else "",
            f"{differing[name]} of {y.size:,}" if name in differing else "",
        )
    Console().print(table)
    print(f"The files are in {out}.")
    return sum(differing.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--fashion-mnist", type=pathlib.Path, metavar="FOLDER", help="its .gz files"
    )
    parser.add_argument("--out", type=pathlib.Path, default="out", metavar="FOLDER")
    options = parser.parse_args()
    try:
        folder = options.fashion_mnist
        data = datasets.fashion_mnist(folder) if folder else datasets.digits()
    except OSError as error:
        parser.error(f"cannot read Fashion-MNIST: {error}")
    steps = (3000, 600) if folder else (800, 300)
    raise SystemExit(run(data, *steps, options.out) > 0)


if __name__ == "__main__":
    main()

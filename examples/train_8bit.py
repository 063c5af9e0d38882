"""Trains one small language model on a text file in float, FP8 and int8, and plots the losses."""

import argparse
import pathlib
import time

import jax
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure

import qjax
from examples.transformer import Transformer

RUNS = ("float", "fp8", "fp8-delayed", "int8-training")
BATCH, LENGTH, HELD_OUT, CHECKS = 16, 64, 2**15, 6


def loss_of(model: nnx.Module, windows: jax.Array) -> jax.Array:
    logits = model(windows[:, :-1]).astype(np.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


@nnx.jit
def train_step(model: nnx.Module, optimizer: nnx.Optimizer, windows: jax.Array) -> None:
    optimizer.update(model, nnx.grad(loss_of)(model, windows))


def train(run: str, text: np.ndarray, options: argparse.Namespace) -> dict[int, float]:
    """The validation loss by step. Every run has the same first weights and the same batches."""
    windows = np.lib.stride_tricks.sliding_window_view(text, LENGTH + 1)
    split = len(windows) - min(HELD_OUT, len(windows) // 8)
    training, held_out = windows[: split - LENGTH], windows[split::LENGTH].astype(np.int32)

    model = Transformer(options.layers, options.width, nnx.Rngs(options.seed))
    if run != "float":
        model = qjax.wrap(model, run, held_out[:1, :-1])
    schedule = optax.warmup_cosine_decay_schedule(0, 2e-3, options.steps // 10, options.steps)
    tx = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, weight_decay=0.1))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    rng, evaluate, losses = np.random.default_rng(options.seed), nnx.jit(loss_of), {}
    for step in range(1, options.steps + 1):
        batch = training[rng.integers(len(training), size=BATCH)]
        train_step(model, optimizer, batch.astype(np.int32))
        if (options.steps - step) % max(options.steps // CHECKS, 1) == 0:
            model.eval()
            losses[step] = float(evaluate(model, held_out))
            model.train()
    return losses


def plot(losses: dict[str, dict[int, float]], path: pathlib.Path) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    whole, relative = figure.subplots(1, 2)
    for run, curve in losses.items():
        whole.plot(curve.keys(), curve.values(), label=run)
        relative.plot(curve.keys(), [100 * (x / losses["float"][k] - 1) for k, x in curve.items()])
    whole.set(xlabel="step", ylabel="validation loss, nats a byte")
    relative.set(xlabel="step", ylabel="% above float")
    whole.legend()
    figure.savefig(path, dpi=100)


def main(arguments: list[str] | None = None) -> dict[str, dict[int, float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=pathlib.Path, help="any text file, such as WikiText-2")
    parser.add_argument("--runs", nargs="+", default=RUNS[1:], help="presets or recipe files")
    for name, default in {"steps": 600, "layers": 2, "width": 128, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--plot", type=pathlib.Path, default="losses.png")
    options = parser.parse_args(arguments)
    if not options.text.is_file() or options.text.stat().st_size < 32 * LENGTH:
        parser.error(f"{options.text} must be a file of at least {32 * LENGTH} bytes.")

    text, losses = np.fromfile(options.text, np.uint8), {}
    for run in ("float", *options.runs):
        start = time.perf_counter()
        losses[run] = train(run, text, options)
        last, reference = (losses[name][options.steps] for name in (run, "float"))
        took = time.perf_counter() - start
        print(f"{run:14} loss {last:.4f} ({last / reference - 1:+.2%}), {took:.0f} s", flush=True)
    plot(losses, options.plot)
    print(f"Wrote {options.plot}")
    return losses


if __name__ == "__main__":
    main()

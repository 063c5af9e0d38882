"""Accuracy on Fashion-MNIST at 4, 3 and 2 bits, beside Qwix, and with mixed precision.

python -m benchmarks.low_bits FOLDER [--quick] [--cache FOLDER] [--plot FILE]
"""

import argparse
import functools
import itertools
import json
import pathlib
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import qjax
from benchmarks import low_bit_training as training
from examples.datasets import fashion_mnist

NETWORKS = {"plain": training.PlainCnn, "mobile": training.MobileCnn}
TOOLS = ("qjax", "Qwix")
STEPS, RATE, FROZEN = 400, 1e-3, 0.3
TRAINING_IMAGES = 50_000  # The rest of the training set served to choose qjax's defaults.


class Study:
    """Keeps each float model and each result in `cache`, so that a run can be taken up again."""

    def __init__(self, folder: pathlib.Path, cache: pathlib.Path, seeds: Sequence[int]) -> None:
        data = fashion_mnist(folder)
        self.train = data.train_images[:TRAINING_IMAGES], data.train_labels[:TRAINING_IMAGES]
        self.test = data.test_images, data.test_labels
        self.samples = [x for x, _ in training.batches(self.train, 4, seed=9)]
        self.cache, self.seeds = cache, seeds

    def pretrained(self, network: str, seed: int) -> nnx.Module:
        model, file = NETWORKS[network](nnx.Rngs(seed)), self.cache / f"{network}{seed}.npz"
        if not file.exists():
            training.train(model, self.train, 1500, 5e-3, seed)
            np.savez(file, *jax.tree.leaves(nnx.state(model)))
        arrays = map(jnp.asarray, np.load(file).values())
        nnx.update(model, jax.tree.structure(nnx.state(model)).unflatten(arrays))
        model.eval()
        return model

    def row(self, network: str, title: str, run: Callable[[Any, int], Any]) -> np.ndarray:
        """Prints and returns the means of the accuracy and the bytes that `run` gives."""
        results = []
        for seed in self.seeds:
            if not (file := self.cache / f"{network} {title} {seed}.json").exists():
                file.write_text(json.dumps(run(self.pretrained(network, seed), seed)))
            results.append(json.loads(file.read_text()))
        mean, size = np.mean(results, 0)
        each = " ".join(f"{accuracy:.2f}" for accuracy, _ in results)
        sized = f", {size:,.0f} bytes" if size else ""
        print(f"  {network:7}{title:22}{mean:.2f}% ({each}){sized}", flush=True)
        return np.array([mean, size])

    def tuned(self, tool: str, bits: int, distil: bool, model: Any, seed: int) -> tuple[float, int]:
        data, format = self.train, {"format": f"int{bits}", "learned": True}
        if distil:
            if not (file := self.cache / f"{type(model).__name__}{seed} logits.npy").exists():
                np.save(file, training.predict(model, data[0]))
            data = *data, np.load(file)
        if tool == "Qwix":
            model = training.with_qwix(model, bits, self.samples[0])
        if tool == "qjax":
            recipe = qjax.Recipe(rules=[{"weights": format, "activations": format}])
            model = self.calibrated(model, recipe)
        training.train(model, data, STEPS, RATE, 100 + seed, FROZEN)
        if tool != "qjax":
            return training.accuracy(model, self.test), 0
        converted = qjax.convert(model)
        return training.accuracy(converted, self.test), qjax.report(converted).bytes_after

    def untrained(self, recipe: qjax.Recipe, mix: bool, model: Any, seed: int) -> tuple[float, int]:
        wrapped = self.calibrated(model, recipe)
        size = qjax.report(wrapped, self.samples[0]).bytes_after
        if mix:
            wrapped = self.calibrated(
                model, qjax.mix_precision(model, recipe, self.samples, max_bytes=size)
            )
            size = qjax.report(wrapped, self.samples[0]).bytes_after
        return training.accuracy(wrapped, self.test), size

    def calibrated(self, model: Any, recipe: qjax.Recipe) -> Any:
        wrapped = qjax.wrap(model, recipe, self.samples[0])
        qjax.calibrate(wrapped, self.samples, progress=False)
        return wrapped


def tuned(study: Study, network: str, tool: str, bits: int, distil: bool) -> np.ndarray:
    title = tool + f" W{bits}A{bits}" * (tool != "float") + ", distilled" * distil
    return study.row(network, title, functools.partial(study.tuned, tool, bits, distil))


def widths(study: Study, networks: Sequence[str], every: Sequence[int]) -> dict[Any, np.ndarray]:
    rows = {(net, "float", 32): tuned(study, net, "float", 32, False) for net in networks}
    for bits, net in itertools.product(every, networks):
        for tool in TOOLS:
            rows[net, tool, bits] = tuned(study, net, tool, bits, distil=tool == "qjax")
        own, peer = (rows[net, "float", 32][0] - rows[net, tool, bits][0] for tool in TOOLS)
        goal = f", goal half {'met' if own <= peer / 2 else 'MISSED'}" if bits == 4 else ""
        print(f"    qjax loses {own:.2f} points and Qwix {peer:.2f}{goal}")
    return rows


def mixed(study: Study) -> None:
    for target, weights in (
        ("integer", {"format": "int3", "learned": True}),
        ("xla", {"format": "int4"}),
    ):
        recipe = qjax.Recipe(target=target, rules=[{"weights": weights}])
        for title, mix in ((weights["format"], False), ("mixed", True)):
            study.row("plain", f"{target} {title}", functools.partial(study.untrained, recipe, mix))


def plot(rows: dict[Any, np.ndarray], file: pathlib.Path) -> None:
    import matplotlib.pyplot as plt

    networks, every = ([*dict.fromkeys(key[i] for key in rows)] for i in (0, 2))
    figure, panels = plt.subplots(1, len(networks), figsize=(9, 3.6), layout="constrained")
    for net, panel in zip(networks, np.ravel(panels), strict=True):
        sizes = [rows[net, "qjax", bits][1] / 1000 for bits in every[1:]]
        panel.axhline(rows[net, "float", 32][0], color="gray", linestyle=":", label="float")
        for tool in TOOLS:
            panel.plot(sizes, [rows[net, tool, bits][0] for bits in every[1:]], "o-", label=tool)
        labels = [f"{size:.1f}\nW{b}A{b}" for size, b in zip(sizes, every[1:], strict=True)]
        panel.set_xticks(sizes, labels)
        panel.set(title=f"{net} CNN", xlabel="packed size, kB", ylabel="test accuracy, %")
        panel.grid(alpha=0.3)
        panel.legend(loc="lower right")
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=pathlib.Path, help="holds Fashion-MNIST's four .gz files")
    parser.add_argument("--quick", action="store_true", help="only the plain CNN at W4A4")
    parser.add_argument("--cache", type=pathlib.Path, help="a folder for models and results")
    parser.add_argument("--plot", type=pathlib.Path, help="where to draw accuracy against size")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (cache := given.cache or pathlib.Path(temporary)).mkdir(parents=True, exist_ok=True)
        study = Study(given.folder, cache, seeds=(0, 1, 2))
        rows = (
            widths(study, ["plain"], [4]) if given.quick else widths(study, [*NETWORKS], [4, 3, 2])
        )
        if given.plot:
            plot(rows, given.plot)
        if not given.quick:
            mixed(study)
            for net, tool in itertools.product(NETWORKS, TOOLS):  # What distillation itself gives.
                tuned(study, net, tool, 4, distil=tool != "qjax")


if __name__ == "__main__":
    main()

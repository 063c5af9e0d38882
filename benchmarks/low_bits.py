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
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import qjax
from benchmarks import low_bit_training as training
from examples.datasets import fashion_mnist

NETWORKS = {"plain": training.PlainCnn, "mobile": training.MobileCnn}
STEPS, RATE, FROZEN = 400, 1e-3, 0.3
TRAINING_IMAGES = 50_000  # The rest of the training set served to choose qjax's defaults.


class Run(NamedTuple):
    tool: str  # "float", "qjax" or "Qwix"
    bits: int = 4
    distilled: bool = False
    unfitted: bool = False
    untrained: bool = False
    unfrozen: bool = False  # Whether batch norms stay live to the end.

    @property
    def title(self) -> str:
        name = self.tool + f" W{self.bits}A{self.bits}" * (self.tool != "float")
        return ", ".join([name, *itertools.compress(self._fields[2:], self[2:])])


Rows = dict[tuple[str, Run], np.ndarray]  # By network and run.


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
        """The accuracy and the bytes that `run` gives for each seed. It prints them too."""
        results = []
        for seed in self.seeds:
            if not (file := self.cache / f"{network} {title} {seed}.json").exists():
                file.write_text(json.dumps(run(self.pretrained(network, seed), seed)))
            results.append(json.loads(file.read_text()))
        mean, size = np.mean(results, 0)
        each = " ".join(f"{accuracy:.2f}" for accuracy, _ in results)
        sized = f", {size:,.0f} bytes" if size else ""
        print(f"  {network:7}{title:36}{mean:.2f}% ({each}){sized}", flush=True)
        return np.array(results)

    def tuned(self, network: str, run: Run) -> np.ndarray:
        return self.row(network, run.title, functools.partial(self._tuned, run))

    def _tuned(self, run: Run, model: Any, seed: int) -> tuple[float, int]:
        data, format = self.train, {"format": f"int{run.bits}", "learned": True}
        if run.distilled:
            if not (file := self.cache / f"{type(model).__name__}{seed} logits.npy").exists():
                np.save(file, training.predict(model, data[0]))
            data = *data, np.load(file)
        if run.tool == "Qwix":
            model = training.with_qwix(model, run.bits, self.samples[0])
        if run.tool == "qjax":
            recipe = qjax.Recipe(rules=[{"weights": format, "activations": format}])
            model = self.calibrated(model, recipe, fit=not run.unfitted)
        if not run.untrained:
            training.train(model, data, STEPS, RATE, 100 + seed, 0 if run.unfrozen else FROZEN)
        if run.tool != "qjax":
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

    def calibrated(self, model: Any, recipe: qjax.Recipe, fit: bool = False) -> Any:
        wrapped = qjax.wrap(model, recipe, self.samples[0])
        qjax.calibrate(wrapped, self.samples, progress=False, fit_weights=fit)
        return wrapped


def compare(study: Study, network: str, own: Run, peer: Run) -> Rows:
    rows = {(network, run): study.tuned(network, run) for run in (Run("float"), own, peer)}
    exact, first, second = (row[:, 0] for row in rows.values())
    verdict = "met" if (exact - first).mean() <= (exact - second).mean() / 2 else "MISSED"
    print(
        f"    qjax loses {paired(exact, first)} points and Qwix {paired(exact, second)};",
        f"qjax leads by {paired(first, second)}" + f"; goal half {verdict}" * (own.bits == 4),
    )
    return rows


def paired(first: np.ndarray, second: np.ndarray) -> str:
    """The mean difference over the seeds, and its standard error."""
    gaps = first - second
    return f"{gaps.mean():.2f} +- {gaps.std(ddof=1) / len(gaps) ** 0.5:.2f}"


def widths(study: Study, networks: Sequence[str], every: Sequence[int]) -> Rows:
    rows: Rows = {}
    for bits, network in itertools.product(every, networks):
        rows |= compare(study, network, Run("qjax", bits, distilled=True), Run("Qwix", bits))
    return rows


def parts(study: Study) -> None:
    """What each part of the method gives at W4A4."""
    for network, both in itertools.product(NETWORKS, (True, False)):
        compare(study, network, Run("qjax", distilled=both), Run("Qwix", distilled=both))
    for network in NETWORKS:
        study.tuned(network, Run("qjax", untrained=True))
        study.tuned(network, Run("qjax", unfitted=True, untrained=True))
        study.tuned(network, Run("qjax", distilled=True, unfitted=True))
        study.tuned(network, Run("qjax", distilled=True, unfrozen=True))


def mixed(study: Study) -> None:
    for target, weights in (
        ("integer", {"format": "int3", "learned": True}),
        ("xla", {"format": "int4"}),
    ):
        recipe = qjax.Recipe(target=target, rules=[{"weights": weights}])
        for title, mix in ((weights["format"], False), ("mixed", True)):
            study.row("plain", f"{target} {title}", functools.partial(study.untrained, recipe, mix))


def plot(rows: Rows, file: pathlib.Path) -> None:
    import matplotlib.pyplot as plt

    means = {(net, run.tool, run.bits): row.mean(0) for (net, run), row in rows.items()}
    networks, every = ([*dict.fromkeys(key[i] for key in means)] for i in (0, 2))
    figure, panels = plt.subplots(1, len(networks), figsize=(9, 3.6), layout="constrained")
    for net, panel in zip(networks, np.ravel(panels), strict=True):
        sizes = [means[net, "qjax", bits][1] / 1000 for bits in every]
        panel.axhline(means[net, "float", 4][0], color="gray", linestyle=":", label="float")
        for tool in ("qjax", "Qwix"):
            panel.plot(sizes, [means[net, tool, bits][0] for bits in every], "o-", label=tool)
        labels = [f"{size:.1f}\nW{b}A{b}" for size, b in zip(sizes, every, strict=True)]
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
            parts(study)
            mixed(study)


if __name__ == "__main__":
    main()

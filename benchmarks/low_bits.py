"""Accuracy on Fashion-MNIST at 4, 3 and 2 bits, beside Qwix, and with mixed precision.

python -m benchmarks.low_bits FOLDER [--quick] [--seeds N] [--cache FOLDER] [--plot FILE]
"""

import argparse
import functools
import itertools
import json
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import qjax
from benchmarks import low_bit_training as training
from examples.datasets import fashion_mnist

NETWORKS = {"plain": training.PlainCnn, "mobile": training.MobileCnn}
STEPS, FROZEN = 400, 0.3
RATES = (1e-3, 3e-3, 8e-3)
TRAINING_IMAGES = 50_000  # The rest of the training set is for validation.
SEEDS = 3
TEST, VALIDATION, BYTES = range(3)  # The columns of a result.


class Run(NamedTuple):
    tool: str  # "float", "qjax" or "Qwix"
    bits: int = 4
    rate: float = RATES[0]
    distilled: bool = False
    logits_only: bool = False
    narrow: bool = False
    nearest: bool = False  # Whether weights are rounded to nearest, and not with `method: gptq`.
    unfitted: bool = False
    untrained: bool = False
    unfrozen: bool = False  # Whether batch norms stay live to the end.

    @property
    def title(self) -> str:
        name = self.tool + f" W{self.bits}A{self.bits}" * (self.tool != "float")
        rate = [] if self.untrained else [f"rate {self.rate}"]
        return ", ".join([name, *rate, *itertools.compress(self._fields[3:], self[3:])])


Rows = dict[tuple[str, Run], np.ndarray]  # By network and run.


class Study:
    """Keeps each float model and each result in `cache`, so that a run can be taken up again."""

    def __init__(self, folder: pathlib.Path, cache: pathlib.Path) -> None:
        data = fashion_mnist(folder)
        self.train = data.train_images[:TRAINING_IMAGES], data.train_labels[:TRAINING_IMAGES]
        held_out = data.train_images[TRAINING_IMAGES:], data.train_labels[TRAINING_IMAGES:]
        self.judged_on = (data.test_images, data.test_labels), held_out
        self.samples = [x for x, _ in training.batches(self.train, 4, seed=9)]
        self.cache = cache
        self._compiled_for: Run | None = None

    def pretrained(self, network: str, seed: int) -> nnx.Module:
        model, file = NETWORKS[network](nnx.Rngs(seed)), self.cache / f"{network}{seed}.npz"
        if not file.exists():
            training.train(model, self.train, 1500, 5e-3, seed)
            np.savez(file, *jax.tree.leaves(nnx.state(model)))
        arrays = map(jnp.asarray, np.load(file).values())
        nnx.update(model, jax.tree.structure(nnx.state(model)).unflatten(arrays))
        model.eval()
        return model

    def row(self, network: str, title: str, run: Callable[..., Any], seeds: int) -> np.ndarray:
        """The result that `run` gives for each seed. It prints them too."""
        results = []
        for seed in range(seeds):
            if not (file := self.cache / f"{network} {title} {seed}.json").exists():
                file.write_text(json.dumps(run(self.pretrained(network, seed), seed)))
            results.append(json.loads(file.read_text()))
        test, validation, size = np.mean(results, 0)
        each = " ".join(f"{result[TEST]:.2f}" for result in results)
        sized = f", {size:,.0f} bytes" if size else ""
        figures = f"{test:.2f}% ({each}), validation {validation:.2f}%{sized}"
        print(f"  {network:7}{title:48}{figures}", flush=True)
        return np.array(results)

    def tuned(self, network: str, run: Run, seeds: int = SEEDS) -> np.ndarray:
        return self.row(network, run.title, functools.partial(self._tuned, run), seeds)

    def at_best_rate(self, network: str, run: Run, seeds: int) -> Run:
        runs = [run._replace(rate=rate) for rate in RATES]
        return max(runs, key=lambda run: self.tuned(network, run, seeds)[:, VALIDATION].mean())

    def _tuned(self, run: Run, exact: Any, seed: int) -> list[float]:
        if run._replace(rate=0) != self._compiled_for:
            # The programs of all runs together need more memory maps than Linux gives a process.
            jax.clear_caches()
            self._compiled_for = run._replace(rate=0)
        model, format = nnx.clone(exact), {"format": f"int{run.bits}", "learned": True}
        if run.tool == "Qwix":
            model = training.with_qwix(model, run.bits, self.samples[0])
        if run.tool == "qjax":
            weights = format | {
                "narrow": run.narrow,
                "method": "nearest" if run.nearest else "gptq",
            }
            rule = {"weights": weights, "activations": format}
            model = self.calibrated(model, qjax.Recipe(rules=[rule]), fit=not run.unfitted)
        if not run.untrained:
            frozen, teacher = 0 if run.unfrozen else FROZEN, exact if run.distilled else None
            training.train(
                model, self.train, STEPS, run.rate, 100 + seed, frozen, teacher, not run.logits_only
            )
        if run.tool != "qjax":
            return self.result(model, 0)
        converted = qjax.convert(model)
        return self.result(converted, qjax.report(converted).bytes_after)

    def untrained(self, recipe: qjax.Recipe, mix: bool, model: Any, seed: int) -> list[float]:
        wrapped = self.calibrated(model, recipe)
        size = qjax.report(wrapped, self.samples[0]).bytes_after
        if mix:
            wrapped = self.calibrated(
                model, qjax.mix_precision(model, recipe, self.samples, max_bytes=size)
            )
            size = qjax.report(wrapped, self.samples[0]).bytes_after
        return self.result(wrapped, size)

    def result(self, model: Any, size: int) -> list[float]:
        return [*(training.accuracy(model, data) for data in self.judged_on), size]

    def calibrated(self, model: Any, recipe: qjax.Recipe, fit: bool = False) -> Any:
        wrapped = qjax.wrap(model, recipe, self.samples[0])
        qjax.calibrate(wrapped, self.samples, progress=False, fit_weights=fit)
        return wrapped


class Contest(NamedTuple):
    exact: Run
    own: Run
    peer: Run


def contests_at(widths: list[int], study: Study, network: str, seeds: int) -> dict[int, Contest]:
    """Each run has the learning rate that is best for it on the validation images.

    For float and W4A4 all `seeds` judge that, since the rates differ by less than three can show.
    """

    def best(run: Run) -> Run:
        return study.at_best_rate(network, run, seeds if run.bits == 4 else SEEDS)

    exact = best(Run("float"))
    return {
        bits: Contest(exact, best(Run("qjax", bits, distilled=True)), best(Run("Qwix", bits)))
        for bits in widths
    }


def compare(study: Study, network: str, contest: Contest, seeds: int = SEEDS) -> Rows:
    print(f"{contest.own.title} against {contest.peer.title}, {seeds} seeds")
    rows = {(network, run): study.tuned(network, run, seeds) for run in contest}
    exact, first, second = (row[:, TEST] for row in rows.values())
    verdict = "met" if (exact - first).mean() <= (exact - second).mean() / 2 else "MISSED"
    print(
        f"    qjax loses {paired(exact, first)} points and Qwix {paired(exact, second)};",
        f"qjax leads by {paired(first, second)}"
        + f"; goal half {verdict}" * (contest.own.bits == 4),
    )
    return rows


def paired(first: np.ndarray, second: np.ndarray) -> str:
    """The mean difference over the seeds, and its standard error."""
    gaps = first - second
    return f"{gaps.mean():.2f} +- {gaps.std(ddof=1) / len(gaps) ** 0.5:.2f}"


def parts(study: Study, network: str, contest: Contest, at_2_bits: Run, seeds: int) -> None:
    """What each part of the method gives at W4A4, and two of them at W2A2."""
    exact, own, peer = contest
    compare(study, network, Contest(exact, own, peer._replace(distilled=True)))
    compare(study, network, Contest(exact, own._replace(distilled=False), peer))
    print("With one part changed")
    for changes in ({}, {"unfitted": True}, {"unfitted": True, "nearest": True}):
        study.tuned(network, Run("qjax", untrained=True, **changes))
    study.tuned(network, own._replace(nearest=True), seeds)
    for part in ("logits_only", "narrow", "unfitted", "unfrozen"):
        study.tuned(network, own._replace(**{part: True}))
    for part in ("nearest", "logits_only"):
        study.tuned(network, at_2_bits._replace(**{part: True}))


def mixed(study: Study) -> None:
    for target, weights in (
        ("integer", {"format": "int3", "learned": True}),
        ("xla", {"format": "int4"}),
    ):
        recipe = qjax.Recipe(target=target, rules=[{"weights": weights}])
        for title, mix in ((weights["format"], False), ("mixed", True)):
            run = functools.partial(study.untrained, recipe, mix)
            study.row("plain", f"{target} {title}", run, SEEDS)


def plot(rows: Rows, file: pathlib.Path) -> None:
    import matplotlib.pyplot as plt

    means = {(net, run.tool, run.bits): row.mean(0) for (net, run), row in rows.items()}
    networks, every = ([*dict.fromkeys(key[i] for key in means)] for i in (0, 2))
    figure, panels = plt.subplots(1, len(networks), figsize=(9, 3.6), layout="constrained")
    for net, panel in zip(networks, np.ravel(panels), strict=True):
        sizes = [means[net, "qjax", bits][BYTES] / 1000 for bits in every]
        panel.axhline(means[net, "float", 4][TEST], color="gray", linestyle=":", label="float")
        for tool in ("qjax", "Qwix"):
            panel.plot(sizes, [means[net, tool, bits][TEST] for bits in every], "o-", label=tool)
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
    parser.add_argument("--seeds", type=int, default=10, help="how many to repeat W4A4 with")
    parser.add_argument("--cache", type=pathlib.Path, help="a folder for models and results")
    parser.add_argument("--plot", type=pathlib.Path, help="where to draw accuracy against size")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (cache := given.cache or pathlib.Path(temporary)).mkdir(parents=True, exist_ok=True)
        study, rows, seeds = Study(given.folder, cache), {}, max(given.seeds, SEEDS)
        networks, widths = (["plain"], [4]) if given.quick else ([*NETWORKS], [4, 3, 2])
        for network in networks:
            contests = contests_at(widths, study, network, seeds)
            for contest in contests.values():
                rows |= compare(study, network, contest)
            if seeds > SEEDS:
                compare(study, network, contests[4], seeds)
            if not given.quick:
                parts(study, network, contests[4], contests[2].own, seeds)
        if given.plot:
            plot(rows, given.plot)
        if not given.quick:
            mixed(study)


if __name__ == "__main__":
    main()

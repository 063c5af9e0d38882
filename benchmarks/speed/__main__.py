"""Times every feature beside float and its peers, and prints the tables of docs/speed.md."""

import argparse
import pathlib
import tempfile

import jax

from benchmarks.speed import arrays, inference, measuring, runtimes, table, training, verbs
from benchmarks.speed.feature import ON_CPU, Feature

GROUPS = {"arrays": arrays, "inference": inference, "training": training, "runtimes": runtimes}
SIZES = ("small", "odd", "large", "tenfold")


def timed(feature: Feature, size: str, modes: list[str], everything: bool) -> str:
    calls = feature.build(*feature.inputs[size])
    jitted = measuring.jitted(calls) if "jit" in modes else {}
    is_eager = "eager" in modes and (everything or size in feature.eager)
    eager = measuring.eager(calls) if is_eager else {}
    time = table.cell(jitted, "seconds", table.seconds)
    if jitted and size in feature.goals and (ON_CPU or "H100" in jax.devices()[0].device_kind):
        goal, unit = feature.goals[size], jitted["float"].seconds if ON_CPU else 1
        if jitted["qjax"].seconds > goal * unit:
            time += f"; **misses {goal if ON_CPU else table.seconds(goal)}**"
    return table.row(
        feature.name,
        feature.label.format(*feature.inputs[size]),
        time,
        table.cell(eager, "seconds", table.seconds),
        table.cell(jitted, "bytes", table.size),
        table.cell(jitted, "first", table.seconds),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    groups = ", ".join([*GROUPS, "verbs"])
    parser.add_argument("words", nargs="*", help=f"of {groups}; or parts of features' names")
    parser.add_argument("--size", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--mode", nargs="+", choices=("jit", "eager"), default=["jit", "eager"])
    parser.add_argument("--all", action="store_true", help="every format, model and eager size")
    options = parser.parse_args()
    chosen = {
        group: [
            feature
            for feature in module.FEATURES
            if (feature.is_default or options.all)
            and any(word == group or word in feature.name for word in options.words or [""])
        ]
        for group, module in GROUPS.items()
    }
    with_verbs = "verbs" in options.words or not options.words
    if not with_verbs and not any(chosen.values()):
        parser.error(f"no feature is named like {' or '.join(options.words)}")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for group, features in chosen.items():
        if features:
            print(f"\n### {group.title()}\n{table.header(*table.COLUMNS)}")
        for feature in features:
            for size in feature.inputs:
                if size.split(",")[0] in options.size:
                    print(timed(feature, size, options.mode, options.all), flush=True)
    if with_verbs:
        with tempfile.TemporaryDirectory() as folder:
            print(f"\n### Verbs\n{verbs.timed(options.size, pathlib.Path(folder))}")


if __name__ == "__main__":
    main()

"""Times converted models beside float and Qwix, from one row to a prefill.

    python -m benchmarks.serving [--rows 1 16 256] [--only w4 w8] [--no-qwix]

The goals on a CPU, for one row: `w4` in 0.7 and `w8` in 0.5 of the float time. On an H100, for
`w4`: 15 us a layer at one row, and 16 us at 16.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import qwix
from flax import linen as nn

import qjax
from benchmarks.timing import median_seconds

ON_CPU = jax.default_backend() == "cpu"
DTYPE = jnp.float32 if ON_CPU else jnp.bfloat16
# So many layers that even their codes outgrow most caches, as a real model's do.
WIDTH, LAYERS = (2048, 16) if ON_CPU else (8192, 24)
CPU_GOAL_RATIOS = {("w4", 1): 0.7, ("w8", 1): 0.5}
GPU_GOAL_SECONDS = {("w4", 1): 15e-6, ("w4", 16): 16e-6}
# Our presets, and Qwix's rules for the same formats.
PRESETS = {
    "w4": {"weight_qtype": jnp.int4, "tile_size": 128, "weight_calibration_method": "minmax"},
    "w8": {"weight_qtype": jnp.int8},
    "nf4": {"weight_qtype": "nf4", "tile_size": 64},
    "mxfp4": {"weight_qtype": "mxfp4", "tile_size": 32},
    "int8-dynamic": {"weight_qtype": jnp.int8, "act_qtype": jnp.int8},
}


class Chain(nn.Module):
    width: int
    layers: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.layers):
            x = nn.Dense(self.width, use_bias=False, dtype=DTYPE, param_dtype=DTYPE)(x)
        return x


def with_qjax(model: Chain, variables: Any, preset: str, x: jax.Array) -> Callable[..., Any]:
    converted = qjax.linen.convert(qjax.linen.wrap(model, preset, x), variables)
    return functools.partial(jax.jit(lambda model, x: model(x)), converted)


def with_qwix(model: Chain, variables: Any, preset: str, x: jax.Array) -> Callable[..., Any]:
    quantized = qwix.quantize_model(
        model, qwix.PtqProvider([qwix.QuantizationRule(**PRESETS[preset])])
    )
    abstract = jax.eval_shape(quantized.init, jax.random.key(0), x)["params"]
    params = qwix.quantize_params(variables["params"], abstract)
    return functools.partial(jax.jit(quantized.apply), {"params": params})


def misses_goal(preset: str, rows: int, seconds: float, in_float: float) -> bool:
    if ON_CPU:
        return seconds > CPU_GOAL_RATIOS.get((preset, rows), float("inf")) * in_float
    return seconds > GPU_GOAL_SECONDS.get((preset, rows), float("inf"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16, 256])
    parser.add_argument("--only", nargs="+", choices=PRESETS, default=list(PRESETS))
    parser.add_argument("--width", type=int, default=WIDTH)
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--no-qwix", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {jnp.dtype(DTYPE)}")
    print(f"Microseconds for a {args.width}x{args.width} layer (and times float)")
    print(f"{'':14}{'rows':>5}{'float':>10}{'qjax':>20}{'Qwix':>20}")
    model, key = Chain(args.width, args.layers), jax.random.key(0)
    inputs = [jax.random.normal(key, (rows, args.width), DTYPE) for rows in args.rows]
    variables = model.init(key, inputs[0])
    in_float = functools.partial(jax.jit(model.apply), variables)
    for preset in args.only:
        runs = {"float": in_float, "qjax": with_qjax(model, variables, preset, inputs[0])}
        if not args.no_qwix:
            runs["Qwix"] = with_qwix(model, variables, preset, inputs[0])
        for x in inputs:
            # Whatever runs after Qwix pays for freeing its temporaries, so a dummy goes first.
            candidates = {"dummy": functools.partial(jnp.negative, x)}
            candidates |= {name: functools.partial(run, x) for name, run in runs.items()}
            totals = median_seconds(
                candidates, args.rounds if len(x) < 64 else 1 + args.rounds // 3
            )
            base, *others = (totals[name] / args.layers for name in runs)
            cells = "".join(f"{f'{s * 1e6:,.1f} ({s / base:.2f}x)':>20}" for s in others)
            missed = args.width == WIDTH and misses_goal(preset, len(x), others[0], base)
            note = "  misses the goal" * missed
            print(f"{preset:14}{len(x):5}{base * 1e6:10,.1f}{cells}{note}", flush=True)


if __name__ == "__main__":
    main()

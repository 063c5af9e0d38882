"""Times `qjax.fake_quant` beside Qwix and beside `x * 2`, which reads and writes as much.

    python -m benchmarks.fake_quant [--size large uneven small] [--only int8 nf4] [--mode jit]

The goals, for the large size: 1.5 times `x * 2` on a CPU; 0.25 ms by row or block on an H100.
"""

import argparse
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import qwix

import qjax
from benchmarks.timing import median_seconds

Quantizer = Callable[[jax.Array], jax.Array]

ON_CPU = jax.default_backend() == "cpu"
DTYPE = jnp.float32 if ON_CPU else jnp.bfloat16
LARGE = (4096, 4096) if ON_CPU else (16384, 8192)
SHAPES = {"large": LARGE, "uneven": (LARGE[0] + 4, LARGE[1] + 4), "small": (128, 128)}
MODES = ["jit", "gradient", "eager"]  # "gradient" is jitted, and includes the forward pass.
CPU_GOAL_RATIO, GPU_GOAL_SECONDS = 1.5, 0.25e-3

# Our arguments to Spec, and Qwix's to its quantize.
GROUPINGS = {
    "tensor": ({}, {}),
    "row": ({"axis": 0}, {"channelwise_axes": (0,)}),
    "column": ({"axis": 1}, {"channelwise_axes": (1,)}),
    "block 32": ({"axis": 1, "block_size": 32}, {"channelwise_axes": (0,), "tiled_axes": {1: 32}}),
    "column block 128": (
        {"axis": 0, "block_size": 128},
        {"channelwise_axes": (1,), "tiled_axes": {0: 128}},
    ),
}
FORMATS = {
    "int8": ({"format": "int8"}, {"qtype": jnp.int8}),
    "int8 asymmetric": (
        {"format": "int8", "symmetric": False},
        {"qtype": jnp.int8, "calibration_method": "minmax"},
    ),
    "int4": ({"format": "int4"}, {"qtype": jnp.int4}),
    "e4m3": ({"format": "e4m3"}, {"qtype": jnp.float8_e4m3fn}),
    "e5m2": ({"format": "e5m2"}, {"qtype": jnp.float8_e5m2}),
    "e2m1": ({"format": "e2m1"}, {"qtype": jnp.float4_e2m1fn}),
    "nf4": ({"format": "nf4"}, {"qtype": "nf4"}),
}


def cases() -> dict[str, tuple[qjax.Spec, dict]]:
    found = {
        f"{name}, {grouping}": (qjax.Spec(**ours, **our_axes), theirs | their_axes)
        for name, (ours, theirs) in FORMATS.items()
        for grouping, (our_axes, their_axes) in GROUPINGS.items()
    }
    for name in ("mxfp8", "mxfp4", "nvfp4"):
        spec = qjax.Spec(name)
        tiles = {"channelwise_axes": (0,), "tiled_axes": {1: spec.block_size}}
        found[f"{name}, block {spec.block_size}"] = (spec, {"qtype": name} | tiles)
    return found


def qwix_fake_quant(options: dict) -> Quantizer:
    """Qwix's round trip. Its public functions have no gradient, so this passes it through."""

    @jax.custom_jvp
    def round_trip(x: jax.Array) -> jax.Array:
        return qwix.dequantize(qwix.quantize(x, **options)).astype(x.dtype)

    round_trip.defjvp(lambda primals, tangents: (round_trip(*primals), tangents[0]))
    return round_trip


def with_gradient(fn: Quantizer, x: jax.Array, cotangent: jax.Array) -> tuple:
    out, pull_back = jax.vjp(fn, x)
    return out, pull_back(cotangent)


def time_case(
    quantizers: dict[str, Quantizer], x: jax.Array, wanted: list[str], rounds: int
) -> dict[str, dict]:
    """Seconds by mode and by quantizer."""
    cotangent = x + 1
    modes: dict[str, Callable] = {
        "jit": lambda fn: functools.partial(jax.jit(fn), x),
        "gradient": lambda fn: functools.partial(
            jax.jit(functools.partial(with_gradient, fn)), x, cotangent
        ),
        "eager": lambda fn: functools.partial(fn, x),
    }
    times = {}
    for mode in wanted:
        # Whatever runs after Qwix pays for freeing its temporaries, so a dummy goes first.
        candidates = {"dummy": lambda: x * 2} | {
            key: modes[mode](fn) for key, fn in quantizers.items()
        }
        times[mode] = median_seconds(candidates, rounds)
        del times[mode]["dummy"]
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--only", nargs="+", default=[""], help="cases that hold one of these")
    parser.add_argument("--mode", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--no-qwix", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for size in args.size:
        x = jax.random.normal(jax.random.key(0), SHAPES[size], DTYPE)
        print(f"\n{x.shape} {x.dtype}: milliseconds (and times x * 2), as qjax | Qwix")
        print(f"{'':34}" + "".join(f"{mode:40}" for mode in args.mode))
        for name, (spec, options) in cases().items():
            if not any(word in name for word in args.only):
                continue
            quantizers = {
                "floor": lambda x: x * 2,
                "qjax": functools.partial(qjax.fake_quant, spec=spec),
            }
            if not args.no_qwix and size != "uneven":  # Qwix has no short blocks.
                quantizers["qwix"] = qwix_fake_quant(options)
            times = time_case(quantizers, x, args.mode, args.rounds)
            cells = "".join(f"{describe(seconds):40}" for seconds in times.values())
            missed = size == "large" and misses_goal(name, times)
            print(f"{name:34}{cells}{'misses the goal' if missed else ''}", flush=True)


def describe(seconds: dict[str, float]) -> str:
    timed = (time for name, time in seconds.items() if name != "floor")
    return " | ".join(f"{time * 1e3:.3g} ({time / seconds['floor']:.2f}x)" for time in timed)


def misses_goal(name: str, times: dict[str, dict]) -> bool:
    if ON_CPU:
        jitted = (seconds for mode, seconds in times.items() if mode != "eager")
        return any(seconds["qjax"] > CPU_GOAL_RATIO * seconds["floor"] for seconds in jitted)
    has_goal = (", row" in name or ", block" in name) and "jit" in times
    return has_goal and times["jit"]["qjax"] > GPU_GOAL_SECONDS


if __name__ == "__main__":
    main()

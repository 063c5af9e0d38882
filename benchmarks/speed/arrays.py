"""The functions on arrays. Float is `x * 2`, which reads and writes as much, unless stated."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix

import qjax
from benchmarks.speed.feature import DTYPE, ON_CPU, Call, Feature, normal, sizes

INPUTS = sizes((128, 128), (1001, 1003), (4096, 4096) if ON_CPU else (16384, 8192))
# Our arguments to Spec, and Qwix's to its quantize.
GROUPINGS = {
    "tensor": ({}, {}),
    "row": ({"axis": 0}, {"channelwise_axes": (0,)}),
    "column": ({"axis": 1}, {"channelwise_axes": (1,)}),
    "block": ({"axis": 1, "block_size": 32}, {"channelwise_axes": (0,), "tiled_axes": {1: 32}}),
    "column block": (
        {"axis": 0, "block_size": 128},
        {"channelwise_axes": (1,), "tiled_axes": {0: 128}},
    ),
}
FORMATS = {
    "int8": ({"format": "int8"}, {"qtype": jnp.int8}),
    "asymmetric int8": (
        {"format": "int8", "symmetric": False},
        {"qtype": jnp.int8, "calibration_method": "minmax"},
    ),
    "int4": ({"format": "int4"}, {"qtype": jnp.int4}),
    "e4m3": ({"format": "e4m3"}, {"qtype": jnp.float8_e4m3fn}),
    "e5m2": ({"format": "e5m2"}, {"qtype": jnp.float8_e5m2}),
    "e2m1": ({"format": "e2m1"}, {"qtype": jnp.float4_e2m1fn}),
    "nf4": ({"format": "nf4"}, {"qtype": "nf4"}),
}
CASES = {
    f"{name} by {grouping}": (qjax.Spec(**ours, **our_axes), theirs | their_axes)
    for name, (ours, theirs) in FORMATS.items()
    for grouping, (our_axes, their_axes) in GROUPINGS.items()
} | {
    f"{spec.format} by block": (
        spec,
        {"qtype": spec.format, "channelwise_axes": (0,), "tiled_axes": {1: spec.block_size}},
    )
    for spec in map(qjax.Spec, ("mxfp8", "mxfp4", "nvfp4"))
}
USUAL = ("int8 by row", "int4 by block", "e4m3 by tensor", "nf4 by block", "mxfp4 by block")
BY_ROW, QWIX_BY_ROW = CASES["int8 by row"]


def doubled(x: jax.Array) -> jax.Array:
    return x * 2


def calls(functions: dict[str, Callable[..., Any]], *arguments: Any) -> dict[str, Call]:
    return {name: Call(f, arguments) for name, f in ({"float": doubled} | functions).items()}


def fake_quantizers(case: str, shape: tuple[int, ...]) -> dict[str, Callable[..., Any]]:
    spec, options = CASES[case]

    @jax.custom_jvp  # Qwix's public functions have no gradient.
    def round_trip(x: jax.Array) -> jax.Array:
        return qwix.dequantize(qwix.quantize(x, **options)).astype(x.dtype)

    round_trip.defjvp(lambda primals, tangents: (round_trip(*primals), tangents[0]))
    # Qwix has no short blocks.
    is_whole = all(shape[axis] % size == 0 for axis, size in options.get("tiled_axes", {}).items())
    peer = {"Qwix": round_trip} if is_whole else {}
    return {"qjax": functools.partial(qjax.fake_quant, spec=spec)} | peer


def fake_quant(case: str, *shape: int) -> dict[str, Call]:
    return calls(fake_quantizers(case, shape), normal(*shape, dtype=DTYPE))


def with_gradients(functions: dict[str, Callable[..., Any]], *arguments: Any) -> dict[str, Call]:
    def both_passes(function: Callable[..., Any], cotangent: jax.Array, *arguments: Any) -> tuple:
        y, pull_back = jax.vjp(function, *arguments)
        return y, pull_back(cotangent)

    passes = {name: functools.partial(both_passes, f) for name, f in functions.items()}
    return calls(passes, arguments[0] + 1, *arguments)


def fake_quant_gradient(case: str, *shape: int) -> dict[str, Call]:
    functions = {"float": doubled} | fake_quantizers(case, shape)
    return with_gradients(functions, normal(*shape, dtype=DTYPE))


def learned(*shape: int) -> dict[str, Call]:
    """Float is a product with the step, whose gradient needs a sum as well."""
    spec = qjax.Spec("int4")
    functions = {"float": jnp.multiply, "qjax": lambda x, s: qjax.learned_fake_quant(x, spec, s)}
    return with_gradients(functions, normal(*shape, dtype=DTYPE), jnp.asarray(0.3, DTYPE))


def quantize(*shape: int) -> dict[str, Call]:
    functions = {
        "qjax": functools.partial(qjax.quantize, spec=BY_ROW),
        "Qwix": functools.partial(qwix.quantize, **QWIX_BY_ROW),
    }
    return calls(functions, normal(*shape, dtype=DTYPE))


def dequantize(*shape: int) -> dict[str, Call]:
    x = normal(*shape, dtype=DTYPE)
    return calls({}, x) | {
        "qjax": Call(qjax.dequantize, (qjax.quantize(x, BY_ROW),)),
        "Qwix": Call(qwix.dequantize, (qwix.quantize(x, **QWIX_BY_ROW),)),
    }


def pack(*shape: int) -> dict[str, Call]:
    x = normal(*shape, dtype=DTYPE)
    return calls({}, x) | {"qjax": Call(qjax.pack, (qjax.quantize(x, qjax.Spec("int4", axis=0)),))}


def cast(*shape: int) -> dict[str, Call]:
    functions = {
        "qjax": functools.partial(qjax.fp8.cast, format="e4m3"),
        "JAX": lambda x: jnp.clip(x, -448, 448).astype(jnp.float8_e4m3fn),
    }
    return calls(functions, normal(*shape, dtype=DTYPE))


def lookup(*shape: int) -> dict[str, Call]:
    """Float is GELU itself."""
    x, table = normal(*shape, dtype=DTYPE), qjax.lut.build(jax.nn.gelu, 0.04, 0, 0.02, -100)
    codes = qjax.quantize(x, qjax.Spec("int8")).codes
    return calls({"float": jax.nn.gelu}, x) | {"qjax": Call(lambda t, c: t(c), (table, codes))}


def requantize(*shape: int) -> dict[str, Call]:
    function = functools.partial(qjax.fixed_point.requantize, multiplier=1_518_500_250, shift=38)
    return calls({"qjax": function}, jnp.asarray((np.asarray(normal(*shape)) * 1e4).astype("i4")))


def quantize_v2(*shape: int) -> dict[str, Call]:
    return calls({"qjax": lambda x: qjax.interop.quantize_v2(x, -4, 4, "qint8")}, normal(*shape))


def feature(name: str, build: Callable[..., dict[str, Call]], **options: Any) -> Feature:
    return Feature(name, build, "{}x{}", INPUTS, **options)


def goals(case: str) -> dict[str, float]:
    if ON_CPU:
        return {"large": 1.5}
    return {"large": 0.25e-3} if case.endswith(("by row", "by block")) else {}


FEATURES = [
    *(
        feature(
            f"`fake_quant`, {case}",
            functools.partial(fake_quant, case),
            goals=goals(case),
            is_default=case in USUAL,
        )
        for case in CASES
    ),
    *(
        feature(
            f"`fake_quant` and gradient, {case}",
            functools.partial(fake_quant_gradient, case),
            is_default=case == USUAL[0],
        )
        for case in CASES
    ),
    feature("`learned_fake_quant` and gradient", learned),
    feature("`quantize`, int8 by row", quantize),
    feature("`dequantize`", dequantize),
    feature("`pack`, int4", pack),
    feature("`fp8.cast`", cast),
    feature("An int8 table, beside GELU", lookup),
    feature("`requantize`", requantize),
    feature("`quantize_v2`", quantize_v2),
]

"""The tables of LiteRT's reference kernels, computed on the host in the kernels' own steps."""

import ctypes
import functools
import math
import os
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from qjax.fixed_point import multiplier_and_shift
from qjax.numerics.host import high_product, round_away, shift_away

f32 = np.float32


def _libm(name: str, x: np.ndarray) -> np.ndarray:
    """The C library's float function, as LiteRT calls it. Its last bit shows in int16 tables."""
    fn = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)[name]
    fn.argtypes, fn.restype = [ctypes.c_float], ctypes.c_float
    return np.array([fn(value) for value in x.tolist()], f32)


_exp, _tanh, _erfc = (functools.partial(_libm, name) for name in ("expf", "tanhf", "erfcf"))

_FLOAT32_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "exp": _exp,
    "tanh": _tanh,
    "logistic": lambda x: 1 / (1 + _exp(-x)),
    "gelu": lambda x: 0.5 * x * _erfc(x * f32(-math.sqrt(0.5))),
    "gelu_tanh": lambda x: (
        0.5 * x * (1 + _tanh(f32(math.sqrt(2 / math.pi)) * (x + 0.044715 * x * x * x)))
    ),
    "rsqrt": lambda x: 1 / np.sqrt(np.maximum(x, 0)),
}


def has_table(name: str, dtype: str) -> bool:
    """In int16, LiteRT's LOGISTIC and TANH are not such tables, and it has no HARD_SWISH."""
    if dtype == "int16":
        return name in ("exp", "gelu", "gelu_tanh", "rsqrt")
    return name in _FLOAT32_FUNCTIONS or name == "hard_swish"


def entries(name: str, dtype: str, *grids: ArrayLike) -> np.ndarray:
    """The entries for `grids`: input scale and zero point, then output scale and zero point."""
    return _entries(name, dtype, *(np.asarray(part).item() for part in grids))


@functools.lru_cache(maxsize=256)
def _entries(
    name: str, dtype: str, in_scale: float, in_zero: int, out_scale: float, out_zero: int
) -> np.ndarray:
    limits = np.iinfo(dtype)
    scales = f32(in_scale), f32(out_scale)
    if not all(0 < scale < np.inf for scale in scales):
        raise ValueError(f"Scales must be positive and finite; got {in_scale} and {out_scale}.")
    if name == "rsqrt" and in_zero >= limits.max:
        raise ValueError(f"rsqrt needs positive inputs, and in_zero_point={in_zero} leaves none.")
    x = np.arange(limits.min, limits.max + 1) - int(in_zero)
    with np.errstate(all="ignore"):
        if dtype == "int16":
            steps = _interpolated(_FLOAT32_FUNCTIONS[name], *scales, int(in_zero), int(out_zero))
        elif name == "rsqrt":
            steps = _rsqrt(x, *scales)
        elif name == "hard_swish":
            steps = _hard_swish(x, *scales)
        else:
            steps = round_away(
                _FLOAT32_FUNCTIONS[name](scales[0] * x.astype(f32)) * (1 / scales[1])
            )
    return np.clip(steps + int(out_zero), limits.min, limits.max).astype(dtype)


def _interpolated(
    fn: Callable[[np.ndarray], np.ndarray],
    in_scale: f32,
    out_scale: f32,
    in_zero: int,
    out_zero: int,
) -> np.ndarray:
    """513 samples from the lowest to the highest input, each moved by half its midpoint's error."""
    first, last = in_scale * f32(-32768 - in_zero), in_scale * f32(32767 - in_zero)
    step = (last - first) / 512
    gain = 65536 / (out_scale * f32(32767 - out_zero) - out_scale * f32(-32768 - out_zero))
    inputs = first + np.arange(513, dtype=f32) * step
    samples, middles = fn(inputs) * gain, fn(inputs[:-1] + step / 2) * gain
    bases = round_away(samples[:-1])
    errors = round_away((samples[1:] + bases) / 2) - round_away(middles)
    bias = np.where(np.isfinite(errors), round_away(errors / 2), 0)
    return np.append(bases - bias, round_away(fn(np.array([last])) * gain))


def _rsqrt(x: np.ndarray, in_scale: f32, out_scale: f32) -> np.ndarray:
    factor = 1 / (math.sqrt(in_scale) * float(out_scale))
    if not 2**-11 <= factor < 2**20:
        raise ValueError(
            f"rsqrt cannot serve in_scale={in_scale:g} with out_scale={out_scale:g}: all outputs "
            f"would be one code. An out_scale of {1 / (255 * math.sqrt(in_scale)):g} fits."
        )
    multiplier, shift = map(int, multiplier_and_shift(factor))
    # The kernel's Newton iteration ends one below the rounded root at three inputs.
    roots = np.rint(2**20 / np.sqrt(np.maximum(x, 1))).astype(np.int64) - np.isin(x, (2, 8, 131))
    steps = shift_away(high_product(roots, multiplier), shift + 20 - 31)
    return np.where(x > 0, steps, np.inf)


def _hard_swish(x: np.ndarray, in_scale: f32, out_scale: f32) -> np.ndarray:
    """x * clip((x + 3) / 6, 0, 1), with both factors in 16-bit fixed point."""
    fine, fine_scale = x * 128, in_scale / 128
    if not 2**-31 <= fine_scale / out_scale < 1:
        raise ValueError(
            f"hard_swish needs in_scale / out_scale between 2**-24 and 128; got "
            f"{in_scale / out_scale:g}. Pass jax.nn.hard_swish for a plain table."
        )
    to_output, output_exponent = _int16_factor(fine_scale / out_scale)
    to_gate, gate_exponent = _int16_factor(fine_scale / f32(3 / 32768))
    if gate_exponent > 0:
        gate = _saturate(2 * _multiply(_saturate(fine << min(gate_exponent - 1, 16)), to_gate))
    else:
        gate = shift_away(_multiply(fine, to_gate), -gate_exponent)
    product = ((gate + 32768) >> 1) * _multiply(fine, to_output)
    return shift_away(np.sign(product) * (np.abs(product) >> 15), -output_exponent)


def _int16_factor(factor: f32) -> tuple[int, int]:
    multiplier, shift = map(int, multiplier_and_shift(factor))
    return min((multiplier + 2**15) >> 16, 32767), 31 - shift


def _multiply(x: np.ndarray, factor: int) -> np.ndarray:
    return (x * factor + 2**14) >> 15


def _saturate(x: np.ndarray) -> np.ndarray:
    return np.clip(x, -32768, 32767)

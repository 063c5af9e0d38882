"""Draws the plots of arithmetic.md beside this file: python docs/plots/draw.py"""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

import qjax
from qjax import Spec, fake_quant


def staircase(left: Axes, right: Axes) -> None:
    spec, x = Spec("int3", narrow=False), jnp.linspace(-3, 2.5, 2001)
    by_x = jax.vmap(jax.grad(lambda x: fake_quant(x, spec, scale=0.5)))(x)
    by_scale = jax.jacfwd(lambda scale: fake_quant(x, spec, scale=scale))(0.5)
    left.plot(x, x, ":", color="gray", label="x")
    left.plot(x, fake_quant(x, spec, scale=0.5), label="fake_quant(x)")
    left.set(title="int3, codes -4..3, scale 0.5", xlabel="x")
    right.plot(x, by_x, label="with respect to x")
    right.plot(x, by_scale, label="with respect to the scale")
    right.set(title="Its straight-through derivatives", xlabel="x")


def formats(left: Axes, right: Axes) -> None:
    x = np.random.default_rng(0).standard_normal(2**16, np.float32)
    limits = np.geomspace(0.5, 12, 60, dtype=np.float32)
    for name in ("int4", "nf4", "int8", "e4m3"):
        spec = Spec(name)
        errors = [np.mean((fake_quant(x, spec, scale=c / spec.qmax) - x) ** 2) for c in limits]
        left.plot(limits, -10 * np.log10(errors), label=name)
    left.set(title="Clipping against rounding, normal data", ylabel="signal to noise, dB")
    left.set(xlabel="end of the range, in standard deviations")
    for row, name in enumerate(("int4", "nf4", "e2m1")):
        levels = np.unique(fake_quant(jnp.linspace(-1, 1, 999), Spec(name)))
        right.plot(levels, np.full_like(levels, row), "o", color=f"C{(0, 1, 4)[row]}")
    right.set_xticks([-1, -0.5, 0, 0.5, 1])
    right.set_yticks(range(3), ["int4", "nf4", "e2m1"])
    right.set(title="Three ways to spend 4 bits", xlabel="value / largest value", ylim=(-0.5, 2.5))


def integer_steps(left: Axes, right: Axes) -> None:
    acc, factor = np.arange(-10, 11), qjax.fixed_point.multiplier_and_shift(0.2)
    left.plot(acc, acc * 0.2, ":", color="gray", label="acc * 0.2")
    for rounding, marker in (("single", "o"), ("double", "x")):
        codes = qjax.fixed_point.requantize(acc, *factor, rounding)
        left.plot(acc, codes, marker, label=rounding, fillstyle="none", markersize=8)
    left.set(title="Rounding once or twice", xlabel="accumulator", xticks=range(-10, 11, 5))
    x = jnp.linspace(-3.9, 3.9, 3001)
    for dtype, scale in (("int8", 2**-5), ("int16", 2**-13)):
        table = qjax.lut.activation(x, jax.nn.silu, scale, 0, scale, 0, dtype)
        right.semilogy(x, np.abs(table - jax.nn.silu(x)), ".", markersize=2, label=dtype)
    right.set(title="Error of a SiLU table", xlabel="x", ylim=(1e-6, 1))


def main() -> None:
    for draw in (staircase, formats, integer_steps):
        figure, panels = plt.subplots(1, 2, figsize=(9, 3.3), layout="constrained")
        draw(*panels)
        for panel in panels:
            panel.grid(alpha=0.3)
            if panel.get_legend_handles_labels()[0]:
                panel.legend(markerscale=4 if panel.get_yscale() == "log" else 1)
        figure.savefig(Path(__file__).with_name(f"{draw.__name__}.png"), dpi=100)


if __name__ == "__main__":
    main()

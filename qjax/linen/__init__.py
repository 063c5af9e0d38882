"""Flax Linen adapters. They own state, and no arithmetic."""

from qjax.linen.layers import FakeQuant, LutActivation
from qjax.linen.mixing import mix_precision
from qjax.linen.report import report
from qjax.linen.verbs import calibrate, convert, wrap

__all__ = ["FakeQuant", "LutActivation", "calibrate", "convert", "mix_precision", "report", "wrap"]

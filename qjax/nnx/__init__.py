"""Flax NNX adapters. They own state, and no arithmetic."""

from qjax.nnx.converted import PackedParam
from qjax.nnx.layers import FakeQuant, LutActivation
from qjax.nnx.quantizer import LearnedStep

__all__ = ["FakeQuant", "LearnedStep", "LutActivation", "PackedParam"]

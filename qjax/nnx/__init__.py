"""Flax NNX adapters. They own state, and no arithmetic."""

from qjax.nnx.layers import FakeQuant, LutActivation

__all__ = ["FakeQuant", "LutActivation"]

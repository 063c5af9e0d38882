"""Flax Linen adapters."""

from qjax.linen.layers import FakeQuant, LutActivation

__all__ = ["FakeQuant", "LutActivation"]

"""Lookup tables: any elementwise function, from codes to codes."""

from qjax.lut.table import Table, build, sample
from qjax.lut.training import activation

__all__ = ["Table", "activation", "build", "sample"]

"""Fitting the layers of an integer model that have few bits to calibration data."""

from qjax.tuning.integer.editing import Editor
from qjax.tuning.integer.equalizing import equalize
from qjax.tuning.integer.moments import feedback_from, input_moments
from qjax.tuning.integer.sweep import Batch, round_layers

__all__ = ["Batch", "Editor", "equalize", "feedback_from", "input_moments", "round_layers"]

"""Telling equal constants, such as the tables of a model's norms, so that a file holds one."""

import hashlib
from collections.abc import Hashable

import numpy as np


def fingerprint(values: np.ndarray) -> Hashable:
    """Of an array in row-major order."""
    return values.dtype, values.shape, hashlib.sha256(values.data).digest()

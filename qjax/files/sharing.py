"""Telling equal constants, such as the tables of a model's norms, so that a file holds one."""

import hashlib
from collections.abc import Hashable

import numpy as np


def fingerprint(values: np.ndarray | np.generic) -> Hashable:
    return values.dtype, values.shape, hashlib.sha256(np.ascontiguousarray(values).data).digest()

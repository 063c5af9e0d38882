"""What qjax needs to know of a program that runs its files."""

import dataclasses
import pathlib
from collections.abc import Callable

import numpy as np

# Takes int8 codes for each input, in the shapes that the file was exported with.
Run = Callable[..., list[np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Runtime:
    name: str
    suffix: str
    is_installed: Callable[[], bool]
    open: Callable[[pathlib.Path], Run]
    how_to_install: str

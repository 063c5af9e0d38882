"""Image data as float32 NHWC arrays in 0..1, with integer labels."""

import gzip
import pathlib
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


class Dataset(NamedTuple):
    train_images: np.ndarray
    test_images: np.ndarray
    train_labels: np.ndarray
    test_labels: np.ndarray


def digits() -> Dataset:
    """The 8x8 handwritten digits of the UCI repository, which scikit-learn ships."""
    data = load_digits()
    images = data.images[..., None].astype(np.float32) / 16
    return Dataset(*train_test_split(images, data.target, test_size=500, random_state=0))


def fashion_mnist(folder: pathlib.Path) -> Dataset:
    """Zalando Research's Fashion-MNIST, from a folder with its four .gz files."""

    def read(name: str, header_bytes: int) -> np.ndarray:
        data = gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header_bytes)

    splits = ("train", "t10k")
    images = (read(f"{split}-images-idx3", 16).reshape(-1, 28, 28, 1) for split in splits)
    labels = (read(f"{split}-labels-idx1", 8).astype(np.int32) for split in splits)
    return Dataset(*(x.astype(np.float32) / 255 for x in images), *labels)

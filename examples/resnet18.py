"""Quantizes the published ResNet-18 on real photographs, and checks the files against JAX.

python -m examples.resnet18 [--weights FILE] [--out FOLDER]
"""

import argparse
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import skimage
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_images

import qjax
from examples.shipping import run_everywhere

REPOSITORY = "timm/resnet18.a1_in1k"
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
_TORCH_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


def conv(inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> nnx.Conv:
    return nnx.Conv(
        inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
    )


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        stride = outputs // inputs
        self.conv1 = conv(inputs, outputs, 3, stride, rngs)
        self.bn1 = nnx.BatchNorm(outputs, rngs=rngs)
        self.conv2 = conv(outputs, outputs, 3, 1, rngs)
        self.bn2 = nnx.BatchNorm(outputs, rngs=rngs)
        shortcut = []
        if stride > 1:
            shortcut = [conv(inputs, outputs, 1, stride, rngs), nnx.BatchNorm(outputs, rngs=rngs)]
        self.downsample = nnx.List(shortcut)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + y)


class ResNet18(nnx.Module):
    """With the attribute names of the published checkpoint."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        def stage(inputs: int, outputs: int) -> nnx.List:
            return nnx.List([Block(inputs, outputs, rngs), Block(outputs, outputs, rngs)])

        self.conv1 = conv(3, 64, 7, 2, rngs)
        self.bn1 = nnx.BatchNorm(64, rngs=rngs)
        self.layer1, self.layer2 = stage(64, 64), stage(64, 128)
        self.layer3, self.layer4 = stage(128, 256), stage(256, 512)
        self.fc = nnx.Linear(512, 1000, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.max_pool(nnx.relu(self.bn1(self.conv1(x))), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return self.fc(x.mean((1, 2)))


def pretrained(file: pathlib.Path | None = None) -> ResNet18:
    tensors = load_file(file or hf_hub_download(REPOSITORY, "model.safetensors"))
    model = nnx.eval_shape(lambda: ResNet18(nnx.Rngs(0)))
    for (*module, leaf), variable in nnx.to_flat_state(nnx.state(model)):
        array = tensors[".".join(map(str, [*module, _TORCH_NAMES.get(leaf, leaf)]))]
        variable.set_value(jnp.asarray(array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T))
    model.eval()
    return model


def photographs(crops: int, seed: int) -> np.ndarray:
    """Random square crops of the photographs in scikit-image and scikit-learn, normalized."""
    rng = np.random.default_rng(seed)
    names = ("astronaut", "chelsea", "coffee", "rocket")
    photos = [getattr(skimage.data, name)() for name in names] + load_sample_images().images

    def crop(photo: np.ndarray) -> np.ndarray:
        side = int(min(photo.shape[:2]) * rng.uniform(0.6, 1))
        top, left = (rng.integers(size - side + 1) for size in photo.shape[:2])
        return skimage.transform.resize(photo[top : top + side, left : left + side], (224, 224))

    images = np.float32([crop(photos[i % len(photos)]) for i in range(crops)])
    return (images - MEAN) / STD


def run(model: ResNet18, calibration: np.ndarray, images: np.ndarray, out: pathlib.Path) -> int:
    """Prints the results, and returns how many logits differ between the int8 forms."""
    qmodel = qjax.wrap(model, "int8", images[:1])
    qjax.calibrate(qmodel, np.split(calibration, len(calibration) // 6))
    imodel = qjax.convert(qmodel)

    expected, logits = np.asarray(nnx.jit(lambda m, x: m(x))(model, images)), qmodel(images)
    agree = np.sum(logits.argmax(-1) == expected.argmax(-1))
    print(f"int8 picks the float model's class for {agree} of {len(images)} images;", end=" ")
    print(f"their logits correlate at {np.corrcoef(logits.ravel(), expected.ravel())[0, 1]:.4f}.")
    results = {"converted, JAX": imodel(images)}
    for name, (file, y) in run_everywhere(imodel, images, out / "resnet18").items():
        results[f"{name}, {file.stat().st_size / 1e6:.1f} MB"] = y
    differing = {name: int(np.sum(result != logits)) for name, result in results.items()}
    for name, count in differing.items():
        print(f"{name:32} {count} of {logits.size:,} logits differ from the wrapped model's.")
    return sum(differing.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weights", type=pathlib.Path, help=f"by default from {REPOSITORY}")
    parser.add_argument("--out", type=pathlib.Path, default="out", metavar="FOLDER")
    options = parser.parse_args()
    model = pretrained(options.weights)
    raise SystemExit(run(model, photographs(48, seed=0), photographs(12, seed=1), options.out) > 0)


if __name__ == "__main__":
    main()

"""The networks and the training loop of the low-bit benchmark."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import qwix
from flax import nnx

from qjax import distillation_loss, feature_loss

BATCH = 64
Data = tuple[np.ndarray, ...]  # Images and labels.


class Block(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, size: int, rngs: nnx.Rngs, stride: int = 1, groups: int = 1
    ) -> None:
        self.conv = nnx.Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            feature_group_count=groups,
            use_bias=False,
            rngs=rngs,
        )
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(self.norm(self.conv(x)))


class Cnn(nnx.Module):
    stem: Block
    blocks: nnx.List

    def __call__(self, x: jax.Array, record: bool = False) -> jax.Array:
        for block in (self.stem, *self.blocks):
            x = block(x)
            if record:
                self.sow(nnx.Intermediate, "features", x)
        return self._classify(x)

    def _classify(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError


class PlainCnn(Cnn):
    """Three strided convolutions and two dense layers: 53,000 parameters."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.stem = Block(1, 16, 3, rngs, stride=2)
        self.blocks = nnx.List([Block(16, 32, 3, rngs, 2), Block(32, 48, 3, rngs, 2)])
        self.hidden = nnx.Linear(768, 44, rngs=rngs)
        self.head = nnx.Linear(44, 10, rngs=rngs)

    def _classify(self, x: jax.Array) -> jax.Array:
        return self.head(nnx.relu(self.hidden(x.reshape(len(x), -1))))


class MobileCnn(Cnn):
    """Depthwise and pointwise convolutions in turn, as in MobileNet: 14,000 parameters."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.stem = Block(1, 16, 3, rngs, stride=2)
        self.blocks = nnx.List()
        for inputs, outputs, stride in ((16, 32, 2), (32, 64, 2), (64, 128, 1)):
            self.blocks.append(Block(inputs, inputs, 3, rngs, stride, groups=inputs))
            self.blocks.append(Block(inputs, outputs, 1, rngs))
        self.head = nnx.Linear(128, 10, rngs=rngs)

    def _classify(self, x: jax.Array) -> jax.Array:
        return self.head(x.mean((1, 2)))


def with_qwix(model: nnx.Module, bits: int, example: np.ndarray) -> nnx.Module:
    """The same width for each tensor as in qjax. Below 4 bits, Qwix has no zero points."""
    rule = functools.partial(qwix.QuantizationRule, weight_qtype=f"int{bits}")
    before_mean = "|blocks/5" if isinstance(model, MobileCnn) else ""
    rules = [
        rule(module_path=f"stem/conv|head{before_mean}", act_qtype="int8"),
        rule(act_qtype=f"int{bits}", act_calibration_method="minmax" if bits >= 4 else "absmax"),
    ]
    return qwix.quantize_model(nnx.clone(model), qwix.OdmlQatProvider(rules), jnp.asarray(example))


def batches(data: Data, count: int, seed: int) -> Iterator[Data]:
    for rows in np.random.default_rng(seed).integers(len(data[0]), size=(count, BATCH)):
        yield tuple(array[rows] for array in data)


def train(
    model: Any,
    data: Data,
    steps: int,
    rate: float,
    seed: int,
    frozen: float = 0,
    teacher: nnx.Module | None = None,
    features: bool = True,
) -> None:
    """Adam with a cosine schedule. The share `frozen` of the steps, at the end, is in eval mode.

    A `teacher` is distilled by its logits, and if `features` by its blocks' outputs too.
    """
    rates = rate * (1 + np.cos(np.pi * np.arange(steps, dtype=np.float32) / steps)) / 2
    schedule = zip(batches(data, steps, seed), rates, strict=True)
    moments = optax.scale_by_adam().init(nnx.state(model, nnx.Param))
    last = round(steps * frozen)
    for set_mode, count in ((model.train, steps - last), (model.eval, last)):
        set_mode()
        model.set_attributes(disable_quant_stats_update=False, raise_if_not_found=False)
        graphdef, params, rest = nnx.split(model, nnx.Param, ...)
        arrays, tree = jax.tree.flatten((params, rest, moments))
        step = _compiled_step(graphdef, tree, features)
        for batch, now in itertools.islice(schedule, count):
            arrays = step(arrays, now, *batch, teacher)
        params, rest, moments = tree.unflatten(arrays)
        nnx.update(model, params, rest)
    model.set_attributes(disable_quant_stats_update=True, raise_if_not_found=False)


@functools.cache  # Seeds share one compilation.
def _compiled_step(graphdef: Any, tree: Any, features: bool) -> Callable[..., Any]:
    def step(arrays: Any, rate: jax.Array, x: jax.Array, y: jax.Array, teacher: Any) -> Any:
        wanted, taught = (None, None) if teacher is None else _recorded(teacher, x, features)

        def loss(params: Any) -> tuple[jax.Array, Any]:
            model = nnx.merge(graphdef, params, rest, copy=True)
            logits, own = _recorded(model, x, features and teacher is not None)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, y)
            if teacher is not None:
                losses += distillation_loss(logits, wanted)
                losses = (losses + (feature_loss(own, taught) if features else 0)) / 2
            return losses.mean(), nnx.state(model, nnx.Not(nnx.Param))

        params, rest, moments = tree.unflatten(arrays)
        gradients, rest = jax.grad(loss, has_aux=True)(params)
        updates, moments = optax.scale_by_adam().update(gradients, moments)
        params = jax.tree.map(lambda p, u: p - rate * u, params, updates)
        return jax.tree.leaves((params, rest, moments))

    return jax.jit(step)


def _recorded(model: Any, x: jax.Array, features: bool) -> tuple[jax.Array, Any]:
    return nnx.capture(model, nnx.Intermediate)(x, record=True) if features else (model(x), None)


def predict(model: Any, images: np.ndarray) -> np.ndarray:
    return np.concatenate([_forward(model, x) for x in np.split(images, len(images) // 250)])


def accuracy(model: Any, data: Data) -> float:
    """In percent."""
    return 100 * float(np.mean(predict(model, data[0]).argmax(1) == data[1]))


@jax.jit
def _forward(model: Any, x: jax.Array) -> jax.Array:
    return model(x)
